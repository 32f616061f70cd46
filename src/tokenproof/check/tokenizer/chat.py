"""The chat template: its markers, what survives encoding, and the token that ends a reply."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from tokenproof.base.findings import Finding
from tokenproof.base.wording import quoted
from tokenproof.check.tokenizer.round_trip import LEADING_SPACE, RoundTrip
from tokenproof.check.tokenizer.subject import Subject
from tokenproof.prepare.chat.probes import PROBES
from tokenproof.tokenizer import templates
from tokenproof.tokenizer.shrink import shrink
from tokenproof.tokenizer.tokenizer_file import ROLES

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
_TAG = re.compile(r"</?[\w-]+>|\[/?[A-Z_]+\]")
_MESSAGE_OR_LINE_END = re.compile("|".join(["\n", *(m["content"] for m in (_SYSTEM, *_TURNS))]))
_FEWEST_WORDS_OF_PROSE = 3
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
        conversations = [(_TURNS, False), (_TURNS[:-1], True), (_TURNS[:1], True)]
        conversations += [([_SYSTEM, *messages], prompt) for messages, prompt in conversations]
        contexts = [
            {"messages": messages, "add_generation_prompt": prompt, **shared}
            for messages, prompt in conversations
        ]
        for name in ("tools", "reasoning"):
            contexts.append(_context_of(PROBES[name]) | roles)
        rendered = templates.render(template, contexts)
        self.renderings = [each.text for each in rendered]
        self._with_system = self.renderings[3:6]
        # Many templates refuse a system message, and a few demand one.
        usual = rendered[:3] if rendered[0].text is not None else rendered[3:6]
        self._whole, self._prompt, self._first_prompt = usual
        self._texts = [each.text for each in (*rendered[:2], rendered[3]) if each.text]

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
        cases = ((whole, _TURNS), (self._prompt.text, _TURNS[:-1]))
        lost = [
            (t, text) for text, turns in cases for t in turns if text and t["content"] not in text
        ]
        for turn, text in lost[:1]:
            message = f"The template leaves out the text of a message from the {turn['role']}."
            sides = {"expected": turn["content"], "actual": text}
            yield self._fault("template-drops-text", message, "Mend the template.", **sides)
        if self._opens_another_reply(whole):
            message = (
                "The template opens another reply after the last, also when none is asked for."
            )
            hint = "Put that part inside {% if add_generation_prompt %}."
            yield self._fault("template-broken", message, hint, actual=whole[-100:])
        yield from self._dropped_system()
        yield from self._split_markers()
        yield from self._lost_text(whole)

    def sample(self) -> str | None:
        return self._prompt.text or self._whole.text

    def _opens_another_reply(self, whole: str) -> bool:
        """Whether what follows the last reply holds the opening of a reply, as a prompt has it."""
        opening = (self._prompt.text or "").rpartition(_TURNS[-2]["content"])[2].strip()
        # Some templates end every message alike, and have no opening of their own.
        before_question = whole.partition(_TURNS[1]["content"])[2].partition(_TURNS[2]["content"])[
            0
        ]
        is_opening = opening not in before_question
        return is_opening and _REPLY in whole and opening in whole.rpartition(_REPLY)[2]

    def _dropped_system(self) -> Iterator[Finding]:
        """Refusing a system message is fine. Leaving it out in silence is not."""
        whole, *prompts = self._with_system
        lacking = [text for text in self._with_system if text and _SYSTEM["content"] not in text]
        if not lacking:
            return
        is_served = any(prompts) and not any(prompt in lacking for prompt in prompts)
        when = ""
        if is_served:
            when = " once the conversation ends with a reply, as in training"
        elif whole not in lacking:
            when = " when it asks for a reply, as a server does"
        yield self._subject.finding(
            "template-drops-system",
            "warning" if is_served else "fault",
            _STAGE,
            f"The template leaves out the system message{when}.",
            expected=_SYSTEM["content"],
            actual=lacking[0],
            hint="Make it render that message, or raise an error for it.",
        )

    def _split_markers(self) -> Iterator[Finding]:
        markers = {marker: text for text in self._texts for marker in _MARKER.findall(text)}
        markers = {marker: text for marker, text in markers.items() if not self._is_prose(marker)}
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

    def _is_prose(self, marker: str) -> bool:
        """A template's own instructions may have tags such as <tools>, which mark no turn."""
        if marker in self._tokenizer.vocabulary or not _TAG.fullmatch(marker):
            return False
        whole, first = self._whole.text or "", self._first_prompt.text or ""
        tag, system = re.escape(marker), _SYSTEM["content"]
        marks_system = re.search(rf"{tag}\s*{system}|{system}\s*{tag}", self._with_system[0] or "")
        if whole.count(marker) == first.count(marker) and not whole.startswith(marker):
            return not marks_system
        own_lines = (line for text in self._texts for line in _MESSAGE_OR_LINE_END.split(text))
        sentences = (_MARKER.sub(" ", line) for line in own_lines if marker in line)
        return all(len(sentence.split()) >= _FEWEST_WORDS_OF_PROSE for sentence in sentences)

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


def _context_of(probe: dict[str, Any]) -> dict[str, Any]:
    tools = [{"type": "function", "function": tool} for tool in probe.get("tools", ())]
    messages = [{"content": ""} | message for message in probe["messages"]]
    return {"messages": messages, "tools": tools or None, "add_generation_prompt": False}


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
