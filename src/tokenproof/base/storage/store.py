"""What a remote store can do, and how its failures are retried and worded."""

import random
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from tokenproof.base.findings import Error, Where

Result = TypeVar("Result")

# Long enough for a server to restart, and short enough for an error within a minute.
PATIENCE_SECONDS = 35.0
_LONGEST_PAUSE_SECONDS = 2.0
_LEAST_UPLOAD_ATTEMPTS = 3
# The longest total wait that a server may ask for with Retry-After.
_MOST_ASKED_SECONDS = 600
_LOGIN = re.compile(r"(?<=://)[^/\s]*:[^\s]*@(?=[^@\s]*(\s|$))|(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(?i)(https?://[^\s?#]*)[?#]\S*")
_KEY_HINTS = {
    "s3": "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, and their rights. "
    "For a public bucket, set FSSPEC_S3_ANON=true.",
    "hf": "Check the name. For a gated or private one, log in with `hf auth login`.",
}


class Status(NamedTuple):
    """Like `os.stat_result`. `st_mtime_ns` is no time, but a checksum of the file's version."""

    st_size: int
    st_mtime_ns: int
    st_ino: int = 0
    is_sequential: bool = False


class Transient(Exception):
    """A request failed, and may succeed later. The message holds no credential."""

    def __init__(self, cause: str, retry_after: str | None = None) -> None:
        super().__init__(cause)
        self.asked_seconds = _seconds_until(retry_after)


class Store(Protocol):
    """A missing file is FileNotFoundError, and a refusal PermissionError."""

    def status(self, url: str) -> Status | None:
        """None for a folder."""

    def listing(self, url: str, pattern: bool, deep: bool) -> dict[str, Status | None]:
        """The entries of a folder, all files below it, or whatever matches a pattern."""

    def pinned(self, url: str) -> str:
        """The URL with the commit that it stands for now, if the store has commits."""

    def read(self, url: str, start: int, stop: int | None) -> bytes: ...

    def read_with_version(self, url: str, start: int, stop: int) -> tuple[bytes, int]:
        """Also gives the version of the file that the bytes are from, as `Status` has it."""

    def write(self, url: str, content: bytes | Path) -> None:
        """The object appears whole or not at all."""

    def copy(self, source: str, target: str) -> None:
        """Copy within the store. The target appears whole or not at all."""

    def remove(self, urls: list[str]) -> None: ...


def redacted(text: str) -> str:
    """Without the login and the query of each URL in it, either of which may be a secret."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))


def is_storage_error(error: object) -> bool:
    """Whether a remote store failed. If so, further requests would only time out."""
    return isinstance(error, Error) and error.finding.code.startswith("storage-")


def with_retries(
    url: str, request: Callable[[], Result], patience: float | None = None, is_upload: bool = False
) -> Result:
    """Retry a request for `patience` seconds. Libraries' messages are hidden: some hold secrets."""
    least_attempts = _LEAST_UPLOAD_ATTEMPTS if is_upload else 1
    patience = PATIENCE_SECONDS if patience is None else patience
    where, started = Where(redacted(url)), time.monotonic()
    attempt, pause, asked = 0, 0.1, 0.0
    while True:
        attempt += 1
        try:
            return request()
        except FileNotFoundError:
            raise FileNotFoundError(2, "No such file", where.file) from None
        except PermissionError as refusal:
            hint = _KEY_HINTS.get(url.partition(":")[0], "Check the login or signature in the URL.")
            raise Error("storage-denied", f"Access was refused ({refusal}).", where, hint) from None
        except Transient as failure:
            # An upload may take long, so its time for retries starts at the first failure.
            if is_upload and attempt == 1:
                started = time.monotonic()
            waited, wait = time.monotonic() - started, failure.asked_seconds
            asked += wait
            is_overdue = waited - asked + wait + pause > patience
            if asked > _MOST_ASKED_SECONDS or (is_overdue and attempt >= least_attempts):
                cause = f"{failure}; it asks to wait {wait:.0f} s" if wait else failure
                raise Error(
                    "storage-unreachable",
                    f"The store gave no proper answer in {waited:.0f} s of trying ({cause}).",
                    where,
                    "Check the address and the connection, then run the same command again: "
                    "finished work is kept.",
                ) from None
        time.sleep(wait or pause * random.uniform(0.5, 1))
        pause = pause if wait else min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _seconds_until(retry_after: str | None) -> float:
    """The Retry-After header is a number of seconds, or a date."""
    from email.utils import parsedate_to_datetime

    try:
        if retry_after is None or retry_after.strip().isdecimal():
            return float(retry_after or 0)
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    except ValueError:
        return 0.0
