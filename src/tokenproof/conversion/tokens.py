"""Converting token files. Each document's delimiter moves to where the new layout has it."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arguments import require_choice
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.base.wording import count
from tokenproof.conversion.lineage import ConvertedTokenSettings, Lineage
from tokenproof.conversion.parts import Part
from tokenproof.conversion.recipe import Conversion, RecordedTokenizer
from tokenproof.dataset.delimiters import Delimiter
from tokenproof.dataset.layouts.layout import Layout, Target
from tokenproof.dataset.layouts.table import LAYOUTS, token_layouts
from tokenproof.dataset.sources import sources_name
from tokenproof.dataset.stored import Positions
from tokenproof.jobs.manifest import CONVERTED_TOKENS
from tokenproof.jobs.recipe import Assembled
from tokenproof.jobs.workspace import Staging
from tokenproof.prepare.tokens.contents import SplitCounts
from tokenproof.prepare.tokens.document_format import require_fitting_dtype
from tokenproof.tokenizer.tokenizer_file import loadable_name

_NO_ENDS: Positions = np.zeros(0, np.int64)


class TokenConversion(Conversion):
    name = CONVERTED_TOKENS
    settings: ConvertedTokenSettings

    def __init__(
        self,
        parts: list[Part],
        lineage: Lineage,
        tokenizer: RecordedTokenizer,
        layout_name: str | None,
        dtype: str | None,
        exclude: str | None,
    ) -> None:
        own = parts[0].split.layout
        layout_name = layout_name or (own.name if own.dtypes else "bin")
        require_choice("--layout", layout_name, token_layouts())
        layout = LAYOUTS[layout_name]
        dtype = _chosen_dtype(parts, tokenizer, layout, dtype)
        super().__init__(parts, lineage, tokenizer, dtype)
        filled = [part for part in parts if len(part.split)]
        require_one_framing(filled)
        if layout.delimiter_first:
            _require_leading_token(filled, layout)
        foreign = [part for part in parts if not part.folder]
        self._end_id = filled[0].end_id
        self.settings = ConvertedTokenSettings(
            layout=layout.name,
            dtype=dtype,
            eot=self._end_id if all(part.delimiter for part in filled) else None,
            no_bos=any(map(_lacks_bos, parts)),
            exclude=exclude,
            input_dtype=[part.split.ids.dtype.name for part in foreign],
            input_delimiters=[{"boundary": p.boundary, "delimiter": p.delimiter} for p in foreign],
        )
        if (self._end_id or 0) > np.iinfo(dtype).max:
            cause = f"The delimiter is {self._end_id}, which {dtype} cannot hold."
            raise Error("id-too-wide", cause, hint=Hint("Pass a wider {--dtype}."))

    def holds_ids(self, name: str) -> bool:
        layout = LAYOUTS[self.settings.layout]
        return any(
            name == sources_name(split) or re.fullmatch(layout.names_of(split, False), name)
            for split in self.splits
        )

    def copy(self, groups: Iterator[tuple[Part, range]], out: Staging) -> Assembled:
        layout, artifact = LAYOUTS[self.settings.layout], self.tokenizer
        name = "bytes" if artifact is None else loadable_name(artifact.name)
        writers = {s: layout.writer(Target(s, self.dtype, name, out.file)) for s in self.splits}
        sources = {split: out.file(sources_name(split)) for split in self.splits}
        counts, added = {split: SplitCounts() for split in self.splits}, Counter[str]()
        for part, documents in groups:
            writer, own = writers[part.split.name], counts[part.split.name]
            kept = np.arange(documents.start, documents.stop)
            starts, stops, lacking = _texts(part, documents)
            for ids in _framed(part, starts, stops, layout.delimiter_first):
                writer.write(ids.astype(self.dtype, copy=False).view(np.uint8).data, _NO_ENDS)
            lengths = stops - starts + bool(part.delimiter)
            writer.write(b"", own.tokens + np.cumsum(lengths))
            sources[part.split.name].write(part.records(kept).astype("<i8").tobytes())
            own.documents += len(kept)
            own.tokens += int(lengths.sum())
            added[part.split.dataset] += lacking
        for writer in writers.values():
            writer.finish()
        contents = {"end_id": self._end_id, "splits": msgspec.to_builtins(counts)}
        return Assembled(contents, [_delimiters_added(*pair) for pair in (+added).items()])


def _texts(part: Part, documents: range) -> tuple[Positions, Positions, int]:
    """Where each document starts and stops without its delimiter, and how many have none."""
    bounds = part.kept.indexed.bounds(documents.start, documents.stop)
    starts, stops = bounds[:-1], bounds[1:]
    if part.delimiter is None:
        return starts, stops, 0
    found = part.delimiter.found_at(part.kept.ids, bounds)
    lacking = int((~found).sum())
    if part.delimiter.comes_first:
        return starts + found, stops, lacking
    return starts, stops - found, lacking


def _framed(
    part: Part, starts: Positions, stops: Positions, delimiter_first: bool
) -> Iterator[NDArray[Any]]:
    """The ids to write. Adjacent documents with a delimiter between them are copied together."""
    delimiter = [np.array([part.delimiter.id])] if part.delimiter else []
    is_apart = starts[1:] - stops[:-1] != len(delimiter)
    for first, stop in pairwise([0, *(np.flatnonzero(is_apart) + 1).tolist(), len(starts)]):
        if delimiter_first:
            yield from delimiter
        for _, ids in part.kept.ids.slices(int(starts[first]), int(stops[stop - 1])):
            yield ids
        if not delimiter_first:
            yield from delimiter


def _chosen_dtype(
    parts: list[Part], tokenizer: RecordedTokenizer, layout: Layout, given: str | None
) -> str:
    """The sources' id type if they all have this layout, or else that of `prepare tokens`."""
    stored = [part.split.ids for part in parts]
    widest = max((each.dtype for each in stored), key=lambda dtype: dtype.itemsize)
    keeps_layout = all((p.split.layout, p.split.ids.dtype) == (layout, widest) for p in parts)
    usual = widest
    if tokenizer.size and not keeps_layout:
        usual = layout.dtype_for(tokenizer.size, tokenizer.artifact is None)
    if usual.name not in layout.dtypes or (tokenizer.size or 0) > np.iinfo(usual).max + 1:
        usual = layout.dtype_for(tokenizer.size or (1 if widest.itemsize <= 2 else 1 << 31), False)
    require_fitting_dtype(given or usual.name, layout, tokenizer.size or 0, usual.name)
    return given or usual.name


def _lacks_bos(part: Part) -> bool:
    return part.folder is not None and part.folder.manifest.settings.get("no_bos") is True


def require_one_framing(parts: list[Part]) -> None:
    ours = [part for part in parts if part.folder]
    for first, other in (*pairwise(parts), *pairwise(ours)):
        names = " and ".join(f"{p.split.dataset} ({p.split.name})" for p in (first, other))
        if first.end_id != other.end_id:
            ids = " and ".join(
                "none" if p.end_id is None else str(p.end_id) for p in (first, other)
            )
            cause = f"{names} have different delimiters: {ids}."
        elif first.folder and other.folder and _lacks_bos(first) != _lacks_bos(other):
            cause = f"Of {names}, only one has a BOS token before each document."
        else:
            continue
        raise Error("delimiter-differs", cause, hint="Convert them apart, or prepare them alike.")


def _require_leading_token(parts: list[Part], layout: Layout) -> None:
    """Raise unless each document has a delimiter to move to its front, or starts with BOS."""
    for part in parts:
        if part.delimiter is None:
            leading = Delimiter(int(part.split.ids.read(0, 1).sum()), comes_first=True)
            if part.end_id is not None or leading.share_in(part.split.indexed) < 1:
                cause = (
                    f"The {layout.name} layout puts a delimiter before each document, but these "
                    "have none that can be moved there."
                )
                where = Where(part.split.dataset)
                raise Error("layout-unsuited", cause, where, Hint("Choose another {--layout}."))


def _delimiters_added(dataset: str, documents: int) -> Finding:
    message = f"A delimiter was added to {count(documents, 'document')} without one."
    return Finding("delimiters-added", "note", message, Where(dataset))
