"""A loader's saved state, as plain JSON. See docs/formats.md."""

from itertools import accumulate, zip_longest
from typing import Annotated, Any

import msgspec

from tokenproof.base.findings import Error
from tokenproof.base.wording import percent
from tokenproof.loader.order import Shuffle
from tokenproof.loader.plan import Plan

_AFRESH = "or begin a new stream without loading the state."
FORMAT = "tokenproof-loader"
VERSION = 4
_PLAIN_KEYS = "format version position pass_start seed shuffle lanes seq_len max_seq_len".split()
_DATA_KEYS = ("tokens", "fingerprint", "sha256")


class DataIdentity(msgspec.Struct):
    """Prepared folders have `sha256`, from their manifests. Other files have a `fingerprint`."""

    tokens: int
    fingerprint: str | None
    sha256: str | None


class PhaseRead(msgspec.Struct):
    """The part of a phase that was read. Consecutive phases with equal mixtures count as one."""

    seq_len: int
    datasets: list[Annotated[int, msgspec.Meta(ge=0)]]
    slots: list[int]
    samples: int


class State(msgspec.Struct, kw_only=True):
    """`position` counts the samples that all ranks together have taken."""

    format: str = FORMAT
    version: int = VERSION
    position: Annotated[int, msgspec.Meta(ge=0, le=2**62)]
    seed: int
    shuffle: Shuffle
    seq_len: int
    data: list[DataIdentity]
    slots: list[int]
    # Where a finite loader's current pass began. States of release 0.2 are always in the first.
    pass_start: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0
    # The lanes of the block shuffle. States of release 0.3 have none, and keep their old order.
    lanes: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 0
    # See `Stream.most_interleaved`.
    most_interleaved: Annotated[int, msgspec.Meta(ge=1, le=2**20)] = 1
    # Whether it has only the first dataset, and of a plan only the last phase.
    is_excerpt: bool = False
    # Up to version 3, only a plan has these: `max_seq_len`, and the phases so far.
    max_seq_len: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] | None = None
    phases: list[PhaseRead] | None = None

    @property
    def history(self) -> list[PhaseRead]:
        if self.phases is not None:
            return self.phases
        return [PhaseRead(self.seq_len, list(range(len(self.slots))), self.slots, self.position)]

    def as_saved(self) -> dict[str, Any]:
        """With the same keys at every depth, whatever the plan and the position.

        torch.distributed.checkpoint restores only the keys that a fresh loader's state has, and
        needs each of them. So these are also keys that every state of version 3 has.
        """
        saved = {key: getattr(self, key) for key in _PLAIN_KEYS}
        data = {key: [getattr(each, key) for each in self.data] for key in _DATA_KEYS}
        starts = accumulate((each.samples for each in self.history), initial=0)
        phases = [
            [start, each.seq_len, each.datasets, each.slots, self.most_interleaved]
            for start, each in zip(starts, self.history, strict=False)
        ]
        return saved | {"data": [data], "slots": phases}


def parsed_state(saved: Any) -> State:
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise _refusal("This is not a tokenproof loader's state.", "Pass what state_dict() gave.")
    if saved.get("version") not in range(1, VERSION + 1):
        cause = f"The state has version {saved.get('version')}; this release reads up to {VERSION}."
        raise _refusal(cause, "Upgrade tokenproof.")
    try:
        if saved["version"] == VERSION:
            return msgspec.convert(saved | _unpacked(saved), State)
        is_excerpt = saved["version"] == 3 and "phases" not in saved
        return msgspec.convert(saved | {"is_excerpt": is_excerpt}, State)
    except (ValueError, TypeError, LookupError, msgspec.ValidationError) as error:
        raise _refusal(f"The state is damaged: {error}.", "Pass what state_dict() gave.") from None


def _unpacked(saved: dict[str, Any]) -> dict[str, Any]:
    """Undoes `State.as_saved`."""
    [columns] = saved["data"]
    rows = zip(*(columns[key] for key in _DATA_KEYS), strict=True)
    ends = [*(phase[0] for phase in saved["slots"][1:]), saved["position"]]
    phases = [
        {"seq_len": seq_len, "datasets": datasets, "slots": slots, "samples": end - start}
        for (start, seq_len, datasets, slots, _), end in zip(saved["slots"], ends, strict=True)
    ]
    return {
        "data": [dict(zip(_DATA_KEYS, row, strict=True)) for row in rows],
        "phases": phases,
        "slots": phases[-1]["slots"],
        "most_interleaved": saved["slots"][-1][-1],
    }


def phases_read(plan: Plan, position: int) -> list[PhaseRead]:
    found: list[PhaseRead] = []
    previous = None
    for phase in plan.phases:
        samples = position if phase.samples is None else min(position, phase.samples)
        if previous and previous.has_mixture_of(phase):
            found[-1].samples += samples
        elif samples or previous is None:
            found.append(PhaseRead(phase.seq_len, list(phase.datasets), list(phase.slots), samples))
        else:
            break
        position, previous = position - samples, phase
    return found


def other_data(saved: list[DataIdentity], own: list[DataIdentity]) -> Error:
    sizes = (" + ".join(f"{each.tokens:,}" for each in side) for side in (saved, own))
    cause = "The state was saved on other data ({} tokens; this has {}).".format(*sizes)
    return _refusal(cause, f"Load the same datasets and split in the same order, {_AFRESH}")


def require_same_samples(state: State, plan: Plan) -> None:
    """Raise unless the plan gives the state's samples up to its position."""
    same_start, own = 0, phases_read(plan, state.position)
    if state.is_excerpt and (state.seq_len, state.slots) == (own[-1].seq_len, own[-1].slots):
        return
    for then, now in zip_longest(state.history, own):
        if then == now:
            same_start += then.samples
            continue
        if then and now and then.seq_len != now.seq_len:
            cause, what = f"with seq_len {then.seq_len}, not {now.seq_len}", "seq_len"
        elif then and now and (then.datasets, then.slots) != (now.datasets, now.slots):
            cause, what = "with other weights", "weights"
        else:
            ours = then.samples * then.seq_len if then else 0
            theirs = now.samples * now.seq_len if now else 0
            cause, what = f"after {ours:,} tokens of a phase that has {theirs:,} here", "tokens"
        hint = f"Use the same {what}, {_AFRESH}"
        if what != "tokens":
            tokens = then.samples * then.seq_len
            hint += f" For a change from here on, end that phase of a plan at tokens = {tokens}."
        where = f" from sample {same_start:,} on" if same_start else ""
        raise _refusal(f"The state was saved {cause}{where}.", hint)


def no_room(saved: int, wanted: int, epochs: float) -> Error:
    """The error for a `seq_len` that does not divide the saved one. `epochs` were read at most."""
    cause = (
        f"The state was saved with room for samples of {saved:,} tokens, and seq_len {wanted:,} "
        "does not divide that."
    )
    hint = (
        "Begin a plan of the remaining phases alone, with another seed and without the state. "
        f"Up to {percent(min(1, epochs))} of what it takes from a dataset has then been trained "
        "before. Next time, set max_seq_len in a plan from the start."
    )
    return _refusal(cause, hint)


def _refusal(cause: str, hint: str) -> Error:
    return Error("state-mismatch", cause, hint=hint)
