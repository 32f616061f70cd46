"""What the manifest of token data says about the result."""

from typing import Literal

import msgspec

from tokenproof.dataset.folder import Count, Folder
from tokenproof.dataset.sources import OriginEntry
from tokenproof.jobs.manifest import Manifest, checked
from tokenproof.kinds.tokens.settings import TokenSettings
from tokenproof.records.options import RecordOptions
from tokenproof.storage.paths import AnyPath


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
