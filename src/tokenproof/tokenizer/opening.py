"""From a name to a tokenizer: finding its file, and telling by its content what kind it is."""

import hashlib
import json
import os
import re
from pathlib import Path

from tokenproof.base.files import StrPath
from tokenproof.base.findings import Error, Where
from tokenproof.tokenizer.gguf_file import is_gguf
from tokenproof.tokenizer.hub import find_file
from tokenproof.tokenizer.maker_reference import described
from tokenproof.tokenizer.makers import (
    TIKTOKEN,
    FromMaker,
    open_sentencepiece,
    open_tekken,
    open_tiktoken,
)
from tokenproof.tokenizer.tokenizer_file import (
    FILENAME,
    MAKE_ONE,
    TokenizerFile,
    read_bounded,
    tokenizer_from,
    tokenizer_of_object,
)

KINDS = f"a {FILENAME}, a SentencePiece model, a tekken.json or tiktoken:NAME"
_MAKERS_FILES = ("tokenizer.model", "spiece.model", "tekken.json")
_HEAD_BYTES = 1 << 16
# A protocol buffer whose first field is a piece, whose first field is its text.
_SENTENCEPIECE = re.compile(rb"\n[\x02-\x7f]\n[\x01-\x7f].{1,127}?[\x15\x18]", re.DOTALL)
_TEKKEN = re.compile(rb'"(default_num_special_tokens|token_bytes)"\s*:\s*("|\d+,\s*"[a-z_]{7,}")')
_TIKTOKEN_RANKS = re.compile(rb"(?:[A-Za-z0-9+/]+=* \d+\r?\n){3}")


def given_tokenizer(given: object) -> TokenizerFile | None:
    """From a name or a loaded object. None stands for bytes."""
    if not isinstance(given, str | os.PathLike):
        return tokenizer_of_object(given)
    return None if given == "bytes" else find_tokenizer(given)


def find_tokenizer(name: StrPath) -> TokenizerFile:
    if os.fspath(name).startswith(TIKTOKEN):
        encoding = open_tiktoken(os.fspath(name))
        digest = hashlib.sha256(json.dumps(sorted(encoding.vocabulary.items())).encode())
        return described(encoding, Path(encoding.name), digest.hexdigest())
    path, repository = find_file(name, FILENAME)
    if path is None:
        raise _missing(os.fspath(name))
    if is_gguf(path):
        cause = "This is a GGUF model, whose tokenizer only llama.cpp can run."
        hint = f"Pass the {FILENAME} that it was made from. `check tokenizer` can compare the two."
        raise Error("bad-tokenizer", cause, Where(str(path)), hint)
    data = read_bounded(path)
    if maker := open_makers_file(str(path), path.absolute(), data):
        return described(maker, path.absolute(), hashlib.sha256(data).hexdigest())
    return tokenizer_from(data, path, repository)


def open_makers_file(name: str, path: Path, data: bytes) -> FromMaker | None:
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


def _missing(name: str) -> Error:
    beside = [path for each in _MAKERS_FILES if os.path.isfile(path := os.path.join(name, each))]
    hint = f"Pass bytes, a hub name, {KINDS}. {MAKE_ONE}"
    return Error(
        "tokenizer-missing",
        f"There is no {FILENAME} at {name!r}.",
        hint=f"Name the maker's own file there: {beside[0]}" if beside else hint,
    )
