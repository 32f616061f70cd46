"""Who does a job's tasks: this machine or a Ray cluster, all of them or one share."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, Self, TypeVar

from tokenproof.core.arguments import bad_argument, require_choice
from tokenproof.shards.pool import Pool, worker_count
from tokenproof.storage.paths import AnyPath, hash_files

if TYPE_CHECKING:
    from tokenproof.shards.cluster import Cluster
    from tokenproof.shards.manifest import InputEntry, OutputEntry

Task = TypeVar("Task")
Result = TypeVar("Result")
Sized = TypeVar("Sized", "InputEntry", "OutputEntry")
_Task = TypeVar("_Task", contravariant=True)
_Result = TypeVar("_Result", covariant=True)

_FILES_HASHED_IN_A_TASK = 64
_TASKS_WANTED = 1_000


class Workers(Protocol[_Task, _Result]):
    def map(self, tasks: Iterable[_Task]) -> Iterator[_Result]:
        """Results in the order of the tasks."""


class Share(NamedTuple):
    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"

    def of(self, sizes: Sequence[int]) -> range:
        """A run of the items, about as large as each other share's. Together they cover all."""
        ends = list(accumulate(size + 1 for size in sizes))
        owners = [
            (end - size // 2 - 1) * self.total // ends[-1]
            for size, end in zip(sizes, ends, strict=True)
        ]
        first = sum(owner < self.number for owner in owners)
        return range(first, first + owners.count(self.number))


class Executor:
    """With Ray, `workers` bounds the tasks under way. Enter it before asking for a pool."""

    def __init__(
        self,
        name: str = "local",
        workers: int | None = None,
        shard: str | tuple[int, int] | None = None,
    ) -> None:
        require_choice("--executor", name, ("local", "ray"))
        self.share = None if shard is None else _parsed(shard)
        self.workers = worker_count(workers)
        self._most_tasks = workers
        self._wants_ray = name == "ray"
        self.cluster: Cluster | None = None

    def __enter__(self) -> Self:
        if self._wants_ray:
            from tokenproof.shards.cluster import Cluster

            self.cluster = Cluster.join()
        return self

    def __exit__(self, *_: object) -> None:
        if self.cluster:
            self.cluster.leave()

    @property
    def is_spread(self) -> bool:
        return self._wants_ray or self.share is not None

    def own(self, sizes: Sequence[int]) -> range:
        return self.share.of(sizes) if self.share else range(len(sizes))

    def own_of(self, entries: Sequence[Sized]) -> Sequence[Sized]:
        """Of a manifest's inputs or outputs."""
        own = self.own([entry.bytes or 0 for entry in entries])
        return entries[own.start : own.stop]

    def pool(
        self, handler: Callable[[Task], Result], most: int | None = None, gpu: bool = False
    ) -> AbstractContextManager[Workers[Task, Result]]:
        """`most` is how many workers of this machine could be kept busy."""
        if self.cluster:
            return self.cluster.pool(handler, self._most_tasks, gpu)
        return Pool(handler, 1 if gpu else max(1, min(self.workers, most or self.workers)))

    def call(self, work: Callable[[], Result]) -> Result:
        """One task, which on a cluster keeps its data away from the driver."""
        with self.pool(_Called(work), most=1) as pool:
            return next(pool.map([None]))

    def hash_files(
        self, paths: Sequence[AnyPath], cancelled: threading.Event | None = None
    ) -> list[str]:
        if not self.cluster:
            return hash_files(paths, cancelled)
        size = max(1, min(_FILES_HASHED_IN_A_TASK, len(paths) // _TASKS_WANTED))
        groups = (paths[start : start + size] for start in range(0, len(paths), size))
        with self.cluster.pool(hash_files, self._most_tasks, False, cancelled) as pool:
            return list(chain.from_iterable(pool.map(groups)))

    def require_visible(self, paths: Sequence[AnyPath]) -> None:
        if self.cluster and paths:
            self.cluster.require_visible(paths)


@dataclass(frozen=True)
class _Called(Generic[Result]):
    work: Callable[[], Result]

    def __call__(self, _: None) -> Result:
        return self.work()


def _parsed(shard: object) -> Share:
    text = "/".join(map(str, shard)) if isinstance(shard, tuple) else str(shard)
    found = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text, re.ASCII)
    if not found or int(found[1]) >= int(found[2]):
        hint = "Shares count from 0, so four are 0/4 to 3/4."
        raise bad_argument(f"--shard must be I/N with I below N; got {shard!r}.", hint)
    return Share(int(found[1]), int(found[2]))
