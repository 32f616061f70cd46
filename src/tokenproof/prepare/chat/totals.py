"""The counts of a `prepare chat` run, and the findings that follow from them."""

from collections.abc import Iterator

import msgspec

from tokenproof.base.findings import Finding
from tokenproof.base.hints import Hint
from tokenproof.base.wording import count
from tokenproof.jobs.results import Counts
from tokenproof.prepare.chat.encode import Prepared
from tokenproof.prepare.tokens.lost_text import Losses

_MOST_FIELDS = 200


class ChatTotals(msgspec.Struct):
    """The counts of one chunk, or of many added up."""

    engine: str = ""
    losses: Losses = msgspec.field(default_factory=Losses)
    marker: str = ""
    fields_left_out: set[str] = msgspec.field(default_factory=set)
    # The chunks in which AutoTokenizer was seen to give other ids.
    differs_in_transformers: int = 0
    largest_id: int = 0
    # The template's markers that are not tokens.
    split_markers: list[str] = []
    # These count conversations.
    proven: int = 0
    marked: int = 0
    loose_ends: int = 0
    # These count replies.
    replies: int = 0
    replies_cut: int = 0
    straddled: int = 0
    prompted_otherwise: int = 0
    extra_sequences: int = 0
    extra_tokens: int = 0

    def count(self, conversation: Prepared) -> None:
        rendered, sequences = conversation.rendered, conversation.sequences
        self.marker = self.marker or rendered.marker
        self._leave_out(rendered.fields_left_out)
        self.proven += conversation.is_proven
        self.marked += bool(rendered.marker)
        self.loose_ends += rendered.has_loose_end
        self.replies_cut += conversation.replies_cut
        self.prompted_otherwise += rendered.transcripts[0].prompted_otherwise
        for number, sequence in enumerate(sequences):
            self.replies += len(sequence.replies)
            self.straddled += sequence.straddled
            if number:
                self.extra_sequences += 1
                self.extra_tokens += len(sequence.ids)

    def add(self, counts: Counts) -> None:
        other = msgspec.convert(counts, ChatTotals)
        self.engine, self.marker = self.engine or other.engine, self.marker or other.marker
        self.losses.add(other.losses)
        self._leave_out(other.fields_left_out)
        self.largest_id = max(self.largest_id, other.largest_id)
        self.split_markers = self.split_markers or other.split_markers
        for name, value in counts.items():
            if isinstance(value, int) and name != "largest_id":
                setattr(self, name, getattr(self, name) + value)

    def _leave_out(self, names: set[str]) -> None:
        self.fields_left_out |= names
        if len(self.fields_left_out) > _MOST_FIELDS:  # Keys may be data, such as ids.
            self.fields_left_out = set(sorted(self.fields_left_out)[:_MOST_FIELDS])

    def findings(self, is_rendered: bool, warns_of_markers: bool) -> Iterator[Finding]:
        if self.marked and warns_of_markers:
            message = (
                f"Special tokens such as {self.marker} stand inside the messages of "
                f"{count(self.marked, 'conversation')}, and were encoded as ordinary text."
            )
            hint = Hint("If they are meant as tokens, pass {--special-tokens parse}.")
            yield Finding("special-tokens-as-text", "warning", message, hint=hint)
        if self.differs_in_transformers:
            message = (
                "AutoTokenizer gives other ids for some of these conversations, since it leaves "
                "out a rule of tokenizer.json. The stored ids follow the file."
            )
            advice = (
                "Copy the files in tokenizer/ into the checkpoint: with them it gives the same."
            )
            yield Finding("loader-differs", "warning", message, hint=advice)
        if self.replies_cut:
            message = (
                f"Truncation took the stop token from {_replies(self.replies_cut)}, so the model "
                "does not learn to stop there."
            )
            hint = Hint("Pass a larger {--max-length}, or {--too-long skip}.")
            yield Finding("replies-cut", "warning", message, hint=hint)
        otherwise = self.prompted_otherwise + (self.straddled if is_rendered else 0)
        if otherwise:
            message = (
                f"A server would send other ids than are stored before {_replies(otherwise)} "
                "or more."
            )
            yield Finding("prompt-differs", "warning", message)
        if self.straddled and not is_rendered:
            message = (
                f"For {_replies(self.straddled)}, one token would span the end of the prompt and "
                "the start of the reply. The prompt kept its ids, and the reply was encoded apart."
            )
            yield Finding("token-straddles", "note", message)
        if self.loose_ends:
            message = (
                f"In {count(self.loose_ends, 'conversation')}, messages follow the last trained "
                "reply. They were left out, since nothing is learnt from them."
            )
            yield Finding("messages-unused", "note", message)


def _replies(number: int) -> str:
    return count(number, "reply", "replies")
