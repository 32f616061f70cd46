"""Renders records in a confined process, and finds the record at fault if it hits a limit."""

import json
from collections.abc import Iterator
from typing import TypeAlias

from tokenproof.base.confined import LIMITS, Confined, Stopped
from tokenproof.base.findings import Error
from tokenproof.base.hints import Hint
from tokenproof.inputs.batch import BadRecord
from tokenproof.prepare.chat.conversation import too_large
from tokenproof.prepare.chat.rendering import Method, RenderedRecord, Renderer

Outcomes: TypeAlias = list[RenderedRecord | BadRecord]

_MOST_RECORD_CHARACTERS = 16_000_000
_RECORDS_AT_ONCE = 512


class TemplateProcess:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._child = Confined(renderer)

    def in_parts(self, records: list[str], method: Method) -> Iterator[Outcomes]:
        """The outcomes in order, in parts of bounded size."""
        done, one_by_one_until = 0, 0
        while done < len(records):
            asked = _fitting(records[done : done + _RECORDS_AT_ONCE])
            asked = asked[:1] if done < one_by_one_until else asked
            part: Outcomes | None = [too_large("16 million characters")]
            if asked:
                part = self._ask(asked, method)
            if part is None and len(asked) > 1:
                one_by_one_until = done + len(asked)
                continue
            if part is None:
                # With --on-error fail this record ends the job, so the rest are not rendered.
                is_fatal = self._renderer.settings.on_error == "fail"
                part = [self._stopped()] * (len(records) - done if is_fatal else 1)
            done += len(part)
            yield part

    def __call__(self, records: list[str], method: Method) -> Outcomes:
        return [each for part in self.in_parts(records, method) for each in part]

    def _ask(self, records: list[str], method: Method) -> Outcomes | None:
        try:
            return self._child((records, method))
        except Stopped:
            return None

    def _stopped(self) -> BadRecord:
        """The error for one record. Raises instead if even a short conversation hits the limit."""
        cause = f"The chat template was stopped, since it took more than {LIMITS}"
        settings = self._renderer.settings
        probe = dict.fromkeys(settings.prompt_fields or ["prompt"], "Is there a ferry?")
        probe[settings.reply_field or "completion"] = "There is one."
        if self._ask([json.dumps(probe)], "fast") is None:
            hint = Hint("Look for a loop without an end in it, or pass another with {--template}.")
            raise Error("template-stopped", f"{cause}.", hint=hint)
        remedy = Hint("shorten the conversation, or choose another template with {--template}")
        return BadRecord("template-stopped", f"{cause} for this conversation.", remedy=remedy)


def _fitting(records: list[str]) -> list[str]:
    """The records before the first one that is too large."""
    for number, record in enumerate(records):
        if len(record) > _MOST_RECORD_CHARACTERS:
            return records[:number]
    return records
