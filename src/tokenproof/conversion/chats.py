"""Converts into rows with a mask: chat data, or any data under --pack.

Without --pack, packed rows are kept, apart from their excluded sequences.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from tokenproof.base.arrays import spread_ranges
from tokenproof.base.findings import Error
from tokenproof.base.hints import Hint
from tokenproof.conversion.lineage import ConvertedChatSettings, Lineage, ShuffleSettings
from tokenproof.conversion.parts import Part
from tokenproof.conversion.recipe import GROUP_TOKENS, Conversion, RecordedTokenizer
from tokenproof.conversion.tokens import require_one_framing
from tokenproof.dataset.layouts.layout import narrowest_dtype
from tokenproof.dataset.layouts.table import LAYOUTS
from tokenproof.dataset.rows import Rows
from tokenproof.dataset.stored import Positions, documents_at
from tokenproof.jobs.manifest import CONVERTED_CHAT, Manifest, checked
from tokenproof.jobs.recipe import Assembled
from tokenproof.jobs.results import Result
from tokenproof.jobs.workspace import Staging
from tokenproof.prepare.chat import serving_files
from tokenproof.prepare.chat.contents import fill_of
from tokenproof.prepare.chat.packability import require_packable
from tokenproof.prepare.chat.settings import ChatSettings
from tokenproof.prepare.chat.writing import SplitWriter
from tokenproof.tokenizer.tokenizer import Tokenizer
from tokenproof.tokenizer.vocabulary import declared_token


class ChatConversion(Conversion):
    name = CONVERTED_CHAT
    settings: ConvertedChatSettings

    def __init__(
        self,
        parts: list[Part],
        lineage: Lineage,
        tokenizer: RecordedTokenizer,
        layout: str | None,
        exclude: str | None,
        row_length: int | None,
        shuffle: ShuffleSettings | None,
    ) -> None:
        folders = [part.folder for part in parts if part.folder and part.folder.has_mask]
        size = tokenizer.size or 1 << 32
        super().__init__(parts, lineage, tokenizer, narrowest_dtype(size).name)
        first = parts[0].split
        for split in (part.split for part in parts):
            if (split.row_ends is None) != (first.row_ends is None) and not row_length:
                raise _unlike(first.dataset, split.dataset, "packing")
        if first.mask is None:
            require_one_framing([part for part in parts if len(part.split)])
            self._pad_id = parts[0].end_id or 0
        else:
            self._pad_id = folders[0].pad_id if folders else _pad_id_of(first.tokenizer.get())
        own = [checked(each.path, each.manifest.settings, ChatSettings) for each in folders]
        _require_one_format(dict(zip((str(each.path) for each in folders), own, strict=True)))

        limits = [each.max_length or 0 for each in own]
        is_packed = first.row_ends is not None
        if len(folders) < len(parts):
            limits += [part.split.longest_row if is_packed else 0 for part in parts]
        settings = next((each for each in own if each.template), ChatSettings())
        changes: dict[str, Any] = {
            "layout": layout or (first.layout.name if first.layout.writes_rows else "bin"),
            "pack": is_packed,
            "max_length": max(limits) if all(limits) else None,
            "exclude": exclude,
        }
        if shuffle:
            changes["shuffle"] = shuffle
            if is_packed:  # Whole documents are shuffled, so the rows are packed again.
                row_length = row_length or max(limits)
        if row_length:
            was_tokens = first.mask is None or any(
                each.manifest.settings.get("repacked") == "tokens" for each in folders
            )
            changes |= {"pack": True, "max_length": row_length}
            changes["repacked"] = "tokens" if was_tokens else "chat"
            _require_packable(parts, row_length, was_tokens)
        self._serving_files = {
            entry.name: folder.path / entry.name
            for folder in folders
            for entry in folder.manifest.outputs
            if entry.name in serving_files.NAMES
        }
        self.settings = ConvertedChatSettings(**msgspec.structs.asdict(settings) | changes)

    def owns(self, name: str) -> bool:
        return super().owns(name) or name in self._serving_files

    def holds_ids(self, name: str) -> bool:
        layout = LAYOUTS[self.settings.layout]
        return any(name in layout.row_files(split, self.settings.pack) for split in self.splits)

    def write(self, results: Iterator[Result], out: Staging) -> Assembled:
        records = {name: [np.zeros(0, np.int64)] for name in self.splits}
        with ExitStack() as stack:
            writers = {
                name: stack.enter_context(
                    closing(SplitWriter(name, self.settings, self.dtype, out))
                )
                for name in self.splits
            }
            for part, documents in self.all_groups():
                records[part.split.name].append(_records_with_tokens(part, documents))
                writer = writers[part.split.name]
                if self.settings.repacked:
                    for pieces in _kept_pieces(part, documents, self.settings.max_length or 0):
                        writer.add(pieces)
                elif not self.settings.pack:
                    writer.add(_kept_sequences(part, documents))
                elif rows := _kept_rows(part, documents):
                    writer.write(rows)
            counts = {name: writer.finish() for name, writer in writers.items()}
        for name, path in self._serving_files.items():
            out.file(name).write(path.read_bytes())
        for name, own in counts.items():
            own.conversations = len(np.unique(np.concatenate(records[name])))
        return Assembled({"pad_id": self._pad_id, "splits": msgspec.to_builtins(counts)})

    def describe(self, manifest: Manifest) -> dict[str, Any]:
        figures = super().describe(manifest)
        if (fill := fill_of(manifest, self.settings)) is not None:
            figures["fill"] = fill
        return figures


def _require_one_format(settings: dict[str, ChatSettings]) -> None:
    """Raise if the chat formats differ, since the manifest can record only one."""
    formats = {
        path: {
            "chat templates": (own.template, own.tool_template),
            "stop tokens": own.eot,
            "template options": {k: v for k, v in own.template_option.items() if k != "date"},
            "tokens for the template": own.template_tokens,
        }
        for path, own in settings.items()
        if own.template  # A folder that was made from another tool's table records none.
    }
    for (first, ours), (other, theirs) in pairwise(formats.items()):
        for what in ours:
            if ours[what] != theirs[what]:
                raise _unlike(first, other, what)


def _unlike(first: str, other: str, what: str) -> Error:
    cause = f"{first} and {other} differ in their {what}."
    return Error("files-differ", cause, hint="Prepare them alike, or load them as a list.")


def _pad_id_of(tokenizer: Tokenizer | None) -> int:
    if tokenizer is None or tokenizer.file is None:
        return 0
    file = tokenizer.file
    token = declared_token(file, "pad_token") or declared_token(file, "eos_token")
    return tokenizer.token_to_id(token or "") or 0


def _kept_sequences(part: Part, documents: range) -> Rows:
    kept = part.kept.sequences(documents.start, documents.stop)
    return kept._replace(sources=part.records(kept.sources))


def _kept_pieces(part: Part, documents: range, length: int) -> Iterator[Rows]:
    """Cut documents into pieces of `length`. A piece's first token has no context: it is masked."""
    split = part.kept
    bounds = split.indexed.bounds(documents.start, documents.stop)
    counts = -(-np.diff(bounds) // length)
    owners = np.arange(documents.start, documents.stop).repeat(counts)
    turns = spread_ranges(np.zeros_like(counts), counts)
    edges = np.append(bounds[:-1].repeat(counts) + turns * length, bounds[-1])
    cuts = np.searchsorted(edges, np.arange(edges[0], edges[-1], GROUP_TOKENS))
    for first, stop in pairwise(np.unique([*cuts, len(owners)]).tolist()):
        start, end = int(edges[first]), int(edges[stop])
        ids = split.ids.read(start, end)
        mask = np.ones(len(ids), bool) if split.mask is None else split.mask.read(start, end) != 0
        mask[edges[first:stop] - start] = False
        pieces = Rows.unpacked(ids, mask, edges[first : stop + 1] - start, owners[first:stop])
        yield pieces._replace(sources=part.records(pieces.sources))


def _require_packable(parts: list[Part], length: int, may_cut: bool) -> None:
    tokenizer = None
    with suppress(Error):  # The tokenizer is optional here: only its config.json is read.
        tokenizer = parts[0].split.tokenizer.get()
    if tokenizer and tokenizer.file:
        require_packable(tokenizer.file)
    if may_cut:
        return
    for split in (part.kept for part in parts):
        for documents in split.indexed.document_groups(GROUP_TOKENS):
            lengths = np.diff(split.indexed.bounds(documents.start, documents.stop))
            if lengths.max(initial=0) > length:
                cause = f"A sequence has {lengths.max():,} tokens, and a conversation is never cut."
                where = split.ids.where(documents[lengths.argmax()])
                raise Error("too-long", cause, where, Hint("Pass a larger {--max-length}."))


def _kept_rows(part: Part, documents: range) -> Rows | None:
    """The rows that end in these sequences, if there are any."""
    split = part.kept
    ends = np.array([documents.start, documents.stop])
    first, stop = documents_at(split.row_index, ends).tolist()
    edges = split.row_bounds(first, stop)
    whole = range(int(edges[0]), int(edges[-1]))
    if not whole:
        return None
    return _kept_sequences(part, whole)._replace(row_offsets=np.unique(edges - edges[0]))


def _records_with_tokens(part: Part, documents: range) -> Positions:
    lengths = np.diff(part.kept.indexed.bounds(documents.start, documents.stop))
    return part.records(documents.start + np.flatnonzero(lengths))
