"""`check_weights`: from arguments to a report."""

import os
from pathlib import Path

from tokenproof.base.extras import require
from tokenproof.base.files import StrPath
from tokenproof.base.findings import Error, Where
from tokenproof.base.progress import OnProgress
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.base.report.report import Report
from tokenproof.tokenizer.gguf_file import is_gguf
from tokenproof.tokenizer.model_home import model_home
from tokenproof.tokenizer.pretrained import quiet_transformers

# What the other modules of this package import. The last came with transformers 5.
_NEEDED = ("torch", "safetensors", "gguf", "transformers.integrations.gguf")


@hints_name_keywords
def check_weights(
    result: StrPath,
    against: StrPath,
    *,
    base: StrPath | None = None,
    progress: OnProgress | None = None,
) -> Report:
    """Check that `result`, a model's folder or a GGUF file, holds the weights of `against`.

    `against` is a folder, a hub name or a PEFT adapter. Each tensor may differ by what its number
    format explains. With an adapter or a `base`, `stats["update_kept"]` is the share of the
    fine-tuning that the result holds. The model is never run, and one tensor is read at a time.
    """
    path = Path(os.path.expanduser(result))
    is_file = os.path.isfile(path)
    if is_file and not is_gguf(path):
        hint = "Name a GGUF file, or the folder that holds config.json."
        raise Error("bad-model", "This file does not begin as GGUF does.", Where(str(path)), hint)
    home = None if is_file else model_home(result)
    original, base_home = model_home(against), None if base is None else model_home(base)
    with quiet_transformers("weights", "check weights"):
        require_libraries("check weights")
        from tokenproof.check.weights.judge import WeightCheck
        from tokenproof.check.weights.reference import open_reference
        from tokenproof.check.weights.report import WeightFigures
        from tokenproof.check.weights.result import open_folder, open_gguf

        reference = open_reference(original, base_home)
        saved = open_folder(home, reference) if home else open_gguf(path, reference)
        base_name = reference.base_home.name if reference.base_home else None
        figures = WeightFigures(result=str(result), original=str(against), base=base_name)
        check = WeightCheck(saved, reference, figures)
        check.run(progress)
    return Report(check.findings, figures)


def require_libraries(needed_by: str) -> None:
    for module in _NEEDED:
        require(module, "weights", needed_by)
