"""Fetching samples from a server on threads, before they are needed, with a bounded cache."""

import os
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from tokenproof.core.arrays import grouped
from tokenproof.dataset.stored import Positions
from tokenproof.loader.batch import Drawn, merged
from tokenproof.loader.order import WINDOW_BLOCKS
from tokenproof.loader.samples import Samples

_REQUESTS_AT_ONCE = 16
# The window that is being read, the one that is coming, and some to spare.
_BLOCKS_KEPT = 2 * WINDOW_BLOCKS + 8


class Fetcher:
    """For one dataset, in one process."""

    def __init__(self, source: Samples, boundaries: bool) -> None:
        self._source, self._boundaries = source, boundaries
        self._blocks: OrderedDict[tuple[int, int], Future[Drawn]] = OrderedDict()
        self._threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "tokenproof-fetch")
        self.close = weakref.finalize(self, _stop, self._threads, os.getpid())

    def request(self, samples: Positions, block: int) -> Callable[[], Drawn]:
        """Starts to fetch the blocks of `block` samples that hold these. The result waits."""
        wanted = [(rows, self._block(n, block)) for n, rows in grouped(samples // block)]
        return lambda: merged(
            [(rows, future.result().part(samples[rows] % block)) for rows, future in wanted]
        )

    def _block(self, number: int, block: int) -> Future[Drawn]:
        first, stop = key = number * block, min((number + 1) * block, len(self._source))
        future = self._blocks.pop(key, None) or self._threads.submit(
            self._source.draw, np.arange(first, stop), self._boundaries
        )
        self._blocks[key] = future
        if len(self._blocks) > _BLOCKS_KEPT:
            self._blocks.popitem(last=False)
        return future


def _stop(threads: ThreadPoolExecutor, process: int) -> None:
    if process == os.getpid():  # A forked child has no such threads, and their locks may be held.
        threads.shutdown(wait=False, cancel_futures=True)
