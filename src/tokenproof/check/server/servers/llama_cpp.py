"""llama.cpp's `llama-server`."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct

from tokenproof.base.findings import Error
from tokenproof.check.server.cases import ServerCase
from tokenproof.check.server.client import RequestRefused
from tokenproof.check.server.precision import precision_of_bits, precision_of_file_type
from tokenproof.check.server.servers.openai import (
    FORCING_BIAS,
    TOP_TOKENS,
    Id,
    Prediction,
    Served,
    Server,
    Token,
    contexts_along,
)
from tokenproof.prepare.chat.conversation import Json
from tokenproof.tokenizer.gguf_file import is_gguf, read_gguf

_CONVERT = "Convert the model again with the newest llama.cpp, and look at the server's flags."
_MOST_STOPS = 64


class _Properties(Struct):
    model_path: str = ""


class _Text(Struct):
    prompt: str


class _LlamaIds(Struct):
    tokens: list[Id]


class _Bias(Struct):
    token: Id


class _Settings(Struct):
    logit_bias: list[_Bias] = []


class _LlamaCompletion(Struct):
    stop_type: str
    generation_settings: _Settings | None = None
    completion_probabilities: list[Token] = []


class LlamaServer(Server):
    kind = "llama-server"
    tokenizer_hint = stop_hint = setting_hint = _CONVERT
    window_hint = "Start llama-server with a larger -c."

    def template_hint(self) -> str:
        return "Give llama-server the template that made the data, as its --chat-template-file."

    @cached_property
    def served(self) -> Served:
        meta = {k: v for k, v in (self._card.meta or {}).items() if type(v) is int and v > 0}
        told = {"embedding_length": meta.get("n_embd"), "context_length": meta.get("n_ctx_train")}
        header = self._header(meta.get("n_vocab"))
        precision = precision_of_file_type(header.get("general.file_type"))
        if precision is None and meta.keys() >= {"size", "n_params"}:
            precision = precision_of_bits(8 * meta["size"] / meta["n_params"])
        prefix = header.setdefault("general.architecture", "model")
        header |= {f"{prefix}.{key}": value for key, value in told.items() if value}
        return Served(header, meta.get("n_ctx"), precision)

    def prompt_text(self, request: Json) -> str:
        return self._ask("/apply-template", _Text, {**request, "model": self.model}).prompt

    def prompt_ids(self, request: Json) -> list[int]:
        body = {"model": self.model, "content": self.prompt_text(request), "add_special": True}
        return self._ask("/tokenize", _LlamaIds, body).tokens

    def declared_stops(self) -> list[int | str]:
        """To ignore its stop tokens it bans each of them, and it lists the bans."""
        settings = self._next_token(self._rule.encode("a"), ignore_eos=True).generation_settings
        return [bias.token for bias in settings.logit_bias[:_MOST_STOPS]] if settings else []

    def stops_at(self, case: ServerCase, token: int) -> bool:
        answer = self._next_token(case.prompt, logit_bias=[[token, FORCING_BIAS]])
        return answer.stop_type in ("eos", "word")

    def predictions(self, case: ServerCase, most: int) -> Iterator[Prediction]:
        for context in contexts_along(case, most):
            # It gives no probabilities for a token that is only a part of a character.
            bias = [[self._rule.encode("a")[-1], FORCING_BIAS]]
            answer = self._next_token(context, n_probs=TOP_TOKENS, logit_bias=bias)
            for chosen in answer.completion_probabilities[:1]:
                yield Prediction(context, self._top(chosen))

    def _next_token(self, context: list[int], **options: object) -> _LlamaCompletion:
        body = {"model": self.model, "prompt": context, "n_predict": 1, "temperature": 0}
        return self._ask("/completion", _LlamaCompletion, body | options)

    def _header(self, vocabulary_size: int | None) -> dict[str, Any]:
        """The server tells few settings. If it runs on this machine, its file has the rest."""
        if not self._ask.is_local:
            return {}
        with suppress(Error, RequestRefused, ValueError, OSError):
            path = Path(self._ask("/props", _Properties).model_path)
            if path.is_file() and is_gguf(path):
                file = read_gguf(path)
                return dict(file.settings) if len(file.tokens) == vocabulary_size else {}
        return {}
