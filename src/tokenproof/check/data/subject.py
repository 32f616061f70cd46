"""A split under check, and what is known about it."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from weakref import WeakValueDictionary

import numpy as np

from tokenproof.base.confined import Confined
from tokenproof.base.findings import Finding
from tokenproof.check.data.grammar import Grammar
from tokenproof.check.data.own_messages import MessageRenderer
from tokenproof.check.data.probing import REPLY, USER
from tokenproof.dataset.delimiters import Delimiter, with_documents
from tokenproof.dataset.fit import unfit_tokenizer
from tokenproof.dataset.lazy_tokenizer import LazyTokenizer
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import SLICE_ITEMS, Positions, StoredTokens, bounds_in
from tokenproof.jobs.workers.executor import Executor
from tokenproof.prepare.chat.chat_format import ChatFormat
from tokenproof.tokenizer.tokenizer import Tokenizer

_DOCUMENTS_SAMPLED = 200
_TOKENS_SAMPLED = 20_000
_FEWEST_SAMPLES = 2


@dataclass
class CheckContext:
    """What the splits of one dataset share."""

    tokenizer: Tokenizer | None
    # The template and the stop tokens: those that a folder records, or else the tokenizer's.
    chat: ChatFormat | None
    # The delimiter, as --eot gives it.
    eot: str | int | None = None
    full: bool = False
    executor: Executor = field(default_factory=lambda: Executor(workers=1))
    # False if `prepare` made all the data. Oddities in the user's own text are then not faults.
    is_foreign: bool = True
    # The codes that are not reported, because the folder's settings asked for them.
    excused: Collection[str] = ()
    # False for the tokenizer that a folder records, whose model may have been resized since.
    is_tokenizer_named: bool = True

    @cached_property
    def by_name(self) -> "WeakValueDictionary[str, CheckedSplit]":
        """A cycle of strong references would keep a table's temporary copy on disk for longer."""
        return WeakValueDictionary()

    @property
    def subjects(self) -> list["CheckedSplit"]:
        return list(self.by_name.values())

    @cached_property
    def grammar(self) -> Grammar | None:
        """None without a chat template that renders."""
        if not (self.tokenizer and self.chat and self.chat.settings.template):
            return None
        grammar = Grammar(self.chat, self.tokenizer)
        return grammar if grammar.has_replies else None

    @cached_property
    def render_messages(self) -> Confined[bytes, list[str]]:
        assert self.chat
        return Confined(MessageRenderer(self.chat.settings))

    @cached_property
    def unfit(self) -> list[Finding]:
        is_in_doubt = self.is_foreign and bool(self.subjects)
        return unfit_tokenizer(self.subjects[0].split.ids, self.tokenizer) if is_in_doubt else []


@dataclass
class CheckedSplit:
    split: Split
    context: CheckContext
    # What the checks counted, for the report.
    replies: int = 0
    has_cut_rows: bool = False
    styles: Counter[str] = field(default_factory=Counter)
    compared_with_messages: int = 0

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.context.tokenizer

    @property
    def full(self) -> bool:
        return self.context.full

    @property
    def is_foreign(self) -> bool:
        return self.context.is_foreign

    @property
    def is_excerpt(self) -> bool:
        return self.split.table is not None and self.split.table.is_excerpt

    @property
    def is_causal(self) -> bool:
        return self.split.table is None or self.split.table.is_causal

    @cached_property
    def fits_tokenizer(self) -> bool:
        """Whether its ids can be decoded, and seem to be this tokenizer's."""
        return self.is_decodable and not self.context.unfit

    @cached_property
    def is_decodable(self) -> bool:
        tokenizer = self.tokenizer
        slices = self.split.ids.slices()
        return tokenizer is not None and all(tokenizer.can_decode(ids) for _, ids in slices)

    @cached_property
    def has_prompts(self) -> bool:
        """Whether some rows begin with untrained tokens that are not padding."""
        if self.split.mask is None:
            return False
        rows = self.split.sequences(0, _DOCUMENTS_SAMPLED)
        seconds = rows.offsets[:-1][np.diff(rows.offsets) > 2] + 1
        is_padding = rows.ids[seconds] == rows.ids[seconds - 1]
        return bool((~rows.mask[seconds] & ~is_padding).any())

    @cached_property
    def is_chat(self) -> bool:
        """Whether it has prompts, or most of its rows hold one of the template's markers."""
        if self.split.ids.ends is None or not self.is_causal:
            return False
        if not self.is_foreign and self.split.mask is None:
            return False
        grammar = self.context.grammar
        if grammar is None or not self.is_decodable:
            return False
        if self.has_prompts:
            return True
        ends = {grammar.bos, grammar.eos, grammar.pad, *grammar.stops}
        signs = [grammar.spell.tokens[number] for number in grammar.markers - ends]
        signs += [each.text for each in grammar.slots[USER].pieces if each.after == REPLY]
        signs = [sign for sign in signs if sign.strip()] + list(grammar.role_markers)
        bounds = self.split.ids.bounds(0, _DOCUMENTS_SAMPLED).tolist()
        marked = 0
        for start, stop in pairwise(bounds):
            ids = self.split.ids.read(start, min(stop, start + _TOKENS_SAMPLED))
            text = grammar.spell(ids).text
            marked += any(sign in text for sign in signs)
        return 2 * marked >= len(bounds)

    @property
    def is_text(self) -> bool:
        """Whether it is plain documents, as far as that can be told."""
        is_unknown = self.has_prompts and not self.is_decodable
        return self.is_causal and not self.is_chat and not is_unknown

    @cached_property
    def own_delimiter(self) -> Delimiter | None:
        split = replace(self.split, tokenizer=LazyTokenizer(self.tokenizer))
        if split.mask is not None and self.is_foreign:
            split = replace(split, eot=self.context.eot)
        # With the wrong tokenizer, its delimiter would make a valid file look truncated.
        if self.context.unfit and split.eot is None:
            return replace(split, tokenizer=LazyTokenizer()).delimiter or split.delimiter
        return split.delimiter

    @cached_property
    def delimiter(self) -> Delimiter | None:
        """If a stream was cut into files, one split alone may show that the delimiter leads."""
        own = self.own_delimiter
        if own and self.split.ids.ends is None:
            leading = Delimiter(own.id, comes_first=True)
            if any(other.own_delimiter == leading for other in self.context.subjects):
                return leading
        return own

    @cached_property
    def is_in_samples(self) -> bool:
        """Whether its rows are fixed-length cuts from a token stream, and not whole documents."""
        split, delimiter = self.split, self.delimiter
        if split.ids.ends is None or self.has_prompts or not self.is_foreign:
            return False
        row_ends = split.table.row_ends if split.table else split.row_ends
        firsts = np.arange(min(len(split), _DOCUMENTS_SAMPLED) + 1)
        if row_ends is not None:
            firsts = bounds_in(row_ends, 0, _DOCUMENTS_SAMPLED)
        edges = split.ids.starts_of(firsts)
        lengths = np.diff(edges)
        if len(lengths) < _FEWEST_SAMPLES or (lengths[:-1] != lengths[0]).any():
            return False
        if lengths[-1] != lengths[0] and len(lengths) <= _FEWEST_SAMPLES:
            return False
        if split.mask is not None and not split.mask.take(edges[1:] - 1).all():
            return False  # They were padded to that length.
        is_packed = firsts[-1] > len(lengths)
        return is_packed or delimiter is None or delimiter.found_at(split.ids, edges).mean() < 0.5

    @property
    def has_index(self) -> bool:
        return self.split.ids.ends is not None and not self.is_in_samples

    @cached_property
    def documents(self) -> StoredTokens:
        """The ids, with their documents' ends if an index or a delimiter shows them."""
        if not self.is_text or self.has_index:
            return self.split.ids
        return with_documents(StoredTokens(self.split.ids.files, None), self.delimiter)

    @property
    def may_end_inside(self) -> bool:
        """Whether the last file may be a shard: it has a header, or another file's length."""
        last = self.split.ids.files[-1]
        files = (file for each in self.context.subjects for file in each.split.ids.files)
        has_twin = sum(file.length == last.length for file in files) > 1
        return bool(self.context.unfit or last.offset) or has_twin or self.is_in_samples

    def spans(self) -> Iterator[tuple[Positions, Positions]]:
        """Where the documents start and stop, some at a time. Untrained ends are left out."""
        stored, mask = self.documents, self.split.mask
        if mask is None or not self.has_index:
            for _, bounds in stored.bound_slices():
                yield bounds[:-1], bounds[1:]
            return
        for documents in stored.document_groups(SLICE_ITEMS):
            bounds = stored.bounds(documents.start, documents.stop)
            trained = bounds[0] + np.flatnonzero(mask.read(int(bounds[0]), int(bounds[-1])))
            last_trained = np.append(trained, -1)[trained.searchsorted(bounds[1:]) - 1]
            yield bounds[:-1], np.maximum(bounds[:-1], last_trained + 1)
