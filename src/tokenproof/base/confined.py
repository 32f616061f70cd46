"""A child process with limits on time and memory, for running an untrusted chat template."""

import gc
import os
import pickle
import resource
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from tokenproof.base.findings import Error

Request = TypeVar("Request")
Answer = TypeVar("Answer")

MOST_SECONDS = 5
_MOST_MEMORY_BYTES = 1 << 30
LIMITS = f"{MOST_SECONDS} s or 1 GB"
# These signals come from outside and not from a limit, so the child is started again.
_SIGNALS_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_TRIES = 2
_BUFFER_BYTES = 1 << 20
# When the child's timer was last set. It stays None in any other process.
_timer_set_at: float | None = None


class Stopped(Exception):
    """The child went past a limit."""


class Confined(Generic[Request, Answer]):
    """Calls `handler` in the child, which ends when this object is freed.

    After `Stopped`, the next call starts a new child.
    """

    def __init__(self, handler: Callable[[Request], Answer]) -> None:
        self._handler = handler
        self._start()

    def __call__(self, request: Request) -> Answer:
        for _ in range(_TRIES):
            if not self._end_child.alive:
                self._start()
            self._send(request)
            assert self._child.stdout
            try:
                answer: Answer = pickle.load(self._child.stdout)
            except (EOFError, pickle.UnpicklingError):
                status = self._child.wait()
                self._end_child()
                if -status in _SIGNALS_FROM_OUTSIDE:
                    continue
                raise Stopped from None
            if isinstance(answer, Exception):
                raise answer
            return answer
        cause = "The process that renders the chat template was killed, more than once."
        raise Error("worker-died", cause, hint="Check that the machine has enough memory.")

    def _start(self) -> None:
        path = list(map(str, sys.path))
        code = f"import sys; sys.path[:] = {path!r}; import {__name__} as m; m.serve()"
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=_BUFFER_BYTES,
            process_group=0,  # Ctrl-C is the parent's to handle.
        )
        self._end_child = weakref.finalize(self, _end, self._child)
        self._send(self._handler)

    def _send(self, message: object) -> None:
        assert self._child.stdin
        with suppress(BrokenPipeError):  # Reading the answer then shows that the child is gone.
            pickle.dump(message, self._child.stdin, pickle.HIGHEST_PROTOCOL)
            self._child.stdin.flush()


def allow_more_time() -> None:
    """Restart the child's timer before a step, so that the limit applies to each step alone."""
    global _timer_set_at
    if _timer_set_at is not None and (now := time.monotonic()) > _timer_set_at + 0.1:
        _timer_set_at = now
        # This timer's signal ends the process, even inside a call that never returns to Python.
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)


def serve() -> None:
    global _timer_set_at
    _timer_set_at = -1.0
    gc.set_threshold(100_000)  # At the usual 700, collecting takes a tenth of the time.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # macOS refuses this limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY_BYTES, _MOST_MEMORY_BYTES))
    with suppress(EOFError, pickle.UnpicklingError, BrokenPipeError, MemoryError):
        handler = pickle.load(sys.stdin.buffer)
        while True:
            answer = _answer(handler, pickle.load(sys.stdin.buffer))
            pickle.dump(answer, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
            sys.stdout.buffer.flush()
    os._exit(0)


def _answer(handler: Callable[[Any], Any], request: object) -> object:
    allow_more_time()
    try:
        return handler(request)
    except MemoryError:
        raise
    except Exception as error:
        return error


def _end(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    with suppress(BrokenPipeError), child:  # Leaving the block closes the pipes, and waits.
        pass
