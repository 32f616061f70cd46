"""The settings of `prepare tokens`, and what its manifest says about the result."""

from typing import Annotated, Literal

import msgspec

from tokenproof.core.arguments import bad_argument, require_choice
from tokenproof.records.options import ReadOptions

RECIPE = "tokens"
SPLITS = ("train", "val")
Count = Annotated[int, msgspec.Meta(ge=0)]


class TokenSettings(ReadOptions, frozen=True, kw_only=True):
    """With the tokenizer, these decide every byte. `eot` is the delimiter's id, if one is added."""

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


def require_text_settings(special_tokens: str, val: float | None) -> None:
    require_choice("--special-tokens", special_tokens, ("text", "parse"))
    if val is not None and not (isinstance(val, int | float) and 0 < val < 1):
        raise bad_argument(
            f"--val must be a fraction between 0 and 1; got {val!r}.",
            "For a tenth of the documents, pass 0.1.",
        )


def splits_for(val: float | None, val_input: object) -> tuple[str, ...]:
    if val and val_input is not None:
        cause = "--val and --val-input both choose the validation set."
        raise bad_argument(cause, "Give only one.")
    return SPLITS if val or val_input is not None else SPLITS[:1]


class SplitCounts(msgspec.Struct):
    documents: Count = 0
    tokens: Count = 0


class Contents(msgspec.Struct, kw_only=True):
    """`end_id` closes each document, be it the delimiter or the end of the template.

    A converted folder has only the fields without a default.
    """

    dtype: Literal["uint8", "uint16", "uint32", "int32"]
    vocabulary_size: Count
    end_id: Count | None
    text_bytes: Count = 0
    splits: dict[str, SplitCounts]
    engine: str = ""
    prove: str = ""
    # The library and version whose ids these are. Folders of 0.2.0 do not say.
    reference: str | None = None

    @property
    def made_by(self) -> str | None:
        """The reference. A folder of 0.2.0 names it only if it was also the engine."""
        return self.reference or (self.engine if self.engine.startswith("tokenizers ") else None)
