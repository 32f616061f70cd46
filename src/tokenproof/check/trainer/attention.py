"""Finds what a token sees: the tokens whose embeddings get a gradient from its hidden state.

For a token that it does not see, that gradient is exactly zero, in any precision.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tokenproof.base.findings import Finding, Where
from tokenproof.check.trainer.ranks import NotComparable, on_all_ranks
from tokenproof.check.trainer.report import ShownToken
from tokenproof.check.trainer.sequences import BatchRow, read_batch
from tokenproof.check.trainer.subject import CheckedStep, ReadBatch
from tokenproof.dataset.rows import IGNORED

Flags = NDArray[np.bool_]

# A recurrent layer soon forgets, so only the first tokens of a sequence are watched.
_WATCHED = 3
# A recurrent layer's sums may leave a trace of rounding where the gradient should be zero.
_LEAST_SHARE = 1e-4
_KINDS = {
    "future": (
        "future-leaks",
        "A token sees the tokens after it, so the model can read what it should predict.",
        "Look for is_causal=False, or for a 4D attention mask that is not triangular.",
    ),
    "sequences": (
        "sequences-leak",
        "A sequence sees the other sequences that are packed into its row.",
        "Give the model position_ids that restart, no attention_mask, and use_cache=False. "
        "Recurrent and convolution layers also need seq_idx: without support for it, do not pack.",
    ),
    "padding": (
        "sequences-leak",
        "A sequence sees its padding.",
        "Give the model an attention_mask that is 0 on the padding, or pad on the right.",
    ),
}
_MASK_WINS = (
    "The attention_mask makes the model ignore the boundaries in position_ids. "
    "Leave it out of packed batches."
)


class Leak(NamedTuple):
    finding: Finding
    # The smallest batch that shows it.
    example: list[ShownToken]


def check_attention(subject: CheckedStep) -> list[Finding]:
    """Each kind of leak is given once, whichever ranks have it."""
    leaks: dict[str, Leak] = {}
    with _frozen(subject.model):
        for of_rank in on_all_ranks(lambda: _find_leaks(subject)):
            leaks = of_rank | leaks
    if leaks:
        subject.has_leak = True
        subject.figures.example = next(iter(leaks.values())).example
    return [leak.finding for leak in leaks.values()]


@contextmanager
def _frozen(model: Any) -> Iterator[None]:
    """The parameters' own gradients are not needed here, and are a third of the work."""
    with ExitStack() as undo:
        for parameter in model.parameters():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        yield


def _telling_batch(subject: CheckedStep) -> ReadBatch:
    """The batch with the most sequences to a row, and then the most rows padded on the left."""
    batches = []
    for batch, own in zip(subject.batches, subject.step.batches, strict=True):
        if batch.recorded:
            width = batch.recorded.states.shape[1]
            batches.append(batch._replace(rows=[row.cut(width) for row in batch.rows]))
            continue
        for recorded in own.passes:  # The trainer cut or joined the batch's rows.
            tensors = {
                name: each for name, each in recorded.inputs.items() if torch.is_tensor(each)
            }
            if "input_ids" in tensors:
                rows = read_batch(tensors, subject.special)
                batches.append(ReadBatch(rows, batch.first_row, recorded))
    if not batches:
        raise NotComparable("the step was not seen to run the model's decoder")

    def chances(batch: ReadBatch) -> tuple[int, int]:
        most_sequences = max(row.numbers.max() for row in batch.rows)
        return most_sequences, sum(row.numbers[0] == 0 for row in batch.rows)

    return max(batches, key=chances)


def _find_leaks(subject: CheckedStep) -> dict[str, Leak]:
    """Run the decoder on a batch again, and watch the start of each row's last sequence."""
    subject.decoder()
    rows, first_row, recorded = _telling_batch(subject)
    assert recorded
    inputs = recorded.inputs
    numbers = np.stack([row.numbers for row in rows])
    watched, own = np.zeros(numbers.shape, bool), np.zeros(numbers.shape, bool)
    for number, row in enumerate(rows):
        places = _last_sequence(row)
        own[number, places] = True
        watched[number, places[: min(_WATCHED, len(places) // 2)]] = True
    hidden = {"future": own & ~watched, "sequences": (numbers > 0) & ~own, "padding": numbers == 0}
    is_seen = _seen_by(watched, subject, inputs)

    leaks = {}
    for kind, is_hidden in hidden.items():
        is_leaked = is_seen & is_hidden
        if not is_leaked.any():
            continue
        code, message, hint = _KINDS[kind]
        if kind == "sequences" and getattr(inputs.get("attention_mask"), "ndim", 0) == 2:
            hint = _MASK_WINS
        number = int(is_leaked.any(axis=1).argmax())
        where = Where(record=first_row + number, position=int(watched[number].argmax()))
        # The smallest batch has the watched tokens, and a few of those that they must not see.
        leaked = np.flatnonzero(is_leaked[number])[:_WATCHED]
        places = np.union1d(leaked, np.flatnonzero(watched[number]))
        small = _shrunk(inputs, numbers.shape, number, places)
        one_each = np.eye(len(places), dtype=bool)[:, None]
        sees = np.concatenate([_seen_by(token, subject, small) for token in one_each])
        example = _example(subject, rows[number], first_row + number, places, sees)
        leaks[kind] = Leak(Finding(code, "fault", message, where, hint=hint), example)
        if kind == "future":  # Without a causal mask, the other kinds may follow from it.
            break
    return leaks


def _seen_by(is_watched: Flags, subject: CheckedStep, inputs: Mapping[str, Any]) -> Flags:
    decoder, embeddings = subject.decoder(), []

    def traced(_: Any, __: Any, vectors: torch.Tensor) -> torch.Tensor:
        embeddings.append(vectors.detach().requires_grad_())
        return embeddings[-1].clone()

    inputs = dict(inputs)
    if inputs.get("inputs_embeds") is not None:
        inputs["inputs_embeds"] = traced(None, None, inputs["inputs_embeds"])
    with decoder.get_input_embeddings().register_forward_hook(traced), subject.autocast():
        states = decoder(**inputs)[0][torch.from_numpy(is_watched)]
    states.backward(torch.randn_like(states))
    assert embeddings[0].grad is not None
    sizes = embeddings[0].grad.float().norm(dim=-1).cpu().numpy()
    is_seen: Flags = sizes > _LEAST_SHARE * sizes.max(axis=1, keepdims=True)
    return is_seen


def _last_sequence(row: BatchRow) -> NDArray[np.intp]:
    """The last one that is trained. Some collators make a sequence of the padding."""
    sequences = list(row.sequences())
    trained = [places for places in sequences if (row.labels[places[1:]] != IGNORED).any()]
    return (trained or sequences or [np.zeros(0, np.intp)])[-1]


def _shrunk(
    inputs: Mapping[str, Any], shape: tuple[int, ...], row: int, places: NDArray[np.intp]
) -> dict[str, Any]:
    """The decoder's arguments for only these positions of one row."""
    small = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, Mapping):  # A mask for each kind of layer.
            small[name] = _shrunk(value, shape, row, places)
        elif not isinstance(value, torch.Tensor) or not value.ndim:
            continue
        elif name.startswith("cu_seq"):
            edges = (row * shape[1] + places).searchsorted(value.cpu().numpy())
            small[name] = value.new_tensor(np.unique(edges))
        elif value.ndim == 4:
            small[name] = value[[row % len(value)]][:, :, places][:, :, :, places]
        elif name == "inputs_embeds":
            small[name] = value[[row]][:, places]
        elif value.shape[-1] == shape[1]:
            own = value[..., [row % value.shape[-2]], :] if value.ndim > 1 else value
            small[name] = own[..., places]
    return small


def _example(
    subject: CheckedStep, row: BatchRow, number: int, places: NDArray[np.intp], sees: Flags
) -> list[ShownToken]:
    numbers = row.numbers[places]
    may_see = np.tril(numbers[:, None] == numbers) & (numbers > 0)
    return [
        ShownToken(
            row=number,
            position=int(place),
            token=subject.spell(int(row.ids[place])),
            trained=bool(row.labels[place] != IGNORED),
            may_see=places[may_see[index]].tolist(),
            sees=places[sees[index]].tolist() if numbers[index] else [],
        )
        for index, place in enumerate(places)
    ]
