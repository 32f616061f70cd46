"""Checks a row's mask: each reply must be trained in full, with its stop token, or not at all.

Trainers differ on the white space beside a reply. It does no harm, so it may be trained or not.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenproof.check.data.grammar import Parse

WHOLE, EVERY, LAST, SOME = "whole conversations", "every reply", "the last replies", "some replies"


class Row(NamedTuple):
    """One sequence without its padding. Token i is `text[offsets[i]:offsets[i + 1]]`."""

    text: bytes
    offsets: Sequence[int]
    # The ids as uint32, and a byte for each that says whether it is trained.
    ids: bytes
    mask: bytes

    def token_at(self, place: int) -> int:
        """The token that holds this byte."""
        return bisect_right(self.offsets, place) - 1

    def is_blank(self, start: int, stop: int) -> bool:
        """Whether only white space lies between these bytes, in either order."""
        return not self.text[min(start, stop) : max(start, stop)].strip()


class Reply(NamedTuple):
    """A reply's place in a row, as byte offsets in the row's text."""

    # Where a server's prompt ends. That may depend on the template's variables.
    starts: list[int]
    end: int
    has_stop: bool


def replies_in(parse: Parse, length: int) -> list[Reply]:
    replies = []
    starts: list[int] = []
    for piece, place in parse.pieces:
        if starts and piece.stop_end is not None:
            replies.append(Reply(starts, place + piece.stop_end, piece.stop_end > 0))
            starts = []
        if piece.prompt_ends:
            starts = [place + end for end in piece.prompt_ends]
    if starts:
        replies.append(Reply(starts, length, has_stop=False))
    return replies


def judge_mask(row: Row, replies: list[Reply]) -> str | tuple[str, int]:
    """The row's masking style, such as EVERY, or else its first fault's code and token."""
    if row.mask.find(0, 1) < 0:
        return WHOLE
    ends = [bisect_left(row.offsets, reply.end) for reply in replies]
    if row.mask.count(0, 1) <= 2 * len(replies) + 1 and row.mask[1:2] == b"\1":
        # Nearly all tokens are trained. A collator does that if the stop token is also the pad.
        untrained = [end - 1 for end in ends if not row.mask[end - 1]]
        if untrained:
            return "stop-not-trained", untrained[0]

    trained: list[int] = []
    for start, stop in _trained_runs(row.mask):
        number = bisect_right(ends, start)
        if number == len(replies) or row.offsets[stop] <= replies[number].starts[0]:
            return "prompt-trained", start
        # Where a template puts nothing between two replies, one run holds both.
        last = number
        while last + 1 < len(replies) and ends[last] < stop:
            if not row.is_blank(replies[last].end, replies[last + 1].starts[0]):
                break
            last += 1
        is_final = last == len(replies) - 1
        if fault := _run_fault(row, start, stop, replies[number], ends[last], is_final):
            return fault
        trained += range(number, last + 1)
    if len(trained) == len(replies):
        return EVERY
    return LAST if trained == list(range(len(replies)))[-len(trained) :] else SOME


def _trained_runs(mask: bytes) -> Iterator[tuple[int, int]]:
    """Nothing predicts a row's first token, so its flag has no effect."""
    stop = 1
    while (start := mask.find(1, stop)) >= 0:
        stop = mask.find(0, start)
        if stop < 0:
            stop = len(mask)
        yield start, stop


def _run_fault(
    row: Row, start: int, stop: int, reply: Reply, end: int, is_final: bool
) -> tuple[str, int] | None:
    """`start:stop` is trained, and `end` is the token after the reply's last."""
    begins_right = any(_begins_at(row, start, place) for place in reply.starts)
    first = row.token_at(reply.starts[0])
    if not begins_right and start > first:
        lateness = start - max(n for n in map(row.token_at, reply.starts) if n < start)
        return "mask-off-by-one" if lateness == 1 else "mask-starts-late", first
    if stop == end - 1 and start == first - 1:
        return "mask-off-by-one", stop
    if not begins_right:
        return "prompt-trained", start
    if stop < end:
        return "stop-not-trained" if stop == end - 1 and reply.has_stop else "mask-differs", stop
    # What the template puts after the last reply may be trained with it.
    is_to_the_end = is_final and stop == len(row.mask)
    if stop > end and not (is_to_the_end or row.is_blank(row.offsets[end], row.offsets[stop])):
        return "prompt-trained", end
    return None


def _begins_at(row: Row, token: int, place: int) -> bool:
    """A token that holds the end of the prompt and the start of the reply may go either way."""
    if row.offsets[token - 1] < place < row.offsets[token + 1]:
        return True
    return row.is_blank(row.offsets[token], place)
