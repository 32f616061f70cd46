"""JSON over HTTP, to the one address that the user gave: no proxy, and no redirect."""

import os
import re
import socket
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from tokenproof.base.arguments import bad_argument
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.base.storage.store import Transient, redacted
from tokenproof.base.wording import quoted

Answer = TypeVar("Answer")

# For one request, from connecting to its last byte. Also the longest wait that a server may ask.
PATIENCE_SECONDS = 300
BUSY_SECONDS = 30
_MOST_ANSWER_BYTES = 64_000_000
_SHORTEST_SECRET = 6
_KEY_HINT = Hint("Put the key in a variable, and pass its name as {--api-key-env}.")
_BUSY = (429, 502, 503, 504)
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


class RequestRefused(Exception):
    """The server does not take this request. The text has its own reason."""

    def __init__(self, reason: str, lacks_feature: bool = False) -> None:
        super().__init__(reason)
        # False if it tried, and failed.
        self.lacks_feature = lacks_feature


class Client:
    def __init__(self, url: str, api_key_env: str | None) -> None:
        self.where = Where(redacted(url))
        try:
            parts = urlsplit(url if "://" in url else f"//{url}")
            self._host, self.port = parts.hostname or "", parts.port
        except ValueError:
            self._host = ""
        if not self._host or parts.scheme not in ("http", "https", "") or not url.isascii():
            raise bad_argument("This is no URL of a server.", "Write it as http://127.0.0.1:8080.")
        if parts.username is not None or parts.query:
            raise bad_argument("The URL may not hold a login or a query.", _KEY_HINT)
        # Nothing leaves this machine in the clear unless http:// was typed.
        self._is_plain = parts.scheme == "http" or (not parts.scheme and self.is_local)
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        # What comes before `/v1`, as behind a gateway.
        self._root = path.removesuffix("/v1")
        self._key = _key_in(api_key_env)

    @property
    def is_local(self) -> bool:
        return self._host in _THIS_MACHINE

    def __call__(self, path: str, kind: type[Answer], body: object = None) -> Answer:
        """A POST if there is a body. Raises RequestRefused or Error."""
        with self._response(path, body) as response:
            content = self._content(path, response)
        return self._decoded(path, content, kind)

    def stream(self, path: str, kind: type[Answer], body: object) -> Generator[Answer, None, None]:
        """Server-sent events. Closing the generator hangs up, which ends the server's work."""
        with self._response(path, body) as response:
            while line := response.readline(_MOST_ANSWER_BYTES):
                name, _, data = line.partition(b":")
                if name == b"data" and data.strip() != b"[DONE]":
                    yield self._decoded(path, data, kind)

    def nonsense(self, cause: str) -> Error:
        hint = "Check that this is the address of an OpenAI-compatible API, without /v1 or with it."
        return Error("server-unreadable", f"{self.without_key(cause)}.", self.where, hint)

    def without_key(self, value: Any) -> Any:
        """For whatever is shown: a server may quote the key. A very short one could be any word."""
        if len(self._key) < _SHORTEST_SECRET:
            return value
        if isinstance(value, Finding):
            sides = ("message", "expected", "actual", "hint")
            changes = {name: self.without_key(getattr(value, name)) for name in sides}
            return msgspec.structs.replace(value, **changes)
        pattern = "".join(map(_any_spelling, self._key))
        if isinstance(value, dict):
            value = value.get("text") if re.search(pattern, str(value)) else value
        if isinstance(value, str) and re.search(pattern, value):
            return re.sub(pattern, "***", value)
        return value

    @contextmanager
    def _response(self, path: str, body: object) -> Iterator[HTTPResponse]:
        """One with the status 200. While the server is busy, it is asked again."""
        deadline, pause, asked_in_all = time.monotonic() + BUSY_SECONDS, 0.2, 0.0
        while True:
            with self._exchange(path, body) as response:
                if response.status == 200:
                    yield response
                    return
                failure = self._failure(path, response.status, self._content(path, response))
            asked = Transient("busy", response.getheader("Retry-After")).asked_seconds
            asked_in_all += asked
            is_hopeless = (
                asked_in_all > PATIENCE_SECONDS or time.monotonic() > deadline + asked_in_all
            )
            if response.status not in _BUSY or is_hopeless:
                raise failure
            time.sleep(max(asked, pause))
            pause = min(2 * pause, 5)

    @contextmanager
    def _exchange(self, path: str, body: object) -> Iterator[HTTPResponse]:
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        connect = HTTPConnection if self._is_plain else HTTPSConnection
        connection = connect(self._host, self.port, timeout=PATIENCE_SECONDS)
        try:
            with ExitStack() as stack:
                stack.callback(connection.close)
                connection.connect()
                stack.enter_context(_time_limit(connection.sock))
                connection.request(method, self._root + path, data, headers)
                yield stack.enter_context(connection.getresponse())
        except TimeoutError:
            cause = f"The server took more than {PATIENCE_SECONDS} s to answer {path}."
            raise Error("server-busy", cause, self.where, "Try again when it is idle.") from None
        except (OSError, HTTPException) as error:
            reason = getattr(error, "strerror", None) or type(error).__name__
            cause = f"The server gave no answer to {path} ({reason})."
            hint = "Check that it is running, and its address and port."
            if not self._is_plain:
                hint += " If it has no HTTPS, begin the URL with http://."
            raise Error("server-unreachable", cause, self.where, hint) from None

    def _content(self, path: str, response: HTTPResponse) -> bytes:
        content = bytearray()
        while piece := response.read1(1 << 20):
            content += piece
            if len(content) > _MOST_ANSWER_BYTES:
                raise self.nonsense(f"Its answer to {path} is larger than 64 MB")
        return bytes(content)

    def _decoded(self, path: str, content: bytes, kind: type[Answer]) -> Answer:
        try:
            return msgspec.json.decode(content, type=kind)
        except (ValueError, RecursionError) as error:
            raise self.nonsense(f"Its answer to {path} cannot be read ({error})") from None

    def _failure(self, path: str, status: int, content: bytes) -> Exception:
        reason = quoted(self.without_key(content[:100_000].decode(errors="replace")), 200)
        if status in (401, 403):
            cause = f"The server does not let this request in (status {status})."
            return Error("server-denied", cause, self.where, _KEY_HINT)
        if status in _BUSY:
            cause = f"The server stays busy (status {status}): {reason}."
            return Error("server-busy", cause, self.where, "Try again when it is ready.")
        if 300 <= status < 400:
            cause = f"The server redirects {path} (status {status}), and no redirect is followed."
            return Error("server-unreadable", cause, self.where, "Pass the URL that it leads to.")
        lacks_feature = status < 500 or status == 501
        return RequestRefused(f"status {status} for {path}, {reason}", lacks_feature)


@contextmanager
def _time_limit(connected: socket.socket) -> Iterator[None]:
    """A socket's own timeout starts again with each byte, so a slow drip would never end."""
    has_expired = threading.Event()

    def hang_up() -> None:
        has_expired.set()
        with suppress(OSError):
            connected.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(PATIENCE_SECONDS, hang_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if has_expired.is_set():
            raise TimeoutError


def _any_spelling(character: str) -> str:
    """A pattern for a character as it is, or as JSON, a URL or HTML escapes it."""
    if character.isalnum():
        return character
    code = ord(character)
    return rf"(?i:\\*{re.escape(character)}|\\+u00{code:02x}|%{code:02x}|&#?\w+;)"


def _key_in(variable: str | None) -> str:
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        # The name is not shown: it may be the key itself, passed by mistake.
        cause = Hint("The variable that {--api-key-env} names holds no key.")
        raise bad_argument(cause, "Set it, and pass its name and not its value.")
    return key
