"""The files that a checkpoint needs, to be served in the format that made its data."""

import json
import re
from functools import cached_property
from itertools import islice

import numpy as np

from tokenproof.prepare.chat.chat_format import ChatFormat, served_stops, with_model_settings
from tokenproof.prepare.chat.reference import Sequence
from tokenproof.prepare.chat.settings import ChatSettings
from tokenproof.tokenizer.json_tokenizer import JsonTokenizer
from tokenproof.tokenizer.tokenizer_file import FILENAME, TokenizerFile

FOLDER = "tokenizer"
_TEMPLATE, _TOOL_TEMPLATE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
_CONFIG, _GENERATION = "tokenizer_config.json", "generation_config.json"
NAMES = {f"{FOLDER}/{name}" for name in (FILENAME, _CONFIG, _GENERATION, _TEMPLATE, _TOOL_TEMPLATE)}
# The rule that transformers drops is usually the one for digits, which affects such a text.
_TELLING_TEXT = re.compile(r"\s\s\d")
_TRIES_IN_A_CHUNK = 3


def differs_from_model(chat: ChatFormat) -> bool:
    ours = chat.settings
    own = with_model_settings(ChatSettings(), chat.file, None, None)
    if (ours.template, ours.tool_template) != (own.template, own.tool_template):
        return True
    return bool(_options(ours)) or not served_stops(chat.file, own).issuperset(ours.eot)


def serving_files(chat: ChatFormat) -> dict[str, bytes]:
    """The content of each file, by its name in the output."""
    settings, file = chat.settings, chat.file
    # This class uses tokenizer.json unchanged. Other classes rebuild parts of it.
    config = file.settings(_CONFIG) | settings.template_tokens
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    for key in ("chat_template", "auto_map"):
        config.pop(key, None)
    generation = file.settings(_GENERATION) | {"eos_token_id": settings.eot}
    texts = {
        FILENAME: file.source,
        _CONFIG: json.dumps(config, indent=2),
        _GENERATION: json.dumps(generation, indent=2),
        _TEMPLATE: _with_defaults(settings.template, settings),
    }
    if settings.tool_template:
        texts[_TOOL_TEMPLATE] = _with_defaults(settings.tool_template, settings)
    return {f"{FOLDER}/{name}": text.encode() for name, text in texts.items()}


class AutoTokenizerWatch:
    """transformers' class for GPT-2 splits text by its own rule, whatever tokenizer.json says."""

    def __init__(self, file: TokenizerFile) -> None:
        self._file = file
        name = file.settings(_CONFIG).get("tokenizer_class")
        is_gpt2 = name in ("GPT2Tokenizer", "GPT2TokenizerFast")
        self._may_differ = is_gpt2 and len(file.stages("pre_tokenizer")) > 1

    def differs_on(self, sequences: list[Sequence]) -> bool:
        """Whether AutoTokenizer differs on a few of these. None may hold a marker as text."""
        if not self._may_differ:
            return False
        whole = [each for each in sequences if not each.straddled]
        telling = (each for each in whole if _TELLING_TEXT.search(each.text))
        for sequence in [*islice(telling, _TRIES_IN_A_CHUNK), *whole[:1]]:
            theirs = self._tokenizer.encode(sequence.text)[: len(sequence.ids)]
            if not np.array_equal(theirs, sequence.ids):
                return True
        return False

    @cached_property
    def _tokenizer(self) -> JsonTokenizer:
        rule = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        file = self._file.with_sections(pre_tokenizer=rule | {"use_regex": True})
        return JsonTokenizer(file, parse_special=True)


def _options(settings: ChatSettings) -> dict[str, object]:
    """The template options that a template reads, except the date, which a server sets itself."""
    words = set(re.findall(r"\w+", f"{settings.template} {settings.tool_template}")) - {"date"}
    return {name: value for name, value in settings.template_option.items() if name in words}


def _with_defaults(template: str, settings: ChatSettings) -> str:
    """The template, with each --template-option set as the default of its variable."""
    lines = [
        f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}\n"
        for name, value in _options(settings).items()
    ]
    # The empty text keeps Jinja from trimming the template's own first spaces.
    return "".join([*lines, '{{- "" }}', template]) if lines else template
