"""`prepare_tokens`: from arguments to a recipe, which is then run."""

import os
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from tokenproof.core.arguments import idle_flag, require_choice, require_size
from tokenproof.core.files import StrPath
from tokenproof.core.progress import OnProgress
from tokenproof.kinds.tokens.settings import TokenSettings, splits_for
from tokenproof.records.ambiguities import settled_by
from tokenproof.records.input import Inputs
from tokenproof.records.options import names_in, one_or_several
from tokenproof.records.selection import Globs, Selection
from tokenproof.report.keywords import hints_name_keywords
from tokenproof.report.report import Report
from tokenproof.storage.paths import AnyPath, as_path
from tokenproof.tokenizer.choice import loading_ahead
from tokenproof.tokenizer.opening import given_tokenizer
from tokenproof.workers.executor import Executor
from tokenproof.workers.pool import can_fork


@hints_name_keywords
def prepare_tokens(
    inputs: Inputs,
    output: StrPath,
    tokenizer: Any = "bytes",
    *,
    layout: str = "bin",
    include: Globs = None,
    ignore: Globs = None,
    text_field: str | Sequence[str] | None = None,
    where: str | Sequence[str] | None = None,
    documents: str | None = None,
    separator: str | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    allow_cut: bool = False,
    limit: int | None = None,
    val: float | None = None,
    val_input: Inputs | None = None,
    eot: str | int | None = None,
    no_bos: bool = False,
    dtype: Any = None,
    special_tokens: str | None = None,
    prove: str = "sample",
    on_error: str = "fail",
    part_size: int | str | None = None,
    workers: int | None = None,
    executor: str = "local",
    shard: str | tuple[int, int] | None = None,
    overwrite: bool = False,
    progress: OnProgress | None = None,
) -> Report:
    """Turn text into token files and a manifest in the folder `output`.

    `inputs` is a path, a folder, a glob, a URL, "-", a list of those, a DataFrame, or an iterable
    of records such as `{"text": ...}`. `tokenizer` may also be a loaded one. The keywords are the
    flags of `tokenproof prepare tokens`. `progress` is called now and then with the fraction done
    and the documents so far.

    Raises `tokenproof.Error` if the job cannot be done. Calling it again goes on where it broke.
    """
    started = time.perf_counter()
    running = Executor(executor, workers, shard)
    require_choice("--prove", prove, ("sample", "all"))
    splits = splits_for(val, val_input)
    settings = TokenSettings(
        layout=layout,
        text_field=one_or_several(text_field),
        where=names_in(where) or msgspec.UNSET,
        documents=documents or "file",
        separator=separator,
        input_format=input_format,
        encoding=encoding,
        limit=limit,
        val=val or None,
        no_bos=bool(no_bos),
        special_tokens=special_tokens or "text",
        on_error=on_error,
        part_size=None if part_size is None else require_size("--part-size", part_size),
    )
    place, file = as_path(output), given_tokenizer(tokenizer)

    will_encode = executor == "local" and (overwrite or not _looks_finished(place))
    is_shared = will_encode and prove == "sample" and can_fork()
    with loading_ahead(file, settings.parse_special, with_fast_engine=is_shared):
        # These import NumPy, which is worth doing while the tokenizer loads.
        from tokenproof.dataset.layouts.table import token_layouts
        from tokenproof.dataset.width import as_dtype
        from tokenproof.jobs.run import find_inputs, run
        from tokenproof.kinds.tokens.document_format import DocumentFormat
        from tokenproof.kinds.tokens.recipe import TokenRecipe

        require_choice("--layout", layout, token_layouts())
        if dtype is not None:
            settings = msgspec.structs.replace(settings, dtype=as_dtype(dtype).name)
        stored = DocumentFormat.resolve(file, settings, eot)
        recipe = TokenRecipe(stored, splits, prove, refuses_markers=special_tokens is None)
        selection, settled = Selection(include, ignore), settled_by(documents, allow_cut)
        found = find_inputs(
            place, settings, inputs, val_input, recipe.owns, selection, settled, True
        )
    with running:
        report = run(recipe, found, place, running, overwrite, progress, started)
    if no_bos and not stored.dropped_prefix:
        report.findings.append(idle_flag("--no-bos", "nothing is put before a document's text"))
    if file is None and settings.parse_special:
        report.findings.append(idle_flag("--special-tokens", "bytes have no special tokens"))
    return report


def _looks_finished(output: AnyPath) -> bool:
    return os.path.exists(f"{output}/manifest.json")
