"""A recorded step with its batches read, as the three parts of the check need it."""

from typing import Any, NamedTuple

import numpy as np
import torch

from tokenproof.check.trainer.ranks import NotComparable, from_all_ranks
from tokenproof.check.trainer.report import TrainerFigures
from tokenproof.check.trainer.sequences import BatchRow, SpecialIds, read_batch
from tokenproof.check.trainer.step import MicroBatch, Pass, Step, decoder_of
from tokenproof.dataset.rows import IGNORED


class Tolerances(NamedTuple):
    """The relative errors that rounding explains. docs/trainers.md has those that were measured."""

    gradient: float
    # Of the hidden states, and of the gradients at them.
    tokens: float
    # Of a token's weight, and of the loss itself.
    weights: float


_FULL_PRECISION = Tolerances(gradient=1e-3, tokens=1e-3, weights=1e-3)
_HALF_PRECISION = Tolerances(gradient=0.15, tokens=0.1, weights=0.02)


class ReadBatch(NamedTuple):
    rows: list[BatchRow]
    # The number of its first row in the step. Those of lower ranks come first.
    first_row: int
    # None unless the decoder ran once, on these very rows.
    recorded: Pass | None


class CheckedStep:
    def __init__(self, trainer: Any, step: Step, tolerance: float | None) -> None:
        self.trainer, self.step, self.model = trainer, step, trainer.model
        self.has_leak = False
        self.rank = trainer.accelerator.process_index
        # This is the one that Trainer saves with a checkpoint.
        processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.special = _special_ids(self.tokenizer, getattr(self.model, "config", None))
        precision = _precision(self.model, step)
        self.limits = _FULL_PRECISION if precision in ("float32", "float64") else _HALF_PRECISION
        if tolerance is not None:
            self.limits = Tolerances(tolerance, tolerance, tolerance)

        read = [self._rows_of(batch) for batch in step.batches]
        self.rows = [row for rows in read for row in rows]
        sequences = sum(1 for row in self.rows for _ in row.sequences())
        trained = sum(int((row.targets(self.special) != IGNORED).sum()) for row in self.rows)
        counts = np.array(from_all_ranks([len(self.rows), len(read), sequences, trained]))
        self.first_row = first_row = int(counts[: self.rank, 0].sum())
        self.batches = []
        for batch, rows in zip(step.batches, read, strict=True):
            self.batches.append(ReadBatch(rows, first_row, _only_pass(batch) if rows else None))
            first_row += len(rows)

        _, batches, sequences, trained = counts.sum(axis=0).tolist()
        self.figures = TrainerFigures(
            trainer=type(trainer).__name__,
            model=type(self.model).__name__,
            device=trainer.args.device.type,
            precision=precision,
            ranks=len(counts),
            batches=batches,
            sequences=sequences,
            trained_tokens=trained,
            tolerance=self.limits.gradient,
        )

    def decoder(self) -> Any:
        if (decoder := decoder_of(self.model)) is None:
            raise NotComparable("the model is no causal language model of transformers")
        for batch in self.step.batches:
            for name, value in batch.fields.items():
                is_media = getattr(value, "ndim", 0) > 1 and ("pixel" in name or "features" in name)
                if is_media:
                    raise NotComparable(f"the batches hold more than text ({name})")
        return decoder

    def require_rows(self) -> None:
        if not self.batches or not all(batch.rows for batch in self.batches):
            raise NotComparable("the trainer's batches have no input_ids")

    def autocast(self) -> Any:
        """Compute in the type that the step did."""
        dtype = self.step.autocast
        return torch.autocast(self.figures.device, dtype, enabled=dtype is not None)

    def spell(self, token: int) -> str:
        return str(self.tokenizer.decode([token]) if self.tokenizer else token)

    def _rows_of(self, batch: MicroBatch) -> list[BatchRow]:
        ids = batch.fields.get("input_ids")
        return read_batch(batch.fields, self.special) if getattr(ids, "ndim", 0) == 2 else []


def _only_pass(batch: MicroBatch) -> Pass | None:
    if len(batch.passes) != 1:
        return None
    ids, [recorded] = batch.fields["input_ids"], batch.passes
    height, width = recorded.states.shape[:2]
    # A trainer need not run the last position, which predicts nothing.
    if height != len(ids) or not 0 <= ids.shape[1] - width <= 1:
        return None
    given = recorded.inputs.get("input_ids")
    return recorded if given is None or torch.equal(given.cpu(), ids[:, :width]) else None


def _special_ids(tokenizer: Any, config: Any) -> SpecialIds:
    source = tokenizer or config
    pad, start, end = (getattr(source, f"{name}_token_id", None) for name in ("pad", "bos", "eos"))
    ends = np.hstack([end, getattr(config, "eos_token_id", None)])  # type: ignore[list-item]
    return SpecialIds(pad, start, frozenset(int(each) for each in ends if each is not None))


def _precision(model: Any, step: Step) -> str:
    """The coarsest type that the step computes in."""
    dtypes = [step.autocast, *(parameter.dtype for parameter in model.parameters())]
    floats = [dtype for dtype in dtypes if dtype and dtype.is_floating_point]
    name = str(min(floats, key=lambda dtype: dtype.itemsize)).removeprefix("torch.")
    is_on_gpu = any(parameter.is_cuda for parameter in model.parameters())
    if name == "float32" and is_on_gpu and torch.backends.cuda.matmul.allow_tf32:
        return "tf32"
    return name
