"""`prepare_tokens`: from arguments to a recipe, which is then run."""

import os
import time
from typing import Any, Unpack

import msgspec

from tokenproof.base.arguments import idle_flag, require_choice, require_size
from tokenproof.base.files import StrPath
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.base.report.report import Report
from tokenproof.base.storage.paths import AnyPath, as_path
from tokenproof.inputs.input import Inputs
from tokenproof.inputs.keywords import RecordKeywords, TextKeywords, read_settings
from tokenproof.jobs.workers.executor import Executor, JobKeywords
from tokenproof.jobs.workers.pool import can_fork
from tokenproof.prepare.tokens.settings import TokenSettings, splits_for
from tokenproof.tokenizer.choice import loading_ahead
from tokenproof.tokenizer.opening import given_tokenizer


class TokenKeywords(RecordKeywords, TextKeywords, JobKeywords):
    pass


@hints_name_keywords
def prepare_tokens(
    inputs: Inputs,
    output: StrPath,
    tokenizer: Any = "bytes",
    *,
    layout: str = "bin",
    val: float | None = None,
    val_input: Inputs | None = None,
    eot: str | int | None = None,
    no_bos: bool = False,
    dtype: Any = None,
    special_tokens: str | None = None,
    prove: str = "sample",
    part_size: int | str | None = None,
    **keywords: Unpack[TokenKeywords],
) -> Report:
    """Turn text into token files and a manifest in the folder `output`.

    `inputs` is a path, a folder, a glob, a URL, "-", a list of those, a DataFrame, or an iterable
    of records such as `{"text": ...}`. `tokenizer` may also be a loaded one. The keywords are the
    flags of `tokenproof prepare tokens`. `progress` is called now and then with the fraction done
    and the documents so far.

    Raises `tokenproof.Error` if the job cannot be done. Calling it again goes on where it broke.
    """
    started = time.perf_counter()
    running = Executor.of(keywords)
    require_choice("--prove", prove, ("sample", "all"))
    splits = splits_for(val, val_input)
    settings = TokenSettings(
        **read_settings(keywords),
        layout=layout,
        val=val or None,
        no_bos=bool(no_bos),
        special_tokens=special_tokens or "text",
        part_size=None if part_size is None else require_size("--part-size", part_size),
    )
    place, file = as_path(output), given_tokenizer(tokenizer)

    will_encode = not running.uses_ray and (keywords.get("overwrite") or not _looks_finished(place))
    is_shared = will_encode and prove == "sample" and can_fork()
    with loading_ahead(file, settings.parse_special, with_fast_engine=is_shared):
        # These import NumPy, which is worth doing while the tokenizer loads.
        from tokenproof.dataset.layouts.table import token_layouts
        from tokenproof.dataset.width import as_dtype
        from tokenproof.jobs.run import find_inputs, run
        from tokenproof.prepare.tokens.document_format import DocumentFormat
        from tokenproof.prepare.tokens.recipe import TokenRecipe

        require_choice("--layout", layout, token_layouts())
        if dtype is not None:
            settings = msgspec.structs.replace(settings, dtype=as_dtype(dtype).name)
        stored = DocumentFormat.resolve(file, settings, eot)
        recipe = TokenRecipe(stored, splits, prove, refuses_markers=special_tokens is None)
        found = find_inputs(
            place, settings, keywords, inputs, val_input, recipe.owns, has_val_input=True
        )
    with running:
        report = run(recipe, found, place, running, keywords, started)
    if no_bos and not stored.dropped_prefix:
        report.findings.append(idle_flag("--no-bos", "nothing is put before a document's text"))
    if file is None and settings.parse_special:
        report.findings.append(idle_flag("--special-tokens", "bytes have no special tokens"))
    return report


def _looks_finished(output: AnyPath) -> bool:
    return os.path.exists(f"{output}/manifest.json")
