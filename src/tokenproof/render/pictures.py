"""The numbers behind a page's pictures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from tokenproof.core.report import SEVERITIES, Finding
from tokenproof.render.summary import Bars, is_tokenized

# Errors are drawn on a scale of powers of ten, from float32's noise up.
_LEAST_POWER, _MOST_POWER = -8, 1
_MOST_CHIPS = 200


class Bar(NamedTuple):
    label: str
    value: str
    share: float
    is_bad: bool = False


class Chart(NamedTuple):
    title: str
    bars: list[Bar]
    # Where a line is drawn across the bars, and what it is called.
    mark: tuple[float, str] | None = None


class Chip(NamedTuple):
    text: str
    number: int | None
    differs: bool


class Grid(NamedTuple):
    """A row is a tokenizer's name, its verdict, and for each code a severity, "waived" or None."""

    codes: list[str]
    rows: list[tuple[str, str, list[str | None]]]


def count_chart(bars: Bars) -> Chart:
    most = max(bars.counts.values())
    return Chart(bars.title, [Bar(name, f"{n:,}", n / most) for name, n in bars.counts.items()])


def error_charts(engines: Sequence[Mapping[str, Any]]) -> Iterator[Chart]:
    for engine in engines:
        layers = {layer["module"]: layer["error"] for layer in engine["layers"]}
        limit = engine["tolerance"]
        mark = None if limit is None else (_on_scale(limit), f"the limit, {limit:g}")
        own = ", each on the graph's own input" if engine["precision"] == "quantized" else ""
        for what, errors in ((f"layer{own}", layers), ("input", engine["cases"])):
            bars = [
                Bar(name, "no number", 1, True)
                if error is None
                else Bar(
                    name, f"{error:.2g}", _on_scale(error), limit is not None and error > limit
                )
                for name, error in errors.items()
            ]
            if bars:
                yield Chart(f"Error of {engine['name']} by {what} (log scale)", bars, mark)


def catalogue_grid(models: Sequence[Mapping[str, Any]]) -> Grid:
    """Its columns are the codes that are more than a note for some tokenizer."""
    kinds = {"waived": "waived"} | {f"{severity}s": severity for severity in SEVERITIES}
    columns = (code for key in ("faults", "warnings", "waived") for m in models for code in m[key])
    codes = list(dict.fromkeys(columns))

    def cell(model: Mapping[str, Any], code: str) -> str | None:
        return next((kind for key, kind in kinds.items() if code in model[key]), None)

    return Grid(
        codes, [(m["name"], m["verdict"], [cell(m, code) for code in codes]) for m in models]
    )


def side_by_side(finding: Finding) -> tuple[list[Chip], list[Chip]] | None:
    """Both sides' tokens or values, with those that the other side lacks marked."""
    expected, actual = _items(finding.expected), _items(finding.actual)
    if expected is None or actual is None:
        return None
    blocks = SequenceMatcher(None, expected, actual, autojunk=False).get_matching_blocks()
    kept = [{block[side] + n for block in blocks for n in range(block.size)} for side in (0, 1)]
    ours, theirs = (
        [Chip(*item, place not in same) for place, item in enumerate(items)]
        for items, same in zip((expected, actual), kept, strict=True)
    )
    return ours, theirs


def _items(value: object) -> list[tuple[str, int | None]] | None:
    if is_tokenized(value):
        return list(zip(map(str, value["tokens"]), value["ids"], strict=True))
    if isinstance(value, list) and len(value) <= _MOST_CHIPS:
        return [(f"{item:.6g}" if isinstance(item, float) else str(item), None) for item in value]
    return None


def _on_scale(error: float) -> float:
    power = math.log10(error) if error > 0 else _LEAST_POWER
    return min(1, max(0, (power - _LEAST_POWER) / (_MOST_POWER - _LEAST_POWER)))
