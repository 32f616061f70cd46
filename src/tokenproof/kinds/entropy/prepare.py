"""`prepare_entropy`: documents to the shards that BLT's training reads."""

import time
from collections.abc import Sequence

from tokenproof.core.arguments import require_choice
from tokenproof.core.files import StrPath
from tokenproof.core.progress import OnProgress
from tokenproof.jobs.run import find_inputs, run
from tokenproof.kinds.entropy.checkpoint import find_checkpoint
from tokenproof.kinds.entropy.model import device_for
from tokenproof.kinds.entropy.recipe import EntropyRecipe
from tokenproof.kinds.entropy.settings import EntropySettings
from tokenproof.records.ambiguities import settled_by
from tokenproof.records.input import Inputs
from tokenproof.records.options import one_or_several
from tokenproof.records.selection import Globs, Selection
from tokenproof.report.keywords import hints_name_keywords
from tokenproof.report.report import Report
from tokenproof.storage.paths import as_path
from tokenproof.workers.executor import Executor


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
    include: Globs = None,
    ignore: Globs = None,
    text_field: str | Sequence[str] | None = None,
    documents: str | None = None,
    separator: str | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    allow_cut: bool = False,
    limit: int | None = None,
    on_error: str = "fail",
    workers: int | None = None,
    executor: str = "local",
    shard: str | tuple[int, int] | None = None,
    overwrite: bool = False,
    progress: OnProgress | None = None,
) -> Report:
    """Score every byte with an entropy model, and make `output` a BLT `preprocess_dir`.

    `model` is a checkpoint's folder, its file of weights, or a hub name. The device defaults to
    CUDA if there is one, and the precision to bf16 there and fp32 on a CPU. Raises
    `tokenproof.Error` if the job cannot be done; calling it again goes on where it broke.
    """
    started = time.perf_counter()
    require_choice("--device", device or "cpu", ("cpu", "cuda"))
    with Executor(executor, workers, shard) as running:
        device = device_for(running, device)
        settings = EntropySettings(
            model_name=model_name,
            precision=precision or ("bf16" if device == "cuda" else "fp32"),
            carry_context=bool(carry_context),
            text_field=one_or_several(text_field),
            documents=documents or "file",
            separator=separator,
            input_format=input_format,
            encoding=encoding,
            limit=limit,
            on_error=on_error,
        )
        checkpoint, place = find_checkpoint(model), as_path(output)
        selection, settled = Selection(include, ignore), settled_by(documents, allow_cut)
        found = find_inputs(place, settings, inputs, selection=selection, settled=settled)
        recipe = EntropyRecipe(settings, checkpoint, device, found.inputs)
        return run(recipe, found, place, running, overwrite, progress, started)
