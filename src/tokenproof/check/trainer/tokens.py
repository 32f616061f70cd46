"""Runs the reference on a step's sequences, and sets it beside the trainer token by token.

The gradient at a position's last hidden state comes from that position's loss alone. So its length,
over the reference's, is the weight that the trainer gave that token.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from tokenproof.check.trainer.ranks import NotComparable, on_all_ranks
from tokenproof.check.trainer.reference import run_alone
from tokenproof.check.trainer.sequences import BatchRow
from tokenproof.check.trainer.step import Sketch, sketch_tokens, take_gradients
from tokenproof.check.trainer.subject import CheckedStep
from tokenproof.dataset.rows import IGNORED

# A table with an entry for each position that has a loss on either side.
Tokens = NDArray[np.void]

_COLUMNS = [
    *((name, np.int32) for name in ("rank", "batch", "row", "position")),
    # Where its sequence begins, and the id that follows it.
    *((name, np.int32) for name in ("first", "token")),
    # Whether the reference trains it, and whether it is no padding.
    *((name, bool) for name in ("is_trained", "is_real")),
    ("loss", float),
    # Dot products of the gradients at its hidden state: each side's with itself, and the two.
    *((name, float) for name in ("trainer", "reference", "both")),
    # The squared length of the reference's hidden state, and of the trainer's distance from it.
    *((name, float) for name in ("state", "distance")),
]


def compare_step(subject: CheckedStep) -> tuple[Tokens | None, dict[str, Sketch]]:
    """The tokens of all ranks, if the trainer's are known, and the reference's gradients."""
    if not subject.figures.trained_tokens:
        raise NotComparable("the step trains no token")

    def on_this_rank() -> tuple[Tokens | None, dict[str, Sketch]]:
        rows: list[Tokens] = []
        gradients: dict[str, Sketch] = {}
        for number, batch in enumerate(subject.batches):
            rows += [_row_tokens(subject, number, row, 1) for row in range(len(batch.rows))]
            _add(gradients, take_gradients(subject.model))
        is_recorded = all(batch.recorded for batch in subject.batches)
        return np.concatenate(rows) if is_recorded else None, gradients

    results = on_all_ranks(on_this_rank)
    total: dict[str, Sketch] = {}
    for _, gradients in results:
        _add(total, gradients)
    known = [tokens for tokens, _ in results if tokens is not None]
    return np.concatenate(known) if len(known) == len(results) else None, total


def sample_tokens(subject: CheckedStep, shift: int) -> Tokens:
    """The tokens of one row of each rank, if the reference moves the labels by `shift`."""
    rows = subject.batches[0].rows
    fullest = int(np.argmax([(row.labels != IGNORED).sum() for row in rows]))
    tokens = on_all_ranks(lambda: _row_tokens(subject, 0, fullest, shift))
    subject.model.zero_grad()
    return np.concatenate(tokens)


def _add(total: dict[str, Sketch], sketches: dict[str, Sketch]) -> None:
    for name, sketch in sketches.items():
        total[name] = sketch + total.get(name, 0)


def _row_tokens(subject: CheckedStep, batch_number: int, row_number: int, shift: int) -> Tokens:
    batch, figures = subject.batches[batch_number], subject.figures
    row = batch.rows[row_number]
    targets = row.targets(subject.special, shift)
    tokens = np.zeros(len(row.ids), _COLUMNS)
    tokens["rank"], tokens["batch"] = subject.rank, batch_number
    tokens["row"], tokens["position"] = batch.first_row + row_number, np.arange(len(tokens))
    tokens["token"][:-1] = row.ids[1:]
    tokens["is_trained"], tokens["is_real"] = targets != IGNORED, row.numbers > 0
    for places in row.sequences():
        tokens["first"][places] = places[0]
    if batch.recorded:
        last = ((0, len(tokens) - batch.recorded.states.shape[1]), (0, 0))
        states = np.pad(batch.recorded.states[row_number], last)
        # The ranks' gradients are averaged. With this scale, a sound trainer's weights are 1.
        scale = figures.trained_tokens / figures.ranks
        gradients = np.pad(batch.recorded.gradients[row_number], last) * scale
        tokens["trainer"] = _dot(gradients, gradients)

    decoder = subject.decoder()
    device = decoder.get_input_embeddings().weight.device
    for places in _trained_parts(row, targets):
        ids, own_targets = torch.from_numpy(row.ids[places]), torch.from_numpy(targets[places])
        model, divisor = subject.model, figures.trained_tokens
        alone = run_alone(model, decoder, ids.to(device), own_targets, divisor, subject.autocast)
        own_states, own_gradients = sketch_tokens(alone.states), sketch_tokens(alone.gradients)
        tokens["loss"][places] = alone.losses.numpy()
        tokens["reference"][places] = _dot(own_gradients, own_gradients)
        tokens["state"][places] = _dot(own_states, own_states)
        if batch.recorded:
            distances = states[places] - own_states
            tokens["distance"][places] = _dot(distances, distances)
            tokens["both"][places] = _dot(gradients[places], own_gradients)
    return tokens.compress(tokens["is_trained"] | (tokens["trainer"] != 0))


def _trained_parts(row: BatchRow, targets: NDArray[np.int64]) -> Iterator[NDArray[np.intp]]:
    """Each sequence up to its last position with a loss."""
    for places in row.sequences():
        trained = np.flatnonzero(targets[places] != IGNORED)
        if len(trained):
            yield places[: trained[-1] + 1]


def _dot(a: Sketch, b: Sketch) -> NDArray[np.float64]:
    products: NDArray[np.float64] = np.einsum("ij,ij->i", a, b, dtype=np.float64)
    return products
