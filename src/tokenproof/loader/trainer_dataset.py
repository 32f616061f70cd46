"""The loader's rows as a dataset for transformers' `Trainer`, which shifts labels itself."""

import operator
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenproof.base.arguments import bad_argument
from tokenproof.base.extras import require
from tokenproof.dataset.rows import IGNORED
from tokenproof.loader.batch import Drawn, merged, positions_of
from tokenproof.loader.plan import Plan
from tokenproof.loader.reading import Turns
from tokenproof.loader.steps import Place, Steps

torch = require("torch", "torch", "The dataset for a trainer")


class _PackedPositions(torch.Tensor):  # type: ignore[misc,name-defined]
    """`position_ids` that refuse to be padded by transformers.

    Padding adds an attention mask, and with that a model no longer keeps packed documents apart.
    transformers' padding collators call `tolist` first, which is the only chance to notice.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    def tolist(self) -> Any:
        if sys._getframe(1).f_globals["__name__"].startswith("transformers."):
            raise bad_argument(
                "This collator adds an attention_mask, with which packed documents would attend to "
                "each other. Trainer chooses it by itself when it is given a tokenizer.",
                "Give Trainer data_collator=transformers.default_data_collator.",
            )
        return super().tolist()


class _MaskedLabels(torch.Tensor):  # type: ignore[misc,name-defined]
    """`labels` that refuse the collator which would replace them by all the ids."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def tolist(self) -> Any:
        frame = sys._getframe(1)
        callers = (each.f_locals.get("self") for each, _ in traceback.walk_stack(frame))
        # Of transformers' collators, only those for language modelling have this setting.
        if any(hasattr(type(caller), "mlm_probability") for caller in callers):
            raise bad_argument(
                "DataCollatorForLanguageModeling replaces the labels by all the ids, so the "
                "prompts and all else that is masked would be trained.",
                "Give Trainer data_collator=transformers.default_data_collator.",
            )
        return super().tolist()


class TrainerDataset(torch.utils.data.Dataset):  # type: ignore[misc,name-defined]
    """Row i is the ith sample after the starting place, with all its `seq_len + 1` tokens."""

    MADE_BY = "trainer_dataset()"
    HOW_TO_SAVE = "Trainer keeps its own place: resume with its resume_from_checkpoint."

    def __init__(self, steps: Steps, place: Place) -> None:
        self._was_read = torch.zeros(1, dtype=torch.bool).share_memory_()
        self._last_start = self._last_stride = 0
        self._has_flash_attention = False
        self.begin_at(steps, place)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has built no model, so it cannot find this out itself."""
        return self.__dict__ | {"_has_flash_attention": self._joins_rows()}

    def _joins_rows(self) -> bool:
        """transformers loads FlashAttention when it builds a model that uses it."""
        module = sys.modules.get("transformers.modeling_flash_attention_utils")
        return self._has_flash_attention or bool(getattr(module, "_loaded_implementation", None))

    @property
    def has_begun(self) -> bool:
        return bool(self._was_read)

    def begin_at(self, steps: Steps, place: Place) -> None:
        self._steps, self._first = steps, place.position
        if steps.is_plan:
            _require_one_shape(steps.stream.plan)
        if steps.epochs is None and not steps.is_plan:
            # Trainer repeats these rows, so they must hold all of a mixture's largest dataset.
            self._length = steps.stream.phases[0].order.covering_length()
        else:
            self._length = max(0, steps.end_of_pass(place) - place.position)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._as_rows(self._taken([self._first + self._checked(index)]))[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[dict[str, Any]]:
        """A DataLoader asks for a whole batch at once. Batches in order are read ahead."""
        stream = self._steps.stream
        rows = [self._first + self._checked(index) for index in indexes]
        stride, start = rows[0] - self._last_start, rows[0]
        is_run = rows == list(range(start, start + len(rows)))
        # accelerate fills the last batch up with the first rows.
        remaining = self._first + len(self) - max(start, self._last_start)
        is_last = remaining <= self._last_stride + len(rows)
        if len(stream.phases) > 1 and not (is_last or (is_run and stride >= 0)):
            raise bad_argument(
                "The rows are asked for out of order, which would mix the phases of the plan.",
                'Give TrainingArguments train_sampling_strategy="sequential", and one epoch.',
            )
        is_in_turn = is_run and len(rows) <= stride == self._last_stride
        self._last_start, self._last_stride = start, stride
        laid = stream.phases[stream.number_at(start)]
        turns = Turns(start, len(rows), stride, min(laid.end, self._first + len(self)))
        if is_in_turn and turns.fits(start):
            return self._as_rows(stream.read(laid, turns))
        return self._as_rows(self._taken(rows))

    def _taken(self, rows: list[int]) -> Drawn:
        positions = np.array(rows)
        parts = self._steps.stream.by_phase(positions)
        return merged([(own, laid.reader.take(positions[own])) for laid, own in parts])

    def _as_rows(self, drawn: Drawn) -> list[dict[str, Any]]:
        self._was_read[0] = True
        ids, is_start, is_trained, _ = drawn
        columns = {"input_ids": ids.astype(np.int64), "labels": ids.astype(np.int64)}
        if is_trained is not None:
            columns["labels"][~is_trained] = IGNORED
        if is_start is not None and self._joins_rows():
            # FlashAttention finds the documents in `position_ids` only in a batch of one row.
            columns["labels"][:, 0] = IGNORED
            columns = {name: values.reshape(1, -1) for name, values in columns.items()}
            is_start = is_start.reshape(1, -1)
        tensors = {name: list(torch.from_numpy(values)) for name, values in columns.items()}
        if is_trained is not None:
            tensors["labels"] = [row.as_subclass(_MaskedLabels) for row in tensors["labels"]]
        if is_start is not None:
            positions = torch.from_numpy(positions_of(is_start)[0])
            tensors["position_ids"] = [row.as_subclass(_PackedPositions) for row in positions]
        return [dict(zip(tensors, row, strict=True)) for row in zip(*tensors.values(), strict=True)]

    def sources(self, index: int) -> list[dict[str, Any]]:
        """The documents in that row, as `Loader.sources` gives them."""
        row = self._checked(index)
        stretches = self._steps.stream.stretches(np.array([self._first + row]))
        return self._steps.entries([(row, stretch) for _, stretch in stretches])

    def _checked(self, index: int) -> int:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"There is no row {index}: the dataset has {len(self)}.")
        return index % len(self)


def _require_one_shape(plan: Plan) -> None:
    if len({(each.seq_len, each.batch_size, each.tokens_per_step) for each in plan.phases}) > 1:
        raise bad_argument(
            "Trainer makes its own batches, all of one shape, and the phases of this plan differ "
            "in seq_len or batch_size.",
            "Train in a loop of your own, or give each Trainer a plan of phases that are alike.",
        )
