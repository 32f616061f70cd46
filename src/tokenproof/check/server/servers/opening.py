"""Telling what kind of server answers at an address, and choosing its model."""

from contextlib import suppress

from msgspec import Struct

from tokenproof.base.findings import Error
from tokenproof.base.hints import Hint
from tokenproof.base.wording import listing
from tokenproof.check.server.cases import Rule
from tokenproof.check.server.client import Client, RequestRefused
from tokenproof.check.server.servers.llama_cpp import LlamaServer
from tokenproof.check.server.servers.ollama import Ollama
from tokenproof.check.server.servers.openai import Card, Cards, Server
from tokenproof.check.server.servers.sglang import Sglang
from tokenproof.check.server.servers.vllm import Vllm

_BY_OWNER = {"llamacpp": LlamaServer, "vllm": Vllm, "sglang": Sglang}


class _Version(Struct):
    version: str


def find_model(ask: Client, name: str | None) -> Card:
    try:
        cards = ask("/v1/models", Cards).data or []
    except RequestRefused as refusal:
        raise ask.nonsense(f"The server lists no models ({refusal})") from None
    chosen = [card for card in cards if name is None or card.id in (name, f"{name}:latest")]
    if len(chosen) == 1:
        return chosen[0]
    cause = f"The server has these models: {listing([card.id for card in cards], 12) or 'none'}."
    raise Error("model-missing", cause, ask.where, Hint("Pass {--model} with the one to check."))


def open_server(ask: Client, card: Card, rule: Rule) -> Server:
    if card.owned_by in _BY_OWNER:
        return _BY_OWNER[card.owned_by](ask, card, rule)
    # Ollama gives the first part of a model's name as its owner.
    with suppress(RequestRefused, Error):
        ask("/api/version", _Version)
        ask("/api/show", dict, {"model": card.id})
        return Ollama(ask, card, rule)
    return Server(ask, card, rule)
