"""Who does a job's tasks: this machine or a Ray cluster, all of them or one shard's."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Annotated, Generic, NamedTuple, Protocol, Self, TypedDict, TypeVar

from tokenproof.base.arguments import bad_argument, require_choice
from tokenproof.base.hints import Hint
from tokenproof.base.progress import OnProgress
from tokenproof.base.storage.paths import AnyPath, hash_files
from tokenproof.jobs.workers.pool import Pool, worker_count

if TYPE_CHECKING:
    from tokenproof.jobs.workers.cluster import Cluster

Task = TypeVar("Task")
Result = TypeVar("Result")
Item = TypeVar("Item")
_Task = TypeVar("_Task", contravariant=True)
_Result = TypeVar("_Result", covariant=True)

_FILES_HASHED_IN_A_TASK = 64
_TASKS_WANTED = 1_000


class RunKeywords(TypedDict, total=False):
    """The keywords that say where a command runs. Each is annotated with its default."""

    workers: Annotated[int | None, None]
    executor: Annotated[str, "local"]
    shard: Annotated[str | tuple[int, int] | None, None]
    progress: Annotated[OnProgress | None, None]


class JobKeywords(RunKeywords, total=False):
    overwrite: Annotated[bool, False]


class Workers(Protocol[_Task, _Result]):
    def map(self, tasks: Iterable[_Task]) -> Iterator[_Result]:
        """Results in the order of the tasks."""


class Shard(NamedTuple):
    """One member of a job array."""

    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"

    def of(self, sizes: Sequence[int]) -> range:
        """This shard's items: consecutive, and about as large in all as any other shard's."""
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
        self.shard = None if shard is None else _parsed(shard)
        self.workers = worker_count(workers)
        self._most_tasks = workers
        self.uses_ray = name == "ray"
        self.cluster: Cluster | None = None

    @classmethod
    def of(cls, keywords: RunKeywords) -> Self:
        name = keywords.get("executor", "local")
        return cls(name, keywords.get("workers"), keywords.get("shard"))

    def __enter__(self) -> Self:
        if self.uses_ray:
            from tokenproof.jobs.workers.cluster import Cluster

            self.cluster = Cluster.join()
        return self

    def __exit__(self, *_: object) -> None:
        if self.cluster:
            self.cluster.leave()

    @property
    def is_spread(self) -> bool:
        """Whether the work goes to other machines."""
        return self.uses_ray or self.shard is not None

    def own(self, sizes: Sequence[int]) -> range:
        return self.shard.of(sizes) if self.shard else range(len(sizes))

    def own_of(
        self, items: Sequence[Item], size_of: Callable[[Item], int | None]
    ) -> Sequence[Item]:
        own = self.own([size_of(item) or 0 for item in items])
        return items[own.start : own.stop]

    def pool(
        self, handler: Callable[[Task], Result], most: int | None = None, gpu: bool = False
    ) -> AbstractContextManager[Workers[Task, Result]]:
        """`most` is how many workers of this machine could be kept busy."""
        if self.cluster:
            return self.cluster.pool(handler, self._most_tasks, gpu)
        return Pool(handler, self.pool_size(most, gpu))

    def pool_size(self, most: int | None, gpu: bool) -> int:
        return 1 if gpu else max(1, min(self.workers, most or self.workers))

    def call(self, work: Callable[[], Result]) -> Result:
        """Run one call. On a cluster it runs in a worker, so its data never reaches the driver."""
        with self.pool(_Called(work), most=1) as pool:
            return next(pool.map([None]))

    def consume(
        self, consumer: Callable[[Iterable[Item]], Result], items: Iterable[Item]
    ) -> Result:
        """On a cluster the consumer runs in a worker, so its data never reaches the driver."""
        return self.cluster.consume(consumer, items) if self.cluster else consumer(items)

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


def _parsed(shard: object) -> Shard:
    text = "/".join(map(str, shard)) if isinstance(shard, tuple) else str(shard)
    found = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text, re.ASCII)
    if not found or int(found[1]) >= int(found[2]):
        hint = "Shards count from 0, so four are 0/4 to 3/4."
        raise bad_argument(Hint("{--shard} must be I/N with I below N; got {!r}.", shard), hint)
    return Shard(int(found[1]), int(found[2]))
