"""Turns the arguments of `load` into a plan and its opened datasets."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain, islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tokenproof.base.arguments import bad_argument, require_integer
from tokenproof.base.arrays import offsets_from
from tokenproof.base.files import StrPath
from tokenproof.base.hints import Hint, Option
from tokenproof.base.storage.paths import as_path
from tokenproof.dataset.dataset import require_compatible, require_distinct
from tokenproof.dataset.layouts.layout import Widths
from tokenproof.dataset.layouts.table import read_files
from tokenproof.dataset.listing import files_of_ids, require_clear_splits
from tokenproof.dataset.lists import DocumentList, listed_in
from tokenproof.dataset.opening import find_dataset
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import Positions
from tokenproof.dataset.views import concat
from tokenproof.jobs import older
from tokenproof.loader.order import SMALLEST_SHARE, Shuffle, slots_for
from tokenproof.loader.plan import Phase, Plan, are_weights, is_number, is_plan, read_plan
from tokenproof.loader.row_samples import RowSamples
from tokenproof.loader.samples import Samples
from tokenproof.loader.token_samples import TokenSamples

# One dataset, several that are read as one, a mixture of either with weights, or a plan.
Paths: TypeAlias = StrPath | Iterable[StrPath] | Mapping[Any, Any] | Iterable[tuple[Any, float]]
Weights: TypeAlias = Sequence[float] | Mapping[Any, float]


def plan_of(path: Paths, seq_len: int | None, weights: Weights | None = None) -> Plan:
    """Read a plan. Any other `path` becomes a plan with one endless phase."""
    if is_plan(path := unlisted(path)):
        for flag, value in (("--seq-len", seq_len), ("--weights", weights)):
            if value is not None:
                cause = Hint("Each phase of a plan has its own, so {} has no use.", Option(flag))
                raise bad_argument(cause, "Leave it out.")
        return read_plan(path)
    seq_len = require_integer("--seq-len", seq_len, 1)
    path = path if weights is None else _weighted(path, weights)
    groups, shares = _mixture(path)
    return Plan(groups, [Phase(seq_len, tuple(range(len(groups))), slots_for(shares))], seq_len)


def unlisted(path: Any) -> Any:
    """The command line gives a list, also of one path."""
    is_alone = isinstance(path, list | tuple) and len(path) == 1 and _is_path(path[0])
    return path[0] if is_alone else path


def _weighted(path: Any, weights: Weights) -> Paths:
    paths = [path] if _is_path(path) else path
    if isinstance(paths, list | tuple) and isinstance(weights, Mapping):
        by_name = {str(name): weight for name, weight in weights.items()}
        weights = [by_name[str(each)] for each in paths if str(each) in by_name]
        weights = weights if len(weights) == len(by_name) else []
    if not isinstance(paths, list | tuple) or np.shape(weights) != (len(paths),):  # type: ignore[arg-type]
        raise bad_argument(Hint("{--weights} needs one number for each path."))
    return list(zip(paths, weights, strict=True))


def open_datasets(
    plan: Plan,
    split: str | None,
    dtype: DTypeLike | None,
    eot: int | None,
    exclude: DocumentList | None = None,
    tokenizer: StrPath | None = None,
) -> list[Samples]:
    """Open each of the plan's datasets as samples of `max_seq_len` tokens.

    Without `split`, a single file is read whatever its split, and other paths give train.
    """
    eot = None if eot is None else require_integer("eot", eot, 0)
    opened = []
    for number, group in enumerate(plan.datasets):
        with _about_dataset(plan, number):
            opened.append([find_dataset(as_path(path), tokenizer, dtype, eot) for path in group])
    datasets = list(chain.from_iterable(opened))
    require_compatible(datasets)
    parts = []
    for dataset in datasets:
        require_clear_splits(dataset.files, "Pass a list of the files that are meant.")
        parts.append(dataset.split(split))
        parts[-1].require_trainable()
    listed = listed_in(() if exclude is None else exclude, parts)

    samples: list[Samples] = []
    remaining = iter(zip(parts, listed, strict=True))
    for number, datasets in enumerate(opened):
        require_distinct(datasets)
        own_parts, own_lists = zip(*islice(remaining, len(datasets)), strict=True)
        whole, untrained = concat(own_parts), _numbered_through(own_parts, own_lists)
        pad_id = next((each.folder.pad_id for each in datasets if each.folder), 0)
        with _about_dataset(plan, number):
            if whole.mask is None:
                samples.append(TokenSamples(whole, plan.max_seq_len, untrained))
            else:
                samples.append(RowSamples(whole, plan.max_seq_len, untrained, pad_id))
    return samples


def _numbered_through(parts: Sequence[Split], lists: Sequence[Positions]) -> Positions:
    # Counting the documents of a bare file takes a pass over it, so it is done only if needed.
    if not any(map(len, lists)):
        return lists[0]
    firsts = offsets_from(list(map(len, parts)))
    return np.concatenate([own + first for own, first in zip(lists, firsts, strict=False)])


def _about_dataset(plan: Plan, number: int) -> AbstractContextManager[None]:
    if plan.is_endless:
        return nullcontext()
    first = next(n for n, phase in enumerate(plan.phases) if number in phase.datasets)
    return plan.about_data(first)


def as_read_by_0_2(dataset: Samples, wanted: str, boundaries: bool) -> Samples:
    """The token files that release 0.2 would have read, to resume a state that it saved."""
    split = dataset.split
    if len(split.parts) > 1 or split.history or split.mask is not None or len(dataset.untrained):
        return dataset
    path = as_path(split.dataset)
    files = older.files_of_split(files_of_ids(path), wanted, path.is_dir())
    if not files:
        return dataset
    old = read_files(files, Widths(split.ids.dtype))
    old = replace(old, dataset=split.dataset, eot=split.eot)
    samples = TokenSamples(old, dataset.seq_len, dataset.untrained)
    if boundaries:
        samples.require_boundaries()
    return samples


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
    if is_valid and any(map(is_plan, chain.from_iterable(groups))):
        raise bad_argument("A plan stands alone, and not beside other paths.")
    if not is_valid or not all(is_number(weight) for _, weight in pairs):
        raise bad_argument("This is neither a path nor paths with weights.", hint)
    weights = [float(weight) for _, weight in pairs]
    if not are_weights(weights):
        cause = f"Weights must be positive and at least {SMALLEST_SHARE} of their sum: {weights}."
        raise bad_argument(cause, "Leave out a dataset that is not wanted.")
    return list(groups), weights


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)
