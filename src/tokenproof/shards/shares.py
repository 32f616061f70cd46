"""A job array: each share leaves a receipt, and whichever finds them all there finishes the job."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import msgspec

from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Error, Finding, Mismatch, Where
from tokenproof.records.batch import Fragment, Tally
from tokenproof.records.corpus import Corpus
from tokenproof.records.ledger import Ledger
from tokenproof.records.parts import FileUnit, Part
from tokenproof.records.sources import require_unchanged
from tokenproof.shards.executor import Executor, Share
from tokenproof.shards.scan import Handled, UnitHandler, accounted
from tokenproof.shards.staging import WORK, Workspace
from tokenproof.shards.way import Made, Way, short_digest
from tokenproof.storage.paths import AnyPath, overlapped, read_if_there, write_whole
from tokenproof.storage.remote import RemotePath


class _Result(msgspec.Struct, array_like=True):
    split: str
    fragment: Fragment
    sources: list[int]
    tallies: list[Tally]
    made: Made


class Receipt(msgspec.Struct):
    """`way` counts the ways that failed their proof first, and `findings` say how."""

    way: int
    findings: list[Finding]
    results: list[_Result]
    input_sha256: dict[int, str] = {}

    def handled(self) -> Iterator[Handled[Made]]:
        for result in self.results:
            yield Handled(*msgspec.structs.astuple(result), 0, None)  # type: ignore[call-arg]


@dataclass
class Shares:
    ways: Sequence[Way]
    corpus: Corpus
    executor: Executor
    workspace: Workspace
    progress: OnProgress | None
    own: Share

    def __post_init__(self) -> None:
        # Receipts count only for inputs as they are now. Machines may mount them anywhere.
        sources = self.corpus.sources
        inputs = [(source.file.name, source.split, source.stamp[:2]) for source in sources]
        self._suffix = f"-of-{self.own.total}-{short_digest([inputs, self.ways[0].method])}.share"

    def do_own(self) -> Receipt:
        sizes = [source.size or 0 for source in self.corpus.sources]
        self.corpus.hash_only(self.own.of(sizes))
        receipt = self._do(self.own, first_way=0)
        receipt.input_sha256 = self.corpus.file_digests()
        require_unchanged(self.corpus.sources)
        write_whole(self._path(self.own.number), [msgspec.json.encode(receipt)])
        return receipt

    def missing(self) -> list[int]:
        there = {path.name for path in self._folder.iterdir()}
        return [number for number in range(self.own.total) if self._path(number).name not in there]

    def collect(self) -> list[Receipt]:
        """If one share's proof failed, what the others made that way is made again here."""
        is_remote = isinstance(self._folder, RemotePath)
        receipts = list(overlapped(self._read, range(self.own.total), is_remote))
        way = max(receipt.way for receipt in receipts)
        for number, receipt in enumerate(receipts):
            self.corpus.learn_digests(receipt.input_sha256)
            if receipt.way < way:
                receipts[number] = self._do(Share(number, self.own.total), way)
        return receipts

    @property
    def _folder(self) -> AnyPath:
        return self.workspace.output / WORK

    def _path(self, number: int) -> AnyPath:
        return self._folder / f"{self.workspace.job}-{number}{self._suffix}"

    def _read(self, number: int) -> Receipt:
        try:
            return msgspec.json.decode(read_if_there(self._path(number)) or b"", type=Receipt)
        except ValueError:
            cause = f"The receipt of share {number} is damaged."
            where = Where(str(self._path(number)))
            raise Error("piece-damaged", cause, where, "Run that share again.") from None

    def _do(self, share: Share, first_way: int) -> Receipt:
        findings: list[Finding] = []
        for number, way in enumerate(self.ways[first_way:], first_way):
            try:
                return Receipt(number, findings, self._results(way, share.of(way.sizes)))
            except Mismatch as mismatch:
                findings.append(mismatch.finding)
        raise AssertionError("The last way needs no proof.")

    def _results(self, way: Way, steps: range) -> list[_Result]:
        total = sum(way.sizes[steps.start : steps.stop])
        try:
            with closing(way.results(steps, self.executor, self.workspace)) as results:
                counted = accounted(results, self._ledger(), total, self.progress)
                return [_Result(*handled[:5]) for handled in counted]
        except Error as error:
            if error.finding.where and (
                error.finding.where.line or error.finding.where.record is not None
            ):
                self._raise_with_true_line(way, steps)
            raise

    def _raise_with_true_line(self, way: Way, steps: range) -> None:
        """A share may begin inside a file, whose earlier lines it has then not counted."""
        units = [u for u in way.units_of(range(steps.stop)) if isinstance(u, FileUnit)]
        first = len(way.units_of(range(steps.start)))
        if not units or not units[first].spans[0][1].start:
            return
        source = units[first].spans[0][1].source
        handler = UnitHandler(self.corpus.reader, self._tallies)
        again = (unit for unit in units if unit.spans[0][1].source >= source)
        results = (handled for unit in again for handled in handler.each((0, 0, unit)))
        for _ in accounted(results, self._ledger(), None, None):
            pass

    def _tallies(self, _: str, part: Part) -> tuple[list[Tally], None]:
        return part.parse(self.corpus.options)[1], None

    def _ledger(self) -> Ledger:
        return Ledger(self.corpus.sources, self.corpus.options.on_error)
