"""A `tokenizer.json`: finding it, what it declares, and the settings files beside it."""

import hashlib
import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from tokenproof.core.arguments import bad_argument
from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.report import Error, Where
from tokenproof.encoders.hub import Repository, find_file

FILENAME = "tokenizer.json"
MAX_FILE_BYTES = 256_000_000
_MAKE_ONE = "transformers writes one with AutoTokenizer.from_pretrained(NAME).save_pretrained(DIR)."


@dataclass(frozen=True)
class TokenizerFile:
    """`source` is the JSON that engines load: the file, less whatever makes ids vary or vanish."""

    name: str
    path: Path
    sha256: str
    source: str = field(repr=False)
    # What was switched off, by name.
    switched_off: dict[str, Any] = field(compare=False)
    repository: Repository | None = field(compare=False)
    # For a tokenizer that was passed as an object: what its tokenizer_config.json would say.
    loaded_config: dict[str, Any] | None = field(default=None, compare=False)

    @property
    def commit(self) -> str | None:
        return self.repository.commit if self.repository else None

    def sections(self) -> dict[str, msgspec.Raw]:
        return msgspec.json.decode(self.source, type=dict[str, msgspec.Raw])

    def section(self, name: str) -> Any:
        return msgspec.json.decode(self.sections().get(name, b"null"))

    def settings(self, filename: str) -> dict[str, Any]:
        """A JSON file that lies beside the tokenizer, or {} if there is none."""
        if self.loaded_config is not None:
            return self.loaded_config if filename == "tokenizer_config.json" else {}
        path = self.repository.file(filename) if self.repository else self.path.with_name(filename)
        return read_settings(path)

    def stages(self, section: str) -> list[dict[str, Any]]:
        """The steps of a normalizer, pre-tokenizer or decoder, with sequences laid flat."""
        return _flattened(self.section(section))

    def model_setting(self, name: str) -> Any:
        """One entry of `model`, without the cost of decoding the vocabulary."""
        model = msgspec.json.decode(self.sections()["model"], type=dict[str, msgspec.Raw])
        return msgspec.json.decode(model.get(name, b"null"))

    def with_sections(self, **sections: object) -> "TokenizerFile":
        return replace(self, source=msgspec.json.encode({**self.sections(), **sections}).decode())


def _flattened(stage: object) -> list[dict[str, Any]]:
    if not isinstance(stage, dict):
        return []
    if stage.get("type") != "Sequence":
        return [stage]
    inner = next((value for value in stage.values() if isinstance(value, list)), [])
    return [step for each in inner for step in _flattened(each)]


def read_settings(path: Path | None) -> dict[str, Any]:
    if path is None or not path.is_file():
        return {}
    try:
        settings = json.loads(read_bounded(path))
    except (ValueError, RecursionError) as error:
        raise bad_tokenizer(path, f"This is not valid JSON ({error}).") from None
    return settings if isinstance(settings, dict) else {}


def bad_tokenizer(path: Path, cause: str) -> Error:
    return Error("bad-tokenizer", cause, Where(str(path)), f"Get a whole copy. {_MAKE_ONE}")


def find_tokenizer(name: StrPath) -> TokenizerFile:
    path, repository = find_file(name, FILENAME)
    if path is None:
        raise Error(
            "tokenizer-missing",
            f"There is no {FILENAME} at {os.fspath(name)!r}.",
            hint=f"Pass bytes, a hub name, or the path of such a file. {_MAKE_ONE}",
        )
    return tokenizer_from(read_bounded(path), path, repository)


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
    roles = {role: getattr(loaded, role, None) for role in ("eos_token", "unk_token")}
    digest = hashlib.sha256(file.source.encode()).hexdigest()
    return replace(file, sha256=digest, loaded_config=roles)


def tokenizer_from(data: bytes, path: Path, repository: Repository | None = None) -> TokenizerFile:
    source, switched_off = _exact_source(data, path)
    name = repository.name if repository else str(path)
    digest = hashlib.sha256(data).hexdigest()
    return TokenizerFile(name, path, digest, source, switched_off, repository)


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
        sections = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        if "model" not in sections:
            raise ValueError("it has no 'model'")
        model = msgspec.json.decode(sections["model"], type=dict[str, msgspec.Raw])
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
