"""What the manifest of a converted folder says about the datasets that it was made from."""

from typing import Annotated, Any, Literal

import msgspec

from tokenproof.dataset.delimiters import Delimiter
from tokenproof.dataset.folder import Count
from tokenproof.dataset.sources import OriginEntry
from tokenproof.prepare.chat.settings import ChatSettings
from tokenproof.prepare.tokens.contents import SplitCounts

EXCLUDED = "excluded.jsonl"


class DrawnEpochs(msgspec.Struct):
    """A shuffle took each document `epochs` times, and once more if its next key is below `key`."""

    seed: int
    epochs: Annotated[int, msgspec.Meta(ge=0, le=1_000_000)]
    key: Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class Share(msgspec.Struct):
    """What a shuffle took from a dataset, or from several that were read as one."""

    dataset: str
    tokens: int
    share: float
    epochs: float


class ShuffleSettings(msgspec.Struct):
    seed: int
    # How many of the datasets, in their order, form each feed.
    feeds: list[int]
    # For each phase: each feed's share, and unless they were left to the default, its tokens.
    weights: list[list[float]]
    tokens: list[int]


class PartEntry(msgspec.Struct, omit_defaults=True):
    """One split of a source dataset."""

    dataset: str
    split: str
    # Indexes into the manifest's inputs: the source's own manifest, or else its files of ids.
    inputs: list[Count]
    dtype: str
    # The id that shows where documents end, in files without an index.
    boundary: int | None
    # The delimiter that these documents have, if it may be moved to suit the new layout.
    delimiter: Delimiter | None
    # The offset added to a document's record number, or to its own number if it has no record.
    first_record: Count
    has_records: bool
    drawn: DrawnEpochs | None = None


class Lineage(msgspec.Struct, omit_defaults=True):
    """Records are numbered through all the origins, from 0."""

    parts: list[PartEntry]
    origins: list[OriginEntry]
    # Whether this conversion or an earlier one has shuffled the documents.
    reordered: bool = False
    mixture: list[Share] | None = None


class Excluded(msgspec.Struct):
    """A line of excluded.jsonl, which is also a document list."""

    document: Count
    split: str
    dataset: str
    part: Count


class ConvertedTokenSettings(msgspec.Struct, omit_defaults=True):
    """The first four mean what they do for `prepare tokens`."""

    layout: str
    dtype: str
    eot: int | None
    no_bos: bool = False
    # A digest of the excluded documents.
    exclude: str | None = None
    # For each part without a manifest: the type of its ids, and how its documents are told apart.
    input_dtype: list[str] = []
    input_delimiters: list[dict[str, Any]] = []
    shuffle: ShuffleSettings | None = None
    part_size: int | None = None


class TokenContents(msgspec.Struct):
    dtype: Literal["uint8", "uint16", "uint32", "int32"]
    vocabulary_size: Count
    end_id: Count | None
    splits: dict[str, SplitCounts]


class ConvertedChatSettings(ChatSettings, frozen=True, kw_only=True):
    """The settings of the first source that has a template, and a digest of the exclusions."""

    exclude: str | None = None
    # Under --pack, the kind of data that was packed. Packing changes the order of documents.
    repacked: Literal["tokens", "chat"] | msgspec.UnsetType = msgspec.UNSET
    shuffle: ShuffleSettings | msgspec.UnsetType = msgspec.UNSET
