"""The settings of `prepare tokens`, and what its manifest says about the result."""

from typing import Literal

import msgspec

from tokenproof.core.arguments import bad_argument, require_text_settings
from tokenproof.core.hints import Hint
from tokenproof.dataset.folder import Count, Folder
from tokenproof.dataset.sources import OriginEntry
from tokenproof.jobs.manifest import Manifest, checked
from tokenproof.records.options import ReadOptions, RecordOptions
from tokenproof.storage.paths import AnyPath

RECIPE = "tokens"
SPLITS = ("train", "val")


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


def splits_for(val: float | None, val_input: object) -> tuple[str, ...]:
    if val and val_input is not None:
        cause = Hint("{--val} and {--val-input} both choose the validation set.")
        raise bad_argument(cause, "Give only one.")
    return SPLITS if val or val_input is not None else SPLITS[:1]


class SplitCounts(msgspec.Struct):
    documents: Count = 0
    tokens: Count = 0


class Contents(msgspec.Struct, kw_only=True):
    """`end_id` closes each document, be it the delimiter or the end of the template."""

    dtype: Literal["uint8", "uint16", "uint32", "int32"]
    vocabulary_size: Count
    end_id: Count | None
    text_bytes: Count
    splits: dict[str, SplitCounts]
    engine: str
    prove: str
    # The library and version whose ids these are, if that is known.
    reference: str | None


def token_folder(path: AnyPath, manifest: Manifest) -> Folder:
    settings = checked(path, manifest.settings, TokenSettings)
    contents = checked(path, manifest.contents, Contents)
    return Folder(
        path=path,
        manifest=manifest,
        layout_name=settings.layout,
        dtype=contents.dtype,
        vocabulary_size=contents.vocabulary_size,
        counts=msgspec.to_builtins(contents.splits),
        origins=[OriginEntry(RecordOptions.of(settings), manifest.inputs)],
        val=settings.val,
        delimiter=settings.eot,
        end_id=contents.end_id,
        is_in_parts=settings.part_size is not None,
    )
