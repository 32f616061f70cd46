"""llama.cpp's `llama-server`."""

import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psutil
from msgspec import Struct

from tokenproof.base.findings import Error
from tokenproof.check.server.cases import ServerCase
from tokenproof.check.server.client import RequestRefused
from tokenproof.check.server.precision import precision_of_file_type, precision_of_size
from tokenproof.check.server.servers.openai import (
    FORCING_BIAS,
    TOP_TOKENS,
    Card,
    Cards,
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
_CLOCK_TICK = 0.02
# By the names of generation_config.json. Each is also a flag.
_DEFAULTS = {
    **{name: name for name in ("top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")},
    "temperature": "temperature",
    "repetition_penalty": "repeat_penalty",
    "dry": "dry_multiplier",
    "max_new_tokens": "n_predict",
}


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
    stop: list[str] = []


class _Defaults(Struct):
    generation_settings: dict[str, Any] = {}


class _LlamaCompletion(Struct):
    stop_type: str
    generation_settings: _Settings | None = None
    completion_probabilities: list[Token] = []


class LlamaServer(Server):
    kind = "llama-server"
    tokenizer_hint = stop_hint = setting_hint = _CONVERT
    window_hint = "Start llama-server with a larger -c."

    length_hint = "Start llama-server without -n."
    penalty_hint = "Start llama-server without its flags for penalties and biases."
    early_end_hint = "Start llama-server without -r."
    calls_hint = reasoning_hint = "Start llama-server without its flags that switch off parsing."

    def template_hint(self, rendered: str) -> str:
        return "Give llama-server the template that made the data, as its --chat-template-file."

    def extra_stop_hint(self, text: str) -> str:
        return self.early_end_hint if text in self.declared_stops() else self.stop_hint

    def default_hint(self, name: str, value: float) -> str:
        flag = "temp" if name == "temperature" else _DEFAULTS[name].replace("_", "-")
        return f"Start llama-server with --{flag} {value:g}."

    @cached_property
    def served(self) -> Served:
        defaults = self._defaults()
        # A router has loaded the model only now, and so tells more of it than before.
        cards = self._ask("/v1/models", Cards).data or []
        card = next((card for card in cards if card.id == self.model), self._card)
        meta = {k: v for k, v in (card.meta or {}).items() if type(v) is int and v > 0}
        from_file = self._file_header(card)
        precision = precision_of_file_type(from_file.get("general.file_type"))
        if precision is None and meta.keys() >= {"size", "n_params"}:
            embeddings = meta.get("n_vocab", 0) * meta.get("n_embd", 0)
            precision = precision_of_size(meta["size"], meta["n_params"], embeddings)
        architecture = from_file.get("general.architecture", "model")
        told = {"embedding_length": meta.get("n_embd"), "context_length": meta.get("n_ctx_train")}
        header = {f"{architecture}.{key}": value for key, value in told.items() if value}
        header["general.architecture"] = architecture
        return Served(header, meta.get("n_ctx"), precision, defaults, from_file)

    def prompt_text(self, request: Json) -> str:
        return self._ask("/apply-template", _Text, {**request, "model": self.model}).prompt

    def prompt_ids(self, request: Json) -> list[int]:
        body = {"model": self.model, "content": self.prompt_text(request), "add_special": True}
        return self._ask("/tokenize", _LlamaIds, body).tokens

    def declared_stops(self) -> list[int | str]:
        """To ignore its stop tokens it bans each of them, and it lists the bans."""
        settings = self._next_token(self._rule.encode("a"), ignore_eos=True).generation_settings
        if settings is None:
            return []
        return [*(bias.token for bias in settings.logit_bias[:_MOST_STOPS]), *settings.stop]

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

    def _defaults(self) -> dict[str, float]:
        """A completion tells the settings that it ran with. This one ends at its first token."""
        ids = self._rule.encode("a")
        body = {"model": self.model, "prompt": ids, "logit_bias": [[ids[-1], FORCING_BIAS]]}
        body["stop"] = ["a"]
        told = self._ask("/completion", _Defaults, body).generation_settings
        return {
            ours: told[key]
            for ours, key in _DEFAULTS.items()
            if type(told.get(key)) in (int, float)
        }

    def _file_header(self, card: Card) -> dict[str, Any]:
        """The server tells few settings. If it runs on this machine, its file has the rest."""
        self.unread_settings = "the file of its model is out of reach"
        if not self._ask.is_local:
            return {}
        port = self._ask.port or 80
        with suppress(
            TypeError, LookupError, ValueError
        ):  # A router starts a server for each model.
            words = card.status["args"]
            port = int(words[words.index("--port") + 1])
        with suppress(Error, RequestRefused, ValueError, OSError, psutil.Error):
            name = self._ask(f"/props?model={quote(self.model)}", _Properties).model_path
            process = _listener(port)
            path = Path(process.cwd(), name)
            if path.stat().st_mtime > _start_of(process):
                self.unread_settings = f"{name} has changed since the server was started"
            elif path.is_file() and is_gguf(path):
                header = dict(read_gguf(path).settings)
                self.unread_settings = None
                return header
        return {}


def _listener(port: int) -> psutil.Process:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            sockets = process.net_connections("tcp") if "llama" in process.name() else []
            if any(each.status == "LISTEN" and each.laddr.port == port for each in sockets):
                return process
    raise ProcessLookupError


def _start_of(process: psutil.Process) -> float:
    started: float = process.create_time()
    if hasattr(time, "CLOCK_BOOTTIME"):  # On Linux, psutil counts from a whole second.
        started += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return started + _CLOCK_TICK
