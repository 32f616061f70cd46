"""A loader's saved state, as plain JSON. See docs/formats.md."""

from typing import Annotated, Any

import msgspec

from tokenproof.core.findings import Error
from tokenproof.loader.order import Shuffle

FORMAT = "tokenproof-loader"
VERSION = 2


class DataIdentity(msgspec.Struct):
    """Prepared folders have `sha256`, from their manifests. Other files have a `fingerprint`."""

    tokens: int
    fingerprint: str | None
    sha256: str | None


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
    # Where the finite loader's current pass began. States of release 0.2 are in the first.
    pass_start: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0


def parsed_state(saved: Any) -> State:
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise _refusal("This is not a tokenproof loader's state.", "Pass what state_dict() gave.")
    if saved.get("version") not in (1, VERSION):
        cause = f"The state has version {saved.get('version')}; this release reads up to {VERSION}."
        raise _refusal(cause, "Upgrade tokenproof.")
    try:
        return msgspec.convert(saved, State)
    except msgspec.ValidationError as error:
        raise _refusal(f"The state is damaged: {error}.", "Pass what state_dict() gave.") from None


def require_continuable(state: State, current: State, is_same_data: bool) -> None:
    """Raise unless the loader whose own state is `current` can go on from `state`."""
    afresh = "or begin a new stream without loading the state."
    if state.seq_len != current.seq_len:
        cause = f"The state was saved with seq_len {state.seq_len}, not {current.seq_len}."
        raise _refusal(cause, f"Use the same seq_len, {afresh}")
    if not is_same_data:
        sizes = (" + ".join(f"{d.tokens:,}" for d in s.data) for s in (state, current))
        cause = "The state was saved on other data ({} tokens; this has {}).".format(*sizes)
        raise _refusal(cause, f"Load the same datasets and split in the same order, {afresh}")
    if state.slots != current.slots:
        raise _refusal("The state was saved with other weights.", f"Use the same weights, {afresh}")


def _refusal(cause: str, hint: str) -> Error:
    return Error("state-mismatch", cause, hint=hint)
