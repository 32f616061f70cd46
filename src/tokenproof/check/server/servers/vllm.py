"""vLLM."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from tokenproof.check.server.cases import ServerCase
from tokenproof.check.server.servers.openai import (
    TOP_TOKENS,
    Id,
    Logprob,
    Prediction,
    Server,
    contexts_along,
)
from tokenproof.prepare.chat.conversation import Json


class _VllmIds(Struct):
    tokens: list[Id]


class _Token(Struct):
    logprob: Logprob
    rank: int | None = None


class _VllmChoice(Struct):
    # For each token of the prompt but the first: the likeliest tokens there, and itself.
    prompt_logprobs: list[dict[Id, _Token] | None] | None = None


class _VllmCompletion(Struct):
    choices: Annotated[list[_VllmChoice], Meta(min_length=1)]


class Vllm(Server):
    kind = "vLLM"
    tokenizer_hint = (
        "vLLM loads it through AutoTokenizer, which may rebuild it. Serve the tokenizer.json that "
        'made the data, with "tokenizer_class": "PreTrainedTokenizerFast" in tokenizer_config.json.'
    )
    window_hint = "Start vLLM with a larger max-model-len."
    calls_hint = "Start vLLM with enable-auto-tool-choice, and the tool-call-parser of this model."
    reasoning_hint = "Start vLLM with the reasoning-parser of this model."

    def prompt_ids(self, request: Json) -> list[int]:
        return self._ask("/tokenize", _VllmIds, {**request, "model": self.model}).tokens

    def predictions(self, case: ServerCase, most: int) -> Iterator[Prediction]:
        """One request gives all positions."""
        answer = self._ask("/v1/completions", _VllmCompletion, self.scoring_request(case, most))
        scored = (answer.choices[0].prompt_logprobs or [])[case.start :]
        for context, tokens in zip(contexts_along(case, most), scored, strict=False):
            top = {n: each for n, each in (tokens or {}).items() if (each.rank or 0) <= TOP_TOKENS}
            yield Prediction(context, {number: each.logprob for number, each in top.items()})

    def scoring_request(self, case: ServerCase, most: int) -> Json:
        prompt = case.ids[: case.start + most]
        return {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": 1,
            "prompt_logprobs": TOP_TOKENS,
        }
