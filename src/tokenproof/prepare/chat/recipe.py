"""The recipe for chat data: a task encodes one chunk, and `assemble` writes the rows."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from tokenproof.base.arrays import offsets_from
from tokenproof.base.findings import Error, Finding
from tokenproof.base.hints import Hint
from tokenproof.dataset.layouts.layout import narrowest_dtype
from tokenproof.dataset.layouts.table import LAYOUTS
from tokenproof.dataset.rows import Rows
from tokenproof.inputs.batch import BadRecord
from tokenproof.inputs.chunks import ParsedChunk
from tokenproof.inputs.reader import Reader
from tokenproof.jobs.manifest import REJECTED, Artifact, Manifest
from tokenproof.jobs.recipe import Assembled, Method, Output, Recipe
from tokenproof.jobs.results import Result
from tokenproof.jobs.workspace import Staging
from tokenproof.prepare.chat import serving_files
from tokenproof.prepare.chat.chat_format import ChatFormat, with_model_settings
from tokenproof.prepare.chat.contents import ChatContents, ChatFigures, RowCounts, fill_of
from tokenproof.prepare.chat.encode import ChatEncoder, accepted
from tokenproof.prepare.chat.reference import Sequence, rows_of
from tokenproof.prepare.chat.rendering import digest_of
from tokenproof.prepare.chat.settings import RECIPE, ChatSettings
from tokenproof.prepare.chat.shapes.record import ConversationReader
from tokenproof.prepare.chat.suitability import TextWatch, beyond_embeddings, split_marker_finding
from tokenproof.prepare.chat.totals import ChatTotals
from tokenproof.prepare.chat.writing import SplitWriter
from tokenproof.prepare.tokens.lost_text import LossWatch
from tokenproof.prepare.tokens.markers import MarkerCounts
from tokenproof.prepare.tokens.settings import SPLITS
from tokenproof.tokenizer.engine import Encoded
from tokenproof.tokenizer.tokenizer_file import FILENAME as TOKENIZER

_TRL_CUTS_AT = 1024


class ChatReader(Reader):
    def key_of(self, document: str) -> bytes:
        """A hash of the conversation, whatever the record's id or shape. Empty if it is bad."""
        assert isinstance(self.options, ChatSettings)
        try:
            return digest_of(ConversationReader(self.options)(document))
        except (BadRecord, RecursionError):
            return b""


class ChatRecipe(Recipe):
    name = RECIPE
    figures_type = ChatFigures
    settings: ChatSettings

    def __init__(
        self, chat_format: ChatFormat, splits: tuple[str, ...], prove: str, refuses_markers: bool
    ) -> None:
        self._refuses_markers = refuses_markers
        self.settings, file = chat_format.settings, chat_format.file
        self.tokenizer = Artifact(file.name, file.commit, file.sha256)
        self.keeps_settings = self.settings.date is not None
        self._format, self._splits, self._prove = chat_format, splits, prove
        self._reference = chat_format.tokenizer.library
        self._vocabulary_size = chat_format.tokenizer.size
        self._dtype = narrowest_dtype(self._vocabulary_size)
        layout, is_packed = LAYOUTS[self.settings.layout], self.settings.pack
        self._names = {name for split in splits for name in layout.row_files(split, is_packed)}
        if file.is_object:
            self._names.add(TOKENIZER)
        if self.settings.too_long != "fail":
            self._names.add(REJECTED)

    def owns(self, name: str) -> bool:
        return name in self._names or name in serving_files.NAMES

    def reader(self) -> Reader:
        return ChatReader(self.settings)

    def methods(self) -> list[Method]:
        plain = _ChatEncoding(self._reference, ChatEncoder(self._format, "plain"), self._dtype)
        name = f"spliced, proven by {self._reference}"
        fast = _ChatEncoding(name, ChatEncoder(self._format, "fast"), self._dtype)
        return [plain] if self._prove == "all" else [fast, plain]

    def assemble(self, results: Iterator[Result], out: Staging) -> Assembled:
        settings, totals = self.settings, ChatTotals()
        with ExitStack() as stack:
            splits = {
                name: stack.enter_context(closing(SplitWriter(name, settings, self._dtype, out)))
                for name in self._splits
            }
            for result in results:
                totals.add(result.counts)
                for name, split in splits.items():
                    split.add(_sequences_of(result, name, self._dtype))
            counts = {name: split.finish() for name, split in splits.items()}
        if not counts["train"].sequences:
            cause = "Every conversation was held out for validation."
            hint = Hint("Pass a smaller {--val}, or more conversations.")
            raise Error("no-documents", cause, hint=hint)
        if self._refuses_markers:
            conversations = sum(own.conversations for own in counts.values())
            MarkerCounts(totals.marked, totals.marked, totals.marker).require_few(conversations)
        if self._format.file.is_object:  # It has no file, so `verify` needs a copy.
            out.file(TOKENIZER).write(self._format.file.source.encode())
        if totals.differs_in_transformers or serving_files.differs_from_model(self._format):
            for name, content in serving_files.serving_files(self._format).items():
                out.file(name).write(content)
        contents = ChatContents(
            dtype=self._dtype.name,  # type: ignore[arg-type]
            vocabulary_size=self._vocabulary_size,
            pad_id=self._format.pad_id,
            splits=counts,
            replies=totals.replies,
            extra_sequences=totals.extra_sequences,
            extra_tokens=totals.extra_tokens,
            engine=totals.engine,
            prove=self._prove,
            reference=self._reference,
            fields_left_out=sorted(totals.fields_left_out),
        )
        stats = {
            "conversations_proven": totals.proven,
            "replies_cut": totals.replies_cut,
            "replies_straddled": totals.straddled,
        }
        return Assembled(msgspec.to_builtins(contents), list(self._findings(totals, counts)), stats)

    def describe(self, manifest: Manifest) -> dict[str, Any]:
        splits = msgspec.convert(manifest.contents, ChatContents).splits.values()
        names = ("conversations", "sequences", "rows", "tokens", "trained_tokens")
        sums = {name: sum(getattr(split, name) for split in splits) for name in names}
        return {
            **manifest.contents,
            **sums,
            "layout": self.settings.layout,
            "longest_row": max(split.longest_row for split in splits),
            "fill": fill_of(manifest, self.settings),
            "stop_tokens": list(self._format.stops.values()),
            "template_options": self.settings.template_option,
        }

    def is_satisfied_by(self, manifest: Manifest) -> bool:
        return self._prove == "sample" or manifest.contents.get("prove") == "all"

    def _findings(self, totals: ChatTotals, counts: dict[str, RowCounts]) -> Iterator[Finding]:
        if "val" in counts and not counts["val"].sequences:
            message = "No conversation was held out, so the validation files are empty."
            yield Finding("val-empty", "warning", message, hint=Hint("Pass a larger {--val}."))
        longest = max(each.longest_row for each in counts.values())
        if self.settings.layout == "parquet" and longest > _TRL_CUTS_AT:
            message = f"Rows have up to {longest:,} tokens, and TRL cuts them at 1,024 by default."
            hint = "Give its SFTConfig max_length=None."
            yield Finding("trainer-would-cut", "warning", message, hint=hint)
        yield from totals.findings(self.settings.turns == "rendered", self._refuses_markers)
        file = self._format.file
        yield from beyond_embeddings(file, totals.largest_id, "warning")
        if totals.split_markers:
            own = with_model_settings(ChatSettings(), file, None, None)
            yield split_marker_finding(totals.split_markers, own.template == self.settings.template)
        yield from totals.losses.findings(self._format.file)


@dataclass
class _ChatEncoding:
    """Encodes a chunk: per split, the ids, the mask, and each sequence's length and record."""

    name: str
    encode: ChatEncoder
    dtype: np.dtype[Any]

    def __call__(self, chunks: Iterator[ParsedChunk[Any]], out: Staging, number: int) -> Output:
        chunk = next(chunks)
        outcomes = iter(self.encode(chunk.records))
        prepared = chunk.converted(lambda _: accepted(next(outcomes)))
        totals, sequences, facts = ChatTotals(self.encode.engine.library), list[Sequence](), []
        for record, each in zip(chunk.document_records().tolist(), prepared, strict=True):
            totals.count(each)
            sequences += each.sequences
            is_held_out = each.rendered.is_held_out or chunk.split == "val"
            facts += [(len(sequence.ids), record, is_held_out) for sequence in each.sequences]
        rows = rows_of(sequences)
        texts = [sequence.text for sequence in sequences]
        totals.losses = self._losses.count(texts, Encoded(rows.ids, rows.offsets))
        self._watch.require_listed_tokens(texts)
        totals.split_markers = self._watch.split_markers(texts)
        totals.largest_id = int(rows.ids.max(initial=0))
        unmarked = [own for each in prepared if not each.rendered.marker for own in each.sequences]
        totals.differs_in_transformers = int(self._auto_tokenizer.differs_on(unmarked))
        table, data = np.array(facts, "<i8").reshape(-1, 3), []
        for split in SPLITS:
            chosen = np.flatnonzero(table[:, 2] == (split == "val"))
            own = rows.take(chosen)
            data += [own.ids.astype(self.dtype, copy=False), own.mask, table[chosen, :2]]
        return Output(msgspec.to_builtins(totals), [array.tobytes() for array in data])

    @cached_property
    def _auto_tokenizer(self) -> serving_files.AutoTokenizerWatch:
        return serving_files.AutoTokenizerWatch(self.encode.chat_format.file)

    @cached_property
    def _watch(self) -> TextWatch:
        return TextWatch(self.encode.chat_format)

    @cached_property
    def _losses(self) -> LossWatch:
        return LossWatch(self.encode.chat_format.file, self.encode.chat_format.tokenizer)


def _sequences_of(result: Result, split: str, dtype: np.dtype[Any]) -> Rows:
    first = 3 * SPLITS.index(split)
    ids, mask, facts = result.data[first : first + 3]
    lengths, records = np.frombuffer(facts, "<i8").reshape(-1, 2).T
    arrays = np.frombuffer(ids, dtype), np.frombuffer(mask, np.bool_)
    return Rows.unpacked(*arrays, offsets_from(lengths), result.first_record + records)
