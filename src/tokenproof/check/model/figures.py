"""What a quantized model's error means for its task, and how much of it passes by default.

The limits lie between sound int8 models and planted faults. docs/benchmarks.md has the figures.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import relative_error

_NEIGHBOURS = 3
_POSITIONS_AT_ONCE = 64
# The least agreement, on a scale where guessing is 0 and full agreement 1.
_LEAST_AGREEMENT = 0.4
_MOST_DIVERGENCE, _HARMLESS_DIVERGENCE = 1.0, 0.02
_LEAST_COSINE = _LEAST_CORRELATION = 0.7
_LEAST_NEIGHBOURS_KEPT = 0.4
_MOST_MEDIAN_ERROR = 0.7
_FEWEST_TO_CORRELATE = 8


class Limit(NamedTuple):
    figure: str
    least: float = -math.inf
    most: float = math.inf


class LogitFigures:
    """Top-1 agreement and KL divergence.

    A cosine can be 0.9999 while half of the next tokens change.
    """

    main = "top1_agreement"

    def __init__(self) -> None:
        self._agreeing = self._count = 0
        self._divergence = self._lucky_guesses = self._entropy = 0.0
        self._totals_by_width: dict[int, NDArray[np.float64]] = {}

    def add(self, expected: NDArray[Any], actual: NDArray[Any], is_distinct: bool) -> None:
        rows = [values.reshape(-1, values.shape[-1]) for values in (expected, actual)]
        for start in range(0, len(rows[0]), _POSITIONS_AT_ONCE):
            ours, theirs = (_log_softmax(side[start : start + _POSITIONS_AT_ONCE]) for side in rows)
            self._agreeing += int((ours.argmax(1) == theirs.argmax(1)).sum())
            probabilities, width = np.exp(ours), ours.shape[1]
            self._divergence += float((probabilities * (ours - theirs)).sum())
            self._entropy -= float((probabilities * ours).sum())
            totals = self._totals_by_width.setdefault(width, np.zeros(width))
            totals += probabilities.sum(0)
            self._count += len(ours)
            self._lucky_guesses += len(ours) / width

    def limits(self) -> list[Limit]:
        chance = self._lucky_guesses / self._count
        floor = round(chance + (1 - chance) * _LEAST_AGREEMENT, 2)
        # If one class is by far the most common, a model that always names it agrees by chance.
        most = np.clip(self._blind_divergence() / 2, _HARMLESS_DIVERGENCE, _MOST_DIVERGENCE)
        return [Limit(self.main, least=floor), Limit("kl_divergence", most=round(float(most), 3))]

    def _blind_divergence(self) -> float:
        """The divergence of the best model that ignores its input."""
        cross_entropy = 0.0
        for totals in self._totals_by_width.values():
            seen = totals[totals > 0]
            cross_entropy -= float(seen @ np.log(seen / seen.sum()))
        return (cross_entropy - self._entropy) / self._count

    def result(self) -> dict[str, float]:
        return {
            self.main: self._agreeing / self._count,
            "kl_divergence": max(0.0, self._divergence / self._count),
            "predictions": self._count,
        }


class EmbeddingFigures:
    """A text's vector is the mean over its tokens.

    Some models' vectors all point much the same way, so a high cosine alone proves little.
    """

    main = "lowest_cosine"

    def __init__(self) -> None:
        self._cosines: list[float] = []
        self._errors: list[float] = []
        self._vectors: list[tuple[NDArray[Any], NDArray[Any]]] = []

    def add(self, expected: NDArray[Any], actual: NDArray[Any], is_distinct: bool) -> None:
        """Only distinct texts are ranked: two shapes of one text are always neighbours."""
        ours, theirs = (_unit(values) for values in (expected, actual))
        self._cosines.append(float(ours @ theirs) if ours.any() else float(not theirs.any()))
        self._errors.append(relative_error(expected, actual))
        if is_distinct:
            self._vectors.append((ours, theirs))

    def limits(self) -> list[Limit]:
        return [
            Limit(self.main, least=_LEAST_COSINE),
            Limit("top3_neighbours_kept", least=_LEAST_NEIGHBOURS_KEPT),
            Limit("median_error", most=_MOST_MEDIAN_ERROR),
        ]

    def result(self) -> dict[str, float]:
        figures = {self.main: min(self._cosines), "mean_cosine": float(np.mean(self._cosines))}
        figures["median_error"] = float(np.median(self._errors))
        if len(self._vectors) > 2 * _NEIGHBOURS:
            ours, theirs = map(_neighbours, zip(*self._vectors, strict=True))
            figures["nearest_neighbour_kept"] = float((ours[:, 0] == theirs[:, 0]).mean())
            figures["top3_neighbours_kept"] = float(
                (ours[..., None] == theirs[:, None]).any(2).mean()
            )
        return figures


class ScoreFigures:
    """For a single number, such as a reranker's."""

    main = "correlation"

    def __init__(self) -> None:
        self._pairs: list[NDArray[np.float64]] = []

    def add(self, expected: NDArray[Any], actual: NDArray[Any], is_distinct: bool) -> None:
        self._pairs.append(np.array([np.ravel(expected), np.ravel(actual)], np.float64))

    def limits(self) -> list[Limit]:
        return [
            Limit(self.main, least=_LEAST_CORRELATION),
            Limit("overall_error", most=_MOST_MEDIAN_ERROR),
        ]

    def result(self) -> dict[str, float]:
        ours, theirs = np.concatenate(self._pairs, axis=1)
        figures = {"overall_error": relative_error(ours, theirs)}
        if len(ours) >= _FEWEST_TO_CORRELATE and ours.std():
            centred = (_unit((side - side.mean())[None]) for side in (ours, theirs))
            figures[self.main] = float(np.dot(*centred))
        return figures


class ChoiceFigures:
    """For whole numbers, such as a predicted class."""

    main = "agreement"

    def __init__(self) -> None:
        self._shares: list[float] = []

    def add(self, expected: NDArray[Any], actual: NDArray[Any], is_distinct: bool) -> None:
        self._shares.append(float(np.mean(expected == actual)))

    def limits(self) -> list[Limit]:
        # The number of classes is not known, so this is the floor for two.
        return [Limit(self.main, least=(1 + _LEAST_AGREEMENT) / 2)]

    def result(self) -> dict[str, float]:
        return {self.main: float(np.mean(self._shares))}


Figures: TypeAlias = LogitFigures | EmbeddingFigures | ScoreFigures | ChoiceFigures


def figures_for(name: str, values: NDArray[Any]) -> Figures:
    if values.dtype.kind != "f":
        return ChoiceFigures()
    if values.ndim < 2 or values.shape[-1] < 2:
        return ScoreFigures()
    return LogitFigures() if "logit" in name else EmbeddingFigures()


def missed(figures: Figures, limits: list[Limit]) -> tuple[Limit, float] | None:
    """The first limit that is not kept, and the figure's value."""
    result = figures.result()
    for limit in limits:
        if limit.figure in result and not limit.least <= result[limit.figure] <= limit.most:
            return limit, result[limit.figure]
    return None


def _log_softmax(logits: NDArray[Any]) -> NDArray[np.float32]:
    shifted = np.maximum(logits.astype(np.float32), -1e30)
    shifted -= shifted.max(1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(1, keepdims=True))
    return shifted


def _unit(values: NDArray[Any]) -> NDArray[np.float64]:
    vector: NDArray[np.float64] = values.reshape(-1, values.shape[-1]).mean(0, dtype=np.float64)
    return vector / (float(np.linalg.norm(vector)) or 1)


def _neighbours(vectors: Iterable[NDArray[Any]]) -> NDArray[np.intp]:
    stacked = np.stack(list(vectors))
    nearness = stacked @ stacked.T
    np.fill_diagonal(nearness, -np.inf)
    return np.argsort(-nearness, axis=1)[:, :_NEIGHBOURS]
