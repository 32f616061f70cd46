"""Converting token files. Each document's delimiter moves to where the new layout has it."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arguments import require_choice
from tokenproof.base.arrays import offsets_from
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.base.wording import count
from tokenproof.conversion.lineage import ConvertedTokenSettings, Lineage, ShuffleSettings
from tokenproof.conversion.parts import Part
from tokenproof.conversion.piles import Stored
from tokenproof.conversion.recipe import GROUP_TOKENS, Conversion, Groups, RecordedTokenizer
from tokenproof.dataset.delimiters import Delimiter
from tokenproof.dataset.layouts.layout import Layout, Target
from tokenproof.dataset.layouts.table import LAYOUTS, token_layouts
from tokenproof.dataset.sources import sources_name
from tokenproof.dataset.stored import Positions
from tokenproof.inputs.chunks import ParsedChunk
from tokenproof.jobs.manifest import CONVERTED_TOKENS
from tokenproof.jobs.recipe import Assembled, Method, Output
from tokenproof.jobs.results import Result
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
        shuffle: ShuffleSettings | None,
        part_size: int | None,
    ) -> None:
        own = parts[0].split.layout
        layout_name = layout_name or (own.name if own.dtypes else "bin")
        if layout_name in LAYOUTS and LAYOUTS[layout_name].is_table:
            cause = f"The {layout_name} layout holds rows, and this is a stream of tokens."
            hint = Hint("Pass {--pack} and {--max-length} to make rows of it.")
            raise Error("layout-unsuited", cause, hint=hint)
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
            shuffle=shuffle,
            part_size=part_size,
        )
        self.part_size = part_size
        if (self._end_id or 0) > np.iinfo(dtype).max:
            cause = f"The delimiter is {self._end_id}, which {dtype} cannot hold."
            raise Error("id-too-wide", cause, hint=Hint("Pass a wider {--dtype}."))

    def holds_ids(self, name: str) -> bool:
        layout, in_parts = LAYOUTS[self.settings.layout], self.part_size is not None
        return any(
            name == sources_name(split) or re.fullmatch(layout.names_of(split, in_parts), name)
            for split in self.splits
        )

    def methods(self) -> list[Method]:
        return [_PartWriter(f"copy of {self._content}", self)]

    def as_stored(self, part: Part, documents: range) -> Stored:
        comes_first = LAYOUTS[self.settings.layout].delimiter_first
        starts, stops, lacking = _texts(part, documents)
        if not part.delimiter or (part.delimiter.comes_first == comes_first and not lacking):
            return super().as_stored(part, documents)
        pieces = list(_framed(part, starts, stops, comes_first))
        ids = np.concatenate(pieces, dtype=self.dtype, casting="unsafe")
        return Stored([ids], offsets_from(stops - starts + 1))

    def write(self, results: Iterator[Result], out: Staging) -> Assembled:
        sources = {split: out.file(sources_name(split)) for split in self.splits}
        counts = {split: SplitCounts() for split in self.splits}
        if self.part_size is None:
            by_split = groupby(self.all_groups(), lambda group: group[0].split.name)
            for split, groups in by_split:
                counts[split] = self._write_files(split, groups, out, sources[split].write)
        for number, result in enumerate(results):
            own = counts[split := self.sections[number].split]
            own.documents += result.counts["documents"]
            own.tokens += result.counts["tokens"]
            self._largest_id = max(self._largest_id, result.counts["largest_id"])
            sources[split].write(result.data[0])
            documents = sum(each.documents for each in counts.values())
            self.report_progress((number + 1) / len(self.sections), documents)
        for number, section in enumerate(self.sections):
            if section.is_last and not counts[section.split].documents:
                part = number if self.part_size else None
                self._write_files(section.split, iter(()), out, len, part)
        contents = {"end_id": self._end_id, "splits": msgspec.to_builtins(counts)}
        return Assembled(contents, _delimiters_added(self.parts))

    def write_part(self, number: int, out: Staging) -> Output:
        """A part without documents gets no files."""
        section, counts, records = self.sections[number], SplitCounts(), bytearray()
        groups = self.groups(section)
        if first := next(groups, None):
            groups = chain([first], groups)
            counts = self._write_files(section.split, groups, out, records.extend, number)
        return Output(msgspec.to_builtins(counts) | {"largest_id": self._largest_id}, [records])

    def _write_files(
        self,
        split: str,
        groups: Groups,
        out: Staging,
        write_records: Callable[[bytes], object],
        number: int | None = None,
    ) -> SplitCounts:
        layout, artifact, counts = LAYOUTS[self.settings.layout], self.tokenizer, SplitCounts()
        name = "bytes" if artifact is None else loadable_name(artifact.name)
        writer = layout.writer(Target(split, self.dtype, name, out.file, number))
        for part, documents in groups:
            starts, stops, _ = _texts(part, documents)
            for ids in _framed(part, starts, stops, layout.delimiter_first):
                writer.write(ids.astype(self.dtype, copy=False).view(np.uint8).data, _NO_ENDS)
            lengths = stops - starts + bool(part.delimiter)
            writer.write(b"", counts.tokens + np.cumsum(lengths))
            records = part.records(np.arange(documents.start, documents.stop))
            write_records(records.astype("<i8").tobytes())
            counts.documents += len(documents)
            counts.tokens += int(lengths.sum())
        writer.finish()
        return counts


@dataclass(frozen=True)
class _PartWriter:
    name: str
    conversion: TokenConversion

    def __call__(self, chunks: Iterator[ParsedChunk[Any]], out: Staging, number: int) -> Output:
        return self.conversion.write_part(number, out)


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


def _delimiters_added(parts: list[Part]) -> list[Finding]:
    added = Counter[str]()
    for part in parts:
        if part.delimiter and not part.folder:
            for documents in part.kept.indexed.document_groups(GROUP_TOKENS):
                added[part.split.dataset] += _texts(part, documents)[2]
    findings = []
    for dataset, lacking in (+added).items():
        message = f"A delimiter was added to {count(lacking, 'document')} without one."
        findings.append(Finding("delimiters-added", "note", message, Where(dataset)))
    return findings
