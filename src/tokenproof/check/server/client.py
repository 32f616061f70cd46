"""JSON over HTTP, to the one address that the user gave: no proxy, and no redirect."""

import os
import time
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec

from tokenproof.base.arguments import bad_argument
from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.base.storage.store import redacted
from tokenproof.base.wording import quoted

Answer = TypeVar("Answer")

PATIENCE_SECONDS = 300
BUSY_SECONDS = 30
_MOST_ANSWER_BYTES = 64_000_000
_SHORTEST_SECRET = 6
_KEY_HINT = Hint("Put the key in a variable, and pass its name as {--api-key-env}.")
_BUSY = (429, 502, 503, 504)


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
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            self._host = ""
        if not self._host or parts.scheme not in ("http", "https") or not url.isascii():
            raise bad_argument("This is no URL of a server.", "Write it as http://127.0.0.1:8080.")
        if parts.username is not None or parts.query:
            raise bad_argument("The URL may not hold a login or a query.", _KEY_HINT)
        self._connect = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        # What comes before `/v1`, as behind a gateway.
        self._root = path.removesuffix("/v1")
        self._key = _key_in(api_key_env)

    @property
    def is_local(self) -> bool:
        return self._host in ("localhost", "127.0.0.1", "::1")

    def __call__(self, path: str, kind: type[Answer], body: object = None) -> Answer:
        """A POST if there is a body. Raises Refused or Error."""
        deadline, pause = time.monotonic() + BUSY_SECONDS, 0.2
        status, content = self._exchange(path, body)
        while status in _BUSY and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(2 * pause, 5)
            status, content = self._exchange(path, body)
        if status != 200:
            raise self._failure(path, status, content)
        try:
            return msgspec.json.decode(content, type=kind)
        except (ValueError, RecursionError) as error:
            raise self.nonsense(f"Its answer to {path} cannot be read ({error})") from None

    def nonsense(self, cause: str) -> Error:
        hint = "Check that this is the address of an OpenAI-compatible API, without /v1 or with it."
        return Error("server-unreadable", f"{cause}.", self.where, hint)

    def _exchange(self, path: str, body: object) -> tuple[int, bytes]:
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        deadline = time.monotonic() + PATIENCE_SECONDS
        connection = self._connect(self._host, self._port, timeout=PATIENCE_SECONDS)
        try:
            connection.request(method, self._root + path, data, headers)
            with connection.getresponse() as response:
                content = bytearray()
                while piece := response.read1():
                    content += piece
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    if len(content) > _MOST_ANSWER_BYTES:
                        raise self.nonsense(f"Its answer to {path} is larger than 64 MB")
        except TimeoutError:
            cause = f"The server took more than {PATIENCE_SECONDS} s to answer {path}."
            raise Error("server-busy", cause, self.where, "Try again when it is idle.") from None
        except (OSError, HTTPException) as error:
            reason = getattr(error, "strerror", None) or type(error).__name__
            cause = f"The server gave no answer to {path} ({reason})."
            hint = "Check that it is running, and its address and port."
            raise Error("server-unreachable", cause, self.where, hint) from None
        finally:
            connection.close()
        return response.status, self._without_key(bytes(content))

    def _without_key(self, content: bytes) -> bytes:
        """A server may quote the key in an error. A very short one could be any word."""
        if len(self._key) < _SHORTEST_SECRET:
            return content
        spelt = msgspec.json.encode(self._key)[1:-1]
        for spelling in (self._key.encode(), spelt, spelt.replace(b"/", b"\\/")):
            content = content.replace(spelling, b"***")
        return content

    def _failure(self, path: str, status: int, content: bytes) -> Exception:
        reason = quoted(content.decode(errors="replace"), 200)
        if status in (401, 403):
            cause = f"The server does not let this request in (status {status})."
            return Error("server-denied", cause, self.where, _KEY_HINT)
        if status in _BUSY:
            cause = f"The server has been busy for {BUSY_SECONDS} s (status {status}): {reason}."
            return Error("server-busy", cause, self.where, "Try again when it is ready.")
        if 300 <= status < 400:
            cause = f"The server redirects {path} (status {status}), and no redirect is followed."
            return Error("server-unreadable", cause, self.where, "Pass the URL that it leads to.")
        return RequestRefused(
            f"status {status} for {path}, {reason}", status < 500 or status == 501
        )


def _key_in(variable: str | None) -> str:
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        # The name is not shown: it may be the key itself, passed by mistake.
        cause = Hint("The variable that {--api-key-env} names holds no key.")
        raise bad_argument(cause, "Set it, and pass its name and not its value.")
    return key
