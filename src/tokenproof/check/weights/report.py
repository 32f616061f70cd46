"""The figures of `check weights`, and how they are shown."""

import msgspec

from tokenproof.base.findings import Finding
from tokenproof.base.report.report import Figures
from tokenproof.base.report.summary import Cell, Heatmap, Summary, verdict
from tokenproof.base.wording import count, listing, percent
from tokenproof.check.weights.compare import KeptShare
from tokenproof.check.weights.update import place_of

_KEY = (
    "A number is the share of the update that was kept: green is all, red is not, and grey is "
    "hidden by noise. A percentage is the error: blue is within what the format explains."
)


class TensorFigures(msgspec.Struct, kw_only=True):
    name: str
    format: str
    # Relative L2 errors. None stands for no number.
    error: float | None
    limit: float | None
    differs: bool
    share: KeptShare | None

    def cell(self) -> Cell:
        if self.error is None or self.limit is None:
            return Cell("NaN", self.name, "fault", 1)
        error = f"{100 * self.error:.2g}%"
        about = f"{self.name} in {self.format}: off by {error}, of {100 * self.limit:.2g}% allowed"
        if self.differs:
            return Cell(error, about, "fault", 1)
        if self.share is None:
            return Cell(error, about, "note", self.error / self.limit)
        share = self.share
        about += f"; the share is {share.kept:z.2f}, give or take {share.noise:z.2f}"
        if not share.is_near(1):
            return Cell(f"{share.kept:z.2f}", about, "fault", min(1, abs(1 - share.kept)))
        return Cell(f"{share.kept:z.2f}", about, "quiet" if share.is_hidden else "ok", 0.5)


class WeightFigures(Figures, kw_only=True):
    result: str
    original: str
    base: str | None
    # How many of the compared tensors have each format.
    formats: dict[str, int] = msgspec.field(default_factory=dict)
    settings: list[str] = msgspec.field(default_factory=list)
    # The share of the update that the result holds, and how far noise alone can move it.
    update_kept: float | None = None
    update_noise: float | None = None
    # Relative to the tensors that it changes.
    update_size: float | None = None
    layers: dict[str, KeptShare] = msgspec.field(default_factory=dict)
    tensors: list[TensorFigures] = msgspec.field(default_factory=list)

    def summary(self, findings: list[Finding]) -> Summary:
        rows = [("result", self.result), ("original", self.original)]
        if self.base:
            rows.append(("base", self.base))
        formats = listing(f"{number:,} in {name}" for name, number in self.formats.items())
        settings = count(len(self.settings), "setting")
        rows.append(("compared", f"{count(len(self.tensors), 'tensor')} and {settings}"))
        if self.tensors:
            largest = max(tensor.error or 0 for tensor in self.tensors)
            rows.append(("formats", f"{formats}; the largest error is {100 * largest:.2g}%"))
        if self.update_kept is not None:
            changed = count(sum(tensor.share is not None for tensor in self.tensors), "tensor")
            by_layer = [share.kept for share in self.layers.values()]
            kept = f"{self.update_kept:z.2f} of it, give or take {self.update_noise:z.2f}"
            rows.append(("update", f"changes {changed} by {percent(self.update_size or 0)}"))
            rows.append(("kept", f"{kept}; by layer {min(by_layer):z.2f} to {max(by_layer):z.2f}"))
        elif not self.base and any(tensor.error for tensor in self.tensors):
            rows.append(("cannot detect", "a lost update below that error; name its base for that"))
        return Summary(verdict(findings), rows, heatmaps=self._heatmaps())

    def _heatmaps(self) -> list[Heatmap]:
        stacks: dict[str, dict[str, dict[str, Cell]]] = {}
        for tensor in self.tensors:
            stack, layer, kind = place_of(tensor.name)
            stacks.setdefault(stack, {}).setdefault(layer, {})[kind] = tensor.cell()
        return [
            Heatmap(stack or "Outside the layers", layers, _KEY if number == 0 else None)
            for number, (stack, layers) in enumerate(sorted(stacks.items(), reverse=True))
        ]
