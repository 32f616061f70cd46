"""Pieces: the finished work on one part, kept in storage so that a broken run can go on.

A piece is one file: the length of its receipt (uint32), the receipt as JSON, the sections, and an
XXH3-128 of all that. The receipt holds a digest of the input that was read, so a piece is reused
only for the very same bytes, wherever they came from.
"""

import struct
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise

import msgspec
import xxhash

from tokenproof.core.files import Bytes, system_errors
from tokenproof.core.report import Error, Where
from tokenproof.records.batch import Tally
from tokenproof.records.corpus import Corpus, Unit
from tokenproof.records.options import ReadOptions
from tokenproof.records.parts import FileUnit, Part
from tokenproof.shards.executor import Executor
from tokenproof.shards.scan import Handled, handled_parts, kept
from tokenproof.shards.staging import Staged, Staging, Workspace
from tokenproof.shards.way import Content, Facts, Join, Made, Transform, short_digest
from tokenproof.storage.paths import AnyPath, overlapped, read_if_there, write_whole
from tokenproof.storage.remote import RemotePath

_LENGTH = struct.Struct("<I")
_CHECKSUM_BYTES = 16


class _Receipt(msgspec.Struct):
    input_digest: str
    tallies: list[Tally]
    section_bytes: list[int]
    facts: Facts


@dataclass
class InPieces:
    """Each part becomes a piece, and one process joins them all in order."""

    corpus: Corpus
    method: str
    transform: Transform
    join: Join
    needs_gpu: bool = False

    @property
    def sizes(self) -> list[int]:
        return [unit.size if isinstance(unit, FileUnit) else 0 for unit in self._units]

    def units_of(self, steps: range) -> list[Unit]:
        return self._units[steps.start : steps.stop]

    def results(
        self, steps: range, executor: Executor, workspace: Workspace
    ) -> Generator[Handled[Made], None, None]:
        prefix = short_digest(self.method)
        maker = _PieceMaker(workspace.pieces, prefix, self.corpus.options, self.transform)
        units = list(zip(steps, self.units_of(steps), strict=True))
        return handled_parts(self.corpus, units, maker, executor, gpu=self.needs_gpu)

    def finish(
        self, results: Iterable[Handled[Made]], executor: Executor, workspace: Workspace
    ) -> tuple[list[Facts], list[Staged]]:
        wanted: Iterable[Handled[Made]] = kept(results, self.corpus.options.on_error)
        # Here, the join runs beside the workers. On a cluster, it is one more task after theirs.
        wanted = list(wanted) if executor.cluster else wanted
        return executor.call(partial(_joined, self.join, wanted, workspace))

    @cached_property
    def _units(self) -> list[Unit]:
        return self.corpus.units()


def input_digest(parts: Iterable[Part]) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        add_input(digest, part)
    return digest.hexdigest()


def add_input(digest: xxhash.xxh3_128, part: Part) -> None:
    digest.update(f"{part.split} {part.failure is None}".encode())
    for block in part.blocks:
        content = block.content()
        digest.update(f"|{type(block).__name__} {block.fragment} {len(content)}|".encode())
        digest.update(content)


@dataclass(frozen=True)
class _PieceMaker:
    folder: AnyPath
    prefix: str
    options: ReadOptions
    transform: Transform

    def __call__(self, name: str, part: Part) -> tuple[list[Tally], Made]:
        name, digest = f"{self.prefix}-{name}", input_digest([part])
        if (found := _read(self.folder / name)) and found[0].input_digest == digest:
            return found[0].tallies, Made(name, reused=True)
        texts, tallies = part.parse(self.options)
        if not part.stops_run(tallies, self.options):
            sections, facts = self.transform(part, texts)
            receipt = _Receipt(digest, tallies, list(map(len, sections)), facts)
            _write(self.folder / name, receipt, sections)
        return tallies, Made(name, reused=False)


def _joined(
    join: Join, results: Iterable[Handled[Made]], workspace: Workspace
) -> tuple[list[Facts], list[Staged]]:
    is_remote = isinstance(workspace.output, RemotePath)
    with system_errors(workspace.output), Staging(workspace) as staging:
        contents: Iterator[Handled[Content]] = overlapped(
            partial(load_piece, workspace.pieces), results, is_remote
        )
        return [join(contents, staging, None)], staging.finish()


def load_piece(folder: AnyPath, handled: Handled[Made]) -> Handled[Content]:
    if (found := _read(folder / handled.value.name)) is None:
        raise Error(
            "piece-damaged",
            "A temporary file was changed or removed during the run.",
            Where(str(folder / handled.value.name)),
            "Run the same command again; with --shard, run every share again.",
        )
    return handled.with_value(Content(found[1], found[0].facts))


def _write(path: AnyPath, receipt: _Receipt, sections: Sequence[Bytes]) -> None:
    header = msgspec.json.encode(receipt)
    chunks, checksum = [_LENGTH.pack(len(header)), header, *sections], xxhash.xxh3_128()
    for data in chunks:
        checksum.update(data)
    with system_errors(path):
        write_whole(path, [*chunks, checksum.digest()])


def _read(path: AnyPath) -> tuple[_Receipt, list[memoryview]] | None:
    with system_errors(path):
        data = memoryview(read_if_there(path) or b"")
    if xxhash.xxh3_128_digest(data[:-_CHECKSUM_BYTES]) != data[-_CHECKSUM_BYTES:]:
        return None
    start = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    try:
        receipt = msgspec.json.decode(data[_LENGTH.size : start], type=_Receipt)
    except msgspec.DecodeError:
        return None
    edges = accumulate(receipt.section_bytes, initial=start)
    return receipt, [data[begin:end] for begin, end in pairwise(edges)]
