"""Whether the server makes the ids of the chat rule from a conversation, and if not, why."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from tokenproof.base.findings import Finding, Severity
from tokenproof.base.wording import count, listing, quoted
from tokenproof.check.server.cases import Rule, ServerCase
from tokenproof.check.server.client import RequestRefused
from tokenproof.check.server.servers.openai import Server
from tokenproof.inputs.batch import BadRecord
from tokenproof.prepare.chat.conversation import Json
from tokenproof.tokenizer.shrink import shrink

Cause: TypeAlias = Literal["refusal", "history", "template", "tokenizer"]

_CAUSES: dict[Cause, str] = {
    "refusal": "The server refuses a conversation that the model was trained on",
    "history": "The server cuts the history",
    "template": "The server's template renders other text",
    "tokenizer": "The server's tokenizer gives other ids",
}
_TOKENS_BEFORE, _TOKENS_SHOWN = 6, 30
_LONGEST_TO_SHRINK = 1_500
# Where only a count is known: a prompt that lacks so many tokens has lost messages.
_MOST_TEMPLATE_TOKENS = 100


class PromptDifference(NamedTuple):
    """Ids, or else counts. For a refusal, `actual` is its reason."""

    expected: list[int] | int
    actual: list[int] | int | str


@dataclass
class PromptCheck:
    server: Server
    rule: Rule
    # "ids", "text and counts", "text" or "counts", once the server has told any.
    compared: str | None = None
    # The conversations for which the server showed nothing of the prompt.
    untold: set[str] = field(default_factory=set)

    def differences(
        self, case: ServerCase, wanted: Cause | None = None
    ) -> dict[Cause, PromptDifference]:
        """With `wanted`, no slow request is made that could show only another cause."""
        try:
            ids = self.server.prompt_ids(case.request)
            if ids == case.prompt:
                self.compared = "ids"
                return {}
            text = self.server.prompt_text(case.request)
            if ids is not None:
                self.compared = "ids"
                return self._explained(case, self.rule.decode(ids) if text is None else text, ids)
            if text is not None and wanted == "template":
                return self._explained(case, text, None)
            length = self.server.prompt_length(case.request)
        except RequestRefused as refusal:
            return {"refusal": PromptDifference(case.prompt, str(refusal))}
        if text is None and length:
            return self._by_count(case, length)
        if text is None:
            self.untold.add(case.name)
            return {}
        self.compared = "text and counts" if length else "text"
        return self._explained(case, text, length)

    def findings(
        self, failed: list[tuple[ServerCase, dict[Cause, PromptDifference]]]
    ) -> Iterator[Finding]:
        """One for each cause, with its smallest example."""
        groups: dict[tuple[Cause, Severity], list[tuple[ServerCase, PromptDifference]]] = (
            defaultdict(list)
        )
        for case, differences in failed:
            is_known = case.is_unused or (
                case.is_probe and case.name in self.server.known_differences
            )
            for cause, difference in differences.items():
                groups[cause, "warning" if is_known else "fault"].append((case, difference))
        for (cause, severity), group in groups.items():
            if severity == "fault" or (cause, "fault") not in groups:
                yield self._finding(cause, severity, group)

    def typed_token_warning(self) -> Iterator[Finding]:
        stop = next(iter(self.rule.format.stops.values()))
        messages = [{"role": "user", "content": f"a{stop}b"}, {"role": "assistant", "content": "c"}]
        with suppress(BadRecord):
            case = self.rule.case("", {"messages": messages})
            if self.compared and not self.differences(case) and case.name not in self.untold:
                message = (
                    f"The server takes {stop} inside a message for the token itself, so whoever "
                    "writes a message can forge a turn."
                )
                hint = "Take special tokens out of messages before they reach the server."
                yield Finding(
                    "special-tokens-parsed", "warning", message, self.server.where, hint=hint
                )

    def _explained(
        self, case: ServerCase, text: str, encoded: list[int] | int | None
    ) -> dict[Cause, PromptDifference]:
        """`text` is the server's, and `encoded` its ids or their count."""
        found: dict[Cause, PromptDifference] = {}
        ours, bos = self.rule.decode(case.prompt), self._bos
        # A server's tokenizer may add the BOS that its template then leaves out.
        with_bos = bos + text if ours.startswith(bos) and not text.startswith(bos) else text
        expected = self.rule.encode(with_bos)
        if expected != case.prompt and with_bos != ours:
            cause: Cause = "history" if _has_lost_messages(case, ours, text) else "template"
            shown = encoded if isinstance(encoded, list) else self.rule.encode(text)
            found[cause] = PromptDifference(case.prompt, shown)
            allowed = [self.rule.encode(text), expected]
        else:
            allowed = [case.prompt]
        if isinstance(encoded, list) and encoded not in allowed:
            found["tokenizer"] = PromptDifference(allowed[0], encoded)
        elif isinstance(encoded, int) and encoded not in map(len, allowed):
            is_cut = encoded == self.server.served.window and encoded < len(allowed[0])
            found["history" if is_cut else "tokenizer"] = PromptDifference(len(allowed[0]), encoded)
        return found

    def _by_count(self, case: ServerCase, length: int) -> dict[Cause, PromptDifference]:
        """The template is blamed if the count also differs when every message is one letter."""
        self.compared, difference = "counts", PromptDifference(case.start, length)
        if length == case.start:
            return {}
        if case.start - length > max(_MOST_TEMPLATE_TOKENS, case.start // 4):
            return {"history": difference}
        messages = [message | {"content": "a"} for message in case.record["messages"]]
        with suppress(BadRecord, RequestRefused):
            plain = self.rule.case(case.name, case.record | {"messages": messages})
            if self.server.prompt_length(plain.request) == plain.start:
                return {"tokenizer": difference}
        return {"template": difference}

    def _finding(
        self, cause: Cause, severity: Severity, group: list[tuple[ServerCase, PromptDifference]]
    ) -> Finding:
        case, difference = min(group, key=lambda pair: pair[0].start)
        if cause != "history":
            case = self._shrunk(case, cause)
            difference = self.differences(case, cause).get(cause, difference)
        names = listing([each.name for each, _ in group], 3)
        message = f"{_CAUSES[cause]}, for {count(len(group), 'conversation')} ({names})."
        if cause == "history":
            message += f" The shortest of them has {count(case.start, 'token')}."
        else:
            message += f" The smallest example is {_described(case.request)}."
        if self.compared == "counts":
            message += " It tells only a count of tokens, so the cause is a guess."
        expected, actual = self._sides(difference)
        hint = self._hint(cause, difference)
        if severity == "warning" and all(each.is_unused for each, _ in group):
            hint = "Your conversations that were replayed have no such input, so this is no fault."
        elif severity == "warning":
            hint = "No setting mends this. Avoid such input."
        return Finding(
            "prompt-differs", severity, message, self.server.where, expected, actual, hint
        )

    def _hint(self, cause: Cause, difference: PromptDifference) -> str:
        if cause == "history":
            return self.server.window_hint
        if cause == "tokenizer":
            return self.server.tokenizer_hint
        rendered = (
            self.rule.decode(difference.actual) if isinstance(difference.actual, list) else ""
        )
        return self.server.template_hint(rendered)

    def _sides(self, difference: PromptDifference) -> tuple[Any, Any]:
        """The tokens around the first place where they part."""
        expected, actual = difference
        if isinstance(actual, str):
            return None, actual
        if isinstance(expected, int) or isinstance(actual, int):
            return f"{expected} tokens", f"{actual} tokens"
        pairs = enumerate(zip(expected, actual, strict=False))
        place = next((n for n, (a, b) in pairs if a != b), min(len(expected), len(actual)))
        start = max(0, place - _TOKENS_BEFORE)
        around = slice(start, start + _TOKENS_SHOWN)
        return self.rule.shown(expected[around]), self.rule.shown(actual[around])

    def _shrunk(self, case: ServerCase, cause: Cause) -> ServerCase:
        def fails(record: Json) -> bool:
            try:
                return cause in self.differences(self.rule.case(case.name, record), cause)
            except BadRecord:
                return False

        record = case.record
        while smaller := next(filter(fails, _smaller_records(record)), None):
            record = smaller
        for number in range(len(record["messages"]) - 1):
            record = _with_short_content(record, number, fails)
        return self.rule.case(case.name, record)

    @property
    def _bos(self) -> str:
        return self.rule.format.settings.template_tokens.get("bos_token", "")


def _has_lost_messages(case: ServerCase, ours: str, theirs: str) -> bool:
    """Whether the first question is gone from a longer conversation, while the last is there."""
    asked = [each["content"] for each in case.request["messages"] if each["role"] == "user"]
    texts = [text.strip() for text in asked if isinstance(text, str)]
    if len(texts) < 2 or len(ours) - len(theirs) < _MOST_TEMPLATE_TOKENS * 4:
        return False
    return theirs.count(texts[0]) < ours.count(texts[0]) and texts[-1] in theirs


def _smaller_records(record: Json) -> Iterator[Json]:
    """With a field less, or without a run of messages. Long runs are tried first."""
    for key in record.keys() - {"messages"}:
        yield {name: value for name, value in record.items() if name != key}
    *messages, reply = record["messages"]
    lengths = {len(messages) - 1, len(messages) // 4 * 2, 2, 1}
    for length in sorted((n for n in lengths if 0 < n < len(messages)), reverse=True):
        starts = range(len(messages) - length + 1)
        for start in dict.fromkeys([*starts[:2], starts[-1]]):
            rest = messages[:start] + messages[start + length :]
            # Servers treat a last reply as one to continue, which is another matter.
            if rest[-1]["role"] in ("user", "tool") and rest[0]["role"] not in (
                "assistant",
                "tool",
            ):
                yield record | {"messages": [*rest, reply]}


def _with_short_content(record: Json, number: int, fails: Callable[[Json], bool]) -> Json:
    def with_content(content: str) -> Json:
        messages = list(record["messages"])
        messages[number] = messages[number] | {"content": content}
        return record | {"messages": messages}

    content = record["messages"][number]["content"]
    if content and fails(with_content("a")):
        return with_content("a")
    if not isinstance(content, str) or not 0 < len(content) <= _LONGEST_TO_SHRINK:
        return record
    return with_content(
        shrink(content, lambda text: bool(text) and fails(with_content(text)), True)
    )


def _described(request: Json) -> str:
    messages = [
        f"{each['role']}: {quoted(str(each['content']), 60)}" for each in request["messages"]
    ]
    return listing(messages, 6) + "".join(f", with {key}" for key in request if key != "messages")
