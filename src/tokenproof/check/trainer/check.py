"""`check trainer`: does a training step learn what its data says?"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tokenproof.base.arguments import bad_argument, named_checks, require_number
from tokenproof.base.files import StrPath
from tokenproof.base.hints import Hint
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.base.report.report import Report
from tokenproof.check.trainer.script import check_script

_PARTS = ("batches", "attention", "loss")


@hints_name_keywords
def check_trainer(
    trainer: Any | Sequence[StrPath],
    *,
    module: bool = False,
    tokenizer: StrPath | Any = None,
    only: str | Iterable[str] | None = None,
    tolerance: float | None = None,
) -> Report:
    """Run the first step of a `transformers.Trainer`, and compare it with a plain reference.

    The batches get the checks of `verify`. No token may see a later one, another sequence or its
    padding. The gradient must be that of the mean loss over all trained tokens, with each sequence
    run alone. `only` chooses among "batches", "attention" and "loss". The trainer is left as it
    was. Under torchrun, every rank must make this call.

    In place of a trainer, pass a list of a script and its arguments, or with `module` a module's
    name. It is run in another process, up to its call of `train`.
    """
    parts = named_checks(_PARTS if only is None else only, _PARTS)
    if tolerance is not None:
        require_number("--tolerance", tolerance, 0)
    if isinstance(trainer, list | tuple):
        return check_script(trainer, module, (parts, tokenizer, tolerance))
    home = sys.modules.get("transformers.trainer")
    if home is None or not isinstance(trainer, home.Trainer):
        hint = "Pass a Trainer of transformers or a subclass, or a script as ['train.py', ...]."
        raise bad_argument(f"A {type(trainer).__name__} is no trainer.", hint)
    if module:
        raise bad_argument(Hint("{--module} is for a script, and not for a trainer."))
    from tokenproof.check.trainer.judge import judge_trainer  # It imports torch.

    return judge_trainer(trainer, parts, tokenizer, tolerance)
