"""Whether the server has the model's settings, its defaults for decoding, and enough context."""

import math
from collections.abc import Iterator
from typing import Any

from tokenproof.base.findings import Finding, Severity
from tokenproof.base.wording import count
from tokenproof.check.server.servers.openai import Server

# By their names in generation_config.json, with the values that change nothing.
PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "dry": 0}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def default_findings(server: Server, generation: dict[str, Any], longest: int) -> Iterator[Finding]:
    """`longest` is the length of the longest reply in the user's data."""
    wanted: dict[str, Any] = dict(PENALTIES)
    wanted |= {name: generation[name] for name in PENALTIES if name in generation}
    if generation.get("do_sample"):
        wanted |= {name: generation[name] for name in _SAMPLING if name in generation}
    for name, actual in server.served.defaults.items():
        expected = wanted.get(name)
        if isinstance(expected, int | float) and not math.isclose(actual, expected, rel_tol=1e-4):
            message = f"The server's default {name} is {actual:.4g}, and the model's {expected:g}."
            severity: Severity = "fault" if name in PENALTIES and actual > expected else "warning"
            hint = server.default_hint(name, expected)
            yield Finding(
                "setting-differs", severity, message, server.where, expected, actual, hint
            )

    most = int(server.served.defaults.get("max_new_tokens", 0))
    if most > 0 and most != generation.get("max_new_tokens"):
        message = (
            f"The server cuts a reply after {count(most, 'token')}, unless a client says more."
        )
        severity = "warning"
        if longest > most:
            message += f" One of your replies has {longest:,}."
            severity = "fault"
        yield Finding("setting-differs", severity, message, server.where, hint=server.length_hint)


def window_findings(server: Server, window: int, trained: int, longest: int) -> Iterator[Finding]:
    """`longest` is the length of the longest conversation in the user's data."""
    where, hint = server.where, server.window_hint
    message = f"The server takes {count(window, 'token')}, and the model {trained:,}."
    if longest > window:
        message += f" One of your conversations has {longest:,}."
        yield Finding("setting-differs", "fault", message, where, hint=hint)
    elif window < trained and server.cuts_history:
        message += " It drops the oldest messages of a longer conversation, with no error."
        yield Finding("context-shorter", "warning", message, where, hint=hint)
    elif window < trained:
        yield Finding("context-shorter", "note", message, where, hint=hint)
