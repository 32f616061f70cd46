"""What a quantized model's error means for its task."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NEIGHBOURS = 3
_POSITIONS_AT_ONCE = 64


class LogitFigures:
    """Top-1 agreement and KL divergence.

    A cosine can be 0.9999 while half of the next tokens change.
    """

    main = "top1_agreement"

    def __init__(self) -> None:
        self._agreeing = self._count = 0
        self._divergence = 0.0

    def add(self, expected: NDArray[Any], actual: NDArray[Any], is_distinct: bool) -> None:
        rows = [values.reshape(-1, values.shape[-1]) for values in (expected, actual)]
        for start in range(0, len(rows[0]), _POSITIONS_AT_ONCE):
            ours, theirs = (_log_softmax(side[start : start + _POSITIONS_AT_ONCE]) for side in rows)
            self._agreeing += int((ours.argmax(1) == theirs.argmax(1)).sum())
            self._divergence += float((np.exp(ours) * (ours - theirs)).sum())
            self._count += len(ours)

    def result(self) -> dict[str, float]:
        return {
            self.main: self._agreeing / self._count,
            "kl_divergence": max(0.0, self._divergence / self._count),
            "predictions": self._count,
        }


class EmbeddingFigures:
    """A text's vector is the mean over its tokens."""

    main = "lowest_cosine"

    def __init__(self) -> None:
        self._cosines: list[float] = []
        self._vectors: list[tuple[NDArray[Any], NDArray[Any]]] = []

    def add(self, expected: NDArray[Any], actual: NDArray[Any], is_distinct: bool) -> None:
        """Only distinct texts are ranked: two shapes of one text are always neighbours."""
        ours, theirs = (_unit(values) for values in (expected, actual))
        self._cosines.append(float(ours @ theirs))
        if is_distinct:
            self._vectors.append((ours, theirs))

    def result(self) -> dict[str, float]:
        figures = {self.main: min(self._cosines), "mean_cosine": float(np.mean(self._cosines))}
        if len(self._vectors) > 2 * _NEIGHBOURS:
            ours, theirs = map(_neighbours, zip(*self._vectors, strict=True))
            figures["nearest_neighbour_kept"] = float((ours[:, 0] == theirs[:, 0]).mean())
            figures["top3_neighbours_kept"] = float(
                (ours[..., None] == theirs[:, None]).any(2).mean()
            )
        return figures


def figures_for(name: str, values: NDArray[Any]) -> LogitFigures | EmbeddingFigures | None:
    """The figures that suit this output. There are none for a single score."""
    if values.dtype.kind != "f" or values.ndim < 2 or values.shape[-1] < 2:
        return None
    return LogitFigures() if "logit" in name else EmbeddingFigures()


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
