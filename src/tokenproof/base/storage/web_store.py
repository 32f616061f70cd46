"""Files on the web.

fsspec's client is not used here: it returns the whole file when a server ignores the range that
was asked for, and it reports a refusal or an outage as a missing file.
"""

import base64
import re
import ssl
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from tokenproof.base.findings import Error, Where
from tokenproof.base.storage.store import Status, Transient, redacted

UNKNOWN_SIZE = -1
_TIMEOUT_SECONDS = 15
_SKIPPED_AT_ONCE = 1 << 20


class WebStore:
    def __init__(self) -> None:
        # For servers without ranges: each thread's open response, with its URL and position.
        # Also the version in each thread's latest response.
        self._stream = threading.local()

    def status(self, url: str) -> Status:
        """Uses a GET of one byte: signed URLs refuse HEAD, and a GET shows whether ranges work."""
        with _translating(url), _get(url, "0-0") as answer:
            headers, has_ranges = answer.headers, answer.status in (206, 416)
        size = headers.get("Content-Range" if has_ranges else "Content-Length", "")
        size = size.rpartition("/")[2]
        version = _version_of(answer)
        if not size.isdecimal():
            return Status(UNKNOWN_SIZE, version, is_sequential=True)
        return Status(int(size), version, is_sequential=not has_ranges)

    def pinned(self, url: str) -> str:
        return url

    def listing(self, url: str, pattern: bool, deep: bool) -> dict[str, Status | None]:
        """The web has no listings."""
        return {}

    def read(self, url: str, start: int, stop: int | None) -> bytes:
        """A server may send less than the range that was asked for, so ask until it is whole."""
        data, size = self._read_some(url, start, stop)
        parts, end = [data], min(stop or size, size)
        while (start := start + len(parts[-1])) < end:
            parts.append(self._read_some(url, start, stop)[0])
            if not parts[-1]:
                break
        return b"".join(parts)

    def read_with_version(self, url: str, start: int, stop: int) -> tuple[bytes, int]:
        return self.read(url, start, stop), self._stream.version

    def _read_some(self, url: str, start: int, stop: int | None) -> tuple[bytes, int]:
        """One request.

        Returns the bytes, and the file's size if the server answered with a range.
        """
        url_before, answer, position = vars(self._stream).pop("open", (None, None, 0))
        with _translating(url):
            if url_before != url or position > start:
                if answer:
                    answer.close()
                answer, position = _get(url, f"{start}-{stop - 1}" if stop else None), 0
            self._stream.version = _version_of(answer)
            if answer.status in (206, 416) or stop is None:
                with answer:
                    if answer.status == 206:
                        return _range_of(answer, start, stop)
                    return b"" if answer.status == 416 else answer.read(), 0
            while position < start and (
                passed := answer.read(min(start - position, _SKIPPED_AT_ONCE))
            ):
                position += len(passed)
            data: bytes = answer.read(stop - start)
            if len(data) < stop - start and answer.length:
                raise Transient("the answer was cut short")
        if answer.isclosed():
            answer.close()
        else:
            self._stream.open = url, answer, position + len(data)
        return data, 0

    def write(self, url: str, content: bytes | Path) -> None:
        raise PermissionError("the web is read-only")

    def copy(self, source: str, target: str) -> None:
        raise PermissionError("the web is read-only")

    def remove(self, urls: list[str]) -> None:
        raise PermissionError("the web is read-only")


def _version_of(answer: HTTPResponse) -> int:
    headers = answer.headers
    return zlib.crc32((headers.get("ETag") or headers.get("Last-Modified", "")).encode())


def _range_of(answer: HTTPResponse, start: int, stop: int | None) -> tuple[bytes, int]:
    given = re.fullmatch(
        r"bytes (\d+)-(\d+)/(\d+|\*)", answer.headers.get("Content-Range", "").strip()
    )
    if not given or int(given[1]) != start:
        raise Transient("the answer is of another range")
    if len(data := answer.read()) != int(given[2]) + 1 - start:
        raise Transient("the answer was cut short")
    size = int(given[3]) if given[3] != "*" else stop or 0
    return data[: stop - start if stop else None], size


def _get(url: str, span: str | None) -> HTTPResponse:
    parts = urlsplit(url)
    plain = parts._replace(
        netloc=parts.netloc.rpartition("@")[2], path=quote(parts.path, "/%:@+=,~")
    )
    headers = {"User-Agent": "tokenproof"} | ({"Range": f"bytes={span}"} if span else {})
    request = Request(plain.geturl(), headers=headers)
    if parts.username:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
        request.add_unredirected_header(
            "Authorization", f"Basic {base64.b64encode(login).decode()}"
        )
    try:
        answer: HTTPResponse = urlopen(request, timeout=_TIMEOUT_SECONDS)
    except HTTPError as error:
        if error.code != 416:  # A range past the end, as any is in an empty file.
            raise
        return error  # type: ignore[return-value]
    return answer


@contextmanager
def _translating(url: str) -> Iterator[None]:
    where = Where(redacted(url))
    try:
        yield
    except HTTPError as error:
        error.close()
        if error.code in (404, 410):
            raise FileNotFoundError from None
        if error.code in (401, 403):
            raise PermissionError(f"HTTP {error.code}") from None
        if error.code >= 500 or error.code in (408, 429):
            raise Transient(f"HTTP {error.code}", error.headers.get("Retry-After")) from None
        raise Error(
            "storage-error", f"The server said {error.code}.", where, "Check the URL."
        ) from None
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error) if type(error).__name__ == "URLError" else error
        if isinstance(cause, ssl.SSLCertVerificationError):
            hint = "For a private authority, name its certificate in SSL_CERT_FILE."
            message = f"The server's certificate is not trusted ({cause.verify_message})."
            raise Error("storage-error", message, where, hint) from None
        if isinstance(cause, ValueError | str) or type(cause).__name__ == "InvalidURL":
            raise Error("storage-error", "This is not a valid URL.", where, "Check it.") from None
        raise Transient(type(cause).__name__) from None
