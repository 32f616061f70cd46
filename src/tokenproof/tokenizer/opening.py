"""The one opener: from a name or an object to a tokenizer, and the files that lie beside it."""

import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenproof.base.arguments import bad_argument
from tokenproof.base.files import StrPath, system_errors
from tokenproof.base.findings import Error, Where
from tokenproof.tokenizer.gguf_file import is_gguf
from tokenproof.tokenizer.hub import Home, Repository, is_hub_name
from tokenproof.tokenizer.json_tokenizer import JsonTokenizer
from tokenproof.tokenizer.makers import (
    TIKTOKEN,
    FromMaker,
    FromSentencePiece,
    FromTiktoken,
    open_sentencepiece,
    open_tekken,
    open_tiktoken,
)
from tokenproof.tokenizer.model_home import ADAPTER_CONFIG, base_of_adapter, is_adapter
from tokenproof.tokenizer.tokenizer import Tokenizer
from tokenproof.tokenizer.tokenizer_file import (
    FILENAME,
    MAKE_ONE,
    TokenizerFile,
    read_bounded,
    read_settings,
    tokenizer_from,
    tokenizer_of_object,
)
from tokenproof.tokenizer.transformers_tokenizer import FromTransformers, described, load_with

KINDS = f"a {FILENAME}, a SentencePiece model, a tekken.json or tiktoken:NAME"
_MAKERS_FILES = ("tokenizer.model", "spiece.model", "tekken.json")
_HEAD_BYTES = 1 << 16
# A protocol buffer whose first field is a piece, whose first field is its text.
_SENTENCEPIECE = re.compile(rb"\n[\x02-\x7f]\n[\x01-\x7f].{1,127}?[\x15\x18]", re.DOTALL)
_TEKKEN = re.compile(rb'"(default_num_special_tokens|token_bytes)"\s*:\s*("|\d+,\s*"[a-z_]{7,}")')
_TIKTOKEN_RANKS = re.compile(rb"(?:[A-Za-z0-9+/]+=* \d+\r?\n){3}")
_TIKTOKEN_NAMES = ("r50k_base", "p50k_base", "p50k_edit", "cl100k_base", "o200k_base")
_FIRST_FILES = (FILENAME, "tokenizer_config.json", "config.json", ADAPTER_CONFIG)


@dataclass
class Opened:
    """`loaded` is the same tokenizer in transformers, if that is how it was given or found."""

    tokenizer: Tokenizer
    home: Home = field(default_factory=Home)
    loaded: FromTransformers | None = None


def name_of(given: object) -> str:
    if isinstance(given, str | os.PathLike):
        return os.fsencode(given).decode(errors="backslashreplace")
    return str(getattr(given, "name_or_path", "") or f"<{type(given).__name__}>")


def open_tokenizer(given: object, trust_remote_code: bool) -> Opened:
    opened = _open(given, trust_remote_code, may_convert=True)
    opened.tokenizer.load()
    return opened


def _open(given: object, trust_remote_code: bool, may_convert: bool) -> Opened:
    """With `may_convert`, transformers loads a model that has no tokenizer.json."""
    name = name_of(given)
    if not isinstance(given, str | os.PathLike):
        return _from_object(name, given)
    path = Path(os.path.expanduser(given))
    with system_errors(name):
        if path.is_file():
            return _from_file(name, path)
        if path.is_dir():
            return _from_home(name, Home(folder=path), trust_remote_code, may_convert)
    if name.startswith(TIKTOKEN) or name in _TIKTOKEN_NAMES:
        return Opened(open_tiktoken(name))
    if not is_hub_name(name) or name.endswith((".model", ".gguf")):
        raise _missing(name, "No such file or folder.") if may_convert else _no_file(name)
    return _from_home(name, Home(repository=_repository(name)), trust_remote_code, may_convert)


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
        from tokenproof.tokenizer.llama_cpp import FromGguf

        return Opened(FromGguf(name, path))
    data = read_bounded(path)
    if maker := _open_makers_file(name, path, data):
        return Opened(maker)
    # Settings beside a file of another name are another tokenizer's.
    home = Home(folder=path.parent) if path.name == FILENAME else Home()
    return Opened(JsonTokenizer(tokenizer_from(data, path), name=name), home)


def _from_home(name: str, home: Home, trust_remote_code: bool, may_convert: bool) -> Opened:
    if path := home.path(FILENAME):
        file = tokenizer_from(read_bounded(path), path, home.repository)
        return Opened(JsonTokenizer(file, name=name), home)
    if not home.path("tokenizer_config.json") and is_adapter(home):
        base = base_of_adapter(home)
        return _from_home(base.name, base, trust_remote_code, may_convert)
    if not may_convert:
        raise _no_file(name)
    if not any(read_settings(home.path(each)) for each in _FIRST_FILES[1:3]):
        raise _missing(name, f"There is no {FILENAME} or tokenizer_config.json here.")
    loaded = load_with("AutoTokenizer", name, *home.address, trust_remote_code)
    # From a config.json alone, transformers makes a tokenizer that knows no text.
    if len(loaded.vocabulary) - len(loaded.added) <= 1:
        raise _missing(name, "There are settings here, but no vocabulary.")
    return Opened(JsonTokenizer(loaded.file, name=name) if loaded.file else loaded, home, loaded)


def _from_object(name: str, given: Any) -> Opened:
    given = given if hasattr(given, "get_vocab") else getattr(given, "tokenizer", given)
    if hasattr(given, "get_added_vocab"):
        loaded = described(name, type(given).__name__, given)
        return Opened(
            JsonTokenizer(loaded.file, name=name) if loaded.file else loaded, loaded=loaded
        )
    if hasattr(given, "to_str"):
        return Opened(JsonTokenizer(tokenizer_from(given.to_str().encode(), Path(name)), name=name))
    if hasattr(given, "id_to_piece"):
        return Opened(FromSentencePiece(name, given))
    if hasattr(given, "token_byte_values"):
        return Opened(FromTiktoken(f"{TIKTOKEN}{given.name}", given))
    raise bad_argument(
        f"A {type(given).__name__} is not a tokenizer.",
        "Pass a name, a path, or a tokenizer of transformers, tokenizers, SentencePiece or "
        "tiktoken.",
    )


def given_tokenizer(given: object) -> TokenizerFile | None:
    """The file that `prepare` works from, by name or of a loaded object. None stands for bytes."""
    if not isinstance(given, str | os.PathLike):
        return tokenizer_of_object(given)
    return None if given == "bytes" else find_tokenizer(given)


def find_tokenizer(name: StrPath) -> TokenizerFile:
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path) and is_gguf(path):
        cause = "This is a GGUF model, whose tokenizer only llama.cpp can run."
        hint = f"Pass the {FILENAME} that it was made from. `check tokenizer` can compare the two."
        raise Error("bad-tokenizer", cause, Where(str(path)), hint)
    tokenizer = _open(name, trust_remote_code=False, may_convert=False).tokenizer
    if isinstance(tokenizer, FromTiktoken):
        digest = hashlib.sha256(json.dumps(sorted(tokenizer.vocabulary.items())).encode())
        return tokenizer.described(tokenizer.name, Path(tokenizer.name), digest.hexdigest())
    if isinstance(tokenizer, FromMaker):
        digest = hashlib.sha256(read_bounded(path))
        return tokenizer.described(str(path), path.absolute(), digest.hexdigest())
    assert tokenizer.file
    return tokenizer.file


def _open_makers_file(name: str, path: Path, data: bytes) -> FromMaker | None:
    """None for what may be a tokenizer.json. A file of no known kind is refused."""
    head = data[:_HEAD_BYTES]
    if head.decode(json.detect_encoding(head), errors="replace").lstrip().startswith("{"):
        return open_tekken(name, path) if _TEKKEN.search(head) else None
    if _SENTENCEPIECE.match(head):
        return open_sentencepiece(name, path, data)
    hint = f"Pass {KINDS}."
    if _TIKTOKEN_RANKS.match(head):
        cause = (
            "This is a list of tiktoken ranks, as Llama 3 and Qwen ship them. It lacks the split "
            "pattern and the special tokens, so it is not a whole tokenizer."
        )
        hint = f"Pass the model's {FILENAME}."
    elif head.startswith(b"version https://git-lfs"):
        cause, hint = "This is a Git LFS pointer, not the file itself.", "Run `git lfs pull`."
    else:
        cause = "This file is no kind of tokenizer that is known." if data else "The file is empty."
    raise Error("bad-tokenizer", cause, Where(str(path)), hint)


def _missing(name: str, cause: str) -> Error:
    hint = f"Pass a hub name, a folder, a GGUF file, {KINDS}."
    return Error("tokenizer-missing", cause, Where(name), hint)


def _no_file(name: str) -> Error:
    paths = (os.path.join(name, each) for each in _MAKERS_FILES)
    hint = f"Pass bytes, a hub name, {KINDS}. {MAKE_ONE}"
    if beside := next(filter(os.path.isfile, paths), None):
        hint = f"Name the maker's own file there: {beside}"
    return Error("tokenizer-missing", f"There is no {FILENAME} at {name!r}.", hint=hint)
