"""Where a model lies, and its settings. An adapter of PEFT takes those of its base."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenproof.base.files import StrPath, system_errors
from tokenproof.base.findings import Error, Where
from tokenproof.tokenizer.hub import Home, Repository, is_hub_name

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
_MOST_SETTINGS_BYTES = 100_000_000


def model_home(name: StrPath, hint: str = "Name a model's folder, or its hub name.") -> Home:
    """Of a whole model, or of an adapter."""
    path = os.path.expanduser(name)
    home = Home(folder=Path(path))
    if not os.path.exists(path) and is_hub_name(path) and not path.endswith((".onnx", ".gguf")):
        home = Home(repository=Repository(path, "model"))
    if home.path("config.json") or home.path(ADAPTER_CONFIG):
        return home
    if home.repository:
        home.repository.file("config.json")  # It raises with the hub's own reason.
    raise Error("model-missing", "There is no config.json here.", Where(str(name)), hint)


def model_settings(home: Home, filename: str) -> dict[str, Any]:
    """{} if there is no such file."""
    if (path := home.path(filename)) is None:
        return {}
    try:
        with system_errors(path), path.open("rb") as file:
            settings = json.loads(file.read(_MOST_SETTINGS_BYTES))
    except (ValueError, RecursionError) as error:
        cause = f"This is not valid JSON ({error})."
        raise Error("bad-model", cause, Where(str(path)), "Get a whole copy.") from None
    return settings if isinstance(settings, dict) else {}


def is_adapter(home: Home) -> bool:
    """Some trainers save a config.json beside an adapter, so only weights make a whole model."""
    whole = (f"{name}{end}" for name in MODEL_FILES for end in (".index.json", ""))
    return bool(home.path(ADAPTER_CONFIG)) and not any(map(home.path, whole))


def base_of_adapter(home: Home) -> Home:
    settings = model_settings(home, ADAPTER_CONFIG)
    name = str(settings.get("base_model_name_or_path"))
    # A relative path was typed in the folder of the training run, which holds the adapter.
    folders = [Path(), *(home.folder.absolute().parents if home.folder else [])]
    places = (folder / name for folder in folders if os.path.isdir(folder / name))
    revision = f"@{settings['revision']}" if settings.get("revision") else ""
    try:
        base = model_home(next(places, name + revision))
        if base.path("config.json") and not is_adapter(base):
            return base
    except Error as error:
        if error.finding.code != "model-missing":
            raise
    cause = f"This adapter names {name!r} as its base, and there is no such model."
    hint = f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}."
    raise Error("model-missing", cause, Where(home.name), hint)


def inherited_settings(home: Home, filename: str) -> dict[str, Any]:
    """The config.json or generation_config.json that an adapter lacks, from its base."""
    may_be_adapter = home.folder or home.path("config.json") is None
    with suppress(Error):
        if may_be_adapter and is_adapter(home):
            settings = model_settings(base_of_adapter(home), filename)
            # Training may have added tokens, so the base does not tell their number.
            for level in (settings, settings.get("text_config") or {}):
                level.pop("vocab_size", None)
            return settings
    return {}
