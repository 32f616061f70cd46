"""What the manifest of chat data says about its files."""

from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from tokenproof.base.report.summary import pinned
from tokenproof.base.storage.paths import AnyPath
from tokenproof.base.wording import count, listing, percent
from tokenproof.dataset.folder import Count, Folder
from tokenproof.dataset.rows import Rows
from tokenproof.dataset.sources import OriginEntry
from tokenproof.jobs.figures import OutputFigures, by_split
from tokenproof.jobs.manifest import Manifest, checked
from tokenproof.prepare.chat.settings import ChatSettings


class RowCounts(msgspec.Struct):
    conversations: Count = 0
    sequences: Count = 0
    rows: Count = 0
    tokens: Count = 0
    trained_tokens: Count = 0
    longest_row: Count = 0

    def add(self, rows: Rows) -> None:
        """Count everything except conversations, since one may continue in the next rows."""
        edges = rows.offsets[rows.row_offsets]
        self.sequences += len(rows.sources)
        self.rows += len(edges) - 1
        self.tokens += len(rows.ids)
        self.trained_tokens += int(rows.mask.sum())
        self.longest_row = max(self.longest_row, int((edges[1:] - edges[:-1]).max()))


class StoredContents(msgspec.Struct, kw_only=True):
    dtype: Literal["uint16", "uint32"]
    vocabulary_size: Count
    pad_id: Count
    splits: dict[str, RowCounts]


class ChatContents(StoredContents, kw_only=True):
    """Adds the fields that `prepare chat` records and `convert` does not."""

    replies: Count
    # Sequences beyond one per conversation, and their tokens.
    extra_sequences: Count
    extra_tokens: Count
    engine: str
    prove: str
    reference: str
    fields_left_out: list[str] = msgspec.field(default_factory=list)


def fill_of(manifest: Manifest, settings: ChatSettings) -> float | None:
    """The share of the packed rows' capacity that holds tokens. None if nothing is packed."""
    splits = manifest.contents["splits"].values()
    room: int = sum(split["rows"] for split in splits) * (settings.max_length or 0)
    tokens: int = sum(split["tokens"] for split in splits)
    return tokens / room if settings.pack and room else None


def masked_folder(path: AnyPath, manifest: Manifest, origins: list[OriginEntry]) -> Folder:
    settings = checked(path, manifest.settings, ChatSettings)
    contents = checked(path, manifest.contents, StoredContents)
    return Folder(
        path=path,
        manifest=manifest,
        layout_name=settings.layout,
        dtype=contents.dtype,
        vocabulary_size=contents.vocabulary_size,
        counts=msgspec.to_builtins(contents.splits),
        origins=origins,
        has_mask=True,
        is_packed=settings.pack,
        pad_id=contents.pad_id,
    )


class ChatFigures(OutputFigures, kw_only=True):
    tokenizer: str
    layout: str
    dtype: str
    vocabulary_size: int
    pad_id: int
    splits: dict[str, dict[str, int]]
    conversations: int
    sequences: int
    rows: int
    tokens: int
    trained_tokens: int
    longest_row: int
    fill: float | None
    replies: int
    extra_sequences: int
    extra_tokens: int
    stop_tokens: list[str]
    template_options: dict[str, Any]
    engine: str
    prove: str
    reference: str
    fields_left_out: list[str] = msgspec.field(default_factory=list)
    # These are not in the manifest, so they are unset if the output was up to date.
    conversations_proven: int | UnsetType = UNSET
    replies_cut: int | UnsetType = UNSET
    replies_straddled: int | UnsetType = UNSET

    def own_rows(self) -> list[tuple[str, str]]:
        replies = count(self.replies, "reply", "replies")
        trained = percent(self.trained_tokens / self.tokens)
        sequences = f"{self.sequences:,}"
        if self.extra_sequences:
            sequences += (
                f", of which {self.extra_sequences:,} ({count(self.extra_tokens, 'token')}) "
                "are extra, where the history that a server sends has changed"
            )
        fill = "" if self.fill is None else f", {percent(self.fill)} full"
        rows = [
            ("conversations", f"{by_split(self.splits, 'conversations')}, with {replies}"),
            ("sequences", sequences),
            ("rows", f"{self.rows:,}{fill}, the longest of {count(self.longest_row, 'token')}"),
            ("tokens", f"{by_split(self.splits, 'tokens')}, of which {trained} are trained"),
            ("tokenizer", pinned(self.tokenizer, self.commit)),
            ("stop tokens", listing(self.stop_tokens)),
        ]
        if names := self.fields_left_out:
            rows.append(("fields left out", listing(names, len(names))))
        if options := [f"{name}={value}" for name, value in self.template_options.items()]:
            rows.append(("template", listing(options)))
        if any(name.startswith("tokenizer/") for name in self.files):
            rows.append(("to serve it", "copy the files in tokenizer/ into the checkpoint"))
        if self.conversations_proven is not UNSET:
            proven = count(self.conversations_proven, "conversation")
            proof = f"The plain rule, in {self.reference}, gave the same ids for {proven}."
            rows += [("speed", f"{self.seconds:.1f} s, with {self.engine}"), ("proof", proof)]
        return rows
