"""Files of a Hugging Face repository, from the local cache when it has them."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from tokenproof.base.files import StrPath
from tokenproof.base.findings import Error

_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*(?:@[\w./-]+)?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_hub_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not name.endswith((".json", ".txt", ".pth"))


def find_file(name: StrPath, filename: str) -> "tuple[Path | None, Repository | None]":
    """Find a file by its path, by its folder's path, or else by a hub name."""
    name = os.path.expanduser(name)
    if not os.path.exists(name) and is_hub_name(name):
        repository = Repository(name)
        return repository.file(filename), repository
    path = Path(name, filename) if os.path.isdir(name) else Path(name)
    return (path if path.is_file() else None), None


class Repository:
    """`NAME` or `NAME@REVISION`. The first file found fixes the commit for the others.

    A bare name that is in the cache is served from there: that is reproducible, works offline,
    and saves the third of a second that importing the hub's client takes.
    """

    def __init__(self, name: str, kind: str = "tokenizer") -> None:
        self._kind = kind
        self.name, _, revision = name.partition("@")
        self._revision = revision or "main"
        self._cache = _cache_folder() / f"models--{self.name.replace('/', '--')}"
        self.commit = revision if _COMMIT.fullmatch(revision) else None
        self._cached_commit = self.commit if revision else self._cached_main()

    def file(self, filename: str) -> Path | None:
        """The file's local path, or None if the repository has no such file."""
        if commit := self.commit or self._cached_commit:
            if (path := self._cache / "snapshots" / commit / filename).is_file():
                self.commit = commit
                return path
            if self.commit and (self._cache / ".no_exist" / commit / filename).exists():
                return None
        return self._download(filename)

    def _cached_main(self) -> str | None:
        try:
            return (self._cache / "refs" / "main").read_text().strip()
        except OSError:
            return None

    def _download(self, filename: str) -> Path | None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from huggingface_hub import hf_hub_download

        try:
            path = Path(
                hf_hub_download(self.name, filename, revision=self.commit or self._revision)
            )
        except Exception as error:  # The client's errors share no base across its versions.
            status = _status(error)
            if status == 404 and (self.commit or "EntryNotFound" in type(error).__name__):
                return None
            raise self._failure(filename, error, status) from None
        self.commit = path.parents[filename.count("/")].name
        return path

    def _failure(self, filename: str, error: Exception, status: int | None) -> Error:
        if status in (401, 403, 404) or isinstance(error, ValueError):
            return Error(
                f"{self._kind}-missing",
                f"{self.name!r} is neither a local path nor a repository that the Hugging Face "
                f"hub serves at revision {self._revision!r}.",
                hint="Check the name. For a gated or private one, log in with `hf auth login`.",
            )
        return Error(
            "hub-unreachable",
            f"Could not fetch {filename} of {self.name!r} from the Hugging Face hub "
            f"({type(error.__cause__ or error).__name__}).",
            hint="Check the name and the connection, or pass the path of a local folder.",
        )


def _status(error: BaseException | None) -> int | None:
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return int(response.status_code)
        error = error.__cause__
    return None


def _cache_folder() -> Path:
    """The same variables, in the same order, as huggingface_hub reads."""
    variable = os.environ.get
    home = variable("HF_HOME") or os.path.join(
        variable("XDG_CACHE_HOME", "~/.cache"), "huggingface"
    )
    cache = variable("HF_HUB_CACHE") or variable("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(cache)))


@dataclass
class Home:
    """A folder or a hub repository. Only files that are asked for by name are fetched."""

    folder: Path | None = None
    repository: Repository | None = None
    # Files that may exist, but that the hub could not be asked for.
    unreachable: list[str] = field(default_factory=list)

    def path(self, filename: str) -> Path | None:
        if self.folder:
            return path if (path := self.folder / filename).is_file() else None
        if filename in self.unreachable:
            return None
        try:
            return self.repository.file(filename) if self.repository else None
        except Error:
            self.unreachable.append(filename)
            return None

    @property
    def name(self) -> str:
        return self.address[0]

    @property
    def commit(self) -> str | None:
        return self.repository.commit if self.repository else None

    @property
    def address(self) -> tuple[str, str | None]:
        """The name to give to transformers, which picks some classes by the repository's name."""
        return self.repository.name if self.repository else str(self.folder), self.commit
