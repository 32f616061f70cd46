"""A thread that runs calls in order, while the caller continues."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

# Each waiting call may hold a few megabytes.
_MOST_WAITING = 24


class Background:
    """After a call has failed, later calls are skipped, and `submit` or `wait` raises its error."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._waiting: deque[Future[None]] = deque()
        self._failure: Exception | None = None

    def submit(self, call: Callable[..., object], *arguments: Any) -> None:
        self._waiting.append(self._thread.submit(self._do, call, arguments))
        self._wait_until(_MOST_WAITING)

    def wait(self) -> None:
        self._wait_until(0)

    def close(self) -> None:
        """Finish the queued calls, without raising their errors."""
        self._thread.shutdown()

    def _wait_until(self, most_waiting: int) -> None:
        while len(self._waiting) > most_waiting:
            self._waiting.popleft().result()
        if self._failure:
            raise self._failure

    def _do(self, call: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        if self._failure is None:
            try:
                call(*arguments)
            except Exception as failure:
                self._failure = failure
