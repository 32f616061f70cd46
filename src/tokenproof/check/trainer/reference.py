"""The reference: one sequence alone, without padding or packing, and the plain cross-entropy."""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.nn.functional import cross_entropy

from tokenproof.dataset.rows import IGNORED

# The logits of a whole sequence may need more memory than the model, so few are made at once.
_POSITIONS_AT_ONCE = 128


class Alone(NamedTuple):
    """For each position: the last hidden state, the loss, and the loss's gradient at that state."""

    states: torch.Tensor
    losses: torch.Tensor
    gradients: torch.Tensor


def run_alone(
    model: Any,
    decoder: Any,
    ids: torch.Tensor,
    targets: torch.Tensor,
    divisor: int,
    autocast: Callable[[], Any],
) -> Alone:
    """Add the gradient of the summed loss, divided by `divisor`, to each parameter's `grad`.

    The model is called for each group of trained positions, so that its own code makes the logits.
    Its decoder runs only in the first call, and then hands out the states of the group.
    """
    decode = decoder.forward
    output: Any = None
    states: Any = None

    def states_of_group(*arguments: Any, **keywords: Any) -> Any:
        nonlocal output, states
        if output is None:
            output = decode(*arguments, **keywords)
            states = output.last_hidden_state.detach().requires_grad_()
            if states.shape[1] != len(ids):
                raise ValueError("the model adds tokens of its own to a sequence")
        return type(output)(**{**output, "last_hidden_state": states[:, group]})

    losses = torch.zeros(len(ids))
    for group in (targets != IGNORED).nonzero()[:, 0].split(_POSITIONS_AT_ONCE):
        with patch.object(decoder, "forward", states_of_group), autocast():
            logits = model(input_ids=ids[None], use_cache=False).logits[0].float()
        own = cross_entropy(logits, targets[group].to(logits.device), reduction="none")
        (own.sum() / divisor).backward()
        losses[group] = own.detach().cpu()
    if output.last_hidden_state.requires_grad:
        output.last_hidden_state.backward(states.grad)
    return Alone(states[0].detach(), losses, states.grad[0].float() * divisor)
