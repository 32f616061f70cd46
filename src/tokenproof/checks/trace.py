"""`trace`: the documents of a training step, where they came from, and which stand out."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from tokenproof.checks.oddities import oddity
from tokenproof.core.arguments import bad_argument, idle_flag, require_integer
from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.keywords import hints_name_keywords
from tokenproof.core.report import Error, Finding, Report, Where
from tokenproof.core.source import Source
from tokenproof.core.wording import clip, count
from tokenproof.datasets.document_lists import ListFile
from tokenproof.datasets.documents import Documents
from tokenproof.datasets.reading import Reading, reading_of
from tokenproof.loading.opening import Paths, checked_shuffle, open_mixture
from tokenproof.loading.order import Shuffle
from tokenproof.loading.samples import Stretch
from tokenproof.loading.steps import Place, Steps
from tokenproof.storage.paths import as_path, head_of

MOST_ROWS = 100_000
_MOST_FINDINGS, _MOST_STATE_BYTES = 20, 1 << 20
_EXCERPT_CHARACTERS = 160
# Shorter documents are equal by chance.
_SHORTEST_COPY = 32


@hints_name_keywords
def trace(
    path: Paths,
    step: int | str | range,
    seq_len: int,
    batch_size: int,
    *,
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
) -> Report:
    """The documents that all ranks got at a step of `load`, given the same arguments.

    `step` counts from 0, or from `state` if one is given; "A:B" and `range(A, B)` are without B.
    `stats["documents"]` has the entries of a document list, which `list` names a file for.
    """
    wanted, report, target = _steps_of(step), Report(), list and ListFile(list, state)
    sizes = {"--seq-len": seq_len, "--batch-size": batch_size, "--world-size": world_size}
    seq_len, batch_size, world_size = (require_integer(*pair, 1) for pair in sizes.items())
    if (wanted.stop - wanted.start) * batch_size * world_size > MOST_ROWS:
        raise bad_argument(f"That is more than {MOST_ROWS:,} rows.", "Trace fewer steps at a time.")
    sources, slots = open_mixture(_weighted(path, weights), split, seq_len, dtype, eot)
    order = require_integer("--seed", seed or 0, 0), checked_shuffle(shuffle is None or shuffle)
    epochs = None if epochs is None else require_integer("--epochs", epochs, 1)
    steps = Steps(
        sources, slots, *order, split or "train", epochs, seq_len, batch_size, 0, world_size, False
    )
    start = Place(0, 0)
    if state is not None:
        steps, start = steps.resumed(_saved(state))
        given = {"--seed": (seed, steps.seed), "--shuffle": (shuffle, steps.shuffle)}
        idle = (flag for flag, (own, saved) in given.items() if own not in (None, saved))
        report.findings += [idle_flag(flag, "the state brings its own") for flag in idle]
    steps.place_of(wanted[-1], start)
    first, last = (steps.after(start, n).position for n in (wanted.start, wanted.stop))
    stretches = steps.stretches(np.arange(first, last))
    documents = steps.entries(stretches)
    places = [
        {"row": row, "step": number, "rank": rank}
        for number in wanted
        for rank in range(world_size)
        for row in range(len(steps.positions(steps.after(start, number), rank)))
    ]
    for entry in documents:
        entry |= places[entry["row"]]
    _describe(documents, [stretch for _, stretch in stretches], tokenizer, report)
    distinct = _distinct(documents)
    report.findings += _findings(distinct, [part for each in sources for part in each.parts])
    report.stats = {
        "steps": [wanted.start, wanted.stop],
        "first_sample": first,
        "counted_from": start.position,
        "rows": last - first,
        "world_size": world_size,
        "seed": steps.seed,
        "shuffle": steps.shuffle,
        "distinct_documents": len(distinct),
        "odd_documents": sum("reason" in entry for entry in distinct),
        "documents": documents,
        "list": str(target.path) if target else None,
    }
    if target:
        target.write(distinct)
    return report


def _steps_of(step: object) -> range:
    if isinstance(step, str) and (
        found := re.fullmatch(r"(\d[\d,]{,24})(?::(\d[\d,]{,24}))?", step)
    ):
        first, stop = (text and int(text.replace(",", "")) for text in found.groups())
        step = first if stop is None else range(int(first), int(stop))
    if isinstance(step, str | range):
        if isinstance(step, range) and step.step == 1 and 0 <= step.start < step.stop:
            return step
        raise bad_argument(f"--step must be a number, or A:B with A below B; got {step!r}.")
    return range(first := require_integer("--step", step, 0), first + 1)


def _weighted(path: Any, weights: Sequence[float] | None) -> Paths:
    if weights is None:
        return path  # type: ignore[no-any-return]
    if not isinstance(path, list | tuple) or len(path) != len(weights):
        raise bad_argument("--weights needs one number for each path.")
    return list(zip(path, weights, strict=True))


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
    entries: list[dict[str, Any]],
    stretches: list[Stretch],
    tokenizer: StrPath | None,
    report: Report,
) -> None:
    """Gives each entry an excerpt of what the row holds, and a reason if that is odd."""
    folder = next(filter(None, (stretch.part.folder for stretch in stretches)), None)
    reading = reading_of(folder, tokenizer, report) if folder else Reading.of(tokenizer, "none")
    holders = defaultdict(set)
    for entry, (part, document, start, end, _) in zip(entries, stretches, strict=True):
        if end - start >= _SHORTEST_COPY:
            holders[entry["sha256"]].add((part, document))
    is_decoded = True
    for entry, (part, _, start, end, position) in zip(entries, stretches, strict=True):
        ids = part.tokens.read(position, position + end - start, exact=True)
        reason, place = oddity(ids, text := reading.text(ids)) or (None, 0)
        if reason is None and (others := len(holders[entry["sha256"]]) - 1) > 0:
            reason = f"is the same as {count(others, 'other document')} here"
        shown = reading.text(ids[place:]) if place else text
        is_decoded &= shown is not None
        shown = " ".join(map(str, ids[place : place + 40].tolist())) if shown is None else shown
        entry |= {"reason": reason} if reason else {}
        entry["excerpt"] = clip(shown.strip("\ufffd") or shown, _EXCERPT_CHARACTERS)
    if not is_decoded and all(finding.code != "not-decoded" for finding in report.findings):
        hint = "Pass --tokenizer with the one that made them."
        report.findings.append(
            Finding("not-decoded", "note", "The ids were not decoded.", hint=hint)
        )


def _distinct(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One entry for each document: an odd one, if it has any."""
    found: dict[tuple[object, int], dict[str, Any]] = {}
    for entry in entries:
        key = entry.get("dataset"), entry["document"]
        if key not in found or ("reason" in entry and "reason" not in found[key]):
            found[key] = entry
    return list(found.values())


def _findings(entries: list[dict[str, Any]], parts: list[Documents]) -> Iterator[Finding]:
    for entry in [entry for entry in entries if "reason" in entry][:_MOST_FINDINGS]:
        message = (
            f"Document {entry['document']} {entry['reason']}. It is in step {entry['step']:,}, "
            f"on rank {entry['rank']}, in row {entry['row']}."
        )
        file = entry.get("file") or entry.get("dataset") or parts[0].name
        where = Source.of(entry)._replace(file=file).where
        yield Finding("document-odd", "warning", message, where, actual=entry["excerpt"])
    if unread := [entry for entry in entries if "file" not in entry]:
        message = (
            f"The source of {count(len(unread), 'document')} is not known. Other tools' files do "
            "not record it, and a folder of 0.2.0 needs all its inputs for that."
        )
        yield Finding("source-unknown", "note", message)
