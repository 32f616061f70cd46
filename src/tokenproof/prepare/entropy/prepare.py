"""`prepare_entropy`: documents to the shards that BLT's training reads."""

import time
from typing import Unpack

from tokenproof.base.arguments import require_choice
from tokenproof.base.files import StrPath
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.base.report.report import Report
from tokenproof.base.storage.paths import as_path
from tokenproof.inputs.input import Inputs
from tokenproof.inputs.keywords import RecordKeywords, TextKeywords, read_settings
from tokenproof.jobs.run import find_inputs, run
from tokenproof.jobs.workers.executor import Executor, JobKeywords
from tokenproof.prepare.entropy.checkpoint import find_checkpoint
from tokenproof.prepare.entropy.model import device_for
from tokenproof.prepare.entropy.recipe import EntropyRecipe
from tokenproof.prepare.entropy.settings import EntropySettings


class EntropyKeywords(RecordKeywords, TextKeywords, JobKeywords):
    pass


@hints_name_keywords
def prepare_entropy(
    inputs: Inputs,
    output: StrPath,
    model: StrPath,
    *,
    model_name: str = "transformer_100m",
    precision: str | None = None,
    device: str | None = None,
    carry_context: bool = False,
    **keywords: Unpack[EntropyKeywords],
) -> Report:
    """Score every byte with an entropy model, and make `output` a BLT `preprocess_dir`.

    `model` is a checkpoint's folder, its file of weights, or a hub name. The device defaults to
    CUDA if there is one, and the precision to bf16 there and fp32 on a CPU. Raises
    `tokenproof.Error` if the job cannot be done; calling it again goes on where it broke.
    """
    started = time.perf_counter()
    require_choice("--device", device or "cpu", ("cpu", "cuda"))
    with Executor.of(keywords) as running:
        device = device_for(running, device)
        settings = EntropySettings(
            **read_settings(keywords),
            model_name=model_name,
            precision=precision or ("bf16" if device == "cuda" else "fp32"),
            carry_context=bool(carry_context),
        )
        checkpoint, place = find_checkpoint(model), as_path(output)
        found = find_inputs(place, settings, keywords, inputs)
        recipe = EntropyRecipe(settings, checkpoint, device, found.inputs)
        return run(recipe, found, place, running, keywords, started)
