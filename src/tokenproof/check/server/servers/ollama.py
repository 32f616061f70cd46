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
_SLOT = "_5820394716_"


class _Shown(Struct):
    model_info: dict[str, Any] = {}
    parameters: str = ""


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

    def template_hint(self) -> str:
        hint = "Ollama does not use the model's own template."
        if (template := self._go_template()) is None:
            return f"{hint} Give the Modelfile a TEMPLATE that renders the same."
        return f'{hint} For plain turns, put this in the Modelfile: TEMPLATE """{template}"""'

    @cached_property
    def served(self) -> Served:
        self.prompt_text({"messages": [{"role": "user", "content": "Hello."}]})  # This loads it.
        loaded = self._ask("/api/ps", _AllLoaded).models
        window = next((each.context_length for each in loaded if each.name == self.model), None)
        header = self._shown.model_info
        return Served(header, window, precision_of_file_type(header.get("general.file_type")))

    def prompt_text(self, request: Json) -> str | None:
        body = {**request, "model": self.model, "max_tokens": 1, "_debug_render_only": True}
        rendering = self._ask("/v1/chat/completions", _Rendered, body).rendering
        return rendering.rendered_template if rendering else None

    def declared_stops(self) -> list[int | str]:
        stops: list[int | str] = []
        for key in _STOP_KEYS:
            given = self._shown.model_info.get(f"tokenizer.ggml.{key}")
            stops += [n for n in (given if type(given) is list else [given]) if type(n) is int]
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
            for chosen in answer.logprobs[:1] if answer else ():  # It gives none when it stops.
                yield Prediction(context, self._top(chosen))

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
