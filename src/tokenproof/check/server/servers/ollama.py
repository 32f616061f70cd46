"""Ollama. It takes no ids and gives none, and it cannot be made to write a chosen token."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec import Struct, field

from tokenproof.check.server.cases import ServerCase
from tokenproof.check.server.precision import precision_of_file_type
from tokenproof.check.server.servers.openai import (
    TOP_TOKENS,
    Prediction,
    Served,
    Server,
    Token,
    contexts_along,
)
from tokenproof.inputs.batch import BadRecord
from tokenproof.prepare.chat.conversation import Json

_FROM_GGUF = (
    "Ollama's own converter loses settings. Convert the model with llama.cpp's "
    "convert_hf_to_gguf.py, and name that file after FROM in the Modelfile."
)
_STOP_LINE = re.compile(r'^stop +(".*")$', re.MULTILINE)
_STOP_KEYS = ("eos_token_id", "eos_token_ids", "eot_token_id", "eom_token_id")
_NUMBER_LINE = re.compile(r"^(\w+) +(-?\d+(?:\.\d+)?)$", re.MULTILINE)
_FROM_LINE = re.compile(r"^FROM .*", re.MULTILINE)
# Ollama's names of parameters, where generation_config.json has another.
_PARAMETERS = {"repetition_penalty": "repeat_penalty", "max_new_tokens": "num_predict"}
_SLOT = "_5820394716_"


class _Shown(Struct):
    model_info: dict[str, Any] = {}
    parameters: str = ""
    modelfile: str = ""
    system: str = ""
    messages: list[dict[str, Any]] = []


class _Loaded(Struct):
    name: str
    context_length: int | None = None


class _AllLoaded(Struct):
    models: list[_Loaded] = []


class _Rendering(Struct):
    rendered_template: str = ""


class _Rendered(Struct):
    rendering: _Rendering | None = field(default=None, name="_debug_info")


class _Generated(Struct):
    done_reason: str
    prompt_eval_count: int = 0
    logprobs: list[Token] = []


class Ollama(Server):
    kind = "Ollama"
    # It joins parts by a blank line, and its templates cannot trim.
    known_differences = ("text parts", "spaces at the edges")
    cuts_history = True
    tokenizer_hint = setting_hint = _FROM_GGUF
    stop_hint = "Give the Modelfile a PARAMETER stop for each stop token, and convert it again."
    window_hint = "Give the Modelfile a larger PARAMETER num_ctx."
    length_hint = "Take the line PARAMETER num_predict out of the Modelfile."
    penalty_hint = "Put this line in the Modelfile:\nPARAMETER repeat_penalty 1"
    early_end_hint = "Take the lines PARAMETER stop with ordinary text out of the Modelfile."
    calls_hint = "Give the Modelfile a TEMPLATE that renders .ToolCalls as the model writes them."
    reasoning_hint = "Give the Modelfile a TEMPLATE that renders .Thinking as the model writes it."
    # Ollama's default in version 0.24. No API reports it.
    own_penalty = 1.1

    def template_hint(self, rendered: str) -> str:
        if self._shown.system and self._shown.system[:20] in rendered:
            return "Take the SYSTEM line out of the Modelfile: it goes before each conversation."
        if self._shown.messages:
            return "Take the MESSAGE lines out of the Modelfile: they go before each conversation."
        template = self._go_template()
        if template is None or template in self._shown.modelfile:
            return (
                "Give the Modelfile a TEMPLATE that renders this as the model's own template does."
            )
        return (
            "Ollama does not use the model's own template. For plain turns, put this line in the "
            f'Modelfile:\nTEMPLATE """{template}"""'
        )

    def extra_stop_hint(self, text: str) -> str:
        if text not in self.declared_stops():
            return self.stop_hint
        return f"Take this line out of the Modelfile:\nPARAMETER stop {json.dumps(text)}"

    def default_hint(self, name: str, value: float) -> str:
        return f"Put this line in the Modelfile:\nPARAMETER {_PARAMETERS.get(name, name)} {value:g}"

    @cached_property
    def served(self) -> Served:
        header = self._shown.model_info
        ours = {theirs: name for name, theirs in _PARAMETERS.items()}
        lines = _NUMBER_LINE.findall(self._shown.parameters)
        defaults = {ours.get(name, name): float(value) for name, value in lines}
        if "repetition_penalty" in defaults:
            self.own_penalty = 1.0
        precision = precision_of_file_type(header.get("general.file_type"))
        if (window := self._window()) is None:
            self.unread_settings = "it does not tell the length of its context"
        return Served({}, window, precision, defaults, header)

    def _window(self) -> int | None:
        """Models of one file share a runner, which is listed under the name that loaded it."""
        self.prompt_text({"messages": [{"role": "user", "content": "Hello."}]})  # This loads it.
        file = _FROM_LINE.findall(self._shown.modelfile)
        for loaded in self._ask("/api/ps", _AllLoaded).models:
            shown = self._ask("/api/show", _Shown, {"model": loaded.name})
            if loaded.name == self.model or (file and _FROM_LINE.findall(shown.modelfile) == file):
                return loaded.context_length
        return None

    def prompt_text(self, request: Json) -> str | None:
        body = {**request, "model": self.model, "max_tokens": 1, "_debug_render_only": True}
        rendering = self._ask("/v1/chat/completions", _Rendered, body).rendering
        return rendering.rendered_template if rendering else None

    def declared_stops(self) -> list[int | str]:
        stops: list[int | str] = []
        for key in _STOP_KEYS:
            given = self._shown.model_info.get(f"tokenizer.ggml.{key}")
            numbers = given if type(given) is list else [given]
            stops += [number for number in numbers if type(number) is int]
        for line in _STOP_LINE.findall(self._shown.parameters):
            with suppress(ValueError):
                stops.append(json.loads(line))
        return stops

    def stops_at(self, case: ServerCase, token: int) -> bool | None:
        if {token, self._rule.decode([token])} & set(self.declared_stops()):
            return True
        if token not in self._rule.format.stops:
            return False
        # It also knows some stop tokens by name. That shows only if the model writes one itself.
        answer = self._next_token(case.ids[:-1]) if case.ids[-1] == token else None
        if answer is None:
            return None
        if answer.done_reason == "stop":
            return True
        written = [chosen.token for chosen in answer.logprobs]
        return False if written in ([""], [self._rule.decode([token])]) else None

    def predictions(self, case: ServerCase, most: int) -> Iterator[Prediction]:
        for context in contexts_along(case, most):
            answer = self._next_token(context)
            if answer and answer.logprobs:  # Ollama gives none for a stop token.
                yield Prediction(context, self._top(answer.logprobs[0]))

    def _next_token(self, context: list[int]) -> _Generated | None:
        """None unless these ids can be sent as text."""
        text = self._rule.decode(context)
        if self._rule.encode(text) != context:
            return None
        if self._adds_bos:
            text = text.removeprefix(
                self._rule.format.settings.template_tokens.get("bos_token", "")
            )
        answer = self._generate(text)
        return answer if answer.prompt_eval_count == len(context) else None

    def _generate(self, text: str) -> _Generated:
        body = {"model": self.model, "prompt": text, "raw": True, "stream": False}
        body |= {"logprobs": True, "top_logprobs": TOP_TOKENS}
        body |= {"options": {"num_predict": 1, "temperature": 0}}
        return self._ask("/api/generate", _Generated, body)

    @cached_property
    def _adds_bos(self) -> bool:
        return self._generate("a").prompt_eval_count > len(self._rule.encode("a"))

    @cached_property
    def _shown(self) -> _Shown:
        return self._ask("/api/show", _Shown, {"model": self.model})

    def _go_template(self) -> str | None:
        """From the texts that the model's template puts between messages, if they are regular."""
        try:
            start, after_user, after_reply, end = self._between("user", "assistant", "user")
            before_system, after_system, _ = self._between("system", "user")
        except (BadRecord, ValueError):
            return None
        if end != after_user:
            return None
        if self._adds_bos:
            bos = self._rule.format.settings.template_tokens.get("bos_token", "")
            start, before_system = start.removeprefix(bos), before_system.removeprefix(bos)
        content = "{{ .Content }}"
        pieces = [
            "{{ range $i, $m := .Messages }}",
            *('{{ if eq .Role "system" }}', _go(before_system), content, _go(after_system)),
            *('{{ else if eq .Role "user" }}', "{{ if eq $i 0 }}", _go(start), "{{ end }}"),
            *(content, _go(after_user)),
            *("{{ else }}", content, _go(after_reply)),
            "{{ end }}{{ end }}",
        ]
        return "".join(pieces)

    def _between(self, *roles: str) -> list[str]:
        messages = [{"role": role, "content": _SLOT} for role in (*roles, "assistant")]
        return self._rule.decode(self._rule.case("", {"messages": messages}).prompt).split(_SLOT)


def _go(text: str) -> str:
    """As a constant in a template of Go, on one line."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"
