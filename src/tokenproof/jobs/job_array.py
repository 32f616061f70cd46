"""`--shard`: each shard does its tasks and lists their results, and the last one collects them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from tokenproof.base.findings import Error, Finding, Mismatch, Where
from tokenproof.base.progress import OnProgress
from tokenproof.base.storage.paths import AnyPath, overlapped, read_if_there, write_whole
from tokenproof.inputs.chunks import FileSegment, Tallied
from tokenproof.inputs.corpus import Corpus
from tokenproof.inputs.input import require_unchanged
from tokenproof.jobs.figures import JobFigures
from tokenproof.jobs.folder import OutputFolder
from tokenproof.jobs.results import (
    Result,
    has_lost_data,
    load_result,
    may_have_copies,
    take_back_copies,
)
from tokenproof.jobs.tasks import Plan, with_progress
from tokenproof.jobs.workers.executor import Shard
from tokenproof.jobs.workspace import Workspace, short_digest


class _ResultList(msgspec.Struct):
    # The identities of the input files as that shard found them, or None if any had none.
    identity: str | None
    method: str
    # The finding of each faster method that differed from its reference.
    mismatches: list[Finding]
    results: list[Result]
    input_sha256: dict[int, str]


@dataclass
class JobArray:
    shard: Shard
    method: str
    plan: Plan
    do: Callable[[Plan], Iterator[Result]]
    corpus: Corpus
    workspace: Workspace
    mismatches: list[Finding]
    _lists: dict[int, _ResultList] = field(default_factory=dict)

    def run(
        self, folder: OutputFolder[Any], progress: OnProgress | None, figures: JobFigures
    ) -> list[Result] | None:
        """Do this shard's tasks. Returns the results of all shards if none is missing."""
        own = self._do_own_tasks(progress)
        there = {path.name for path in self.workspace.shards.iterdir()}
        missing = [n for n in range(self.shard.total) if self._path(n).name not in there]
        figures.pieces, figures.waiting_for = len(own), missing
        figures.reused_pieces = sum(result.is_reused for result in own)
        if not missing:
            folder.await_turn_to_finish()
            self._read_lists()
        if folder.new_manifest():  # If it is of this very job, `jobs.run` reports success instead.
            cause = "Another job was finished in this folder meanwhile."
            raise Error("output-busy", cause, Where(str(folder.path)), "Choose another folder.")
        return None if missing else self._all_results()

    def _do_own_tasks(self, progress: OnProgress | None) -> list[Result]:
        inputs = self.corpus.inputs
        to_hash = self.shard.of([each.size or 0 for each in inputs])
        self.corpus.start_hashing(to_hash)
        results = self._do_tasks(self.shard.number, progress)
        is_sure = all(each.identity for each in inputs)
        identity = short_digest([(e.stamp, e.identity) for e in inputs]) if is_sure else None
        digests = self.corpus.file_digests(to_hash)
        own = _ResultList(identity, self.method, self.mismatches, results, digests)
        require_unchanged(inputs)
        write_whole(self._path(self.shard.number), [msgspec.json.encode(own, enc_hook=str)])
        self._lists[self.shard.number] = own
        return results

    def _read_lists(self) -> None:
        """Keep the other shards' lists that were made from the very files that we see.

        Equal names, sizes and times are not enough: another corpus can have them all.
        """
        identity = self._lists[self.shard.number].identity
        others = [number for number in range(self.shard.total) if number != self.shard.number]
        found = overlapped(self._read, others, [self.workspace.output])
        for number, listed in zip(others, found, strict=True):
            if listed and len(listed.mismatches) > len(self.mismatches):
                raise Mismatch(listed.mismatches[len(self.mismatches)])
            if listed and identity and listed.identity == identity:
                self._lists[number] = listed
                self.corpus.learn_digests(listed.input_sha256)

    def _all_results(self) -> list[Result]:
        """A shard whose list cannot be used is run again here, which reuses what still fits."""
        keys, results = self.workspace.result_keys(), []
        for number in range(self.shard.total):
            listed = self._lists.get(number)
            if (
                listed
                and listed.method == self.method
                and all(result.key in keys for result in listed.results)
                and not any(has_lost_data(self.workspace.results, each) for each in listed.results)
                and self.workspace.holds([f for result in listed.results for f in result.files])
            ):
                results += listed.results
            else:
                results += self._do_tasks(number, None)
        self._guard_copies(results)
        return results

    def _guard_copies(self, results: list[Result]) -> None:
        """The same results go to the same places as last time. Others may overwrite them."""
        folder, path = self.workspace.results, self.workspace.root / "assembled"
        keys = short_digest([result.key for result in results]).encode()
        if isinstance(folder, Path) and read_if_there(path) != keys:
            for result in results:
                if may_have_copies(folder, result):
                    take_back_copies(folder, load_result(folder, result.key))
            write_whole(path, [keys])

    def _do_tasks(self, number: int, progress: OnProgress | None) -> list[Result]:
        sizes = [entry.segment.size for entry in self.plan]
        own = Shard(number, self.shard.total).of(sizes)
        answers, results = self.do(self.plan[own.start : own.stop]), []
        for result in with_progress(answers, sum(sizes[own.start : own.stop]), progress):
            results.append(result)
            if result.is_fatal(self.corpus.on_error):
                ledger = self.corpus.ledger()
                for each in chain(self._start_of_file(own.start), results):
                    ledger.add(each)  # This raises, with the line counted from the file's start.
        return results

    def _start_of_file(self, first: int) -> Iterator[Tallied]:
        """If the plan's entry `first` begins inside a file, that file's chunks before it."""
        segments = [entry.segment for entry in self.plan[: first + 1]]
        *earlier, start = (each for each in segments if isinstance(each, FileSegment))
        spans = [s for each in earlier for s in each.spans if s.number == start.spans[0].number]
        if spans:
            for chunk in FileSegment(spans).chunks(self.corpus.reader):
                yield chunk.parse(self.corpus.reader)

    def _path(self, number: int) -> AnyPath:
        return self.workspace.shards / f"{number}-of-{self.shard.total}.{self.workspace.corpus}"

    def _read(self, number: int) -> _ResultList | None:
        try:
            return msgspec.json.decode(read_if_there(self._path(number)) or b"", type=_ResultList)
        except ValueError:
            return None
