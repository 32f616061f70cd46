"""Checks that a checkpoint's files would serve it in the chat format of its training data."""

import json
import os
from collections.abc import Iterator

import msgspec

from tokenproof.base.files import StrPath
from tokenproof.base.findings import Finding, Where
from tokenproof.base.wording import quoted
from tokenproof.prepare.chat.chat_format import ChatFormat, served_stops, with_model_settings
from tokenproof.prepare.chat.probes import PROBES
from tokenproof.prepare.chat.rendering import RenderedRecord, Renderer
from tokenproof.prepare.chat.replies import shared_length
from tokenproof.prepare.chat.settings import ChatSettings
from tokenproof.prepare.chat.template_process import Outcomes, TemplateProcess
from tokenproof.tokenizer.opening import find_tokenizer

_COPY = "If the data has a folder tokenizer/, copy its files there. Otherwise copy the model's own."


def checkpoint_faults(data: ChatSettings, checkpoint: StrPath | None) -> list[Finding]:
    """Compare the template and the stop tokens. `LazyTokenizer` compares the tokenizer."""
    # A lone tokenizer file has no template or stop tokens to compare.
    if checkpoint is None or checkpoint == "bytes" or os.path.isfile(checkpoint):
        return []
    if not data.template or (file := find_tokenizer(checkpoint)).maker:
        return []
    own = with_model_settings(ChatSettings(), file, None, None)
    where = Where(os.fspath(checkpoint))
    if not own.template:
        message = "This model has no chat template, so it would be served other prompts."
        hint = f"{_COPY} If this model will not be served, name its tokenizer.json."
        return [Finding("template-differs", "fault", message, where, hint=hint)]
    chat = ChatFormat(file, data)
    date = {name: value for name, value in data.template_option.items() if name == "date"}
    ours = _probed(chat, data)
    theirs = _probed(chat, msgspec.structs.replace(own, template_option=date))
    return [*_template_fault(ours, theirs, where), *_stop_faults(chat, own, ours, where)]


def _probed(chat: ChatFormat, given: ChatSettings) -> Outcomes:
    settings = ChatSettings(
        turns="rendered" if chat.settings.turns == "rendered" else "all",
        template=given.template,
        tool_template=given.tool_template,
        template_option=given.template_option,
        template_tokens=given.template_tokens,
    )
    render = TemplateProcess(Renderer(settings, list(chat.stops.values()), chat.markers))
    return render(list(map(json.dumps, PROBES.values())), "fast")


def _template_fault(ours: Outcomes, theirs: Outcomes, where: Where) -> Iterator[Finding]:
    """A fault for the first probe conversation that the two templates render differently."""
    for name, expected, actual in zip(PROBES, ours, theirs, strict=True):
        if not isinstance(expected, RenderedRecord):  # The data's own template refuses this probe.
            continue
        message = f"This model would be served other prompts than the data has, as with {name}."
        if not isinstance(actual, RenderedRecord):
            message += f" {actual.cause}"
            yield Finding("template-differs", "fault", message, where, hint=_COPY)
            return
        if actual.transcripts != expected.transcripts:
            texts = [_marked_text(side) for side in (expected, actual)]
            start = max(0, shared_length(*texts) - 20)
            shown = [text[start : start + 80] for text in texts]
            yield Finding("template-differs", "fault", message, where, shown[0], shown[1], _COPY)
            return


def _marked_text(rendered: RenderedRecord) -> str:
    pieces = []
    for text, replies, _ in rendered.transcripts:
        done = 0
        for start, end in replies:
            pieces.append(f"{text[done:start]}⟦{text[start:end]}⟧")
            done = end
        pieces.append(text[done:])
    return "".join(pieces)


def _stop_faults(
    chat: ChatFormat, own: ChatSettings, ours: Outcomes, where: Where
) -> Iterator[Finding]:
    served = served_stops(chat.file, own)
    transcripts = [
        each for one in ours if isinstance(one, RenderedRecord) for each in one.transcripts
    ]
    for number, token in chat.stops.items():
        ends = (text.endswith(token, 0, end) for text, own, _ in transcripts for _, end in own)
        if number not in served and any(ends):
            message = f"Replies in the data end with {quoted(token)}, but this model goes on there."
            yield Finding("stop-differs", "fault", message, where, number, sorted(served), _COPY)
    special = set(map(chat.tokenizer.token_to_id, chat.file.added_tokens()))
    for number in sorted(served - special - chat.stops.keys()):
        token = quoted(chat.tokenizer.decode([number]))
        message = f"This model stops at the ordinary token {token}, and so inside a reply."
        yield Finding("stop-differs", "fault", message, where, chat.settings.eot, number, _COPY)
