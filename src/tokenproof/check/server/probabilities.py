"""Whether the server's next-token distributions are the original's, as far as precision allows.

A server gives its likeliest tokens. So the KL divergence is taken over those, and over one more
outcome that stands for all the rest.
"""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokenproof.base.extras import require
from tokenproof.base.files import StrPath
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.base.wording import count, listing, quoted
from tokenproof.check.model.original import Original, open_original
from tokenproof.check.server.cases import Rule, ServerCase
from tokenproof.check.server.servers.openai import Prediction, Server

POSITIONS_IN_A_REPLY = 24
LONGEST_PROMPT = 4_096
# Both sides round, so a smaller rest than this cannot be told from none.
_LEAST_REST = 1e-5
_TOKENS_SHOWN = 4


class Position(NamedTuple):
    prediction: Prediction
    divergence: float
    # The original's likeliest ids there, with their log probabilities.
    expected: dict[int, float]

    @property
    def agrees(self) -> bool:
        top = self.prediction.top
        return max(top, key=top.__getitem__) == next(iter(self.expected))


class ReplyFigures(msgspec.Struct):
    """For the reply of one conversation. `limit` is its own, since a few positions vary more."""

    name: str
    positions: int
    kl_divergence: float
    top1_agreement: float
    limit: float


def load_original(model: StrPath, trust_remote_code: bool) -> Original:
    try:
        require("torch", "model", "Comparing probabilities")
        require("transformers", "model", "Comparing probabilities")
    except Error as error:
        hint = Hint("{} Or pass {--only prompt,stop,settings}.", f"{error.finding.hint}.")
        raise Error(error.finding.code, error.finding.message, hint=hint) from None
    original = open_original(os.fspath(model), None, trust_remote_code)
    if not original.is_causal:
        cause = f"{original.name} is no model that generates text."
        raise Error("model-missing", cause, hint="Name the model that was served.")
    return original


def logits_of(original: Original, ids: list[int], kept: int) -> Any:
    """The original's logits after each of the last `kept` ids."""
    torch = require("torch", "model", "Comparing probabilities")
    more = {"logits_to_keep": kept} if original.takes("logits_to_keep") else {}
    with torch.no_grad():
        logits = original.module(input_ids=torch.tensor([ids]), use_cache=False, **more).logits
    if not logits[0, -kept:].amax(-1).isfinite().all():
        cause = "The original gives NaN or infinity, so nothing can be compared with it."
        raise Error("original-failed", cause, Where(original.name), "Name an earlier checkpoint.")
    return logits[0, -kept:].float().numpy()


def compare_reply(server: Server, original: Original, case: ServerCase) -> list[Position]:
    predictions = [each for each in server.predictions(case, POSITIONS_IN_A_REPLY) if each.top]
    if not predictions:
        return []
    ids, size = predictions[-1].context, original.module.get_input_embeddings().num_embeddings
    if max(ids) >= size:
        cause = f"The server wrote the id {max(ids)}, which the model lacks."
        raise Error("server-unreadable", cause, server.where, "Name the model that was served.")
    logits = logits_of(original, ids, len(ids) - case.start + 1).astype(np.float64)
    logits -= logits.max(1, keepdims=True)
    logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    return [_compared(each, logprobs[len(each.context) - case.start]) for each in predictions]


def _compared(prediction: Prediction, logprobs: Any) -> Position:
    ids = np.array(list(prediction.top))
    theirs = np.exp(list(prediction.top.values()))
    ours = np.exp(logprobs[np.minimum(ids, len(logprobs) - 1)]) * (ids < len(logprobs))
    ours, theirs = (np.append(side, max(1 - side.sum(), _LEAST_REST)) for side in (ours, theirs))
    ours, theirs = (np.maximum(side / side.sum(), 1e-30) for side in (ours, theirs))
    likeliest = np.argsort(-logprobs)[:_TOKENS_SHOWN].tolist()
    expected = {number: float(logprobs[number]) for number in likeliest}
    return Position(prediction, max(0, float(ours @ np.log(ours / theirs))), expected)


def reply_figures(name: str, positions: list[Position], limit: float) -> ReplyFigures:
    divergence = float(np.mean([each.divergence for each in positions]))
    agreement = float(np.mean([each.agrees for each in positions]))
    own_limit = limit * (2 + 16 / len(positions))
    return ReplyFigures(name, len(positions), divergence, agreement, own_limit)


def divergence_faults(
    server: Server, rule: Rule, replies: dict[str, list[Position]], limit: float, precision: str
) -> Iterator[Finding]:
    every = [position for positions in replies.values() for position in positions]
    overall = reply_figures("", every, limit).kl_divergence
    each = [reply_figures(name, positions, limit) for name, positions in replies.items()]
    failed = sorted(
        (one for one in each if one.kl_divergence > one.limit), key=_excess, reverse=True
    )
    if overall > limit:
        message = (
            f"The server's probabilities are not the original's: the KL divergence is "
            f"{overall:.2g}, and {precision} allows at most {limit:g}."
        )
    elif failed:
        message = (
            f"The server's probabilities are not the original's in "
            f"{count(len(failed), 'conversation')} ({listing([one.name for one in failed], 3)}). "
            f"In the first the KL divergence is {failed[0].kl_divergence:.2g}, and {precision} "
            f"allows at most {failed[0].limit:.2g}."
        )
        every = replies[failed[0].name]
    else:
        return
    worst = max(every, key=lambda position: position.divergence)
    message += f" They differ most after {quoted(rule.decode(worst.prediction.context)[-60:], 70)}."
    sides = (_listed(rule, top) for top in (worst.expected, worst.prediction.top))
    hint = Hint(
        "Look for another checkpoint, an adapter or a rope setting on the server. If its weights "
        "are coarser than {}, pass {--precision}.",
        precision,
    )
    yield Finding("outputs-differ", "fault", message, server.where, next(sides), next(sides), hint)


def _excess(figures: ReplyFigures) -> float:
    return figures.kl_divergence / (figures.limit or 1)


def _listed(rule: Rule, top: dict[int, float]) -> str:
    likeliest = sorted(top, key=top.__getitem__, reverse=True)[:_TOKENS_SHOWN]
    return ", ".join(f"{quoted(rule.decode([n]))} {np.exp(top[n]):.1%}" for n in likeliest)
