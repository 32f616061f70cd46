"""Worker processes on this machine.

`multiprocessing` would run the caller's script again in each worker, and its workers outlive a
parent that is killed. These are forked when that is safe, which shares a loaded tokenizer, and
are fresh interpreters otherwise.
"""

import fcntl
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

from tokenproof.base.arguments import require_integer
from tokenproof.base.findings import Error
from tokenproof.base.hints import Hint
from tokenproof.base.memory import release_freed_memory
from tokenproof.jobs.workers.tuning import ONE_THREAD_EACH
from tokenproof.jobs.workers.worker import receive, send, serve

Task = TypeVar("Task")
Result = TypeVar("Result")

_TASKS_AHEAD_PER_WORKER = 3
_PIPE_BYTES = 1 << 20
WORKER_DIED_HINT = Hint(
    "Run the same command again, with fewer {--workers} if memory is short. Finished work is kept."
)


def worker_count(requested: int | None) -> int:
    if requested is not None:
        return require_integer("--workers", requested, 1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # A container may see all of the machine's cores and be allowed the time of only a few.
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limits:
        quota, period = map(int, limits.read().split())
        cores = min(cores or 1, -(-quota // period))
    return cores or 1


def can_fork() -> bool:
    """Forking is safe only with a single thread, counting those of native libraries."""
    if sys.platform != "linux" or threading.active_count() > 1:
        return False
    if 1 < _thread_count() <= (os.cpu_count() or 1):
        _stop_blas_threads()
    for _ in range(10):  # A thread that has just ended stays listed for a moment.
        if _thread_count() == 1:
            return True
        time.sleep(0.001)
    return False


def _thread_count() -> int:
    try:
        return len(os.listdir("/proc/self/task"))
    except OSError:
        return 0


def _stop_blas_threads() -> None:
    """Stop the threads that NumPy's OpenBLAS started, by forking once: it ends them at a fork."""
    with suppress(OSError), warnings.catch_warnings(action="ignore"):
        if (child := os.fork()) == 0:
            os._exit(0)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


class Pool(Generic[Task, Result]):
    """Applies `handler` to tasks. With one worker that happens in this process."""

    def __init__(self, handler: Callable[[Task], Result], workers: int) -> None:
        self._handler = handler
        self._size = workers
        self._workers: list[_Worker] = []
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        self._threads = ThreadPoolExecutor(workers)

    def __enter__(self) -> Self:
        fork = self._size > 1 and can_fork()
        if fork:
            release_freed_memory()
        try:
            for _ in range(self._size if self._size > 1 else 0):
                self._workers.append(_Worker(self._handler, fork))
                self._idle.put(self._workers[-1])
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def map(self, tasks: Iterable[Task]) -> Iterator[Result]:
        """Results in the order of the tasks, of which only a few are taken ahead."""
        if not self._workers:
            yield from map(self._handler, tasks)
            return
        pending: deque[Future[Result]] = deque()
        for task in tasks:
            pending.append(self._threads.submit(self._run, task))
            while pending and (
                pending[0].done() or len(pending) >= _TASKS_AHEAD_PER_WORKER * self._size
            ):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _run(self, task: Task) -> Result:
        worker = self._idle.get()
        try:
            result: Result = worker.run(task)
            return result
        finally:
            self._idle.put(worker)


class _Worker:
    def __init__(self, handler: Callable[[Any], Any], fork: bool) -> None:
        their_tasks, tasks = os.pipe()
        results, their_results = os.pipe()
        their_lifeline, self._lifeline = os.pipe()
        theirs = (their_tasks, their_results, their_lifeline)
        with suppress(OSError, AttributeError):
            fcntl.fcntl(tasks, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._tasks, self._results = open(tasks, "wb"), open(results, "rb")  # noqa: SIM115
        self._unsent_handler = None if fork else handler
        try:
            self._pid = _fork(handler, theirs) if fork else _spawn(theirs)
        finally:
            for descriptor in theirs:
                os.close(descriptor)

    def run(self, task: object) -> Any:
        try:
            if self._unsent_handler:
                send(self._tasks, self._unsent_handler)
                self._unsent_handler = None
            send(self._tasks, task)
            result, error = receive(self._results)
        except (EOFError, BrokenPipeError):
            raise Error(
                "worker-died",
                "A worker process died; the system may have killed it for lack of memory.",
                hint=WORKER_DIED_HINT,
            ) from None
        if error:
            raise error
        return result

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)

    def close(self) -> None:
        with suppress(ChildProcessError):
            os.waitpid(self._pid, 0)
        with suppress(BrokenPipeError):
            self._tasks.close()
        self._results.close()
        os.close(self._lifeline)


def _fork(handler: Callable[[Any], Any], pipes: tuple[int, int, int]) -> int:
    if pid := os.fork():
        return pid
    try:
        # Inherited files would keep the folder locked and other workers alive after the parent.
        # They are pointed at /dev/null, not closed, as inherited objects still own their numbers.
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if descriptor not in (*pipes, null, 2):
                with suppress(OSError):  # Its number is above a limit that was lowered since.
                    os.dup2(null, descriptor)
        serve(*pipes, handler)
    finally:
        os._exit(1)


def _spawn(pipes: tuple[int, int, int]) -> int:
    """Start a fresh interpreter. posix_spawn returns a plain process id, as `_fork` does."""
    code = (
        f"import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
        f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!r}; "
        f"from tokenproof.jobs.workers.worker import serve; serve{pipes}"
    )
    for descriptor in pipes:
        os.set_inheritable(descriptor, True)
    quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in (0, 1)]
    command = [sys.executable, "-P", "-c", code]
    return os.posix_spawn(sys.executable, command, os.environ | ONE_THREAD_EACH, file_actions=quiet)
