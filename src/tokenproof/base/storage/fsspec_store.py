"""Buckets and the Hugging Face hub, through fsspec."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tokenproof.base.extras import require
from tokenproof.base.findings import Error, Where
from tokenproof.base.storage.store import Status, Transient, redacted

_VERSION_KEYS = ("ETag", "etag", "blob_id", "generation", "mtime", "LastModified", "created")
_DENIED = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "GatedRepoError")
_NOT_WORTH_RETRYING = ("ParamValidationError", "ValueError", "OfflineModeIsEnabled", "SSLError")
_OBJECTS_REMOVED_AT_ONCE = 1_000
_UPLOAD_PART_BYTES, _MOST_UPLOAD_PARTS = 32 << 20, 9_000
_HUB_REPOSITORY = re.compile(
    r"hf://(?:(?P<kind>datasets|spaces|models)/|(?!buckets/))(?P<name>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:convert/\w+|pr/\d+)|[^/]+))?(?P<path>/.*)?"
)


class FsspecStore:
    def __init__(self, scheme: str) -> None:
        self._scheme = scheme
        fsspec = require("fsspec", "s3", f"A {scheme}:// URL")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        options: dict[str, Any] = {"skip_instance_cache": True}
        if scheme == "s3":
            require("s3fs", "s3", "An s3:// URL")
            # No listings cache, since other processes write here too. `with_retries` retries.
            config = {"retries": {"total_max_attempts": 1}}
            config |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options |= {"use_listings_cache": False, "config_kwargs": config}
            options["max_concurrency"] = 1  # Else each read would ask for the size first.
        try:
            self._files = fsspec.filesystem(scheme, **options)
        except (ImportError, ValueError) as error:
            hint = "Use s3://, hf:// or https://, or install fsspec's package for this scheme."
            raise Error("unsupported-input", f"{str(error).rstrip('.')}.", hint=hint) from None
        if scheme == "s3":
            self._files.retries = 1

    def status(self, url: str) -> Status | None:
        with self._translating(url):
            return _status_of(self._files.info(url))

    def listing(self, url: str, pattern: bool, deep: bool) -> dict[str, Status | None]:
        with self._translating(url):
            if pattern:
                found = self._files.glob(url, detail=True).values()
            elif deep:
                found = self._files.find(url, detail=True).values()
            else:
                found = self._files.ls(url, detail=True)
        # Web consoles create an empty object with the folder's name, which is no file of ours.
        named = (entry for entry in found if not entry["name"].endswith("/"))
        # Some file systems start their names with a slash, whether or not the URL has one.
        root = url[: len(url) - len(url.partition(":")[2].lstrip("/"))]
        return {root + entry["name"].lstrip("/"): _status_of(entry) for entry in named}

    def read(self, url: str, start: int, stop: int | None) -> bytes:
        with self._translating(url):
            if stop is None and self._scheme == "s3":  # An empty object has no range.
                return bytes(self._files.cat_file(url))
            if self._scheme == "hf":  # Else it would read megabytes ahead, and drop them.
                return bytes(self._files.cat_file(url, start=start, end=stop, cache_type="none"))
            return bytes(self._files.cat_file(url, start=start, end=stop))

    def read_with_version(self, url: str, start: int, stop: int) -> tuple[bytes, int]:
        if self._scheme != "s3":
            data, status = self.read(url, start, stop), self.status(url)
            return data, status.st_mtime_ns if status else 0
        # The answer names the version, which saves a request. `cat_file` would drop it.
        from fsspec.asyn import sync

        _, _, bucket, key = url.split("/", 3)
        with self._translating(url):
            span = f"bytes={start}-{stop - 1}"
            reply = self._files.call_s3("get_object", Bucket=bucket, Key=key, Range=span)
            return bytes(sync(self._files.loop, _body_of, reply)), _version_of(reply)

    def write(self, url: str, content: bytes | Path) -> None:
        with self._translating(url):
            if isinstance(content, bytes):
                self._files.pipe_file(url, content)
            else:
                part = max(_UPLOAD_PART_BYTES, content.stat().st_size // _MOST_UPLOAD_PARTS)
                self._files.put_file(str(content), url, chunksize=part, max_concurrency=4)

    def copy(self, source: str, target: str) -> None:
        with self._translating(target):
            # S3 copies a large object in parts, of which it allows 10,000.
            part = max(_UPLOAD_PART_BYTES, self._files.size(source) // _MOST_UPLOAD_PARTS)
            is_large = self._scheme == "s3" and part > _UPLOAD_PART_BYTES
            self._files.cp_file(source, target, **({"block": part} if is_large else {}))

    def remove(self, urls: list[str]) -> None:
        for start in range(0, len(urls), _OBJECTS_REMOVED_AT_ONCE):
            batch = urls[start : start + _OBJECTS_REMOVED_AT_ONCE]
            with self._translating(batch[0]):
                left = self._remove_from_s3(batch) if self._scheme == "s3" else batch
            for url in left:
                with suppress(FileNotFoundError), self._translating(url):
                    self._files.rm_file(url)

    def pinned(self, url: str) -> str:
        if self._scheme != "hf":
            return url
        from huggingface_hub import HfApi

        found = _HUB_REPOSITORY.fullmatch(url)
        if not found or re.fullmatch("[0-9a-f]{40}", found["revision"] or ""):
            return url
        kind = (found["kind"] or "models").removesuffix("s")
        revision = found["revision"] and unquote(found["revision"])
        with self._translating(url):
            commit = HfApi().repo_info(found["name"], repo_type=kind, revision=revision).sha
        return f"{url[: found.end('name')]}@{commit}{found['path'] or ''}"

    def _remove_from_s3(self, urls: list[str]) -> list[str]:
        """Returns the URLs that were not deleted. s3fs would hide those failures."""
        by_key = {url.split("/", 3)[3]: url for url in urls}
        objects = {"Objects": [{"Key": key} for key in by_key], "Quiet": True}
        reply = self._files.call_s3("delete_objects", Bucket=urls[0].split("/")[2], Delete=objects)
        return [by_key[failure["Key"]] for failure in reply.get("Errors", [])]

    @contextmanager
    def _translating(self, url: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, MemoryError):
            raise
        except Exception as error:  # Each client library has error types of its own.
            raise _translated(url, error) from None


def _translated(url: str, error: Exception) -> Exception:
    kind, response = type(error).__name__, getattr(error.__cause__ or error, "response", None)
    if isinstance(response, dict):
        metadata = response.get("ResponseMetadata", {})
        code, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders", {})
        kind = str(response.get("Error", {}).get("Code") or kind)[:40]
    else:
        code, headers = getattr(response, "status_code", None), getattr(response, "headers", {})
    if isinstance(error, PermissionError) or code in (401, 403) or kind in _DENIED:
        return PermissionError(kind)
    if code == 404:
        return FileNotFoundError()
    is_final = code is not None and 400 <= code < 500 and code not in (408, 429)
    if (is_final and kind != "RequestTimeout") or kind in _NOT_WORTH_RETRYING:
        hint = "Check the URL, the endpoint and the region."
        return Error("storage-error", f"The request failed ({kind}).", Where(redacted(url)), hint)
    return Transient(kind, headers.get("retry-after"))


def _status_of(entry: dict[str, Any]) -> Status | None:
    if entry["type"] == "directory":
        return None
    return Status(entry["size"], _version_of(entry))


def _version_of(entry: dict[str, Any]) -> int:
    version = next((entry[key] for key in _VERSION_KEYS if entry.get(key)), "")
    if isinstance(version, datetime):  # Other answers may give the same time as a number.
        version = version.timestamp()
    return zlib.crc32(str(version).strip('"').encode())


async def _body_of(reply: dict[str, Any]) -> Any:
    async with reply["Body"]:
        return await reply["Body"].read()
