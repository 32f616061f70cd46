"""Doing one task in a worker, unless it has a result already.

A result's key is the task's name and a hash of the job, the method and the task's input bytes.
So a result can only ever be found by a task that would make the very same one.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import xxhash

from tokenproof.base.files import system_errors
from tokenproof.inputs.batch import Tally, Unreadable
from tokenproof.inputs.chunks import Chunk, ParsedChunk
from tokenproof.inputs.reader import Reader
from tokenproof.jobs.recipe import Method
from tokenproof.jobs.results import Result, load_result, save_result, take_back_copies
from tokenproof.jobs.tasks import Assignment, Task
from tokenproof.jobs.workspace import Staging, Workspace


class _Fatal(Exception):
    """A bad record ends the job. The result's tallies tell the main process where it is."""


class TaskRunner:
    def __init__(
        self, method: Method, reader: Reader, workspace: Workspace, is_shard: bool
    ) -> None:
        self._is_shard = is_shard
        self._method, self._reader, self._workspace = method, reader, workspace
        held_out = xxhash.xxh3_128_hexdigest(b"".join(sorted(reader.held_out)))
        self._job = f"{workspace.job}|{held_out}"
        # Computing a key ahead costs a pass over the input, so only these tasks look for a result.
        self._tried_before = {key.partition(".")[0] for key in workspace.result_keys()}

    def __call__(self, task: Task) -> Result:
        with system_errors(self._workspace.output):
            return self._earlier_result(task) or self._new_result(task)

    def _earlier_result(self, task: Task) -> Result | None:
        if task.name not in self._tried_before:
            return None
        key = _Key(self._job, self._method.name, task.name)
        for chunk in task.chunks(self._reader):
            key.add(chunk)
        result = load_result(self._workspace.results, str(key))
        if result is None or not self._workspace.holds(result.files, rehash=True):
            return None
        # A saved hint loses its `Option` parts. Redo a task whose finding will stop the job.
        found = (finding for _, tally in result.tallies for finding in tally.findings)
        if any(f.severity == "fault" and f.code not in self._reader.settled for f in found):
            return None
        if not self._is_shard:  # A job array sees all results first, and decides then.
            take_back_copies(self._workspace.results, result)
        return msgspec.structs.replace(result, data=[], copies={}, is_reused=True)

    def _new_result(self, task: Task) -> Result:
        result, key = Result(), _Key(self._job, self._method.name, task.name)
        result.input_bytes = task.content.size if isinstance(task.content, Assignment) else 0
        with suppress(_Fatal), Staging(self._workspace) as out:
            try:
                output = self._method(chunks := self._parsed(task, key, result), out, task.number)
                assert next(chunks, None) is None, "A method must take all of its chunks."
            except Unreadable as failure:
                result.failure = result.tallies[-1][0], failure
            if not result.is_fatal(self._reader.options.on_error):
                result.key, result.counts, result.files = str(key), output.counts, out.finish()
                result.tallies = _merged(result.tallies)
                save_result(self._workspace.results, result, output.data)
        return result

    def _parsed(self, task: Task, key: "_Key", result: Result) -> Iterator[ParsedChunk[Any]]:
        """The task's chunks. Each is added to `key` and counted in `result` as it passes."""
        for chunk in task.chunks(self._reader):
            key.add(chunk)
            parsed = chunk.parse(self._reader)
            result.tallies += parsed.tallies
            result.input_bytes += parsed.input_bytes
            result.failure = parsed.failure
            if parsed.is_fatal(self._reader.options.on_error):
                raise _Fatal
            yield parsed


class _Key:
    def __init__(self, job: str, method: str, task: str) -> None:
        self._task = task
        self._digest = xxhash.xxh3_128(f"{job}|{method}|".encode())

    def add(self, chunk: Chunk) -> None:
        self._digest.update(f"{chunk.split} {chunk.failure is None}".encode())
        for number, block in chunk.blocks:
            content, kind = block.content(), type(block).__name__
            self._digest.update(f"|{number} {kind} {block.fragment} {len(content)}|".encode())
            self._digest.update(content)

    def __str__(self) -> str:
        return f"{self._task}.{self._digest.hexdigest()}"


def _merged(tallies: list[tuple[int, Tally]]) -> list[tuple[int, Tally]]:
    """Merge an input's tallies that hold only counts, to save memory in the main process."""
    merged = tallies[:1]
    for number, tally in tallies[1:]:
        last_number, last = merged[-1]
        is_eventful = any(
            (tally.fragment, tally.rejections, tally.findings, tally.ids, tally.left_out)
        )
        if is_eventful or last.fragment or (number, tally.form) != (last_number, last.form):
            merged.append((number, tally))
        else:
            last.documents += tally.documents
            last.records += tally.records
            last.lines += tally.lines
            last.size += tally.size
            last.first_digest = last.first_digest or tally.first_digest
    return merged
