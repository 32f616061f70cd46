"""Any OpenAI-compatible server. Subclasses ask a particular kind for more than this API tells."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple

from msgspec import Meta, Struct

from tokenproof.base.findings import Where
from tokenproof.base.wording import quoted
from tokenproof.check.server.cases import Rule, ServerCase
from tokenproof.check.server.client import Client, RequestRefused
from tokenproof.prepare.chat.conversation import Json

TOP_TOKENS = 20
# Text Generation Inference gives no more than these by default.
_FEW_TOP_TOKENS = 5
FORCING_BIAS = 100
Id = Annotated[int, Meta(ge=0, lt=2**32)]
Logprob = Annotated[float, Meta(le=0.001)]


class Served(NamedTuple):
    """What a server tells about its model. `header` has the keys of a GGUF file."""

    header: dict[str, Any]
    # The most tokens that it takes in one conversation.
    window: int | None = None
    precision: str | None = None
    # Its defaults for decoding, under the names of generation_config.json.
    defaults: Mapping[str, float] = {}
    # The part of the header that was not told by the running model, but read from a file.
    file_header: Mapping[str, Any] = {}


class Prediction(NamedTuple):
    """The log probabilities of the likeliest ids after `context`."""

    context: list[int]
    top: dict[int, float]


class Card(Struct):
    id: str
    owned_by: str | None = None
    meta: dict[str, Any] | None = None
    max_model_len: int | None = None
    status: Any = None


class Cards(Struct):
    data: list[Card] | None


class Token(Struct):
    """A token with its log probability, named by its id or else by its bytes."""

    token: str = ""
    logprob: Logprob | None = None
    id: Id | None = None
    bytes: list[Annotated[int, Meta(ge=0, le=255)]] | None = None
    top_logprobs: "list[Token]" = []


class _Logprobs(Struct):
    content: list[Token] | None = None


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(Struct):
    function: _Function
    index: int | None = None


class _Message(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Delta(Struct):
    delta: _Message | None = None
    finish_reason: str | None = None


class _Chunk(Struct):
    choices: list[_Delta] = []
    error: Any = None


class Received(Struct):
    """A reply as a client gets it. `finish_reason` is None if our own limit ended it."""

    content: str = ""
    reasoning: str = ""
    # By their place: the name and the arguments.
    calls: dict[int, tuple[str, str]] = {}
    finish_reason: str | None = None

    def add(self, part: _Message) -> None:
        self.content += part.content or ""
        self.reasoning += part.reasoning_content or part.reasoning or ""
        for call in part.tool_calls or ():
            place = len(self.calls) if call.index is None else call.index
            name, arguments = self.calls.get(place, ("", ""))
            more = call.function
            self.calls[place] = name + (more.name or ""), arguments + (more.arguments or "")

    def as_message(self) -> Json:
        calls = [
            {"id": "call00000", "function": {"name": name, "arguments": arguments}}
            for name, arguments in self.calls.values()
        ]
        return {
            "role": "assistant",
            # A reply that was cut inside its reasoning has no content, which the rule would refuse.
            "content": self.content or ("" if calls else "..."),
            "reasoning_content": self.reasoning,
            "tool_calls": calls,
        }


class _Choice(Struct):
    message: _Message
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Usage(Struct):
    prompt_tokens: int = 0


class _Completion(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]
    usage: _Usage | None = None


class Server:
    """A method gives None, or nothing, if the server cannot tell. It may raise `RequestRefused`."""

    kind: ClassVar[str] = "an OpenAI-compatible server"
    # The probes that it renders otherwise, whatever its settings are.
    known_differences: ClassVar[tuple[str, ...]] = ()
    cuts_history: ClassVar[bool] = False
    # A repetition penalty that it applies unless it is told otherwise.
    own_penalty = 1.0
    # Why the settings of its model are not known, if those of its kind usually are.
    unread_settings: str | None = None
    # What to do about each kind of fault.
    tokenizer_hint: ClassVar[str] = "Serve the model with the tokenizer.json that made its data."
    stop_hint: ClassVar[str] = "List the stop ids, and no others, in generation_config.json."
    setting_hint: ClassVar[str] = "Serve the model with its own config.json."
    window_hint: ClassVar[str] = "Give the server a longer context."
    length_hint: ClassVar[str] = "Take away the server's default limit on a reply's tokens."
    penalty_hint: ClassVar[str] = "Switch off the server's default penalties and biases."
    early_end_hint: ClassVar[str] = "Take away the server's default stop texts."
    calls_hint: ClassVar[str] = "Switch on the server's parser of this model's tool calls."
    reasoning_hint: ClassVar[str] = "Switch on the server's parser of this model's reasoning."

    def __init__(self, ask: Client, card: Card, rule: Rule) -> None:
        self._ask, self._card, self._rule = ask, card, rule
        self.model = card.id
        self._top_tokens = TOP_TOKENS

    @property
    def where(self) -> Where:
        return self._ask.where

    def template_hint(self, rendered: str) -> str:
        """`rendered` is the server's wrong prompt, if it is known."""
        return "Serve the model with the chat template that made its data, and the same options."

    def extra_stop_hint(self, text: str) -> str:
        return self.stop_hint

    def default_hint(self, name: str, value: float) -> str:
        return f"Give the server the default {name} {value:g}."

    @cached_property
    def served(self) -> Served:
        return Served({}, self._card.max_model_len)

    def prompt_ids(self, request: Json) -> list[int] | None:
        return None

    def prompt_text(self, request: Json) -> str | None:
        return None

    def prompt_length(self, request: Json) -> int | None:
        usage = self._complete(request, max_tokens=1).usage
        return (usage and usage.prompt_tokens) or None

    def declared_stops(self) -> list[int | str]:
        """The ids and the texts at which it says that it stops."""
        return []

    def stops_at(self, case: ServerCase, token: int) -> bool | None:
        """By making that token the reply."""
        if not self._obeys_bias:
            return None
        return self._forced(case.request, token).finish_reason == "stop"

    def predictions(self, case: ServerCase, most: int) -> Iterator[Prediction]:
        """This API gives probabilities only along the server's own reply."""
        options = {"max_tokens": most, "logprobs": True, "top_logprobs": self._top_tokens}
        try:
            logprobs = self._complete(case.request, **options).choices[0].logprobs
        except RequestRefused:
            if self._top_tokens == _FEW_TOP_TOKENS:
                raise
            self._top_tokens = _FEW_TOP_TOKENS
            yield from self.predictions(case, most)
            return
        context = case.prompt
        for chosen in (logprobs and logprobs.content) or ():
            yield Prediction(context, self._top(chosen))
            if (number := self._id_of(chosen)) is None:
                return
            context = [*context, number]

    def streamed_reply(self, request: Json, most: int) -> Received:
        """No limit is sent, since it would hide the server's own. We hang up instead."""
        body = {**request, "model": self.model, "temperature": 0, "stream": True}
        reply, pieces = Received(), 0
        with closing(self._ask.stream("/v1/chat/completions", _Chunk, body)) as chunks:
            for chunk in chunks:
                if chunk.error:
                    raise RequestRefused(quoted(self._ask.without_key(str(chunk.error)), 200))
                for choice in chunk.choices[:1]:
                    reply.add(choice.delta or _Message())
                    reply.finish_reason = choice.finish_reason
                pieces += 1
                if reply.finish_reason or pieces > most:
                    return reply
        raise RequestRefused("a stream that has no finish_reason", lacks_feature=True)

    def whole_reply(self, request: Json, most: int | None) -> Received:
        limit = {} if most is None else {"max_tokens": most}
        choice = self._complete(request, **limit).choices[0]
        is_ours = most is not None and choice.finish_reason == "length"
        reply = Received(finish_reason=None if is_ours else choice.finish_reason)
        reply.add(choice.message)
        return reply

    def _top(self, chosen: Token) -> dict[int, float]:
        pairs = ((self._id_of(each), each.logprob) for each in chosen.top_logprobs)
        return {n: logprob for n, logprob in pairs if n is not None and logprob is not None}

    def _id_of(self, token: Token) -> int | None:
        if token.id is not None:
            return token.id
        spelt = token.token.encode() if token.bytes is None else bytes(token.bytes)
        # A server may give no text for a special token, or U+FFFD for a part of a character.
        is_clear = spelt and "\ufffd".encode() not in spelt
        return self._rule.ids_by_bytes.get(spelt) if is_clear else None

    @cached_property
    def _obeys_bias(self) -> bool:
        token = self._rule.encode("zebra")[0]
        request = {"messages": [{"role": "user", "content": "Hello."}]}
        reply = Received()
        reply.add(self._forced(request, token).message)
        return (
            (reply.reasoning + reply.content)
            .strip()
            .startswith(self._rule.decode([token]).strip() or "zebra")
        )

    def _forced(self, request: Json, token: int) -> _Choice:
        # With two tokens to go, the limit cannot be what ends the first.
        return self._complete(request, max_tokens=2, logit_bias={token: FORCING_BIAS}).choices[0]

    def _complete(self, request: Json, **options: object) -> _Completion:
        body = {**request, "model": self.model, "temperature": 0, **options}
        return self._ask("/v1/chat/completions", _Completion, body)


def contexts_along(case: ServerCase, most: int) -> Iterator[list[int]]:
    """The ids before each of the reply's first tokens."""
    return (case.ids[:end] for end in range(case.start, min(len(case.ids), case.start + most)))
