"""Progress: one line that rewrites itself on a terminal, or a line now and then in a log."""

import time
from contextlib import suppress
from typing import Self, TextIO

from tokenproof.base.progress import Progress
from tokenproof.base.wording import count

_BAR_WIDTH = 24


class ProgressLine:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._is_terminal = stream.isatty()
        self._interval = 0.1 if self._is_terminal else 10.0
        self._started = time.monotonic()
        self._next = self._started + (0 if self._is_terminal else 1)
        self._first: tuple[float, float] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_terminal:
            self._stream.write("\r\x1b[K")
            self._stream.flush()

    def __call__(self, progress: Progress) -> None:
        now = time.monotonic()
        # Start-up says nothing about the pace, so that is measured from the first result on.
        self._first = self._first or (now, progress.fraction or 0)
        if now < self._next:
            return
        self._next, elapsed = now + self._interval, now - self._started
        line = f"{count(progress.documents, progress.unit)} in {_duration(elapsed)}"
        if fraction := progress.fraction:
            bar = "#" * round(fraction * _BAR_WIDTH)
            line = f"[{bar:<{_BAR_WIDTH}}] {fraction:4.0%}  {line}"
            if (gained := fraction - self._first[1]) > 0:
                line += (
                    f", {_duration((now - self._first[0]) * max(0, 1 - fraction) / gained)} left"
                )
        with suppress(OSError):  # A full disk for the log is no reason to stop the job.
            self._stream.write(f"\r{line}\x1b[K" if self._is_terminal else f"{line}\n")
            self._stream.flush()


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
    )
