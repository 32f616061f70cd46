"""datatrove's files: bare ids in `.ds`, uint64 ends in `.ds.index`, and `.ds.metadata`.

The metadata has three lines: `tokenizer|bytes per token`, the token count, and that count in short.
Its folder reader trains on every `.ds` file, so held-out splits end in `.heldout` instead.
"""

import re
from typing import Any

import numpy as np

from tokenproof.layouts.bare import BareWriter, open_bare
from tokenproof.layouts.layout import Layout, Target, wide_dtype
from tokenproof.layouts.stored import StoredEnds, StoredTokens, damaged
from tokenproof.storage.paths import AnyPath

HELD_OUT = ".heldout"
SUFFIXES = (".ds", HELD_OUT)
# Before version 0.3, datatrove recorded no width.
_METADATA = re.compile(r"\A[^|\n]*(?:.*\|([24]))?\r?\n(\d{1,20})\s")
_MOST_METADATA_BYTES = 65_536


class DatatroveWriter(BareWriter):
    def __init__(self, target: Target) -> None:
        self._suffix = ".ds" if target.split == "train" else HELD_OUT
        super().__init__(target, self._suffix)
        self._target = target

    def finish(self) -> None:
        target, width = self._target, self._target.dtype.itemsize
        tokens = self._ids.size // width
        text = f"{target.tokenizer_name}|{width}\n{tokens}\n{_in_short(tokens)}"
        target.stage(f"{target.stem}{self._suffix}.metadata").write(text.encode())


def outdated_names(names: list[str]) -> list[str]:
    """Why files of release 0.3 or earlier must be written again, as phrases."""
    exposed = [name for name in names if name.endswith(".ds") and not name.startswith("train")]
    return [f"datatrove's reader would train on its {name}" for name in exposed[:1]]


def recorded_dtype(path: AnyPath) -> np.dtype[Any] | None:
    """From the metadata, else from the index, whose last entry counts the tokens."""
    if metadata := _metadata(path):
        width, tokens = metadata
        # Without a width it was always 2, unless the size shows otherwise.
        return np.dtype(f"<u{width or (4 if 0 < 4 * tokens == path.stat().st_size else 2)}")
    index = path.with_name(path.name + ".index")
    if index.is_file() and len(ends := StoredEnds.of(index)):
        for width in (2, 4):
            if ends.array.last() * width == path.stat().st_size:
                return np.dtype(f"<u{width}")
    return None


def open_datatrove(path: AnyPath, dtype: np.dtype[Any]) -> StoredTokens:
    stored = open_bare(path, dtype, "datatrove")
    if metadata := _metadata(path):
        stored.files[0].require_length(metadata[1], "its metadata", "header-mismatch")
    return stored


def _metadata(path: AnyPath) -> tuple[int | None, int] | None:
    if not (beside := path.with_name(path.name + ".metadata")).is_file():
        return None
    with beside.open("rb") as file:
        found = _METADATA.match(file.read(_MOST_METADATA_BYTES).decode(errors="replace") + "\n")
    if not found:
        cause = "This should be 'tokenizer|bytes per token', and the token count on the next line."
        raise damaged(beside, "header-mismatch", cause)
    return int(found[1]) if found[1] else None, int(found[2])


def _in_short(tokens: int) -> str:
    """Three significant digits and a metric prefix, as in 31.1 kT."""
    digits, exponent = f"{tokens:.2e}".split("e")
    thousands, shift = divmod(int(exponent), 3)
    return f"{float(digits) * 10**shift:.{2 - shift}f} {' kMGTPE'[thousands].strip()}T"


LAYOUT = Layout(
    name="datatrove",
    dtype_for=wide_dtype,
    file_pattern=r"{stem}\.(ds|heldout)(\.index|\.metadata)?",
    writer=DatatroveWriter,
    open=lambda paths, dtype: open_datatrove(paths[0], dtype),
)
