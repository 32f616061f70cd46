"""`patch stats`, `patch calibrate` and `patch view`, on stored entropies."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, pairwise
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arguments import bad_argument, idle_flag, require_integer
from tokenproof.base.arrays import offsets_from
from tokenproof.base.files import StrPath
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.base.report.report import Figures, Report
from tokenproof.base.report.summary import Bars, PatchedText, Summary, amount
from tokenproof.base.storage.paths import as_path
from tokenproof.base.wording import clip, count
from tokenproof.jobs.workers.pool import worker_count
from tokenproof.prepare.entropy.patching import RELEASED_THRESHOLD, PatchRule
from tokenproof.prepare.entropy.shard_files import (
    ScoredRows,
    find_shards,
    no_shards,
    read_shard,
    require_marker,
)
from tokenproof.prepare.entropy.tokens import tokens_of

_MOST_TOKENS_SHOWN = 20_000
_CLOSE_ENOUGH = 0.02
_TOKENS_AT_ONCE, _MOST_THREADS = 1 << 20, 4


class _Length(msgspec.Struct):
    length: int
    patches: int


class PatchFigures(Figures, kw_only=True):
    mode: str
    threshold: float | None
    documents: int
    tokens: int
    patches: int
    mean_patch_size: float
    histogram: list[_Length]

    def summary(self, findings: list[Finding]) -> Summary:
        bands: Counter[str] = Counter()
        for each in self.histogram:
            power = 1 << (each.length - 1).bit_length()
            bands[str(each.length) if power <= 8 else f"<= {power:,}"] += each.patches
        rule = f"{self.mode} mode" if self.threshold is None else f"threshold {self.threshold:.8g}"
        rows = [("data", amount(self.tokens, self.documents)), ("patches", f"{self.patches:,}")]
        headline = f"Mean patch size {self.mean_patch_size:.3f} at {rule}."
        return Summary(headline, rows, bars=Bars("Patches by their tokens", bands))


class _ViewFigures(Figures, kw_only=True):
    document: int
    sample_id: str
    threshold: float | None
    tokens: int
    patches: int
    mean_patch_size: float
    text: str
    entropies: list[float]
    patch_lengths: list[int]

    def summary(self, findings: list[Finding]) -> Summary:
        headline = (
            f"Document {self.document} ({clip(self.sample_id)}): {self.tokens:,} tokens in "
            f"{self.patches:,} patches, {self.mean_patch_size:.2f} on average."
        )
        rows = []
        if len(self.entropies) < self.tokens:
            rows.append(("shown", f"the first {count(len(self.entropies), 'token')}"))
        patched = PatchedText(self.text, self.entropies, self.patch_lengths)
        return Summary(headline, rows, entropies=patched)


@hints_name_keywords
def patch_stats(
    path: StrPath,
    *,
    mode: str = "entropy",
    threshold: float = RELEASED_THRESHOLD,
    threshold_add: float | None = None,
    monotonicity: bool = False,
    max_patch_length: int | None = None,
    patch_size: float = 4.5,
) -> Report:
    """The mean patch size, and how many patches have each length, over a shard or a folder."""
    rule = _rule(mode, threshold, threshold_add, monotonicity, max_patch_length, patch_size)
    counts: Counter[int] = Counter()
    documents = 0
    batches = _batches(path)
    with ThreadPoolExecutor(workers := min(worker_count(None), _MOST_THREADS)) as threads:
        while some := list(islice(batches, 2 * workers)):
            counts = sum(threads.map(partial(_length_counts, rule), some), counts)
            documents += sum(map(len, some))
    tokens = sum(length * number for length, number in counts.items())
    figures = PatchFigures(
        mode=mode,
        threshold=threshold if mode == "entropy" else None,
        documents=documents,
        tokens=tokens,
        patches=counts.total(),
        mean_patch_size=tokens / counts.total(),
        histogram=[_Length(length, counts[length]) for length in sorted(counts)],
    )
    return Report(_idle_flags(rule), figures)


@hints_name_keywords
def patch_calibrate(path: StrPath, *, size: float = 4.5) -> Report:
    """The threshold of the plain entropy rule whose mean patch size is nearest to `size`."""
    if not (isinstance(size, int | float) and 1 <= size < np.inf):
        raise bad_argument(Hint("{--size} must be 1 or more; got {!r}.", size))
    counts, tokens, fixed = np.zeros(1 << 16, np.int64), 0, 0
    for rows in _sound_rows(path):
        # A row's first and last tokens end a patch under any threshold.
        inner = np.delete(rows.entropies, np.append(rows.offsets[:-1], rows.offsets[1:] - 1))
        counts += np.bincount(inner.astype(np.float16).view(np.uint16), minlength=len(counts))
        tokens, fixed = tokens + len(rows.entropies), fixed + 2 * len(rows)
    bits = np.flatnonzero(counts)
    values = bits.astype(np.uint16).view(np.float16).astype(np.float64)
    falling = np.argsort(-values)
    means = tokens / (fixed + offsets_from(counts[bits][falling]))
    if not means[-1] <= size <= means[0]:
        cause = f"No threshold gives {size}; the mean can be {means[-1]:.3g} to {means[0]:.3g}."
        raise bad_argument(cause, "Choose a size in that range.")
    # Halfway between two stored values, so that rounding the threshold changes nothing.
    edges = np.concatenate(
        [[values.max(initial=0) + 1], values[falling], [values.min(initial=0) - 1]]
    )
    best = int(np.abs(means - size).argmin())
    report = patch_stats(path, threshold=float(edges[best : best + 2].mean()))
    assert isinstance(report.figures, PatchFigures)
    if abs(report.figures.mean_patch_size - size) > _CLOSE_ENOUGH * size:
        message = f"Many entropies are equal, so no threshold comes nearer to a mean of {size}."
        report.findings.append(Finding("size-missed", "warning", message))
    return report


@hints_name_keywords
def patch_view(
    path: StrPath,
    *,
    document: int = 0,
    mode: str = "entropy",
    threshold: float = RELEASED_THRESHOLD,
    threshold_add: float | None = None,
    monotonicity: bool = False,
    max_patch_length: int | None = None,
    patch_size: float = 4.5,
) -> Report:
    """One document's text, entropies and patch lengths. Rows count on through all shards."""
    rule = _rule(mode, threshold, threshold_add, monotonicity, max_patch_length, patch_size)
    row = document = require_integer("--document", document, 0)
    for rows in _sound_rows(path):
        if row < len(rows):
            sample_id, text, entropies = rows.row(row)
            lengths, firsts = rule.lengths(_tokens(rule, rows), rows.entropies, rows.offsets)
            own = lengths[firsts[row] : firsts[row + 1]]
            figures = _ViewFigures(
                document=document,
                sample_id=sample_id,
                threshold=threshold if mode == "entropy" else None,
                tokens=len(entropies),
                patches=len(own),
                mean_patch_size=len(entropies) / len(own),
                text=text.encode()[: _MOST_TOKENS_SHOWN - 2].decode(errors="ignore"),
                entropies=entropies[:_MOST_TOKENS_SHOWN].tolist(),
                patch_lengths=own[:_MOST_TOKENS_SHOWN].tolist(),
            )
            return Report(_idle_flags(rule), figures)
        row -= len(rows)
    raise bad_argument(f"There is no document {document}: there are {document - row:,}, from 0.")


def _rule(mode: str, *settings: object) -> PatchRule:
    if mode == "bpe":
        raise bad_argument(
            "Shards hold no BPE delimiters.", "Use tokenproof.compat.blt with bpe_delim."
        )
    return PatchRule(mode, *settings)  # type: ignore[arg-type]


def _idle_flags(rule: PatchRule) -> list[Finding]:
    used = {
        "entropy": ["threshold", "monotonicity" if rule.monotonicity else "threshold_add"],
        "static": ["patch_size"],
    }.get(rule.mode, [])
    return [
        idle_flag(f"--{name.replace('_', '-')}", f"this rule of mode {rule.mode} does not use it")
        for name in ("threshold", "threshold_add", "monotonicity", "patch_size")
        if name not in used and getattr(rule, name) != getattr(PatchRule(), name)
    ]


def _tokens(rule: PatchRule, rows: ScoredRows) -> NDArray[Any]:
    return tokens_of(rows.texts() if rule.mode == "space" else [])[0]


def _length_counts(rule: PatchRule, rows: ScoredRows) -> Counter[int]:
    """Count the patches of each length. A few rows at a time stay in the processor's cache."""
    rows.require_sound()
    tokens, counts = _tokens(rule, rows), Counter[int]()
    firsts = np.searchsorted(rows.offsets, np.arange(0, rows.offsets[-1], _TOKENS_AT_ONCE))
    for first, stop in pairwise(np.unique([*firsts, len(rows)]).tolist()):
        offsets = rows.offsets[first : stop + 1]
        own = slice(offsets[0], offsets[-1])
        tally = np.bincount(rule.lengths(tokens[own], rows.entropies[own], offsets - offsets[0])[0])
        lengths = np.flatnonzero(tally)
        counts.update(dict(zip(lengths.tolist(), tally[lengths].tolist(), strict=True)))
    return counts


def _sound_rows(name: StrPath) -> Iterator[ScoredRows]:
    for rows in _batches(name):
        rows.require_sound()
        yield rows


def _batches(name: StrPath) -> Iterator[ScoredRows]:
    if not (shards := find_shards(path := as_path(name))):
        raise no_shards(path)
    is_empty = True
    for shard in shards:
        require_marker(shard)
        for rows in read_shard(shard):
            is_empty = False
            yield rows
    if is_empty:
        raise Error("no-records", "The shards hold no rows.", Where(str(path)))
