"""The registry of layouts, and reading files without a manifest in whichever layout they have."""

from itertools import chain

import numpy as np

from tokenproof.base.hints import Hint
from tokenproof.base.storage.paths import AnyPath, head_of
from tokenproof.dataset.layouts.bare import Bare
from tokenproof.dataset.layouts.columns import Columns
from tokenproof.dataset.layouts.datatrove import Datatrove
from tokenproof.dataset.layouts.layout import Layout, Widths
from tokenproof.dataset.layouts.litgpt import LitGpt
from tokenproof.dataset.layouts.llmc import Llmc
from tokenproof.dataset.layouts.megatron import Megatron
from tokenproof.dataset.layouts.npy import Npy
from tokenproof.dataset.split import Split, end_to_end
from tokenproof.dataset.stored import damaged
from tokenproof.dataset.tables.files import TableFile

# A file has the first layout that recognises it, or else holds bare ids.
LAYOUTS: dict[str, Layout] = {
    layout.name: layout
    for layout in (Bare(), Megatron(), Llmc(), LitGpt(), Npy(), Datatrove(), Columns("parquet"))
}


def token_layouts() -> list[str]:
    """The names of the layouts in which token data can be written."""
    return [name for name, layout in LAYOUTS.items() if layout.dtypes]


def id_suffixes() -> tuple[str, ...]:
    """The suffixes of files of ids, and of indexes, which reveal a file of ids that is missing."""
    own = (layout.suffixes for layout in LAYOUTS.values() if not layout.is_table)
    return (*chain.from_iterable(own), ".idx", ".ds.index")


def read_files(paths: list[AnyPath], widths: Widths) -> Split:
    """Files of one layout and width, read end to end."""
    parts = [_read_file(path, widths) for path in paths]
    first = parts[0]
    for path, part in zip(paths, parts, strict=True):
        if (part.layout, part.ids.dtype) != (first.layout, first.ids.dtype):
            cause = (
                f"This file is {part.layout.name} with {part.ids.dtype.name} ids, but "
                f"{paths[0].name} is {first.layout.name} with {first.ids.dtype.name}."
            )
            raise damaged(path, "files-differ", cause, "Name the files of one dataset only.")
    return end_to_end(parts)


def read_tables(tables: list[TableFile]) -> Split:
    first = tables[0]
    for table in tables:
        if table.format != first.format:
            cause = f"This file is {table.format}, but {first.path.name} is {first.format}."
            raise damaged(table.path, "files-differ", cause, "Name the files of one dataset only.")
    return Columns(first.format).read_listed([table.path for table in tables], np.dtype("<i4"))


def _read_file(path: AnyPath, widths: Widths) -> Split:
    if not path.is_file():
        raise damaged(path, "file-missing", "Its index or metadata is there, but this file is not.")
    head = head_of(path)
    layout = next((each for each in LAYOUTS.values() if each.recognises(path, head)), None)
    split = (layout or LAYOUTS["bin"]).read_file(path, widths)
    if widths.given is not None and widths.given.itemsize != split.ids.dtype.itemsize:
        cause = f"The files record {split.ids.dtype.name} ids, not {widths.given.name}."
        raise damaged(path, "wrong-width", cause, Hint("Leave out {--dtype}."))
    return split
