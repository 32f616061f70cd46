"""Loading through transformers: quietly, without telemetry, and with errors in our words."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tokenproof.base.extras import require
from tokenproof.base.files import raise_if_out_of_memory
from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.base.wording import cause_of

# These model types count positions from the pad id on, so two rows of their table are never used.
_POSITIONS_AFTER_PAD = ("camembert", "longformer", "mpnet", "roberta", "xlm-roberta")
_HEADS = ("num_attention_heads", "n_heads", "n_head", "num_heads", "encoder_attention_heads")
_HIDDEN_SIZE = ("hidden_size", "dim", "n_embd", "d_model", "emb_dim")


@contextmanager
def quiet_transformers(extra: str, needed_by: str) -> Iterator[Any]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # Otherwise transformers asks the hub's servers to convert a model that has pickled weights.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    transformers = require("transformers", extra, needed_by)
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def from_pretrained(
    loader: str, extra: str, address: str, commit: str | None, trust_remote_code: bool, **more: Any
) -> Any:
    """`loader` names a class of transformers, and `extra` the extra that installs it."""
    with quiet_transformers(extra, loader) as transformers:
        try:
            return getattr(transformers, loader).from_pretrained(
                address, revision=commit, trust_remote_code=trust_remote_code, **more
            )
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:  # Any error of any model's code, or a Rust panic.
            raise_if_out_of_memory(error)
            raise _failure(loader, address, error, trust_remote_code) from None


def _failure(loader: str, address: str, error: BaseException, trust_remote_code: bool) -> Error:
    if "trust_remote_code" in str(error) and not trust_remote_code:
        return Error(
            "remote-code",
            f"{loader} can load this only by running the code that comes with it.",
            Where(address),
            Hint("Read that code, and pass {--trust-remote-code} if you trust it."),
        )
    if isinstance(error, ImportError):
        cause = f"{loader} needs another library for this ({cause_of(error)})."
        return Error("extra-missing", cause, Where(address), "Install it.")
    hint = "Check that its files are whole, and that this version of transformers knows them."
    cause = f"{loader} cannot load this ({cause_of(error)})."
    return Error("loader-failed", cause, Where(address), hint)


def position_limit(config: Mapping[str, Any]) -> int | None:
    """The most tokens that a model of this config takes, if it has such a limit."""
    sizes = (config.get(key) for key in ("max_position_embeddings", "n_positions", "max_seq_len"))
    limit = next((size for size in sizes if isinstance(size, int) and size > 0), None)
    if limit is None or ("relative_attention_num_buckets" in config and "d_kv" in config):
        return None
    if config.get("model_type") in _POSITIONS_AFTER_PAD:
        return limit - 2
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    if isinstance(scaling, dict) and isinstance(factor := scaling.get("factor"), int | float):
        return max(limit, int(factor * (scaling.get("original_max_position_embeddings") or limit)))
    return limit


def model_size(config: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """Attention heads and hidden size, whatever the model's family calls them."""
    inner = config.get("text_config")
    config = {**config, **inner} if isinstance(inner, dict) else config
    heads, hidden = (
        next((config[key] for key in keys if isinstance(config.get(key), int)), None)
        for keys in (_HEADS, _HIDDEN_SIZE)
    )
    return heads, hidden
