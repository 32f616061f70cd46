"""From a name or an object to a tokenizer, and to the files that describe its model."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenproof.base.arguments import bad_argument
from tokenproof.base.files import system_errors
from tokenproof.base.findings import Error, Where
from tokenproof.check.tokenizer.loaders import described, load_with
from tokenproof.tokenizer.gguf_file import is_gguf
from tokenproof.tokenizer.hub import Repository, is_hub_name
from tokenproof.tokenizer.implementations import (
    FromFile,
    FromTransformers,
    Implementation,
)
from tokenproof.tokenizer.llama_cpp import FromGguf
from tokenproof.tokenizer.makers import TIKTOKEN, FromSentencePiece, FromTiktoken, open_tiktoken
from tokenproof.tokenizer.opening import KINDS, open_makers_file
from tokenproof.tokenizer.tokenizer_file import (
    FILENAME,
    read_bounded,
    read_settings,
    tokenizer_from,
)

_TIKTOKEN_NAMES = ("r50k_base", "p50k_base", "p50k_edit", "cl100k_base", "o200k_base")
_FIRST_FILES = (FILENAME, "tokenizer_config.json", "config.json")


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

    def settings(self, filename: str) -> dict[str, Any]:
        return read_settings(self.path(filename))

    @property
    def commit(self) -> str | None:
        return self.repository.commit if self.repository else None

    @property
    def address(self) -> tuple[str, str | None]:
        """The name to give to transformers, which picks some classes by the repository's name."""
        return self.repository.name if self.repository else str(self.folder), self.commit


@dataclass
class Opened:
    """`loaded` is the same tokenizer in transformers, if that is how it was given or found."""

    tokenizer: Implementation
    home: Home = field(default_factory=Home)
    loaded: FromTransformers | None = None


def name_of(given: object) -> str:
    if isinstance(given, str | os.PathLike):
        return os.fsencode(given).decode(errors="backslashreplace")
    return str(getattr(given, "name_or_path", "") or f"<{type(given).__name__}>")


def open_tokenizer(given: object, trust_remote_code: bool) -> Opened:
    name = name_of(given)
    if not isinstance(given, str | os.PathLike):
        return _from_object(name, given)
    path = Path(os.path.expanduser(given))
    with system_errors(name):
        if path.is_file():
            return _from_file(name, path)
        if path.is_dir():
            return _from_home(name, Home(folder=path), trust_remote_code)
    if name.startswith(TIKTOKEN) or name in _TIKTOKEN_NAMES:
        return Opened(open_tiktoken(name))
    if not is_hub_name(name) or name.endswith((".model", ".gguf")):
        raise _missing(name, "No such file or folder.")
    return _from_home(name, Home(repository=_repository(name)), trust_remote_code)


def _repository(name: str) -> Repository:
    """The hub repository, if any of its files can be fetched.

    Some mirrors give the same answer for a missing file and a missing repository.
    """
    repository, failures = Repository(name), []
    for filename in _FIRST_FILES:
        try:
            if repository.file(filename):
                return repository
        except Error as error:
            failures.append(error)
            if error.finding.code == "hub-unreachable":
                break
    raise failures[0] if failures else _missing(name, "The repository holds no tokenizer.")


def _from_file(name: str, path: Path) -> Opened:
    if is_gguf(path):
        return Opened(FromGguf(name, path))
    data = read_bounded(path)
    if maker := open_makers_file(name, path, data):
        return Opened(maker)
    # Settings beside a file of another name are another tokenizer's.
    home = Home(folder=path.parent) if path.name == FILENAME else Home()
    return Opened(FromFile(name, tokenizer_from(data, path)), home)


def _from_home(name: str, home: Home, trust_remote_code: bool) -> Opened:
    if path := home.path(FILENAME):
        file = tokenizer_from(read_bounded(path), path, home.repository)
        return Opened(FromFile(name, file), home)
    if not any(map(home.settings, _FIRST_FILES[1:])):
        raise _missing(name, f"There is no {FILENAME} or tokenizer_config.json here.")
    loaded = load_with("AutoTokenizer", name, *home.address, trust_remote_code)
    # From a config.json alone, transformers makes a tokenizer that knows no text.
    if len(loaded.vocabulary) - len(loaded.added) <= 1:
        raise _missing(name, "There are settings here, but no vocabulary.")
    return Opened(FromFile(name, loaded.file) if loaded.file else loaded, home, loaded)


def _from_object(name: str, given: Any) -> Opened:
    given = given if hasattr(given, "get_vocab") else getattr(given, "tokenizer", given)
    if hasattr(given, "get_added_vocab"):
        loaded = described(name, type(given).__name__, given)
        return Opened(FromFile(name, loaded.file) if loaded.file else loaded, loaded=loaded)
    if hasattr(given, "to_str"):
        return Opened(FromFile(name, tokenizer_from(given.to_str().encode(), Path(name))))
    if hasattr(given, "id_to_piece"):
        return Opened(FromSentencePiece(name, given))
    if hasattr(given, "token_byte_values"):
        return Opened(FromTiktoken(f"{TIKTOKEN}{given.name}", given))
    raise bad_argument(
        f"A {type(given).__name__} is not a tokenizer.",
        "Pass a name, a path, or a tokenizer of transformers, tokenizers, SentencePiece or "
        "tiktoken.",
    )


def _missing(name: str, cause: str) -> Error:
    hint = f"Pass a hub name, a folder, a GGUF file, {KINDS}."
    return Error("tokenizer-missing", cause, Where(name), hint)
