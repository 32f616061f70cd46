"""The loader as a dataset for torch's `DataLoader`, torchdata's and accelerate's."""

import sys
import traceback
from typing import Any

from tokenproof.base.arguments import bad_argument, require_integer
from tokenproof.base.findings import Error
from tokenproof.base.wording import count
from tokenproof.loader.ranks import require_alone
from tokenproof.loader.steps import Place, Steps
from tokenproof.loader.tensor_batch import RowsToDispatch, TensorBatch, torch

_MOST_WORKERS = 1024
# The columns of each worker's row in shared memory. The first two pairs each hold a `Place`: where
# the next loop begins, and the worker's first step in the latest loop.
_NEXT, _FIRST = slice(0, 2), slice(2, 4)
# The number of loops so far, the position read up to, and accelerate's number of processes.
_LOOPS, _REACHED, _PROCESSES = 4, 5, 6


class TorchDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Worker w of n takes every nth step, so the batches arrive just as the loader gives them.

    Workers prefetch, so it is unknown where a loop was left. Each new loop starts the next pass.
    """

    MADE_BY = "torch_dataset()"
    HOW_TO_SAVE = "Save dataset.state_after(batches), or use torchdata's StatefulDataLoader."

    def __init__(self, steps: Steps, place: Place, is_alone_by_default: bool) -> None:
        self._is_alone_by_default = is_alone_by_default
        # Workers are new processes in each loop, so what outlasts a loop is in shared memory.
        self._shared = torch.zeros((_MOST_WORKERS, 7), dtype=torch.int64).share_memory_()
        self.begin_at(steps, place)

    def __getstate__(self) -> dict[str, Any]:
        self._notice_stateful_dispatcher()
        return self.__dict__

    def __iter__(self) -> "_WorkerSteps":
        self._notice_stateful_dispatcher()
        if self._is_alone_by_default and not self._processes:
            require_alone()
        return _WorkerSteps(self._steps, self._shared)

    def __len__(self) -> int:
        return self._steps.count()

    def __bool__(self) -> bool:
        return True

    @property
    def has_begun(self) -> bool:
        return bool(self._shared[:, _LOOPS].any())

    def begin_at(self, steps: Steps, place: Place) -> None:
        self._steps = steps
        self._is_resuming = place.position > place.pass_start
        self._shared[:, _NEXT] = self._shared[:, _FIRST] = torch.tensor(place)

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop read pass `epoch`, from 0. A restored pass is finished first."""
        place = self._steps.start_of_pass(require_integer("epoch", epoch, 0))
        # accelerate calls this at the start of each loop, and its count ignores a restored state.
        if processes := self._dispatched_to():
            self._shared[:, _PROCESSES] = processes
        elif not self._steps.is_plan and (self.has_begun or not self._is_resuming):
            self._shared[:, _NEXT] = self._shared[:, _FIRST] = torch.tensor(place)

    def state_after(self, batches: int) -> dict[str, Any]:
        """The loader's state after that many batches of the latest loop, for any settings."""
        batches = require_integer("batches", batches, 0)
        rows = self._shared.numpy()
        rows = rows[rows[:, _LOOPS] == rows[:, _LOOPS].max()]
        start = Place(*min(rows[:, _FIRST].tolist()))
        # Under accelerate, one process reads a batch for each, and the others read nothing.
        each = self._processes or 1
        place = self._steps.after(start, batches * each)
        reached = max(start.position, rows[:, _REACHED].max())
        is_read = each > 1 or not self.has_begun or place.position <= reached
        if not is_read or (batches - 1) * each >= self._steps.steps_left(start):
            raise Error(
                "state-mismatch",
                f"The latest loop has not given {count(batches, 'batch', 'batches')}.",
                hint="Give state_after() the batches of that loop alone, not those of all loops.",
            )
        return self._steps.state_at(place)

    @property
    def _processes(self) -> int:
        return int(self._shared[0, _PROCESSES])

    def _dispatched_to(self) -> int:
        """The processes among which accelerate is about to share out the batches, or 0."""
        state = sys.modules.get("accelerate.state")
        active = state.GradientState().active_dataloader if state else None
        if active is None or active.dataset is not self or not hasattr(active, "slice_fn"):
            return 0  # Only accelerate's dispatching DataLoader has `slice_fn`.
        is_split = getattr(active, "submesh_tp", None)
        processes = 1 if is_split else int(active.state.num_processes)
        self._require_dispatchable(processes)
        return processes

    def _notice_stateful_dispatcher(self) -> None:
        """With use_stateful_dataloader, accelerate begins the first loop before `set_epoch`."""
        if self._processes or (state := sys.modules.get("accelerate.state")) is None:
            return
        callers = (frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None))
        if "DataLoaderDispatcher.__init__" in callers:
            self._require_dispatchable(processes := state.PartialState().num_processes)
            self._shared[:, _PROCESSES] = processes

    def _require_dispatchable(self, processes: int) -> None:
        if self._steps.world_size > 1:
            raise bad_argument(
                "accelerate reads one process's batches and shares them out, so those of the "
                "other ranks would be lost.",
                "Give load() no rank, or keep this DataLoader out of accelerator.prepare().",
            )
        if processes > 1 and self._steps.is_plan:
            raise bad_argument(
                "accelerate joins one process's batches into a step, which could span two phases.",
                'Give load() rank="env", and keep this DataLoader out of accelerator.prepare().',
            )


class _WorkerSteps:
    """One worker's steps in one loop. StatefulDataLoader saves and restores each of these."""

    def __init__(self, steps: Steps, shared: Any) -> None:
        worker = torch.utils.data.get_worker_info()
        number = worker.id if worker else 0
        self._workers: int = worker.num_workers if worker else 1
        # Each row is written by one worker only, so no lock is needed.
        self._steps, self._own_rows = steps, shared.numpy()[number :: self._workers]
        self._processes = int(self._own_rows[0, _PROCESSES])
        self._start = Place(*self._own_rows[0, _NEXT].tolist())
        self._place = steps.after(self._start, number)
        self._would_repeat = steps.is_plan and self._own_rows[0, _REACHED] > 0
        self._begin()
        self._own_rows[:, _LOOPS] += 1

    def __iter__(self) -> "_WorkerSteps":
        return self

    def __next__(self) -> TensorBatch | RowsToDispatch:
        steps, place = self._steps, self._place
        if self._would_repeat:
            raise Error(
                "state-mismatch",
                "A plan is read once, and a second loop over this dataset would repeat it.",
                hint="Keep one iterator, or give a new loader dataset.state_after(batches).",
            )
        batch, after = steps.step_at(place, every=self._workers)
        self._place = steps.after(place, self._workers)
        if batch is None:
            raise StopIteration
        self._own_rows[0, _REACHED] = reached = after.position
        if not self._processes:
            return TensorBatch.of(batch)
        # If the last rows did not divide evenly, accelerate would train the first ones again.
        is_last = reached == steps.end_of_pass(place)
        spare_rows = (self._start.position - reached) % self._processes if is_last else 0
        return RowsToDispatch.of(TensorBatch.of(batch), spare_rows)

    def state_dict(self) -> dict[str, Any]:
        state = self._steps.state_at(self._place)
        # With several workers, no single worker's position can resume the whole stream.
        own = state if self._workers == 1 else {"share": state, "of": self._interleaving()}
        return own | {"loop_start": self._start.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("of") != self._interleaving():
            raise Error(
                "state-mismatch",
                "With several workers, a StatefulDataLoader's state needs the same number of "
                "workers and the same batch_size * world_size.",
                hint="To change them, give the loader dataset.state_after(batches) instead.",
            )
        self._steps, self._place = self._steps.resumed(state.get("share", state))
        pass_start, self._would_repeat = self._place.pass_start, False
        self._start = Place(state.get("loop_start", pass_start), pass_start)
        self._begin()

    def _begin(self) -> None:
        self._own_rows[:, _NEXT] = self._steps.next_pass(self._start)
        self._own_rows[:, _FIRST] = self._place
        if not self._would_repeat:
            self._own_rows[:, _REACHED] = 0

    def _interleaving(self) -> list[int] | None:
        steps = self._steps
        has_own_sizes = all(phase.tokens_per_step for phase in steps.stream.plan.phases)
        size = 0 if has_own_sizes else steps.batch_size * steps.world_size
        return [self._workers, size] if self._workers > 1 else None
