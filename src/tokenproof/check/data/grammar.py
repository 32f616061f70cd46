"""A parser for the rows that a chat template can render. It works on the bytes of their tokens.

A slot is a place for free text, such as a user's message. A joint is the template's own text
between two slots. A valid row alternates between the two, in an order that the template can
produce. Free text may not hold the special tokens that the joints have.
"""

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokenproof.base.confined import LIMITS, Confined, Stopped
from tokenproof.base.findings import Error, Where
from tokenproof.check.data import probing
from tokenproof.check.data.probing import END, IN_REPLY, REASONING, REPLY, START, USER, Joint
from tokenproof.check.data.spelling import ADDED, SPECIAL, Speller
from tokenproof.prepare.chat.chat_format import ChatFormat
from tokenproof.tokenizer.tokenizer import Tokenizer

# A shorter system message could be part of the template's own opening by chance.
_SHORTEST_DEFAULT_SYSTEM = 20
_OPENING_TAG = re.compile(b"[" + SPECIAL + ADDED + rb"]?<(\w+)>(?=\s*(?:$|.?</))")


class TemplatePiece(NamedTuple):
    """A joint as bytes. All offsets count from its start."""

    text: bytes
    after: str
    # The offset of its first special token that is forbidden in the slot before it, or -1.
    anchor: int
    # If it ends a reply: where the stop token ends, or 0 if it has none.
    stop_end: int | None
    # If it begins a reply: where a server's prompt may end.
    prompt_ends: tuple[int, ...]
    # The ids that do not depend on the neighbouring texts, as uint32, and their offset. With
    # `last_id_needs_letter`, the last id is certain only if a letter follows.
    ids: bytes = b""
    ids_start: int = 0
    last_id_needs_letter: bool = False


@dataclass
class Slot:
    name: str
    # Matches the special tokens that the slot's text may not hold.
    forbidden: re.Pattern[bytes]
    # The joints that can follow the slot, and those that can end the row. The longest come first.
    pieces: list[TemplatePiece] = field(default_factory=list)
    endings: list[TemplatePiece] = field(default_factory=list)
    is_trimmed: bool = False


class Parse(NamedTuple):
    """The pieces that were found in a row, each with its place."""

    pieces: list[tuple[TemplatePiece, int]]
    # If parsing failed: the slot that no piece could follow, and the span of its text.
    stuck: tuple[Slot, int, int] | None = None


class Grammar:
    def __init__(self, chat: ChatFormat, tokenizer: Tokenizer) -> None:
        self.chat = chat
        self.spell = Speller(tokenizer, chat.settings.eot)
        self.learnt = _learnt(chat)
        named = (
            chat.settings.template_tokens.get(f"{role}_token") for role in ("bos", "eos", "pad")
        )
        self.bos, self.eos, self.pad = (chat.tokenizer.token_to_id(name or "") for name in named)
        self._all_joints = "".join(joint.text for joint in self.learnt.joints)
        spelt = {joint: self._spelt(joint) for joint in self.learnt.joints}
        self.stops = self._stops(spelt)
        used = {number for _, ids, _ in spelt.values() for number in ids}
        used |= {*self.stops, *(n for n in (self.bos, self.eos, self.pad) if n is not None)}
        self.markers = {n for n in used if self.spell.tokens[n].startswith(SPECIAL)}

        names = {START, *(joint.before for joint in spelt)}
        self.slots = {name: self._slot(name) for name in names}
        for joint, (text, ids, edges) in spelt.items():
            self._add(joint, text, ids, edges)
        for slot in self.slots.values():
            slot.pieces = sorted(set(slot.pieces), key=_preference)
            slot.endings = sorted(set(slot.endings), key=_preference)
        self._learn_reserved_texts()

    @property
    def has_replies(self) -> bool:
        return REPLY in self.slots and USER in self.slots

    def parse(self, text: bytes) -> Parse:
        """A depth-first search, which tries the nearest and longest piece first."""
        has_tools = any(opening in text for opening in self._tool_openings)
        reserved = self._reserved_with_tools if has_tools else self._reserved
        furthest: tuple[int, int, Slot, _Trail] = (0, 0, self.slots[START], None)
        stack: list[tuple[Slot, int, _Trail]] = [(self.slots[START], 0, None)]
        seen = set()
        while stack:
            slot, position, trail = stack.pop()
            found = slot.forbidden.search(text, position)
            limit = found.start() if found else len(text)
            if position >= furthest[0]:
                furthest = position, limit, slot, trail
            for piece in slot.endings:
                start = len(text) - len(piece.text)
                is_there = position <= start <= limit and text.endswith(piece.text)
                if is_there and self._may_hold(slot, text, position, start, reserved):
                    pieces = _unrolled((trail, piece, start))
                    if any(each.prompt_ends for each, _ in pieces):
                        return Parse(pieces)
            for start, _, piece in sorted(_next_pieces(slot, text, position, limit), reverse=True):
                end = start + len(piece.text)
                is_new = (piece.after, end) not in seen
                if is_new and self._may_hold(slot, text, position, start, reserved):
                    seen.add((piece.after, end))
                    stack.append((self.slots[piece.after], end, (trail, piece, start)))
        position, limit, slot, trail = furthest
        return Parse(_unrolled(trail), (slot, position, limit))

    def _may_hold(
        self, slot: Slot, text: bytes, start: int, stop: int, reserved: re.Pattern[bytes] | None
    ) -> bool:
        """Whether the slot's text may be `text[start:stop]`."""
        if slot.is_trimmed and (
            text[start : start + 1].isspace() or text[stop - 1 : stop].isspace()
        ):
            return start == stop
        if self.role_markers:
            own = text[start:stop].strip()
            if own.startswith(self.role_markers) or own.endswith(self.role_markers):
                return False
        if slot.name == REASONING:
            return not text[start:stop].isspace()
        if slot.name == REPLY:
            return reserved is None or not reserved.search(text[start:stop])
        if slot.name == probing.SYSTEM and stop - start >= _SHORTEST_DEFAULT_SYSTEM:
            # The template's opening comes again if it was applied to each message by itself.
            return not any(0 <= opening.find(text[start:stop]) < start for opening in self.openings)
        if slot.name.startswith(probing.VARIABLE) and not self.learnt.inner.get(slot.name):
            return text.find(b"\n", start, stop) < 0
        return True

    def _spelt(self, joint: Joint) -> tuple[bytes, list[int], list[int]]:
        """A joint's bytes, the ids that lie wholly inside it, and the byte offsets of those ids."""
        tag = probing.tag(USER)
        before = "" if joint.before == START else tag
        after = "" if joint.after == END else tag
        ids = self.chat.tokenizer.encode(before + joint.text + after)
        text, offsets = self.spell(np.array(ids, np.int64))
        start = text.find(tag.encode()) + len(tag) if before else 0
        stop = text.rfind(tag.encode()) if after else len(text)
        first, last = offsets.searchsorted(start), offsets.searchsorted(stop, "right") - 1
        return text[start:stop], ids[first:last], (offsets[first : last + 1] - start).tolist()

    def _stops(self, spelt: dict[Joint, tuple[bytes, list[int], list[int]]]) -> set[int]:
        """The model's stop tokens, and any other token that closes a plain reply."""
        stops = set(self.chat.settings.eot)
        for joint, (_, ids, _) in spelt.items():
            if joint.before == REPLY and joint.after in (USER, END) and stops.isdisjoint(ids):
                added = [n for n in ids if self.spell.tokens[n].startswith((SPECIAL, ADDED))]
                stops.update(added[:1])
        return stops

    def _slot(self, name: str) -> Slot:
        if name == START:
            return Slot(name, re.compile(b""))
        inner = " ".join(self.learnt.inner.get(name, ()))
        forbidden = self.markers - set(self.chat.tokenizer.encode(inner))
        tokens = sorted(re.escape(self.spell.tokens[number][1:]) for number in forbidden)
        pattern = SPECIAL + b"(?:" + b"|".join(tokens or [b"(?!)"]) + b")"
        return Slot(name, re.compile(pattern), is_trimmed=name in self.learnt.trimmed)

    def _add(self, joint: Joint, text: bytes, ids: list[int], edges: list[int]) -> None:
        slot = self.slots[joint.before]
        found = slot.forbidden.search(text)
        prompt_ends = set()
        for end in self.learnt.joints[joint]:
            prompt = self._spelt(joint._replace(text=end, after=END))[0]
            shared = os.path.commonprefix([text, prompt])  # noqa: RUF071
            prompt_ends.add(len(shared))
            # A prompt may open a block that the reply closes. Trainers differ on training that tag.
            for opened in _OPENING_TAG.finditer(prompt):
                if f"</{opened[1].decode()}>" in self._all_joints:
                    prompt_ends.add(min(opened.start(), len(shared)))
        if joint.after in IN_REPLY and joint.before not in IN_REPLY:
            prompt_ends = prompt_ends or {len(text)}
        stop_end = None
        if joint.before in IN_REPLY and (prompt_ends or joint.after not in IN_REPLY):
            ends = (end for number, end in zip(ids, edges[1:], strict=True) if number in self.stops)
            stop_end = next(ends, 0)
        anchor = found.start() if found else -1
        piece = TemplatePiece(text, joint.after, anchor, stop_end, tuple(sorted(prompt_ends)))

        if joint.after == END:
            slot.endings.append(self._with_ids(piece, ids, edges))
        elif anchor >= 0 or joint.after != joint.before or prompt_ends:
            slot.pieces.append(self._with_ids(piece, ids, edges))
        if stop_end:
            # A row may end with any reply's stop token, or with the white space after it.
            for length in (stop_end, len(text) - len(text[stop_end:].lstrip())):
                slot.endings.append(TemplatePiece(text[:length], END, anchor, stop_end, ()))

    def _with_ids(self, piece: TemplatePiece, ids: list[int], edges: list[int]) -> TemplatePiece:
        """Add the fixed ids: from the first added token to the last added token or line break."""
        tokens = [self.spell.tokens[number] for number in ids]
        added = [n for n, token in enumerate(tokens) if token.startswith((SPECIAL, ADDED))]
        if not added:
            return piece
        limit = min(piece.prompt_ends, default=len(piece.text))
        firm = [
            n
            for n in range(added[0], len(ids))
            if edges[n + 1] <= limit and (n in added or tokens[n].endswith(b"\n"))
        ]
        if not firm:
            return piece
        is_last = not piece.text[edges[firm[-1] + 1] :].strip()
        return piece._replace(
            ids=np.array(ids[added[0] : firm[-1] + 1], "<u4").tobytes(),
            ids_start=edges[added[0]],
            last_id_needs_letter=is_last and firm[-1] not in added,
        )

    def _learn_reserved_texts(self) -> None:
        """Texts that mark a role, reasoning or a call, though they may be no special tokens."""
        self.openings = [each.text for each in self.slots[START].pieces if each.after == USER]
        asking, answering = self._texts(REPLY, USER), self._texts(USER, REPLY)
        stops = [self.spell.tokens[number] for number in self.stops]
        roles = set()
        for text in (*asking[-1:], *answering[-1:]):
            for stop in stops:
                text = text.rpartition(stop)[2]
            roles.add(text.strip())
        self.role_markers = tuple(text for text in roles if text and SPECIAL not in text)

        # A server would take these for reasoning or a call, so a reply's own text cannot hold them.
        plain = answering[-1] if answering else b""
        patterns = [re.escape(text.strip()) for text in self._texts(REASONING, REPLY)]
        for text in self._texts(USER, REASONING):
            if text.startswith(plain) and (opening := text.removeprefix(plain).strip()):
                patterns.append(rb"\A\s*" + re.escape(opening))
        self._reserved = _any_of(patterns)
        for text in self._texts(USER, probing.NAME)[-1:]:
            if text.startswith(plain):
                patterns.append(re.escape(text.removeprefix(plain).strip()))
        self._reserved_with_tools = _any_of(patterns)
        before_tools = (self._texts(name, probing.TOOLS)[-1:] for name in self.slots)
        self._tool_openings = {text for texts in before_tools for text in texts if text.strip()}

    def _texts(self, before: str, after: str) -> list[bytes]:
        """The texts of the pieces between two slots. The shortest comes last."""
        pieces = self.slots[before].pieces if before in self.slots else []
        return [piece.text for piece in pieces if piece.after == after]


# The pieces found so far, as a linked list: those before, the last, and its place.
_Trail = tuple["_Trail", TemplatePiece, int] | None


def _next_pieces(
    slot: Slot, text: bytes, position: int, limit: int
) -> list[tuple[int, int, TemplatePiece]]:
    """The pieces that may end the slot's text, each with its first place and its rank."""
    found = []
    for rank, piece in enumerate(slot.pieces):
        if piece.anchor < 0:
            start = text.find(piece.text, position, limit + len(piece.text))
        elif text.startswith(piece.text, limit - piece.anchor):
            start = limit - piece.anchor
        else:
            continue
        # A doubled role marker looks like an empty message before another of its role.
        if start > position or (start == position and piece.after != slot.name):
            found.append((start, rank, piece))
    return found


def _unrolled(trail: _Trail) -> list[tuple[TemplatePiece, int]]:
    pieces = []
    while trail:
        trail, piece, start = trail
        pieces.append((piece, start))
    return pieces[::-1]


def _preference(piece: TemplatePiece) -> tuple[int, bool, bytes, str, int]:
    """The longest first. Where a piece may lead to reasoning or to a reply, it is reasoning."""
    return -len(piece.text), piece.after == REPLY, piece.text, piece.after, -len(piece.ids)


def _any_of(patterns: list[bytes]) -> re.Pattern[bytes] | None:
    distinct = sorted(set(filter(None, patterns)))
    return re.compile(b"|".join(distinct)) if distinct else None


def _learnt(chat: ChatFormat) -> probing.Learnt:
    try:
        return Confined(probing.learn)(chat.settings)
    except Stopped:
        cause = f"The chat template was stopped, since it took more than {LIMITS}."
        hint = "Look for a loop without an end in it."
        raise Error("template-stopped", cause, Where(chat.file.name), hint) from None
