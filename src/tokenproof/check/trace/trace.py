"""`trace`: the documents of a training step, where they came from, and which stand out."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from tokenproof.base.arguments import bad_argument, idle_flag, require_integer
from tokenproof.base.files import StrPath, system_errors
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.base.progress import OnProgress
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.base.report.report import Figures, Report
from tokenproof.base.report.summary import Summary, Table
from tokenproof.base.source import Source
from tokenproof.base.storage.paths import as_path, head_of
from tokenproof.base.wording import count, quoted
from tokenproof.check.trace.outliers import excerpt_of, oddity
from tokenproof.check.trace.step_search import StepFigures, steps_of_documents
from tokenproof.dataset.lists import DocumentList, ListFile
from tokenproof.dataset.split import not_decoded
from tokenproof.loader.opening import Paths, checked_shuffle, open_datasets, plan_of
from tokenproof.loader.order import Shuffle
from tokenproof.loader.samples import Stretch
from tokenproof.loader.steps import Place, Steps, stream_of

MOST_ROWS = 100_000
_MOST_FINDINGS, _MOST_STATE_BYTES = 20, 1 << 20
# Shorter documents are equal by chance.
_SHORTEST_COPY = 32
_MOST_ROWS_SHOWN = 500
_SHUFFLES = {True: "shuffled", False: "in order", "block": "shuffled in blocks"}


class TraceFigures(Figures, kw_only=True):
    steps: list[int]
    first_sample: int
    counted_from: int
    rows: int
    world_size: int
    seed: int
    shuffle: Shuffle
    distinct_documents: int
    odd_documents: int
    # The entries of a document list.
    documents: list[dict[str, Any]]
    list_file: str | None = msgspec.field(name="list")

    def summary(self, findings: list[Finding]) -> Summary:
        (first, stop), odd = self.steps, self.odd_documents
        steps = f"Step {first:,}" if stop == first + 1 else f"Steps {first:,} to {stop - 1:,}"
        verb = "stands" if odd == 1 else "stand"
        outcome = f"{odd:,} {verb} out" if odd else "none stands out"
        samples = f"{self.first_sample:,}"
        if self.rows > 1:
            samples += f" to {self.first_sample + self.rows - 1:,}"
        rows = [
            ("rows", f"{self.rows:,}, on {count(self.world_size, 'rank')}"),
            ("samples", f"{samples} of the stream, {_SHUFFLES[self.shuffle]}, seed {self.seed}"),
        ]
        if self.counted_from:
            rows.append(("steps", f"count from the saved state, at sample {self.counted_from:,}"))
        if self.list_file:
            rows.append(("list", self.list_file))
        headline = f"{steps}: {count(self.distinct_documents, 'document')}; {outcome}."
        return Summary(headline, rows, tables=[self._table()])

    def _table(self) -> Table:
        varies = {
            "step": self.steps[1] > self.steps[0] + 1,
            "rank": self.world_size > 1,
            "row": True,
        }
        columns = [name for name, is_shown in varies.items() if is_shown]
        shown = sorted(self.documents, key=lambda entry: "reason" not in entry)[:_MOST_ROWS_SHOWN]
        title = "Documents, the odd ones first" if self.odd_documents else "Documents"
        if len(shown) < len(self.documents):
            title += Hint(
                " ({} of {:,}; {--json} and {--list} have all)", len(shown), len(self.documents)
            )
        cells = [[*(str(entry[name]) for name in columns), *_cells(entry)] for entry in shown]
        return Table(title, [*columns, "tokens", "document", "source", "text"], cells)


@hints_name_keywords
def trace(
    path: Paths,
    step: int | str | range | None = None,
    seq_len: int | None = None,
    batch_size: int | None = None,
    *,
    find: str | None = None,
    documents: DocumentList | None = None,
    world_size: int = 1,
    seed: int | None = None,
    shuffle: Shuffle | None = None,
    split: str | None = None,
    epochs: int | None = None,
    weights: Sequence[float] | None = None,
    state: StrPath | Mapping[str, Any] | None = None,
    list: StrPath | None = None,
    tokenizer: StrPath | None = None,
    dtype: DTypeLike | None = None,
    eot: int | None = None,
    progress: OnProgress | None = None,
) -> Report:
    """The documents that all ranks got at a step of `load`, given the same arguments.

    With `find` or `documents` it goes the other way: from a text or a document list to the steps
    of the first epoch, or of `step`, that hold it.

    `step` counts from 0, or from `state` if one is given; "A:B" and `range(A, B)` are without B.
    `stats["documents"]` has the entries of a document list, which `list` names a file for.
    """
    is_search = find is not None or documents is not None
    if (step is None and not is_search) or (find is not None and documents is not None):
        raise bad_argument(Hint("This needs {--step}, or one of {--find} and {--documents}."))
    wanted, findings = None if step is None else _steps_of(step), Report().findings
    target = list and ListFile(list, state, documents)
    plan = plan_of(path, seq_len, weights)
    datasets = open_datasets(plan, split, dtype, eot, tokenizer=tokenizer)
    order = require_integer("--seed", seed or 0, 0), checked_shuffle(shuffle is None or shuffle)
    epochs = None if epochs is None else require_integer("--epochs", epochs, 1)
    stream = stream_of(plan, datasets, *order, split or "train", epochs)
    if batch_size is None and all(each.batch_size or each.tokens_per_step for each in plan.phases):
        batch_size = 1  # No phase uses it.
    batch_size = require_integer("--batch-size", batch_size, 1)
    world_size = require_integer("--world-size", world_size, 1)
    steps = Steps(stream, split or "train", epochs, batch_size, rank=0, world_size=world_size)
    start = Place(0, 0)
    if state is not None:
        steps, start = steps.resumed(_saved(state))
        given = {"--seed": (seed, steps.stream.seed), "--shuffle": (shuffle, steps.stream.shuffle)}
        idle = (flag for flag, (own, saved) in given.items() if own not in (None, saved))
        findings += [idle_flag(flag, "the state brings its own") for flag in idle]

    figures: TraceFigures | StepFigures
    if is_search:
        figures = steps_of_documents(steps, start, wanted, find, documents, progress, findings)
    else:
        assert wanted
        figures = _documents_of_steps(steps, start, wanted, findings)
    if target:
        target.write(_distinct(figures.documents))
        figures.list_file = str(target.path)
    return Report(findings, figures)


def _documents_of_steps(
    steps: Steps, start: Place, wanted: range, findings: list[Finding]
) -> TraceFigures:
    too_many = bad_argument(
        f"That is more than {MOST_ROWS:,} rows.", "Trace fewer steps at a time."
    )
    if (wanted.stop - wanted.start) * steps.world_size > MOST_ROWS:
        raise too_many
    steps.place_of(wanted[-1], start)
    first, last = (steps.after(start, n).position for n in (wanted.start, wanted.stop))
    if last - first > MOST_ROWS:
        raise too_many
    positions, places = [], []
    for number, rank in product(wanted, range(steps.world_size)):
        own = steps.positions(steps.after(start, number), rank).tolist()
        positions += own
        places += [{"row": row, "step": number, "rank": rank} for row in range(len(own))]
    stretches = steps.stream.stretches(np.array(positions))
    documents = steps.entries(stretches, findings)
    for entry in documents:
        entry |= places[entry["row"]]
    _describe(documents, [stretch for _, stretch in stretches], findings)
    distinct = _distinct(documents)
    findings += _findings(distinct, steps.stream.datasets[0].split.parts[0].dataset)
    return TraceFigures(
        steps=[wanted.start, wanted.stop],
        first_sample=min(positions),
        counted_from=start.position,
        rows=len(positions),
        world_size=steps.world_size,
        seed=steps.stream.seed,
        shuffle=steps.stream.shuffle,
        distinct_documents=len(distinct),
        odd_documents=sum("reason" in entry for entry in distinct),
        documents=documents,
        list_file=None,
    )


def _steps_of(step: object) -> range:
    pattern = r"(\d[\d,]{,24})(?::(\d[\d,]{,24}))?"
    if isinstance(step, str) and (found := re.fullmatch(pattern, step)):
        first, stop = (text and int(text.replace(",", "")) for text in found.groups())
        step = first if stop is None else range(int(first), int(stop))
    if isinstance(step, str | range):
        if isinstance(step, range) and step.step == 1 and 0 <= step.start < step.stop:
            return step
        raise bad_argument(
            Hint("{--step} must be a number, or A:B with A below B; got {!r}.", step)
        )
    first = require_integer("--step", step, 0)
    return range(first, first + 1)


def _saved(state: StrPath | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(state, Mapping):
        return dict(state)
    with system_errors(path := as_path(state)):
        content = head_of(path, _MOST_STATE_BYTES)
    try:
        return msgspec.json.decode(content.decode("utf-8-sig"), type=dict[str, Any])
    except (ValueError, RecursionError):
        hint = "Save what state_dict() gave as UTF-8 with json.dump."
        raise Error("state-mismatch", "This is no JSON object.", Where(str(path)), hint) from None


def _describe(
    entries: list[dict[str, Any]], stretches: list[Stretch], findings: list[Finding]
) -> None:
    """Add to each entry an excerpt of its tokens in the row, and a reason if they are odd."""
    tokenizers = {part: part.decoder(findings) for part in {each.part: None for each in stretches}}
    holders = defaultdict(set)
    for entry, (part, document, start, end, _) in zip(entries, stretches, strict=True):
        if end - start >= _SHORTEST_COPY:
            holders[entry["sha256"]].add((part, document))
    for entry, (part, _, start, end, position) in zip(entries, stretches, strict=True):
        ids = part.ids.read(position, position + end - start, exact=True)
        tokenizer = tokenizers[part]
        if tokenizer and not tokenizer.can_decode(ids):
            tokenizer = None
            if not_decoded() not in findings:
                findings.append(not_decoded())
        text = tokenizer.decode(ids.tolist()) if tokenizer else None
        reason, place = oddity(ids, text) or (None, 0)
        others = len(holders[entry["sha256"]]) - 1
        if reason is None and others > 0:
            reason = f"is the same as {count(others, 'other document')} here"
        if reason:
            entry["reason"] = reason
        entry["excerpt"] = excerpt_of(ids[place:], tokenizer)


def _distinct(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One entry for each document. An entry with a reason is preferred."""
    found: dict[tuple[object, int], dict[str, Any]] = {}
    for entry in entries:
        key = entry.get("dataset"), entry["document"]
        if key not in found or ("reason" in entry and "reason" not in found[key]):
            found[key] = entry
    return list(found.values())


def _findings(entries: list[dict[str, Any]], dataset: str) -> Iterator[Finding]:
    for entry in [entry for entry in entries if "reason" in entry][:_MOST_FINDINGS]:
        message = (
            f"Document {entry['document']} of {entry['split']} {entry['reason']}. It is in step "
            f"{entry['step']:,}, on rank {entry['rank']}, in row {entry['row']}."
        )
        file = entry.get("file") or entry.get("dataset") or dataset
        where = Source.of(entry)._replace(file=file).where
        yield Finding("document-odd", "warning", message, where, actual=entry["excerpt"])
    if unread := [entry for entry in entries if "file" not in entry]:
        message = (
            f"The source of {count(len(unread), 'document')} is not known. Other tools' files do "
            "not record it, and a folder of 0.2.0 needs all its inputs for that."
        )
        yield Finding("source-unknown", "note", message)


def _cells(entry: dict[str, Any]) -> list[str]:
    source = Source.of(entry)
    source = source._replace(file=source.file and source.file.rpartition("/")[2])
    source = source._replace(id=None) if source.line else source
    document = f"{entry['document']}" + (f" of {entry['dataset']}" if "dataset" in entry else "")
    reason = f"({entry['reason']}) " if "reason" in entry else ""
    text = reason + quoted(" ".join(entry["excerpt"].split()), 40)
    return [f"{entry['start']}:{entry['end']}", document, str(source), text]
