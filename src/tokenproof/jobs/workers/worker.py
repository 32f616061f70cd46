"""The loop of a worker process, and the messages that it exchanges with its parent."""

import os
import pickle
import signal
import struct
import sys
import threading
import traceback
from collections.abc import Callable
from typing import IO, Any, NoReturn

from tokenproof.jobs.workers.tuning import tune_process

_LENGTH = struct.Struct("<Q")


def send(pipe: IO[bytes], message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    pipe.write(_LENGTH.pack(len(data)))
    pipe.write(data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    """The pipes join a parent and its own child, so these pickles are never users' data."""
    header = pipe.read(_LENGTH.size)
    if len(header) == _LENGTH.size:
        [length] = _LENGTH.unpack(header)
        if len(data := pipe.read(length)) == length:
            return pickle.loads(data)
    raise EOFError


def serve(
    tasks: int, results: int, lifeline: int, handler: Callable[[Any], Any] | None = None
) -> NoReturn:
    """Answer tasks until the parent goes. A worker that was not forked is first sent `handler`."""
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
        tune_process()
        threading.Thread(target=_die_with_parent, args=(lifeline,), daemon=True).start()
        with open(tasks, "rb") as inbox, open(results, "wb") as outbox:
            handler = handler or receive(inbox)
            while True:
                send(outbox, answer(handler, receive(inbox)))
    except (EOFError, BrokenPipeError):
        pass
    except Exception:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(1)


def answer(handler: Callable[[Any], Any], task: object) -> tuple[Any, Exception | None]:
    try:
        return handler(task), None
    except Exception as error:
        error.add_note("In a worker:\n" + "".join(traceback.format_tb(error.__traceback__)))
        return None, error


def _die_with_parent(lifeline: int) -> None:
    """Only the parent holds the pipe's other end, so even `kill -9` ends this read."""
    os.read(lifeline, 1)
    os._exit(1)
