"""The settings of `prepare tokens`."""

from typing import Literal

import msgspec

from tokenproof.base.arguments import bad_argument, require_text_settings
from tokenproof.base.hints import Hint
from tokenproof.inputs.options import ReadOptions

RECIPE = "tokens"
SPLITS = ("train", "val")


class TokenSettings(ReadOptions, frozen=True, kw_only=True):
    """With the tokenizer, these determine the output. `eot` is the id of an added delimiter."""

    layout: str = "bin"
    val: float | None = None
    eot: int | None = None
    special_tokens: str = "text"
    part_size: int | None = None
    # These two are left out of the manifest unless they change the output.
    dtype: Literal["uint8", "uint16", "uint32", "int32"] | msgspec.UnsetType = msgspec.UNSET
    no_bos: bool | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self) -> None:
        super().__post_init__()
        require_text_settings(self.special_tokens, self.val)

    @property
    def parse_special(self) -> bool:
        return self.special_tokens == "parse"


def splits_for(val: float | None, val_input: object) -> tuple[str, ...]:
    if val and val_input is not None:
        cause = Hint("{--val} and {--val-input} both choose the validation set.")
        raise bad_argument(cause, "Give only one.")
    return SPLITS if val or val_input is not None else SPLITS[:1]
