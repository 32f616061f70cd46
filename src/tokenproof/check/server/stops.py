"""Whether the server stops at each of the model's stop tokens, and at no ordinary one."""

from typing import NamedTuple

from tokenproof.base.findings import Finding
from tokenproof.base.wording import quoted
from tokenproof.check.server.cases import Rule, ServerCase
from tokenproof.check.server.servers.openai import Server

# A wrong stop id is most harmful, and most often found, at one of these.
_ORDINARY_TEXTS = ("\n", "\n\n", ".", " the", "!", "0")


class Stops(NamedTuple):
    findings: list[Finding]
    # By the text of each stop token: whether the server stops there. None if it cannot be told.
    at_stop_tokens: dict[str, bool | None]
    ordinary_tried: int


def check_stops(server: Server, rule: Rule, case: ServerCase) -> Stops:
    stops = rule.format.stops
    outcomes = {token: server.stops_at(case, number) for number, token in stops.items()}
    messages = [
        (f"The server goes on after the stop token {quoted(token)}.", server.stop_hint)
        for token, has_stopped in outcomes.items()
        if has_stopped is False
    ]

    declared, added = server.declared_stops(), rule.tokenizer.added_ids
    common = [rule.encode(text)[-1] for text in _ORDINARY_TEXTS]
    ids = [n for n in declared if isinstance(n, int) and 0 <= n < rule.tokenizer.size]
    ordinary = [n for n in dict.fromkeys(ids + common) if n not in added and n not in stops]
    tried = {number: server.stops_at(case, number) for number in ordinary}
    texts = [rule.decode([number]) for number, has_stopped in tried.items() if has_stopped]
    for text in declared:
        if isinstance(text, str) and not any(token in text for token in added.values()):
            texts.append(text)
    texts = [text for text in dict.fromkeys(texts) if text not in stops.values()]
    for text in texts:
        message = f"The server ends a reply at the ordinary text {quoted(text)}."
        messages.append((message, server.extra_stop_hint(text)))
    findings = [
        Finding("stop-differs", "fault", message, server.where, hint=hint)
        for message, hint in messages
    ]
    return Stops(findings, outcomes, sum(outcome is not None for outcome in tried.values()))
