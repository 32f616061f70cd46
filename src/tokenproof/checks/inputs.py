"""Finding the inputs and the tokenizer that a manifest names, and noticing that they changed."""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from tokenproof.core.report import Error, Finding, Where
from tokenproof.core.wording import count
from tokenproof.shards.manifest import InputEntry


def locate(entry: InputEntry, folder: Path) -> Path | None:
    """Beside the folder as it was then, if both have moved; else at its old path."""
    if entry.path is None or entry.relative_path is None:
        return None
    places = (os.path.normpath(folder.resolve() / entry.relative_path), entry.path)
    found = [Path(place) for place in places if os.path.isfile(place)]
    same_size = (path for path in found if path.stat().st_size == entry.bytes)
    return next(same_size, found[0] if found else None)


def inputs_missing(gone: list[InputEntry], consequence: str) -> Finding:
    cause = "is gone" if gone[0].path else "was a stream"
    others = f" (as with {count(len(gone) - 1, 'other')})" if len(gone) > 1 else ""
    message = f"This input {cause}{others}, so {consequence}. The rest was checked."
    return Finding("inputs-missing", "warning", message, Where(gone[0].path or gone[0].name))


def inputs_changed(found: Iterable[tuple[InputEntry, str, str]]) -> list[Finding]:
    """Takes each input's entry, and its name and SHA-256 now."""
    message = "This input has changed since the data was prepared."
    hint = "Prepare the data again with --overwrite, or restore the input."
    return [
        Finding("input-changed", "fault", message, Where(name), entry.sha256, sha256, hint)
        for entry, name, sha256 in found
        if entry.sha256 != sha256
    ]


def artifact_unusable(error: Error, was_named: bool, kind: str = "tokenizer") -> Finding:
    """Another tokenizer or model is a fault; a missing one is a warning, unless just named."""
    is_wrong = error.finding.code == f"{kind}-differs"
    if was_named and not is_wrong:
        raise error
    return msgspec.structs.replace(
        error.finding,
        severity="fault" if is_wrong else "warning",
        message=f"{error.finding.message} Nothing was recomputed.",
        hint=f"Pass --{kind} with a copy of the one that made the data.",
    )
