"""Learning what a chat template puts between the texts of a conversation.

Probe conversations are rendered with a tag in place of each text. What stands between two tags is
a joint. This runs the template, so it runs in a confined process.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from tokenproof.prepare.chat.conversation import Json, Request
from tokenproof.prepare.chat.settings import ChatSettings
from tokenproof.prepare.chat.template import ChatTemplate

# The places in a conversation that hold free text are called slots. START and END hold none.
START, END = "the start", "the end"
SYSTEM, USER, REPLY, REASONING = "a system message", "a user's message", "a reply", "reasoning"
NAME, CALL_ID, ARGUMENTS = "the name of a call", "the id of a call", "the arguments of a call"
RESULT, RESULT_NAME, RESULT_ID = "a tool's result", "a tool's name", "the id of a result"
TOOLS, VARIABLE = "the list of tools", "a variable"
IN_REPLY = (REPLY, REASONING, NAME, CALL_ID, ARGUMENTS)
_SLOTS = (SYSTEM, USER, *IN_REPLY, RESULT, RESULT_NAME, TOOLS, VARIABLE)
# Inside these slots, the template's text between tags, such as JSON syntax, counts as free text.
_NESTED = (ARGUMENTS, RESULT, TOOLS, VARIABLE)

# A tag has nine letters, since Mistral's templates demand that of a call's id.
TAG = re.compile(r"zq([a-z])([a-z]{2})vkwx|7305918(\d\d)", re.IGNORECASE)

# Each letter is a message: System, Developer, User, Assistant, or assistant with Reasoning.
_PLAIN_PROBES = "SUAUA UAUAU URUR SUR DUA SDUA UASUA USA UUA UAA AUA SAUA SSUA".split()
# The assistant makes one call (C), two (W), one after text (E), after reasoning (F), after both
# (G), or one without arguments (H). A tool's result is text (T) or JSON (J).
_TOOL_PROBES = "UCTAUA SUCTCTR UWTTA UETAUCJA UFTRUFT UGTGTA UHTA UCUA UCTUA DUA UASUA AUA".split()
_CALLING = "CWEFGH"
_REPLYING = "AR" + _CALLING


class Joint(NamedTuple):
    """The template's text between two slots."""

    before: str
    text: str
    after: str


@dataclass
class Learnt:
    # All joints. If a reply begins in one, it maps to the texts that can end a server's prompt.
    joints: dict[Joint, set[str]] = field(default_factory=dict)
    # For a nested slot, the template's own text inside it.
    inner: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    # The slots whose text the template strips of white space.
    trimmed: set[str] = field(default_factory=set)


def tag(slot: str, number: int = 0) -> str:
    letters = (chr(ord("a") + value) for value in (_SLOTS.index(slot), *divmod(number, 26)))
    return f"zq{''.join(letters)}vkwx"


def _any_date(_format: str) -> str:
    """Stands in for `strftime_now`, since the rows may have been made on any day."""
    return tag(VARIABLE)


def learn(settings: ChatSettings) -> Learnt:
    template = ChatTemplate(settings)
    learnt, variants = Learnt(), _variants(template)
    for options in variants:
        prober = _Prober(template, options, learnt)
        for probe in _PLAIN_PROBES:
            prober.learn_from(probe, None)
        for probe in _TOOL_PROBES:
            prober.learn_from(probe, _tool_lists()[0])
            if "C" in probe:
                prober.learn_from(probe, None)
    learnt.trimmed = _trimmed_slots(template, variants)
    _add_prompts_that_history_lacks(learnt.joints)
    return learnt


def _variants(template: ChatTemplate) -> list[Json]:
    """The settings of the template's variables that give distinct renderings."""

    def fingerprint(options: Json) -> tuple[str | None, ...]:
        cases = [("U", None), ("URUR", None), ("UCT", _tool_lists()[0]), ("SU", _tool_lists()[0])]
        return tuple(
            _rendered(template, _messages(probe), tools, options, probe[-1] not in _REPLYING)
            for probe, tools in cases
        )

    base: Json = {"strftime_now": _any_date}
    if not any(fingerprint(base)):
        base = {}
    if not any(fingerprint(base)):
        return []
    found = {fingerprint(base): base}
    free_texts = set()
    for number, name in enumerate(template.variables(), 1):
        text = tag(VARIABLE, number)
        values: list[Any] = [False, True, text]
        if name == "documents":
            values = [[{"title": text, "text": text}] * 2]
        prompt, *others = fingerprint(base | {name: values[-1]})
        if text in str(prompt).lower() + str(others[-1]).lower():
            free_texts.add(name)
            values = values[-1:]
        elif text in str(others).lower():
            continue  # The template sets this variable itself, for some replies only.
        for value in values:
            found.setdefault(fingerprint(base | {name: value}), base | {name: value})
    for name, value in template.options_to_try():
        if name not in free_texts:
            found.setdefault(fingerprint(base | {name: value}), base | {name: value})
    return [options for texts, options in found.items() if any(texts)]


class _Prober:
    """Adds to `learnt` what the template does under one set of variables."""

    def __init__(self, template: ChatTemplate, options: Json, learnt: Learnt) -> None:
        self._template, self._options, self._learnt = template, options, learnt
        self._tools_text = self._text_of_tools()
        learnt.inner[TOOLS].add(self._tools_text)

    def learn_from(self, probe: str, tools: list[Json] | None) -> None:
        messages = _messages(probe)
        replies = [number for number, letter in enumerate(probe) if letter in _REPLYING]
        # For the last tag of each prompt, the text that follows it.
        prompt_ends = {}
        for stop in sorted({*(number + 1 for number in replies), len(messages)}):
            if stop - 1 in replies:
                prompt = self._render(messages[: stop - 1], tools, True) or ""
                for last in list(TAG.finditer(prompt))[-1:]:
                    prompt_ends[last[0]] = prompt[last.end() :]
            text = self._render(messages[:stop], tools, False)
            # A template that leaves a message out shows nothing about such messages.
            if text is None or not _has_every_message(text, stop):
                continue
            for last_tag, joint in self._joints(text):
                own = self._learnt.joints.setdefault(joint, set())
                if joint.after in IN_REPLY and last_tag in prompt_ends:
                    own.add(prompt_ends[last_tag])

    def _joints(self, text: str) -> Iterator[tuple[str, Joint]]:
        """The joints in a rendering, each with the tag before it."""
        places = [(START, "", 0, 0), *_slots_in(text), (END, "", len(text), len(text))]
        for (before, last_tag, _, start), (after, _, stop, _) in pairwise(places):
            if before == after and before.startswith(_NESTED) and self._is_inner(text, start, stop):
                self._learnt.inner[before].add(text[start:stop])
            else:
                yield last_tag, Joint(before, text[start:stop], after)

    @staticmethod
    def _is_inner(text: str, start: int, stop: int) -> bool:
        """Whether the tags on both sides belong to one message."""
        left, right = TAG.match(text, start - len(tag(USER))), TAG.match(text, stop)
        assert left and right
        return left[2] == right[2] or right[2] is None

    def _render(self, messages: list[Json], tools: list[Json] | None, prompt: bool) -> str | None:
        text = _rendered(self._template, messages, tools, self._options, prompt)
        if text and tools and self._tools_text:
            return text.replace(self._tools_text, tag(TOOLS))
        return text

    def _text_of_tools(self) -> str:
        """The part of a rendering that changes with the tools."""
        renderings = (
            _rendered(self._template, _messages("UA"), tools, self._options, False)
            for tools in _tool_lists()
        )
        texts = [text for text in renderings if text and tag(TOOLS) in text]
        if not texts:
            return ""
        start = len(os.path.commonprefix(texts))  # noqa: RUF071
        end = len(os.path.commonprefix([text[::-1] for text in texts]))  # noqa: RUF071
        return texts[0][start : len(texts[0]) - end]


def _slots_in(text: str) -> Iterator[tuple[str, str, int, int]]:
    """Each tag's slot, the tag, and its start and end."""
    seen: set[tuple[str, str]] = set()
    for found in TAG.finditer(text):
        number = (found[2] or "").lower()
        slot = _SLOTS[int(found[3]) if found[3] else ord(found[1].lower()) - ord("a")]
        # A template may repeat a call's name or id beside its result. A name that is repeated
        # before the arguments still belongs to the call.
        if (slot, number) in seen and (slot == CALL_ID or (ARGUMENTS, number) in seen):
            slot = {NAME: RESULT_NAME, CALL_ID: RESULT_ID}.get(slot, slot)
        seen.add((slot, number))
        yield f"{slot} {number}" if slot == VARIABLE else slot, found[0], *found.span()


def _has_every_message(text: str, count: int) -> bool:
    """Each message needs its text or its call. Only reasoning may be left out."""
    texts = (SYSTEM, USER, REPLY, NAME, RESULT)
    return all(any(tag(slot, 2 * n) in text for slot in texts) for n in range(count))


def _trimmed_slots(template: ChatTemplate, variants: list[Json]) -> set[str]:
    trimmed = {SYSTEM, USER, REPLY}
    for probe in _PLAIN_PROBES:
        messages = [each | {"content": f"\t{each['content']}\t"} for each in _messages(probe)]
        for options in variants:
            text = _rendered(template, messages, None, options, False) or ""
            for slot, _, start, stop in _slots_in(text):
                if "\t" in (text[start - 1 : start], text[stop : stop + 1]):
                    trimmed.discard(slot)
    return trimmed


def _add_prompts_that_history_lacks(joints: dict[Joint, set[str]]) -> None:
    """Add joints for prompts that open a reasoning block, which rendered replies never show."""
    for joint, prompt_ends in list(joints.items()):
        for end in prompt_ends:
            others = (other.text for other in joints if other.before == joint.before)
            if not any(text.startswith(end) for text in others):
                joints[Joint(joint.before, end, REPLY)] = {end}


def _rendered(
    template: ChatTemplate, messages: list[Json], tools: Any, options: Json, prompt: bool
) -> str | None:
    return template.attempt(Request(messages, tools, options, [], {}), messages, prompt)


def _messages(probe: str) -> list[Json]:
    """The tags of message n have the number 2n, and those of its second call 2n + 1."""
    messages: list[Json] = []
    open_calls: list[int] = []
    for place, letter in enumerate(probe):
        number = 2 * place
        if letter in _REPLYING:
            open_calls = [number] if letter in _CALLING else []
            if letter == "W":
                open_calls.append(number + 1)
            messages.append(_reply(letter, number, open_calls))
        elif letter in "TJ":
            content = tag(RESULT, number) if letter == "T" else _object(RESULT, number)
            names = {"name": tag(RESULT_NAME), "tool_call_id": tag(CALL_ID, open_calls.pop(0))}
            messages.append({"role": "tool", "content": content, **names})
        else:
            role = {"S": "system", "D": "developer", "U": "user"}[letter]
            content = tag(USER if letter == "U" else SYSTEM, number)
            messages.append({"role": role, "content": content})
    return messages


def _reply(letter: str, number: int, calls: list[int]) -> Json:
    content = tag(REPLY, number) if letter in "AREG" else ""
    message: Json = {"role": "assistant", "content": content}
    if letter in "RFG":
        keys = ("reasoning_content", "thinking", "reasoning")
        message |= dict.fromkeys(keys, tag(REASONING, number))
    for call in calls:
        arguments = {} if letter == "H" else _object(ARGUMENTS, call)
        function = {"name": tag(NAME, call), "arguments": arguments}
        entry = {"id": tag(CALL_ID, call), "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(entry)
    return message


def _object(slot: str, number: int) -> Json:
    """It ends in a number, so that the closing quote of a text is no part of the next joint."""
    text, digits = tag(slot, number), int(f"7305918{_SLOTS.index(slot):02}")
    return {f"{text}a": text, f"{text}b": [text, {text: text}], f"{text}c": digits}


def _tool_lists() -> list[list[Json]]:
    """Tool lists that differ as much as possible. The probes use the first."""
    text = tag(TOOLS)
    parameter = {"type": "string", "description": text, "enum": [text]}
    schema = {"type": "object", "properties": {text: parameter}, "required": [text]}
    function = {"name": text, "description": text, "parameters": schema}
    no_parameters = {"type": "object", "properties": {}}
    other = {"description": f"A {text}", "parameters": no_parameters, "name": f"a{text}b"}
    returning = function | {"return": {"type": "integer", "description": text}}
    return [
        [{"type": "function", "function": function}],
        [{"function": other, "type": "function"}] * 2,
        [{"type": "function", "function": returning}],
        [{"type": "function", "function": {"name": text}}],
        [other],
    ]
