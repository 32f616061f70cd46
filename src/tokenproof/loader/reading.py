"""Reads the rows of many steps at once, to spread the overhead of NumPy and of each file."""

import os
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tokenproof.base.arrays import grouped
from tokenproof.dataset.stored import Positions
from tokenproof.loader import blocks
from tokenproof.loader.batch import Drawn, merged
from tokenproof.loader.order import Order
from tokenproof.loader.samples import Samples

_TOKENS_AT_ONCE, _MOST_TOKENS_AT_ONCE, _MOST_ROWS_AT_ONCE = 1 << 22, 1 << 25, 1 << 15
_ROWS_OF_A_FILE, _MOST_ROWS_DEALT = 32, 1 << 20
# A reader fetches whole blocks if it uses at least this share of them, and else single samples.
_LEAST_SHARE_OF_A_BLOCK = 1 / 32
_SINGLE_SAMPLES_AHEAD = 256
_REQUESTS_AT_ONCE = 16
# Enough for the current window, the next one, and a few spare blocks.
_BLOCKS_KEPT = 2 * blocks.LANES + 8


class Turns(NamedTuple):
    """The steps that one rank reads: `rows` samples at `start`, at `start + stride`, and so on.

    No step reaches past `end`.
    """

    start: int
    rows: int
    stride: int
    end: int
    rank: int = 0
    ranks: int = 1
    steps: int = 1

    def positions(self, order: Order) -> Positions:
        starts = self.start + self.stride * np.arange(self.steps)
        return order.dealt(starts[self.fits(starts)], self.rows, self.rank, self.ranks)

    def fits(self, start: Any) -> Any:
        return start + self.rows * self.ranks <= self.end

    def step_of(self, other: "Turns") -> int | None:
        step, rest = divmod(other.start - self.start, self.stride)
        is_among = (other.rows, other.end, rest) == (self.rows, self.end, 0)
        return step if is_among and 0 <= step < self.steps else None


class RowReader:
    """Reads one phase's rows.

    While steps are asked for in order, each read takes more of them, and the next read starts
    early.
    """

    def __init__(self, datasets: list[Samples], order: Order, boundaries: bool) -> None:
        self._datasets, self._order, self._boundaries = datasets, order, boundaries
        self._numbers = np.array([member.number for member in order.members])
        self._fetchers: dict[int, Fetcher] = {}
        self._process = os.getpid()
        self._held: tuple[Turns, Drawn] | None = None
        self._coming: tuple[Turns, Callable[[], Drawn]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RowReader, (self._datasets, self._order, self._boundaries)

    def read(self, wanted: Turns) -> Drawn:
        """The rows of the first step in `wanted`."""
        if self._process != os.getpid():  # After a fork, the fetching threads are gone.
            self.forget()
        if not self._held or (step := self._held[0].step_of(wanted)) is None:
            try:
                self._held, step = self._next_lot(wanted), 0
            except BaseException:
                self.forget()
                raise
        return self._held[1].part(slice(step * wanted.rows, (step + 1) * wanted.rows))

    def take(self, positions: Positions) -> Drawn:
        """Read these positions, without reading ahead."""
        owners, samples = self._order.at(positions)
        parts = [
            (rows, self._datasets[owner].draw(samples[rows], self._boundaries))
            for owner, rows in grouped(owners)
        ]
        return merged(parts)._replace(datasets=self._numbers[owners])

    def _next_lot(self, wanted: Turns) -> tuple[Turns, Drawn]:
        is_foreseen = self._coming and self._coming[0][:-1] == wanted[:-1]
        turns, wait = self._coming if self._coming and is_foreseen else self._request(wanted)
        drawn, start = wait(), turns.start + turns.steps * turns.stride
        following = turns._replace(start=start, steps=min(4 * turns.steps, self._most_steps(turns)))
        self._coming = self._request(following) if turns.fits(start) else None
        return turns, drawn

    def _request(self, turns: Turns) -> tuple[Turns, Callable[[], Drawn]]:
        owners, draws = self._order.draws(turns.positions(self._order))
        waits: list[tuple[Positions, Callable[[], Drawn]]] = []
        for owner, rows in grouped(owners):
            dataset, found = self._datasets[owner], self._order.samples(owner, draws[rows])
            if not dataset.is_remote:
                waits.append((rows, partial(dataset.draw, found.samples, self._boundaries)))
                continue
            if owner not in self._fetchers:
                self._fetchers[owner] = Fetcher(dataset, self._boundaries)
            is_alone = np.full(len(found.samples), not self._takes_blocks(turns))
            if self._order.has_lanes:  # A sample of another rank's lane is fetched by itself.
                readers = self._order.readers(owners[rows], draws[rows], turns.ranks)
                is_alone |= readers != turns.rank
            firsts = np.where(is_alone, found.samples, found.firsts)
            stops = np.where(is_alone, found.samples + 1, found.stops)
            waits.append((rows, self._fetchers[owner].request(found.samples, firsts, stops)))

        def drawn() -> Drawn:
            whole = merged([(rows, wait()) for rows, wait in waits])
            return whole._replace(datasets=self._numbers[owners])

        return turns, drawn

    def _takes_blocks(self, turns: Turns) -> bool:
        lanes = min(turns.ranks, self._order.lanes) if self._order.has_lanes else 1
        is_dense = turns.rows * lanes >= _LEAST_SHARE_OF_A_BLOCK * turns.stride
        return is_dense and self._order.shuffle is not True

    def _most_steps(self, turns: Turns) -> int:
        seq_len, files = self._datasets[0].seq_len, sum(len(each.files) for each in self._datasets)
        if not any(dataset.is_remote for dataset in self._datasets):
            rows = max(_TOKENS_AT_ONCE // seq_len, _ROWS_OF_A_FILE * files)
            rows = min(rows, _MOST_TOKENS_AT_ONCE // seq_len, _MOST_ROWS_AT_ONCE)
            if self._order.has_lanes:  # Dealing out rows looks at those of all ranks.
                rows = min(rows, _MOST_ROWS_DEALT // turns.ranks)
            return max(1, rows // turns.rows)
        if self._takes_blocks(turns):
            return max(1, blocks.BLOCK_TOKENS * blocks.LANES // seq_len // turns.stride)
        return max(1, _SINGLE_SAMPLES_AHEAD // turns.rows)

    def forget(self) -> None:
        for fetcher in self._fetchers.values():
            fetcher.close()
        self._fetchers, self._process = {}, os.getpid()
        self._held = self._coming = None


class Fetcher:
    """Fetches and caches blocks of one remote dataset, on threads of one process."""

    def __init__(self, dataset: Samples, boundaries: bool) -> None:
        self._dataset, self._boundaries = dataset, boundaries
        self._blocks: OrderedDict[tuple[int, int], Future[Drawn]] = OrderedDict()
        self._kept, self._block_samples = 0, blocks.units_in_block(dataset.seq_len)
        self._threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "tokenproof-fetch")
        self.close = weakref.finalize(self, _stop, self._threads, os.getpid())

    def request(
        self, samples: Positions, firsts: Positions, stops: Positions
    ) -> Callable[[], Drawn]:
        """Start fetching the ranges with these samples. Call the result to wait for them."""
        wanted = []
        for first, rows in grouped(firsts):
            for stop, own in grouped(stops[rows]):
                wanted.append((rows[own], first, self._stretch(first, stop)))
        return lambda: merged(
            [(rows, future.result().part(samples[rows] - first)) for rows, first, future in wanted]
        )

    def _stretch(self, first: int, stop: int) -> Future[Drawn]:
        earlier = self._blocks.pop((first, stop), None)
        future = earlier or self._threads.submit(
            self._dataset.draw, np.arange(first, stop), self._boundaries
        )
        if stop > first + 1:  # A single sample is not needed again.
            self._blocks[first, stop] = future
            self._kept += 0 if earlier else stop - first
        # The limit is in samples, since an epoch's last window has many short ranges.
        while self._kept > _BLOCKS_KEPT * self._block_samples:
            (oldest_first, oldest_stop), _ = self._blocks.popitem(last=False)
            self._kept -= oldest_stop - oldest_first
        return future


def _stop(threads: ThreadPoolExecutor, process: int) -> None:
    if process == os.getpid():  # A forked child has no such threads, and their locks may be held.
        threads.shutdown(wait=False, cancel_futures=True)
