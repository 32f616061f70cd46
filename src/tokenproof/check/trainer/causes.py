"""Names the cause of a wrong gradient, from the weight that the trainer gave each token.

A difference is a fault only if the trainer's loss is a cross-entropy of the next tokens, with one
weight for each sequence. Any other objective may be meant, and is reported as not compared.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.findings import Finding, Where
from tokenproof.check.trainer.ranks import NotComparable
from tokenproof.check.trainer.subject import CheckedStep, Tolerances
from tokenproof.check.trainer.tokens import Tokens, sample_tokens

_SHOWN = 3
_SEQUENCE = ["row", "first"]
_DIVIDE = "Sum the loss over the tokens, and divide it by num_items_in_batch."
# From the coarsest: the fields that a weight may depend on, what that means, and the way out.
_WEIGHTINGS = [
    (
        ["rank"],
        "Each rank averages its own tokens, so a token counts more on a rank that has few.",
        f"Set average_tokens_across_devices=True. {_DIVIDE} Then multiply it by the ranks.",
    ),
    (
        ["rank", "batch"],
        "Each batch of the step is averaged alone, so a token counts more in a batch that has few.",
        f"{_DIVIDE} Trainer passes that only if model_accepts_loss_kwargs is set.",
    ),
    (_SEQUENCE, "Each sequence has a weight of its own, so tokens do not count alike.", _DIVIDE),
]
_SHIFTS = {
    0: "The labels are not shifted: each position is trained to repeat its own token.",
    2: "The labels are shifted twice: each position is trained to predict the token after next.",
}


class Cause(NamedTuple):
    finding: Finding
    # The few tokens that show it.
    tokens: Iterable[Any]
    is_factor: bool = False
    shift: int = 1


def find_cause(subject: CheckedStep, tokens: Tokens, loss: float, error: float) -> Cause | None:
    """`loss` is the trainer's, and `error` is that of its gradient."""
    limits, trained = subject.limits, tokens[tokens["is_trained"]]
    is_moved = ratio(trained["distance"].sum(), trained["state"].sum()) > limits.tokens
    if is_moved and error > limits.gradient:
        first, second = (sample_tokens(subject, shift=1)["loss"] for _ in range(2))
        if not np.allclose(first, second, limits.weights):
            raise NotComparable("the model adds noise of a kind that could not be switched off")
        message = "A sequence has other hidden states in its batch than it has alone."
        hint = "Pass position_ids that start at 0 with each sequence, or pad on the right."
        return _cause(message, hint, trained[np.argsort(-trained["distance"])[:1]])
    if not _is_cross_entropy(tokens, limits):
        for shift, message in _SHIFTS.items():
            if _is_cross_entropy(sample_tokens(subject, shift), limits):
                hint = "Shift once. A model of transformers does that itself when it gets `labels`."
                return _cause(message, hint, trained[:_SHOWN])._replace(shift=shift)
        raise NotComparable("it is not a cross-entropy of the next tokens")
    if cause := _other_tokens(tokens, limits):
        return cause
    weights = _weights(trained, _SEQUENCE)
    expected = float((weights * trained["loss"]).mean())
    if abs(loss - expected) > limits.weights * expected:
        raise NotComparable("it has a term besides the cross-entropy")
    return _other_weights(trained, weights, limits)


def _weights(tokens: Tokens, fields: list[str]) -> NDArray[np.float64]:
    """Each token's weight, as the best fit for all tokens that agree in `fields`."""
    groups = np.zeros(len(tokens), int)
    if fields:
        groups = np.unique(tokens[fields], return_inverse=True)[1]
    sizes = np.bincount(groups, tokens["reference"])
    weights: NDArray[np.float64] = np.bincount(groups, tokens["both"]) / np.where(sizes, sizes, 1)
    return weights.take(groups)


def _is_cross_entropy(tokens: Tokens, limits: Tolerances) -> bool:
    """Whether the tokens that both sides train have the reference's gradient, but for a weight."""
    shared = tokens[tokens["is_trained"] & (tokens["trainer"] > 0)]
    weights = _weights(shared, _SEQUENCE)
    unexplained = abs((shared["trainer"] - weights * shared["both"]).sum())
    is_parallel = ratio(unexplained, shared["trainer"].sum()) <= limits.tokens
    return bool(len(shared) and is_parallel and (weights >= 0).all())


def _other_tokens(tokens: Tokens, limits: Tolerances) -> Cause | None:
    """The trainer's loss has tokens that the labels do not, or lacks some that they have."""
    added = tokens[~tokens["is_trained"]]
    if ratio(added["trainer"].sum(), tokens["trainer"].sum()) > limits.weights:
        if not added[0]["is_real"]:
            message = "The loss has a token that is predicted from padding."
            hint = "Set the labels of padding to -100. With left padding, the first token's too."
        else:
            message = "The loss has a token that is masked, or that opens another sequence."
            hint = "Set its label to -100, and see that the loss leaves such labels out."
        return _cause(message, hint, added[:_SHOWN])
    dropped = tokens[tokens["trainer"] == 0]
    if ratio(dropped["reference"].sum(), tokens["reference"].sum()) > limits.weights:
        message = "The loss leaves out a token that the labels train."
        hint = "Look for an ignore_index other than -100, or for a batch that is skipped."
        return _cause(message, hint, dropped[:_SHOWN])
    return None


def _other_weights(
    tokens: Tokens, weights: NDArray[np.float64], limits: Tolerances
) -> Cause | None:
    def is_explained_by(fitted: NDArray[np.float64]) -> bool:
        misfit = (tokens["reference"] * np.square(weights - fitted)).sum()
        return ratio(misfit, (tokens["reference"] * np.square(fitted)).sum()) <= limits.weights

    factor = _weights(tokens, [])
    if is_explained_by(factor):
        return factor_cause(factor[0], limits, tokens[:_SHOWN])
    for fields, message, hint in _WEIGHTINGS:
        if is_explained_by(fitted := _weights(tokens, fields)):
            message += f" The weights are {fitted.min():.3g} to {fitted.max():.3g}, and not 1."
            extremes = [tokens[fitted == end][:_SHOWN] for end in (fitted.max(), fitted.min())]
            return _cause(message, hint, np.concatenate(extremes))
    return None


def factor_cause(factor: float, limits: Tolerances, tokens: Iterable[Any]) -> Cause | None:
    if abs(factor - 1) <= limits.weights:
        return None
    message = (
        f"The gradient has the right direction, but {factor:.4g} times the size. Adam absorbs much "
        "of a factor, but clipping and the logged loss do not."
    )
    hint = (
        "Divide the summed loss once, by the trained tokens of the whole step: num_items_in_batch. "
        "The first token of a sequence is never predicted, and does not count."
    )
    return Cause(Finding("loss-differs", "fault", message, hint=hint), tokens, is_factor=True)


def _cause(message: str, hint: str, tokens: Tokens) -> Cause:
    where = Where(record=int(tokens[0]["row"]), position=int(tokens[0]["position"]) + 1)
    return Cause(Finding("loss-differs", "fault", message, where, hint=hint), tokens)


def ratio(squared: float, of_squared: float) -> float:
    """The ratio of two norms, from their squares."""
    if not squared:
        return 0.0
    return math.sqrt(squared / of_squared) if of_squared else math.inf
