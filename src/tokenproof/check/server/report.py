"""The figures of `check server`, and how they are shown."""

import msgspec

from tokenproof.base.findings import Finding, is_ok
from tokenproof.base.report.report import Figures
from tokenproof.base.report.summary import Summary, error_chart, pinned, verdict
from tokenproof.base.wording import count, listing, percent
from tokenproof.check.server.probabilities import ReplyFigures


class ServerFigures(Figures, kw_only=True):
    """The figures of a check that was not made are None or empty."""

    server: str
    served_model: str
    model: str
    commit: str | None
    probes: int
    conversations: int
    checked: list[str] = msgspec.field(default_factory=list)
    # For the parts that replay conversations: how many they compared.
    compared: dict[str, int] = msgspec.field(default_factory=dict)
    # What the server told of its prompts: "ids", "text and counts", "text" or "counts".
    prompts_compared: str | None = None
    prompts_differing: int | None = None
    stop_tokens: dict[str, bool | None] = msgspec.field(default_factory=dict)
    ordinary_tokens_tried: int | None = None
    settings: list[str] = msgspec.field(default_factory=list)
    # The settings that were read from the model's file, since the server does not report them.
    settings_from_file: list[str] = msgspec.field(default_factory=list)
    precision: str | None = None
    tolerance: float | None = None
    kl_divergence: float | None = None
    top1_agreement: float | None = None
    positions: int | None = None
    replies: list[ReplyFigures] = msgspec.field(default_factory=list)

    def summary(self, findings: list[Finding]) -> Summary:
        replayed = count(self.probes, "probe")
        if self.conversations:
            replayed += f" and {count(self.conversations, 'conversation')} of yours"
        rows = [
            ("server", f"{self.server}, with {self.served_model}"),
            ("original", pinned(self.model, self.commit)),
            ("replayed", replayed),
        ]
        if "prompt" in self.checked:
            total = self.compared["prompt"]
            same = total - (self.prompts_differing or 0)
            outcome = f"{same} of {total} are the same, by their {self.prompts_compared}"
            if same < total and is_ok(findings):
                outcome += "; the others are no fault, as a warning says"
            rows.append(("prompts", outcome))
        if "stop" in self.checked:
            known = [token for token, outcome in self.stop_tokens.items() if outcome is not None]
            ordinary = count(self.ordinary_tokens_tried or 0, "ordinary token")
            rows.append(("stops", f"tried {listing([*known, ordinary], 9)}"))
        if "settings" in self.checked:
            told = [name for name in self.settings if name not in self.settings_from_file]
            rows.append(("settings", f"of the running server: {listing(told, 12)}"))
        if self.settings_from_file:
            rows.append(("", f"only of its file: {listing(self.settings_from_file, 12)}"))
        if "replies" in self.checked:
            answered = count(self.compared["replies"], "conversation")
            rows.append(("replies", f"followed with the original, in {answered}"))
        if "probabilities" not in self.checked:
            return Summary(verdict(findings), rows)
        agreement = percent(self.top1_agreement or 0)
        divergence = f"KL divergence {self.kl_divergence:.2g} at {self.positions} positions"
        rows.append(("probabilities", f"{divergence}; the likeliest token agrees at {agreement}"))
        limit = (
            f"a divergence below {self.tolerance:g}, which rounding to {self.precision} may cause"
        )
        rows.append(("cannot detect", limit))
        errors = {each.name: each.kl_divergence for each in self.replies}
        chart = error_chart("KL divergence by conversation", errors, self.tolerance)
        pairs = zip(chart.bars, self.replies, strict=True)
        bars = [bar._replace(is_bad=own.kl_divergence > own.limit) for bar, own in pairs]
        return Summary(verdict(findings), rows, charts=[chart._replace(bars=bars)])
