"""The chat template: its markers, what survives encoding, and the token that ends a reply."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from tokenproof.checks.tokenizer.round_trip import LEADING_SPACE, RoundTrip
from tokenproof.checks.tokenizer.subject import Subject
from tokenproof.core.report import Finding
from tokenproof.core.wording import quoted
from tokenproof.encoders import templates
from tokenproof.encoders.shrink import shrink
from tokenproof.encoders.tokenizer_file import ROLES

_STAGE = "chat_template"
_REPLY = "at nine"
_TURNS = [
    {"role": "user", "content": "is there a ferry"},
    {"role": "assistant", "content": "there is one"},
    {"role": "user", "content": "when does it leave"},
    {"role": "assistant", "content": _REPLY},
]
_SYSTEM = {"role": "system", "content": "answer briefly"}
_MARKER = re.compile(r"<[|｜][^<>\n]{1,60}[|｜]>|<</?\w+>>|</?[\w-]{1,40}>|\[/?[A-Z][A-Z_]+\]")
# Some models were trained with markers of these kinds as ordinary text.
_OFTEN_PLAIN = re.compile(r"\W+(user|assistant|system|human|bot|INST|SYS|think)\W+")


class Chat:
    """Checks on a chat template. The tokenizer must have one."""

    def __init__(self, subject: Subject, round_trip: RoundTrip | None) -> None:
        self._subject = subject
        self._tokenizer = subject.tokenizer
        self._round_trip = round_trip
        template = subject.templates.get("default") or next(iter(subject.templates.values()))
        roles = {f"{role}_token": token for role in ROLES if (token := subject.role_token(role))}
        shared = {"tools": None, "documents": None, **roles}
        conversations = [(_TURNS, False), (_TURNS[:-1], True), ([_SYSTEM, *_TURNS], False)]
        conversations.append(([_SYSTEM, *_TURNS[:-1]], True))
        contexts = [
            {"messages": messages, "add_generation_prompt": prompt, **shared}
            for messages, prompt in conversations
        ]
        self._whole, self._prompt, with_system, prompt = templates.render(template, contexts)
        self._with_system = with_system.text, prompt.text
        # Many templates refuse a system message, and a few demand one.
        self._whole = self._whole if self._whole.text is not None else with_system
        self._texts = [each.text for each in (self._whole, self._prompt, with_system) if each.text]

    def closer(self) -> int | None:
        """The first added token after the last reply."""
        _, found, rest = (self._whole.text or "").rpartition(_REPLY)
        added = {self._tokenizer.vocabulary.get(token) for token in self._tokenizer.added}
        ids = self._tokenizer.encode(rest) if found else []
        return next((n for n in ids if n in added and self._tokenizer.tokens[n].strip()), None)

    def findings(self) -> Iterator[Finding]:
        if (whole := self._whole.text) is None:
            message = f"The template cannot render a plain conversation ({self._whole.failure})."
            yield self._fault("template-broken", message, "Mend the template.")
            return
        if lost := [turn for turn in _TURNS if turn["content"] not in whole]:
            message = f"The template leaves out the text of a message from the {lost[0]['role']}."
            sides = {"expected": lost[0]["content"], "actual": whole}
            yield self._fault("template-drops-text", message, "Mend the template.", **sides)
        yield from self._dropped_system()
        yield from self._split_markers()
        yield from self._lost_text(whole)

    def sample(self) -> str | None:
        return self._prompt.text or self._whole.text

    def _dropped_system(self) -> Iterator[Finding]:
        """Refusing a system message is fine. Leaving it out in silence is not."""
        whole, prompt = self._with_system
        if whole is None or _SYSTEM["content"] in whole:
            return
        is_in_prompt = prompt is not None and _SYSTEM["content"] in prompt
        when = " once the conversation ends with a reply, as in training" * is_in_prompt
        yield self._subject.finding(
            "template-drops-system",
            "warning" if is_in_prompt else "fault",
            _STAGE,
            f"The template leaves out the system message{when}.",
            expected=_SYSTEM["content"],
            actual=whole,
            hint="Make it render that message, or raise an error for it.",
        )

    def _split_markers(self) -> Iterator[Finding]:
        markers = {marker: text for text in self._texts for marker in _MARKER.findall(text)}
        split = [marker for marker, text in markers.items() if self._splits(marker, text)]
        whole_styles = {marker[:2] for marker in markers if marker not in split}
        for marker in split:
            is_token = marker in self._tokenizer.vocabulary or marker[:2] in whole_styles
            text = shrink(
                markers[marker], partial(self._splits, marker), self._tokenizer.is_slow_to_start
            )
            yield self._subject.finding(
                "template-marker-split",
                "warning" if _OFTEN_PLAIN.fullmatch(marker) and not is_token else "fault",
                _STAGE,
                f"The template's marker is not one token in {quoted(text)}.",
                expected="one token",
                actual=self._tokenizer.example(text),
                hint="Add it as a special token, or use the marker that the model was trained on.",
            )

    def _splits(self, marker: str, text: str) -> bool:
        number = self._tokenizer.vocabulary.get(marker, -1)
        return self._tokenizer.encode(text).count(number) < text.count(marker)

    def _lost_text(self, whole: str) -> Iterator[Finding]:
        if (round_trip := self._round_trip) is None:
            return

        def is_lost(text: str) -> bool:
            return round_trip.causes([text])[0] not in (None, LEADING_SPACE)

        if is_lost(whole):
            text = shrink(whole, is_lost)
            decoded = self._tokenizer.decode(self._tokenizer.encode(text))
            yield self._fault(
                "template-text-lost",
                f"The rendered conversation does not survive encoding: {quoted(text)} comes back "
                f"as {quoted(decoded)}.",
                "Use a template that this tokenizer can spell, or mend the stage that loses it.",
                expected=self._tokenizer.example(text),
                actual=self._tokenizer.example(decoded, self._tokenizer.encode(text)),
            )

    def _fault(self, code: str, message: str, hint: str, **sides: Any) -> Finding:
        return self._subject.finding(code, "fault", _STAGE, message, hint=hint, **sides)


def doubled_start(subject: Subject, rendered: str | None) -> Iterator[Finding]:
    """Only at the very start: a token that opens every turn may also be the BOS."""
    for text in ("a", rendered or "a"):
        for side in (subject.tokenizer, *subject.loaders):
            ids = side.wrapped(text) or []
            if len(ids) < 2 or ids[0] != ids[1]:
                continue
            if (token := side.tokens.get(ids[0], "")) not in side.added:
                continue
            is_chat = text != "a"
            text = token if is_chat and (side.wrapped(token) or [])[:2] == ids[:2] else text
            yield subject.finding(
                "double-bos",
                "fault",
                _STAGE if is_chat else "post_processor",
                f"{'A rendered conversation' if is_chat else 'Every text'} begins with "
                f"{quoted(token)} twice once it is encoded.",
                expected=side.example(text, (side.wrapped(text) or [])[1:]),
                actual=side.example(text, side.wrapped(text)),
                hint="Let only one of the template and the post-processor add it. Callers who "
                "render and then encode can pass add_special_tokens=False.",
            )
            return
