"""Tasks, and handing them to workers so that their answers come back in input order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TypeAlias, TypeVar

from tokenproof.base.progress import OnProgress, Progress
from tokenproof.inputs.chunks import Chunk, FileSegment, Tallied
from tokenproof.inputs.corpus import Segment
from tokenproof.inputs.reader import Reader
from tokenproof.jobs.workers.executor import Executor

Answer = TypeVar("Answer", bound=Tallied)

# A call through Ray costs about as much as encoding a chunk, so each gets several.
_MOST_CHUNKS_IN_CALL = 16
_CALLS_PER_CORE = 8


@dataclass(frozen=True)
class Assignment:
    """A task that has no records to read. Its method knows by the task's number what to do."""

    size: int
    is_stream = False

    def chunks(self, reader: Reader) -> Iterator[Chunk]:
        return iter(())


@dataclass(frozen=True)
class Task:
    """What one worker does in one go: one chunk, or all of a segment."""

    number: int
    content: Chunk | FileSegment | Assignment
    # Tells apart the tasks that have the same number because they come from one segment.
    position: int = 0

    @property
    def name(self) -> str:
        return f"{self.number}-{self.position}"

    def chunks(self, reader: Reader) -> Iterator[Chunk]:
        content = self.content
        return iter([content]) if isinstance(content, Chunk) else content.chunks(reader)


@dataclass(frozen=True)
class PlanEntry:
    """A segment that is either one task, or one task for each of its chunks.

    The second kind is listed lazily, since only reading a stream shows how long it is.
    """

    number: int
    segment: Segment | Assignment
    is_one_task: bool = False

    def tasks(self, reader: Reader) -> Iterator[Task]:
        if self.is_one_task and isinstance(self.segment, FileSegment | Assignment):
            yield Task(self.number, self.segment)
        else:
            for position, chunk in enumerate(self.segment.chunks(reader)):
                yield Task(self.number, chunk, position)


Plan: TypeAlias = Sequence[PlanEntry]


def one_task_per_chunk(segments: Iterable[Segment]) -> Plan:
    return [PlanEntry(number, segment) for number, segment in enumerate(segments)]


def one_task_per_segment(segments: Iterable[FileSegment]) -> Plan:
    return [PlanEntry(number, segment, True) for number, segment in enumerate(segments)]


def answers(
    do: Callable[[Task], Answer], reader: Reader, work: Task | PlanEntry
) -> Iterator[Answer]:
    """Do a task, or the tasks of a plan's entry up to the first that ends the job."""
    tasks = [work] if isinstance(work, Task) else work.tasks(reader)
    for task in tasks:
        answer = do(task)
        yield answer
        if answer.is_fatal(reader.options.on_error):
            return


@contextmanager
def start_workers(
    do: Callable[[Task], Answer],
    reader: Reader,
    executor: Executor,
    most: int | None,
    gpu: bool = False,
    large_answers: bool = False,
) -> Iterator[Callable[[Plan], Iterator[Answer]]]:
    """Gives a function that does a plan's tasks. Start the workers before making the plan.

    Planning may import a library that starts a thread, after which workers cannot be forked.
    """
    workers = executor.pool_size(most, gpu)
    # A stream can be read by one worker, which then returns all its answers at once. Or this
    # process reads it and hands out its chunks, which keeps all workers busy on the last streams.
    streams_here: int | None = workers
    if executor.cluster:
        streams_here = 0
    elif large_answers or workers == 1:
        streams_here = None
    cores = executor.cluster.count("CPU") if executor.cluster and not gpu else 0
    with executor.pool(partial(_all_answers, do, reader), most, gpu) as pool:

        def do_plan(plan: Plan) -> Iterator[Answer]:
            chunks = (
                min(_MOST_CHUNKS_IN_CALL, len(plan) // (_CALLS_PER_CORE * cores)) if cores else 0
            )
            calls = _calls(_work(plan, reader, streams_here), chunks * reader.block_bytes)
            return chain.from_iterable(pool.map(calls))

        yield do_plan


def with_progress(
    items: Iterable[Answer], total_bytes: int | None, progress: OnProgress | None
) -> Iterator[Answer]:
    done = documents = 0
    for answer in items:
        yield answer
        done += answer.input_bytes
        documents += sum(t.documents for _, t in answer.tallies if t.fragment in (None, "last"))
        if progress:
            progress(Progress(done / total_bytes if total_bytes else None, documents))


def _all_answers(
    do: Callable[[Task], Answer], reader: Reader, call: list[Task | PlanEntry]
) -> list[Answer]:
    found: list[Answer] = []
    for work in call:
        found += answers(do, reader, work)
        if found and found[-1].is_fatal(reader.options.on_error):
            break
    return found


def _calls(work: Iterable[Task | PlanEntry], call_bytes: int) -> Iterator[list[Task | PlanEntry]]:
    """Group small segments of files, up to about `call_bytes`. Other work ends its group."""
    call: list[Task | PlanEntry] = []
    room = call_bytes
    for each in work:
        call.append(each)
        room -= each.segment.size if isinstance(each, PlanEntry) else call_bytes
        if room <= 0:
            yield call
            call, room = [], call_bytes
    if call:
        yield call


def _work(plan: Plan, reader: Reader, streams_here: int | None) -> Iterator[Task | PlanEntry]:
    """What to send to workers. This process reads the last `streams_here` streams, or all."""
    streams = [e.number for e in plan if e.segment.is_stream and not e.is_one_task]
    here = set(streams if streams_here is None else streams[::-1][:streams_here])
    for entry in plan:
        if entry.number in here or not isinstance(entry.segment, FileSegment):
            yield from entry.tasks(reader)
        else:
            yield entry
