"""From what `load` was given to the datasets of a mixture, and their shares."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

from numpy.typing import DTypeLike

from tokenproof.core.arguments import bad_argument, require_integer
from tokenproof.core.files import StrPath
from tokenproof.datasets.documents import Documents
from tokenproof.datasets.ids import (
    open_ids,
    require_joinable,
    require_one_delimiter,
    require_one_tokenizer,
)
from tokenproof.datasets.tokens import TokenDataset
from tokenproof.layouts.listing import require_clear_splits
from tokenproof.loading.chat_samples import ChatSamples
from tokenproof.loading.order import SMALLEST_SHARE, Shuffle, slots_for
from tokenproof.loading.samples import Samples
from tokenproof.loading.token_samples import TokenSamples

# One dataset, several that are read as one, or a mixture of either with weights.
Paths: TypeAlias = StrPath | Iterable[StrPath] | Mapping[Any, float] | Iterable[tuple[Any, float]]


def open_mixture(
    path: Paths, split: str | None, seq_len: int, dtype: DTypeLike | None, eot: int | None
) -> tuple[list[Samples], tuple[int, ...]]:
    """The datasets, and the places that each has in a period.

    Without `split`, a file is itself and anything else gives its training data.
    """
    eot = None if eot is None else require_integer("eot", eot, 0)
    groups, weights = _mixture(path)
    opened = [[open_ids(each, dtype) for each in group] for group in groups]
    datasets = [dataset for group in opened for dataset in group]
    require_one_tokenizer(datasets)
    require_one_delimiter(datasets)
    for dataset in datasets:
        if isinstance(dataset, TokenDataset):
            require_clear_splits(dataset.files, "Pass a list of the files that are meant.")
            dataset.require_split(split)
    split = split or "train"
    sources: list[Samples] = []
    for group in opened:
        require_joinable(group)
        parts = [Documents(dataset, split, eot) for dataset in group]
        sources.append((ChatSamples if parts[0].chats else TokenSamples)(parts, split, seq_len))
    return sources, slots_for(weights)


def checked_shuffle(shuffle: object) -> Shuffle:
    if isinstance(shuffle, str) and shuffle != "block":
        raise bad_argument(f'shuffle must be True, False or "block"; got {shuffle!r}.')
    return "block" if shuffle == "block" else bool(shuffle)


def _mixture(path: Paths) -> tuple[list[Sequence[StrPath]], list[float]]:
    hint = "Pass one path, a list of paths, or a mixture such as {'web': 0.8, 'code': 0.2}."
    try:
        items: Any = path.items() if isinstance(path, Mapping) else path
        items = [path] if _is_path(path) else list(items)
        pairs = [(items, 1.0)] if all(map(_is_path, items)) else items
        groups = [[each] if _is_path(each) else list(each) for each, _ in pairs]
        is_valid = all(group and all(map(_is_path, group)) for group in groups)
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid or not all(isinstance(weight, Real) for _, weight in pairs):
        raise bad_argument("This is neither a path nor paths with weights.", hint)
    weights = [float(weight) for _, weight in pairs]
    if not all(
        0 < weight < math.inf and weight >= SMALLEST_SHARE * sum(weights) for weight in weights
    ):
        cause = f"Weights must be positive and at least {SMALLEST_SHARE} of their sum: {weights}."
        raise bad_argument(cause, "Leave out a dataset that is not wanted.")
    return list(groups), weights


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)
