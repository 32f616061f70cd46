"""The settings of `prepare entropy`."""

import re
from typing import ClassVar

from tokenproof.base.arguments import bad_argument, require_choice
from tokenproof.base.hints import Hint
from tokenproof.inputs.options import ReadOptions

RECIPE = "entropy"


class EntropySettings(ReadOptions, frozen=True, kw_only=True):
    # In the order in which BLT looks for them.
    id_fields: ClassVar = ("sample_id", "title", "qid", "paper_id", "path", "url", "id")

    model_name: str = "transformer_100m"
    precision: str = "fp32"
    carry_context: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("--precision", self.precision, ("fp32", "bf16"))
        if not re.fullmatch(r"\w[\w.+-]{0,99}", str(self.model_name)):
            raise bad_argument(
                Hint("{--model-name} must be a folder's name; got {!r}.", self.model_name)
            )
