"""`trace --find` and `--documents`: the steps that hold a part of some documents.

The stream's order is computed position by position, a few million a second, and no data is read.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from tokenproof.base.arguments import bad_argument
from tokenproof.base.arrays import grouped, spread_ranges
from tokenproof.base.findings import Finding
from tokenproof.base.progress import OnProgress, Progress
from tokenproof.base.report.report import Figures
from tokenproof.base.report.summary import Summary, Table
from tokenproof.base.source import Source
from tokenproof.base.wording import count, listing
from tokenproof.dataset.lists import DocumentList, listed_in
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import Positions, documents_at
from tokenproof.loader.samples import Samples
from tokenproof.loader.steps import Place, Steps
from tokenproof.loader.stream import LaidPhase

_POSITIONS_AT_ONCE = 1 << 16
_MOST_DOCUMENTS, _MOST_SHOWN = 1_000_000, 100


class StepFigures(Figures, kw_only=True):
    # None for the first epoch.
    steps: list[int] | None
    # The entries of a document list, each with its `steps`.
    documents: list[dict[str, Any]]
    list_file: str | None = msgspec.field(name="list", default=None)

    def summary(self, findings: list[Finding]) -> Summary:
        if not self.documents:
            return Summary("No document was found.", [])
        within = "the first epoch"
        if self.steps:
            within = f"steps {self.steps[0]:,} to {self.steps[1] - 1:,}"
        held = {step for entry in self.documents for step in entry["steps"]}
        headline = f"{count(len(self.documents), 'document')}, in {count(len(held), 'step')}."
        rows = [("searched", within)]
        if self.list_file:
            rows.append(("list", self.list_file))
        cells = [
            [
                f"{entry['document']}" + (f" of {entry['dataset']}" if "dataset" in entry else ""),
                str(Source.of(entry)),
                listing(entry["steps"], 8) or "none",
            ]
            for entry in self.documents[:_MOST_SHOWN]
        ]
        title = "Documents" if len(cells) == len(self.documents) else f"The first {len(cells)}"
        table = Table(title, ["document", "source", "steps"], cells)
        return Summary(headline, rows, tables=[table])


def steps_of_documents(
    steps: Steps,
    start: Place,
    wanted: range | None,
    text: str | None,
    listed: DocumentList | None,
    progress: OnProgress | None,
    findings: list[Finding],
) -> StepFigures:
    parts = [part for dataset in steps.stream.datasets for part in dataset.split.parts]
    if listed is None:
        from tokenproof.check.overlap.search import documents_with  # It imports Numba.

        found = [documents_with(part, str(text), progress) for part in parts]
    else:
        found = listed_in(listed, parts)
    if sum(map(len, found)) > _MOST_DOCUMENTS:
        cause = f"That is more than {_MOST_DOCUMENTS:,} documents."
        raise bad_argument(cause, "Look for a longer text, or give a shorter list.")
    chosen = dict(zip(parts, found, strict=True))

    first, stop = start.position, steps.end_of_pass(start)
    if wanted:
        steps.place_of(wanted.start, start)
        first, stop = (steps.after(start, n).position for n in (wanted.start, wanted.stop))
    held: dict[tuple[Split, int], set[int]] = defaultdict(set)
    for laid in steps.stream.phases:
        span = range(max(first, laid.start), min(stop, laid.end))
        for position, part, document in _holders(laid, span, chosen, wanted is None, progress):
            if (step := steps.step_of(position, start)) is not None:
                held[part, document].add(step)
    entries = [
        entry | {"steps": sorted(held[part, entry["document"]])}
        for part, documents in chosen.items()
        for entry in part.entries(documents, findings, names_dataset=len(parts) > 1)
    ]
    return StepFigures(steps=[wanted.start, wanted.stop] if wanted else None, documents=entries)


def _holders(
    laid: LaidPhase,
    span: range,
    chosen: dict[Split, Positions],
    is_first_epoch: bool,
    progress: OnProgress | None,
) -> Iterator[tuple[int, Split, int]]:
    """Each position in `span` whose sample overlaps a chosen document, with that document."""
    order = laid.order
    holders = {n: own for n, each in enumerate(laid.datasets) if (own := _samples_of(each, chosen))}
    samples = {owner: np.array(list(own)) for owner, own in holders.items()}
    for first in span[::_POSITIONS_AT_ONCE]:
        positions = np.arange(first, min(span.stop, first + _POSITIONS_AT_ONCE))
        if not holders:
            return
        owners, draws = order.draws(positions)
        for owner, places in grouped(owners):
            if owner not in holders:
                continue
            own = holders[owner]
            if is_first_epoch and draws[places].max() >= order.sizes[owner]:
                places = places[draws[places] < order.sizes[owner]]
                del holders[owner]
            drawn = order.samples(owner, draws[places]).samples
            is_hit = np.isin(drawn, samples[owner])
            for position, sample in zip(
                positions[places[is_hit]].tolist(), drawn[is_hit].tolist(), strict=True
            ):
                yield from ((position, *each) for each in own[sample])
        if progress:
            progress(Progress(None, sum(map(len, chosen.values()))))


def _samples_of(
    dataset: Samples, chosen: dict[Split, Positions]
) -> dict[int, list[tuple[Split, int]]]:
    """For each sample that has a part of any chosen document, those documents."""
    found = defaultdict(list)
    tokens_before = rows_before = 0
    for part in dataset.split.parts:
        documents = chosen[part]
        if part.mask is not None:
            samples = rows_before + documents_at(part.row_index, documents)
            rows_before += len(part.row_index)
        elif len(documents):
            starts, lengths = part.indexed.spans(documents)
            # A sample shares its last token with the next one.
            firsts = np.maximum(tokens_before + starts - 1, 0) // dataset.seq_len
            lasts = (tokens_before + starts + lengths - 1) // dataset.seq_len
            counts = (lasts - firsts + 1) * (lengths > 0)
            samples, documents = spread_ranges(firsts, counts), documents.repeat(counts)
        else:
            samples = documents
        tokens_before += len(part.ids)
        for sample, document in zip(samples.tolist(), documents.tolist(), strict=True):
            found[sample].append((part, document))
    return found
