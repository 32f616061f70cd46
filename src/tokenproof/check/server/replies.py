"""Whether the reply that a client gets, streamed and whole, is one that the original would give."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from tokenproof.base.findings import Finding, Severity
from tokenproof.base.wording import count, listing, quoted
from tokenproof.check.server.cases import ServerCase
from tokenproof.check.server.greedy import Follower, Parting
from tokenproof.check.server.servers.openai import Received, Server
from tokenproof.inputs.batch import BadRecord
from tokenproof.prepare.chat.conversation import Json

# A reply is read for so many tokens. One with a call or with reasoning must be read to its end.
_TOKENS, _MOST_TOKENS = 48, 256
_SLOT, _NAME = "_5820394716_", "f5820394716"
_SHOWN = 50


@dataclass
class ReplyCheck:
    server: Server
    follower: Follower
    # By the cause's hint: the first finding, and the conversations that show it.
    _found: dict[str | None, tuple[Finding, list[str]]] = field(default_factory=dict)

    def compare(self, case: ServerCase, also_whole: bool) -> bool:
        """Returns whether any reply could be judged."""
        most = _TOKENS
        if case.has_call or case.has_reasoning:
            most = min(_MOST_TOKENS, _TOKENS + len(case.ids) - case.start)
        replies = {"streamed": self.server.streamed_reply(case.request, most)}
        if also_whole or case.has_call or case.has_reasoning:
            has_ended = replies["streamed"].finish_reason is not None
            whole = self.server.whole_reply(case.request, None if has_ended else most)
            if whole != replies["streamed"]:
                replies["whole"] = whole
        is_judged = False
        for way, reply in replies.items():
            with suppress(_Unclear):
                finding = self._fault(case, reply, way)
                is_judged = True
                if finding:
                    self._found.setdefault(finding.hint, (finding, []))[1].append(case.name)
                    break
        return is_judged

    def findings(self) -> Iterator[Finding]:
        for finding, names in self._found.values():
            seen = f"That was seen in {count(len(names), 'conversation')} ({listing(names, 3)})."
            yield Finding(
                finding.code,
                finding.severity,
                f"{finding.message} {seen}",
                self.server.where,
                finding.expected,
                finding.actual,
                finding.hint,
            )

    def _fault(self, case: ServerCase, reply: Received, way: str) -> Finding | None:
        server = self.server
        if "tools" in case.record and self._holds_call(reply.content, case.record["tools"]):
            message = "A call of a tool comes back as text, and not in tool_calls."
            return _differs(message, server.calls_hint, actual=reply.content)
        if self._end_of_reasoning and self._end_of_reasoning in reply.content:
            message = "The reasoning comes back inside the content."
            return _differs(message, server.reasoning_hint, actual=reply.content)
        length = len(self.follower.rule.encode(reply.reasoning + reply.content))
        has_room = case.start + 2 * _MOST_TOKENS < (server.served.window or 1 << 30)
        if reply.finish_reason == "length" and has_room:
            message = f"The server cuts the {way} reply after about {count(length, 'token')}."
            return _differs(message, server.length_hint, actual=reply.content or reply.reasoning)
        if "\ufffd" in reply.reasoning + reply.content:  # The server replaced invalid UTF-8.
            raise _Unclear

        if (parted := self._parting(self.follower, case, reply)) is None:
            return None
        if server.own_penalty > self.follower.penalty:
            lenient = replace(self.follower, penalty=server.own_penalty)
            if self._parting(lenient, case, reply) is None:
                message = f"{server.kind}'s own repetition penalty changes replies."
                return self._parted(message, server.penalty_hint, *parted, severity="warning")
        text, parting = parted
        if parting.matched >= len(text.rstrip().encode()):
            message = f"The {way} reply ends where the original goes on."
            return self._parted(message, server.early_end_hint, text, parting)
        message = f"The {way} reply has a token that the original would not choose."
        if parting.is_repeat:
            message += (
                " The original repeats an earlier token there, which a penalty would prevent."
            )
        return self._parted(message, server.penalty_hint, text, parting)

    def _parting(
        self, follower: Follower, case: ServerCase, reply: Received
    ) -> tuple[str, Parting] | None:
        """The text that the model wrote, and where the original parts from it.

        A server takes calls and reasoning out of that text, and the template puts them back. The
        model may have laid them out otherwise, so a difference in that layout proves nothing.
        """
        has_ended = reply.finish_reason in ("stop", "tool_calls")
        is_plain = not (reply.reasoning or reply.calls)
        texts = [reply.content] if is_plain else []
        with suppress(BadRecord):
            texts.append(self._written(case.record, reply.as_message()))
        partings = []
        for text in dict.fromkeys(texts):
            if not has_ended:
                last = (reply.content or reply.reasoning).strip()
                text = text[: text.rfind(last) + len(last)]
            if (parting := follower.parting(case.prompt, text, has_ended)) is None:
                return None
            partings.append((text, parting))
        if not partings:
            raise _Unclear
        text, parting = max(partings, key=lambda pair: pair[1].matched)
        if is_plain or _is_inside(text, parting.matched, [reply.reasoning, reply.content]):
            return text, parting
        raise _Unclear

    def _parted(
        self, message: str, hint: str, text: str, parting: Parting, severity: Severity = "fault"
    ) -> Finding:
        spelt = text.encode()
        before = spelt[: parting.matched].decode(errors="ignore")[-_SHOWN:]
        after = spelt[parting.matched :].decode(errors="ignore")[: _SHOWN // 2]
        expected = quoted(before + self.follower.rule.decode([parting.instead]), 2 * _SHOWN)
        actual = quoted(before + after, 2 * _SHOWN)
        return Finding("reply-differs", severity, message, None, expected, actual, hint)

    def _written(self, record: Json, reply: Json) -> str:
        """What the model writes for a reply, up to its stop token."""
        rule = self.follower.rule
        case = rule.case("", record | {"messages": [*record["messages"][:-1], reply]})
        return rule.decode(case.ids[case.start : -1])

    def _holds_call(self, content: str, tools: list[Json]) -> bool:
        """A call that is not well formed is the model's fault, and rightly stays text."""
        if self._start_of_call is None:
            return False
        for name in (tool.get("function", tool).get("name") for tool in tools):
            if (place := content.find(f"{self._start_of_call}{name}")) < 0:
                continue
            if "{" not in self._start_of_call:
                return True
            with suppress(ValueError):
                return bool(json.JSONDecoder().raw_decode(content, content.index("{", place)))
        return False

    @cached_property
    def _start_of_call(self) -> str | None:
        """What the template writes before the name of a tool that is called."""
        record = {"messages": [{"role": "user", "content": "a"}, {}], "tools": [{"name": _NAME}]}
        call = {"id": "call00000", "function": {"name": _NAME, "arguments": {}}}
        with suppress(BadRecord):
            written = self._written(record, {"role": "assistant", "tool_calls": [call]})
            start = written.partition(_NAME)[0].rpartition(self._end_of_reasoning or _SLOT)[2]
            return start.lstrip() or None
        return None

    @cached_property
    def _end_of_reasoning(self) -> str | None:
        """What the template writes between the reasoning and the content."""
        reply = {"role": "assistant", "reasoning_content": _SLOT, "content": _SLOT}
        with suppress(BadRecord, IndexError):
            record = {"messages": [{"role": "user", "content": "a"}, {}]}
            return self._written(record, reply).split(_SLOT)[1:-1][0].strip()
        return None


class _Unclear(Exception):
    """What the model wrote cannot be told from the server's reply."""


def _differs(message: str, hint: str, actual: str) -> Finding:
    return Finding("reply-differs", "fault", message, actual=quoted(actual, 200), hint=hint)


def _is_inside(text: str, place: int, parts: list[str]) -> bool:
    starts = ((text.encode().find(part.strip().encode()), part.strip()) for part in parts)
    return any(0 <= start < place < start + len(part.encode()) for start, part in starts)
