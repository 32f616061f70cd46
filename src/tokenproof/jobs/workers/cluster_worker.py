"""What runs in a Ray worker. It imports nothing heavy before the threads are set."""

import os
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import count
from typing import Any

from tokenproof.base.storage.paths import AnyPath, file_stamps
from tokenproof.base.version import __version__
from tokenproof.jobs.workers.tuning import tune_process
from tokenproof.jobs.workers.worker import answer

PAUSE_SECONDS = 0.1


def run(handler: list[Any], task: bytes) -> tuple[Any, Exception | None]:
    """`handler` is a reference in a list, so that Ray does not fetch it for every task."""
    return answer(lambda data: _loaded(handler[0])(pickle.loads(data)), task)


def look(paths: Sequence[AnyPath]) -> tuple[str, list[int | None]]:
    return __version__, [stamp[0] if stamp else None for stamp in file_stamps(paths)]


class ItemLog:
    """Groups of items; an empty one is the last. All are kept, in case a task is retried."""

    def __init__(self) -> None:
        self._groups: list[list[Any]] = []

    def add(self, group: list[Any]) -> None:
        self._groups.append(group)

    def group(self, number: int) -> list[Any] | None:
        return self._groups[number] if number < len(self._groups) else None


class LogLost(Exception):
    """The node that held an `ItemLog` has gone."""


def consume(consumer: Callable[[Iterable[Any]], Any], log: Any) -> Any:
    import ray

    def items() -> Iterator[Any]:
        for number in count():
            while (group := ray.get(log.group.remote(number))) is None:
                time.sleep(PAUSE_SECONDS)
            if not group:
                return
            yield from group

    try:
        return consumer(items())
    except ray.exceptions.RayError:
        raise LogLost from None


@lru_cache(maxsize=4)
def _loaded(reference: Any) -> Callable[[Any], Any]:
    """Fetch the handler once for each worker, so that its tokenizer or model loads once."""
    import ray

    environment, pickled = ray.get(reference)
    os.environ.update(environment)
    tune_process()
    handler: Callable[[Any], Any] = pickle.loads(pickled)
    return handler
