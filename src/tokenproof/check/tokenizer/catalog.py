"""Lists of tokenizers to check, and the waivers that go with them."""

import json
import os
import re
import tomllib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tokenproof.base.files import StrPath, system_errors
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.inputs.streams import encoding_of

MAX_FILE_BYTES = 16_000_000
_NAME_KEYS = ("model_id", "repo", "repo_id")
_CATALOG_HINT = (
    "Give a text file with a name on each line, JSON model cards with `repo` or `model_id`, "
    "or a folder of TOML cards with `model_id`."
)
_WAIVER_HINT = 'Write each as [[waiver]] with model = "...", code = "..." and reason = "...".'

_Filled = Annotated[str, msgspec.Meta(pattern=r"\S")]


class Waiver(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    model: _Filled
    code: _Filled
    reason: _Filled
    # If given, only findings in this stage are waived.
    stage: _Filled | None = None

    def covers(self, name: str, finding: Finding) -> bool:
        in_stage = self.stage in (None, finding.where and finding.where.field)
        return self.code == finding.code and in_stage and matches(name, self.model)


def matches(name: str, pattern: str) -> bool:
    """Without regard to case, as on the hub. A pattern need not name the revision."""
    names = (name.casefold(), name.casefold().partition("@")[0])
    return name == pattern or any(fnmatchcase(each, pattern.casefold()) for each in names)


def read_catalog(path: StrPath) -> list[str]:
    path = Path(os.path.expanduser(path))
    is_folder = os.path.isdir(path)
    cards = [card for card in sorted(path.rglob("*.toml")) if not card.name.startswith(".")]
    names = []
    if not is_folder:
        cards = [path]
    for card in cards:
        found = list(_names(_parsed(card, "bad-catalog", _CATALOG_HINT)))
        if not found:
            raise Error("bad-catalog", "This names no model.", Where(str(card)), _CATALOG_HINT)
        names += [_beside(card, name) for name in found]
    if not names:
        raise Error(
            "bad-catalog", "The folder holds no TOML cards.", Where(str(path)), _CATALOG_HINT
        )
    return names


def read_waivers(path: StrPath) -> list[Waiver]:
    content = _parsed(Path(os.path.expanduser(path)), "bad-waivers", _WAIVER_HINT)
    if isinstance(content, dict) and content.keys() <= {"waiver", "waivers"}:
        content = next(iter(content.values()), [])
    try:
        return msgspec.convert(content, list[Waiver])
    except msgspec.ValidationError as error:
        raise Error("bad-waivers", f"{error}.", Where(os.fspath(path)), _WAIVER_HINT) from None


def _parsed(path: Path, code: str, hint: str) -> Any:
    """TOML, JSON, or the list of a text file's lines."""
    with system_errors(path), path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    try:
        if len(data) > MAX_FILE_BYTES:
            raise ValueError("it is larger than 16 MB")
        encoding, mark = encoding_of(data, None)
        text = re.sub("\r\n?", "\n", data[mark:].decode(encoding))
        if path.suffix.lower() == ".toml" or re.search(r"(?m)^\s*\[\[waivers?\]\]", text):
            return tomllib.loads(text)
        if path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "[")):
            return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(code, f"This cannot be read: {error}.", Where(str(path)), hint) from None
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.split("\n"))
    return [line for line in lines if line]


def _names(content: Any) -> Iterator[str]:
    """A string is a name in a list of names, or anywhere under one of the cards' name keys."""
    pending = [(content, isinstance(content, list))]
    while pending:
        value, is_name = pending.pop()
        if isinstance(value, str) and is_name and value.strip():
            yield value.strip()
        elif isinstance(value, list):
            pending += [(item, is_name and isinstance(item, str)) for item in reversed(value)]
        elif isinstance(value, dict):
            # A card's own name wins over those of the parts that it lists further down.
            keys = [key for key in _NAME_KEYS if key in value]
            inner = [(value[key], True) for key in keys[:1]]
            pending += inner or [(item, is_name) for item in reversed(value.values())]


def _beside(catalog: Path, name: str) -> str:
    """A relative path may start at the working folder or at the catalogue."""
    near = catalog.parent / name
    return str(near) if not os.path.exists(name) and os.path.exists(near) else name
