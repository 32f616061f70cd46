"""What runs in a Ray worker. It imports nothing heavy before the threads are set."""

import os
import pickle
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from tokenproof.base.storage.paths import AnyPath, file_stamps
from tokenproof.base.version import __version__
from tokenproof.jobs.workers.tuning import tune_process
from tokenproof.jobs.workers.worker import answer


def run(handler: list[Any], task: bytes) -> tuple[Any, Exception | None]:
    """`handler` is a reference in a list, so that Ray does not fetch it for every task."""
    return answer(lambda data: _loaded(handler[0])(pickle.loads(data)), task)


def look(paths: Sequence[AnyPath]) -> tuple[str, list[int | None]]:
    return __version__, [stamp[0] if stamp else None for stamp in file_stamps(paths)]


@lru_cache(maxsize=4)
def _loaded(reference: Any) -> Callable[[Any], Any]:
    """Fetch the handler once for each worker, so that its tokenizer or model loads once."""
    import ray

    environment, pickled = ray.get(reference)
    os.environ.update(environment)
    tune_process()
    handler: Callable[[Any], Any] = pickle.loads(pickled)
    return handler
