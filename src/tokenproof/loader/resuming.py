"""Saves a stream's state, and resumes a stream from a saved state."""

from contextlib import suppress
from dataclasses import replace

from tokenproof.base.findings import Error
from tokenproof.base.wording import listing
from tokenproof.loader.opening import as_read_by_0_2
from tokenproof.loader.samples import Samples
from tokenproof.loader.state import State, no_room, other_data, phases_read, require_same_samples
from tokenproof.loader.stream import Stream


def state_of(stream: Stream, position: int, pass_start: int) -> State:
    plan = stream.plan
    phases = phases_read(plan, position)
    # Datasets are numbered as they are first mentioned, so those that were read come first.
    read = 1 + max(max(phase.datasets) for phase in phases)
    return State(
        position=position,
        pass_start=pass_start,
        seed=stream.seed,
        shuffle=stream.shuffle,
        lanes=stream.lanes if stream.shuffle == "block" else 0,
        seq_len=phases[-1].seq_len,
        data=[dataset.identity for dataset in stream.datasets[:read]],
        slots=phases[-1].slots,
        max_seq_len=plan.max_seq_len,
        phases=phases,
        most_interleaved=stream.most_interleaved,
    )


def resumed_stream(stream: Stream, saved: State, split: str) -> Stream:
    """The stream with the saved order. Raises if it would have given other samples so far."""
    plan, datasets = stream.plan, stream.datasets
    read = len(datasets) if plan.is_endless and not saved.is_excerpt else len(saved.data)
    if not _is_same_data(saved, datasets[:read]):
        old = _as_read_then(saved, datasets[:read], split, stream.boundaries)
        datasets = [*old, *datasets[read:]]
    require_same_samples(saved, plan)
    room = saved.max_seq_len or saved.seq_len
    for phase in plan.phases:
        if room % phase.seq_len:
            raise no_room(room, phase.seq_len, max(stream.epochs_at(saved.position)))
    plan = plan._replace(max_seq_len=room)
    return replace(
        stream,
        plan=plan,
        datasets=datasets,
        seed=saved.seed,
        shuffle=saved.shuffle,
        lanes=saved.lanes,
        most_interleaved=saved.most_interleaved,
    )


def _as_read_then(
    saved: State, datasets: list[Samples], split: str, boundaries: bool
) -> list[Samples]:
    """The datasets as release 0.2 read them. It chose and ordered a split's files differently."""
    old = []
    with suppress(Error):
        old = [as_read_by_0_2(each, split, boundaries) for each in datasets]
    if not (old and _is_same_data(saved, old)):
        raise other_data(saved.data, [dataset.identity for dataset in datasets])
    for then, now in zip(old, datasets, strict=True):
        _require_no_held_out_files(then, now)
    return old


def _is_same_data(saved: State, datasets: list[Samples]) -> bool:
    pairs = zip(datasets, saved.data, strict=False)
    return len(datasets) == len(saved.data) and all(ours.is_same(theirs) for ours, theirs in pairs)


def _require_no_held_out_files(old: Samples, now: Samples) -> None:
    """Release 0.2 trained on files such as eval.bin, and a state from then still counts them."""
    held_out = set(old.files) - set(now.files)
    if held_out:
        names = listing(sorted(path.name for path in held_out))
        raise Error(
            "state-mismatch",
            f"The state was saved on files that include {names}, which is held-out data.",
            hint="Begin a new stream without it. To go on with those files all the same, give "
            "load() the list of them, sorted by name.",
        )
