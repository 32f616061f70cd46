"""`prepare_tinystories`: a `datasets` dataset to kron-llm's two files, through `prepare_tokens`."""

import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokenproof.base.arguments import bad_argument
from tokenproof.base.extras import require
from tokenproof.base.files import system_errors
from tokenproof.base.findings import Error, Where
from tokenproof.compat.kronllm.paths import EOT, data_folder, dataset_paths
from tokenproof.prepare.tokens.prepare import prepare_tokens
from tokenproof.tokenizer.json_tokenizer import tokenizer_of
from tokenproof.tokenizer.opening import find_tokenizer
from tokenproof.tokenizer.tokenizer_file import FILENAME
from tokenproof.tokenizer.vocabulary import tokenizer_vocabulary

_DEFAULT_BPE = "openai-community/gpt2"
_ROWS_AT_ONCE = 1000


def prepare_tinystories(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Write the files that `dataset_paths` names, unless they already hold these very stories."""
    settings, paths = cfg["data"], dataset_paths(cfg)
    # The prepared folder keeps the manifest; kron-llm's names are links to its files.
    folder = data_folder(cfg) / f"tokenproof-{paths['tokenizer']}"
    train, val = _splits(settings)
    if paths["tokenizer"] == "bpe":
        tokenizer, eot = _bpe_tokenizer(cfg, folder), None
    else:
        tokenizer, eot = "bytes", settings.get("eot_id", EOT)

    def prepare(overwrite: bool) -> dict[str, Any]:
        held_out = _records(val) if len(val) else None
        options = {"val_input": held_out, "eot": eot, "overwrite": overwrite}
        return prepare_tokens(_records(train), folder, tokenizer, **options).stats  # type: ignore[arg-type]

    try:
        stats = prepare(overwrite=bool(settings.get("force")))
    except Error as error:
        if error.finding.code not in ("output-differs", "manifest-damaged"):
            raise
        stats = prepare(overwrite=True)
    result = {"dataset": settings["dataset"], "eot": stats["end_id"]}
    for split in ("train", "val"):
        with system_errors(paths[split]):
            _link(folder / f"{split}.bin", paths[split])
        result[f"{split}_bytes"] = paths[split].stat().st_size
    fresh = {} if stats["up_to_date"] else {"train_stories": len(train)}
    return {**result, **fresh, "cached": stats["up_to_date"]}


def _splits(settings: Mapping[str, Any]) -> tuple[Any, Any]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    datasets = require("datasets", "kronllm", "prepare_tinystories")
    name = str(settings["dataset"])
    # Otherwise every load, even of a local folder, is reported to a download counter.
    counts = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        is_saved = os.path.isfile(os.path.join(name, "dataset_dict.json"))
        splits = datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        cause = f"The dataset could not be loaded: {error.__cause__ or error}"
        raise Error("input-missing", cause, Where(name), "Check data.dataset.") from error
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counts
    train_name = "train" if "train" in splits else next(iter(splits))
    train = _first(splits[train_name], settings.get("max_stories", 200_000))
    for val_name in ("validation", "valid"):
        if val_name in splits and val_name != train_name:
            return train, _first(splits[val_name], settings.get("max_val_stories", 10_000))
    kept = _stories_kept(train, float(settings.get("val_split", 0.05)))
    rest = range(kept, len(train)) if kept < len(train) else []
    return train.select(range(kept)), train.select(rest)


def _first(stories: Any, limit: int | None) -> Any:
    return stories.select(range(int(limit))) if limit and int(limit) < len(stories) else stories


def _records(stories: Any) -> Iterator[dict[str, Any]]:
    for columns in stories.iter(_ROWS_AT_ONCE):
        for row in zip(*columns.values(), strict=True):
            yield dict(zip(columns, row, strict=True))


def _stories_kept(stories: Any, val_share: float) -> int:
    """Cut at the story boundary nearest to the share, and leave a story on each side."""
    if not 0 <= val_share < 1:
        raise bad_argument(f"data.val_split must be from 0 to below 1; got {val_share}.")
    if val_share == 0 or len(stories) < 2:
        return len(stories)
    sizes = (len(str(record.get("text")).encode()) + 1 for record in _records(stories))
    ends = np.cumsum(np.fromiter(sizes, np.int64))
    return int(np.abs(ends[:-1] - ends[-1] * (1 - val_share)).argmin()) + 1


def _bpe_tokenizer(cfg: Mapping[str, Any], folder: Path) -> str:
    own = data_folder(cfg) / FILENAME
    name = str(cfg["data"].get("tokenizer_path") or (own if own.exists() else _DEFAULT_BPE))
    file = find_tokenizer(name)
    reference = tokenizer_of(file, False)
    size = tokenizer_vocabulary(file, reference, "none").size
    try:
        tokenizer_vocabulary(file, reference, None)
    except Error as error:
        if error.finding.code != "no-end-token" or file.section("added_tokens"):
            raise
        # kron-llm's own tokenizers have no end token: it uses the id after their last.
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        end = {"id": size, "content": "<|endoftext|>", "special": True, **flags}
        name, size = str(folder / FILENAME), size + 1
        with system_errors(name):
            folder.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(msgspec.json.encode({**file.sections(), "added_tokens": [end]}))
    if size > 1 << 16:
        cause = f"kron-llm reads bpe files as uint16, but {file.name} has {size:,} ids."
        raise bad_argument(cause, "Set data.tokenizer_path to a smaller one.")
    return name


def _link(prepared: Path, name: Path) -> None:
    """A split that was not prepared becomes an empty file, as in kron-llm."""
    if name.exists() and (
        name.samefile(prepared) if prepared.exists() else not name.stat().st_size
    ):
        return
    name.parent.mkdir(parents=True, exist_ok=True)
    temporary = name.with_name(f".{name.name}.partial")
    temporary.unlink(missing_ok=True)
    if not prepared.exists():
        temporary.touch()
    else:
        try:
            temporary.hardlink_to(prepared)
        except OSError:
            shutil.copyfile(prepared, temporary)
    temporary.replace(name)
