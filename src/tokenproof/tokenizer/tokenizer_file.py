"""A `tokenizer.json`: what it declares, and the settings files beside it."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import msgspec

from tokenproof.base.arguments import bad_argument
from tokenproof.base.files import system_errors
from tokenproof.base.findings import Error, Where
from tokenproof.tokenizer.hub import Home, Repository
from tokenproof.tokenizer.model_home import inherited_settings

FILENAME = "tokenizer.json"
MAX_FILE_BYTES = 256_000_000
ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
MAKE_ONE = "transformers writes one with AutoTokenizer.from_pretrained(NAME).save_pretrained(DIR)."


@dataclass(frozen=True)
class TokenizerFile:
    """`source` is the JSON that engines load: the file without truncation, padding and dropout.

    For a maker's own file, such as a SentencePiece model, `source` only describes it in the terms
    of a tokenizer.json, and `maker` gives the tokenizer.
    """

    name: str
    path: Path
    sha256: str
    source: str = field(repr=False)
    # What was switched off, by name.
    switched_off: dict[str, Any] = field(compare=False)
    repository: Repository | None = field(compare=False)
    # For a loaded object or a maker's file: what its tokenizer_config.json would say.
    loaded_config: dict[str, Any] | None = field(default=None, hash=False)
    # Takes this file and whether special-token text is parsed, and gives a `Tokenizer`.
    maker: Callable[["TokenizerFile", bool], Any] | None = field(default=None, compare=False)

    @property
    def commit(self) -> str | None:
        return self.repository.commit if self.repository else None

    @property
    def is_object(self) -> bool:
        """Whether it was passed as a loaded object, and so cannot be found again by its name."""
        return self.loaded_config is not None and self.maker is None

    @cached_property
    def largest_listed_id(self) -> int:
        """The largest id in the model's vocabulary, which may lack the added tokens."""
        listed = self.model_setting("vocab") or []
        return max(listed.values()) if isinstance(listed, dict) else len(listed) - 1

    def sections(self) -> dict[str, msgspec.Raw]:
        return _parts(self.source)[0]

    def section(self, name: str) -> Any:
        return msgspec.json.decode(self.sections().get(name, b"null"))

    def added_tokens(self, special_only: bool = False) -> list[str]:
        entries = self.section("added_tokens") or []
        return [entry["content"] for entry in entries if entry.get("special") or not special_only]

    def settings(self, filename: str) -> dict[str, Any]:
        """A JSON file that lies beside the tokenizer, or {} if there is none."""
        if self.loaded_config is not None:
            return self.loaded_config if filename == "tokenizer_config.json" else {}
        path = self.beside(filename)
        if path is None and filename in ("config.json", "generation_config.json"):
            home = Home(repository=self.repository) if self.repository else Home(self.path.parent)
            return inherited_settings(home, filename)
        return read_settings(path)

    def beside(self, filename: str) -> Path | None:
        if self.repository:
            return self.repository.file(filename)
        path = self.path.parent / filename
        return path if self.loaded_config is None and path.is_file() else None

    def stages(self, section: str) -> list[dict[str, Any]]:
        """The steps of a normalizer, pre-tokenizer or decoder, with sequences laid flat."""
        return _flattened(self.section(section))

    def model_setting(self, name: str) -> Any:
        """One entry of `model`, without the cost of decoding the vocabulary."""
        return msgspec.json.decode(_parts(self.source)[1].get(name, b"null"))

    def with_sections(self, **sections: object) -> "TokenizerFile":
        return replace(self, source=msgspec.json.encode({**self.sections(), **sections}).decode())


@lru_cache(maxsize=4)
def _parts(source: str) -> tuple[dict[str, msgspec.Raw], dict[str, msgspec.Raw]]:
    """The sections, and the entries of `model`. Finding them takes a pass over many megabytes."""
    sections = msgspec.json.decode(source, type=dict[str, msgspec.Raw])
    if "model" not in sections:
        raise ValueError("it has no 'model'")
    return sections, msgspec.json.decode(sections["model"], type=dict[str, msgspec.Raw])


def _flattened(stage: object) -> list[dict[str, Any]]:
    if not isinstance(stage, dict):
        return []
    if stage.get("type") != "Sequence":
        return [stage]
    inner = next((value for value in stage.values() if isinstance(value, list)), [])
    return [step for each in inner for step in _flattened(each)]


def loadable_name(name: str) -> str:
    """The name under which AutoTokenizer loads it: for a local tokenizer.json, its folder."""
    folder, filename = os.path.split(name)
    return folder if folder and filename == FILENAME else name


def merges_of(model: dict[str, Any]) -> list[list[str]]:
    merges = model.get("merges") or []
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]


def read_settings(path: Path | None) -> dict[str, Any]:
    if path is None or not path.is_file():
        return {}
    try:
        settings = json.loads(read_bounded(path))
    except (ValueError, RecursionError) as error:
        raise bad_tokenizer(path, f"This is not valid JSON ({error}).") from None
    return settings if isinstance(settings, dict) else {}


def bad_tokenizer(path: Path, cause: str) -> Error:
    return Error("bad-tokenizer", cause, Where(str(path)), f"Get a whole copy. {MAKE_ONE}")


def tokenizer_of_object(loaded: Any) -> TokenizerFile:
    """A tokenizer of transformers or of tokenizers, as it is now, with its added tokens."""
    backend = getattr(loaded, "backend_tokenizer", loaded)
    if not hasattr(backend, "to_str"):
        hint = "Pass a name, a path, or a tokenizer of tokenizers or a fast one of transformers."
        raise bad_argument(
            f"A {type(loaded).__name__} is not a tokenizer that has a {FILENAME}.", hint
        )
    # Each call of a transformers tokenizer leaves its truncation and padding in the backend.
    sections = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    file = tokenizer_from(msgspec.json.encode(sections), Path(FILENAME))
    keys = ("chat_template", *(f"{role}_token" for role in ROLES))
    config = {key: getattr(loaded, key, None) for key in keys}
    digest = hashlib.sha256(file.source.encode()).hexdigest()
    return replace(file, sha256=digest, loaded_config=config)


def tokenizer_from(data: bytes, path: Path, repository: Repository | None = None) -> TokenizerFile:
    source, switched_off = _exact_source(data, path)
    name = repository.name if repository else str(path)
    digest = hashlib.sha256(data).hexdigest()
    return TokenizerFile(name, path.absolute(), digest, source, switched_off, repository)


def read_bounded(path: Path) -> bytes:
    with system_errors(path):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise bad_tokenizer(path, "The file is too large to be a tokenizer's.")
        return path.read_bytes()


def _exact_source(data: bytes, path: Path) -> tuple[str, dict[str, Any]]:
    """Switch off truncation, padding and BPE dropout, which a file may have stored."""
    null = msgspec.Raw(b"null")
    try:
        text = data.decode(json.detect_encoding(data))
        sections, model = map(dict, _parts(text))
    except (ValueError, RecursionError) as error:
        raise bad_tokenizer(path, f"This is not a {FILENAME} ({error}).") from None
    stored = {"truncation": sections, "padding": sections, "dropout": model}
    switched_off = {
        key: msgspec.json.decode(owner[key])
        for key, owner in stored.items()
        if owner.get(key, null) != null
    }
    if not switched_off:
        return text, {}
    for key in switched_off:
        stored[key][key] = null
    sections["model"] = msgspec.Raw(msgspec.json.encode(model))
    return msgspec.json.encode(sections).decode(), switched_off
