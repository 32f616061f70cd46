"""`prepare_bert`: from arguments to a recipe, which is then run."""

import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from tokenproof.base.arguments import bad_argument, require_choice
from tokenproof.base.files import StrPath, system_errors
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.base.report.report import Report
from tokenproof.base.storage.paths import as_path
from tokenproof.inputs.input import Input, Inputs, file_input
from tokenproof.inputs.keywords import FolderKeywords
from tokenproof.inputs.options import ReadOptions
from tokenproof.jobs.run import find_inputs, run
from tokenproof.jobs.workers.executor import Executor, JobKeywords
from tokenproof.prepare.bert.recipe import BertRecipe
from tokenproof.prepare.bert.settings import PRESETS, BertSettings
from tokenproof.prepare.bert.vocabulary import find_vocabulary


class BertKeywords(FolderKeywords, JobKeywords):
    pass


@hints_name_keywords
def prepare_bert(
    inputs: Inputs,
    output: StrPath,
    vocab: StrPath,
    *,
    preset: str | None = None,
    format: str = "tfrecord",
    variable_length: bool = False,
    max_seq_length: int | None = None,
    max_predictions_per_seq: int | None = None,
    random_seed: int = 12345,
    dupe_factor: int = 10,
    masked_lm_prob: float = 0.15,
    short_seq_prob: float = 0.1,
    do_lower_case: bool = True,
    do_whole_word_mask: bool = False,
    preserve_unused_tokens: bool = False,
    eval_pick: int | None = None,
    **keywords: Unpack[BertKeywords],
) -> Report:
    """Write BERT pre-training samples for each input file, and a manifest, in the folder `output`.

    Inputs are plain text with a sentence on each line and a blank line between documents. `vocab`
    is a hub name, a `vocab.txt`, or its folder. The two lengths default to 128 and 20, or to the
    preset's. Raises `tokenproof.Error` if the job cannot be done.
    """
    started = time.perf_counter()
    running = Executor.of(keywords)
    if preset is not None:
        require_choice("--preset", preset, list(PRESETS))
    lengths = {"max_seq_length": max_seq_length, "max_predictions_per_seq": max_predictions_per_seq}
    given = {name: value for name, value in lengths.items() if value is not None}
    settings = BertSettings(
        **PRESETS.get(preset or "", {}) | given,
        random_seed=random_seed,
        dupe_factor=dupe_factor,
        masked_lm_prob=masked_lm_prob,
        short_seq_prob=short_seq_prob,
        do_lower_case=bool(do_lower_case),
        do_whole_word_mask=bool(do_whole_word_mask),
        preserve_unused_tokens=bool(preserve_unused_tokens),
        eval_pick=eval_pick,
        format=format,
        on_error=keywords.get("on_error", "fail"),
        variable_length=bool(variable_length),
    )
    vocabulary = find_vocabulary(vocab)
    place = as_path(output)
    found = find_inputs(place, ReadOptions(), keywords, inputs)
    with running, system_errors(place), ExitStack() as copies:
        found.inputs = [_on_disk(each, running, copies) for each in found.inputs]
        recipe = BertRecipe(settings, vocabulary, found.inputs)
        return run(recipe, found, place, running, keywords, started)


def _on_disk(given: Input, executor: Executor, stack: ExitStack) -> Input:
    """A task reads all of its input, so a pipe is first copied to a temporary file."""
    if given.records is not None:
        raise bad_argument(
            "prepare bert needs text files, and was given none.", "Pass their paths."
        )
    if given.size is not None:
        return given
    if executor.is_spread:
        raise bad_argument("Other machines cannot read a pipe.", "Save it as a file first.")
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "stdin")
    with (
        given.path.open("rb") if given.path else sys.stdin.buffer as pipe,
        path.open("wb") as copy,
    ):
        shutil.copyfileobj(pipe, copy)
    return file_input(path, given.split)
