"""Whether a model's folder will serve the format that chat data was prepared in."""

import os
from collections.abc import Iterator

from tokenproof.core.files import StrPath
from tokenproof.core.report import Finding, Where
from tokenproof.datasets.chat import ChatFolder
from tokenproof.encoders.opening import find_tokenizer
from tokenproof.recipes.chat.chat_format import with_model_settings
from tokenproof.recipes.chat.settings import ChatSettings

_ONLY_THE_TOKENIZER = "If this is not the model that will be served, name its tokenizer.json."


def serving_faults(folder: ChatFolder, model: StrPath | None) -> Iterator[Finding]:
    """`model` is a folder or a hub name. A single file says nothing of how it is served."""
    if model is None or model == "bytes" or os.path.isfile(model):
        return
    file = find_tokenizer(model)
    if file.maker:
        return
    ours, theirs = folder.settings, with_model_settings(ChatSettings(), file, None, None)
    where = Where(os.fspath(model))
    if (ours.template, ours.tool_template) != (theirs.template, theirs.tool_template):
        state = "another chat template than" if theirs.template else "no chat template, unlike"
        message = f"This model has {state} the data, so it would be served other prompts."
        hint = f"Save the data's template there as chat_template.jinja. {_ONLY_THE_TOKENIZER}"
        yield Finding("template-differs", "fault", message, where, hint=hint)
