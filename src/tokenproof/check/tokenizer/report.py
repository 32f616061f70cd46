"""The figures of `check tokenizer`, and how they are shown."""

from collections import Counter
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from tokenproof.base.findings import Finding, is_ok
from tokenproof.base.hints import Hint
from tokenproof.base.report.report import Figures
from tokenproof.base.report.summary import Grid, Summary, Table, pinned, verdict
from tokenproof.base.wording import count, listing
from tokenproof.check.tokenizer.survey import batches
from tokenproof.tokenizer.tokenizer import Tokenizer

NOT_LOADED = "not loaded"


class Density(msgspec.Struct):
    tokens: int
    words: int
    bytes: int
    tokens_per_word: float | None
    tokens_per_byte: float | None

    @classmethod
    def of(cls, tokenizer: Tokenizer, documents: list[str]) -> "Density":
        """Nothing is added around a document, and a word is whatever stands between spaces."""
        tokens = 0
        for batch in batches(list(enumerate(documents))):
            tokens += sum(map(len, tokenizer.encode_all([text for _, text in batch])))
        words = sum(len(text.split()) for text in documents)
        size = sum(len(text.encode()) for text in documents)
        return cls(
            tokens, words, size, tokens / words if words else None, tokens / size if size else None
        )

    def cells(self) -> list[str]:
        ratios = (self.tokens_per_word, self.tokens_per_byte)
        return [f"{self.tokens:,}", *(f"{ratio or 0:.3f}" for ratio in ratios)]


class Examined(Figures, kw_only=True):
    """One tokenizer. If it could not be loaded, only its name and its verdict are known."""

    name: str
    commit: str | None = None
    verdict: str = NOT_LOADED
    vocabulary_size: int | UnsetType = UNSET
    engine: str | UnsetType | None = UNSET
    loaders: list[str] | UnsetType = UNSET
    against: str | UnsetType | None = UNSET
    against_commit: str | UnsetType | None = UNSET
    probes: int | UnsetType = UNSET
    affected: list[dict[str, Any]] | UnsetType = UNSET
    density: Density | UnsetType | None = UNSET
    against_density: Density | UnsetType | None = UNSET
    # Under --verbose: the `id`, `token` and `text` of each token of one sentence.
    tokens: list[dict[str, Any]] | UnsetType = UNSET
    # The codes of its findings.
    faults: list[str] = msgspec.field(default_factory=list)
    warnings: list[str] = msgspec.field(default_factory=list)
    notes: list[str] = msgspec.field(default_factory=list)
    waived: list[str] = msgspec.field(default_factory=list)

    def state_of(self, code: str) -> str | None:
        states = {
            "waived": self.waived,
            "fault": self.faults,
            "warning": self.warnings,
            "note": self.notes,
        }
        return next((state for state, codes in states.items() if code in codes), None)


class CatalogueFigures(Figures, kw_only=True):
    reference: str
    documents: int
    ignored: list[str]
    models: list[Examined]

    def summary(self, findings: list[Finding]) -> Summary:
        verdicts = Counter(model.verdict for model in self.models)
        outcome = ", ".join(f"{number:,} {verdict}" for verdict, number in verdicts.items())
        word = "OK" if is_ok(findings) else "FAILED"
        headline = f"{word}: of {count(len(self.models), 'tokenizer')}, {outcome}."
        lines = []
        for model in self.models:
            faults = ", ".join([*model.faults, *(f"{code} (waived)" for code in model.waived)])
            lines.append((model.name, (model.commit or "")[:12], model.verdict, faults))
        rows, tables = _about_text(self.documents, self.ignored, self.models)
        tables.append(Table("Tokenizers", ("tokenizer", "commit", "verdict", "faults"), lines))
        return Summary(headline, rows, tables=tables, shows_notes=False, grid=self._grid())

    def _grid(self) -> Grid:
        """Its columns are the codes that are more than a note for some tokenizer."""
        codes = [code for model in self.models for code in model.faults]
        codes += [code for model in self.models for code in model.warnings]
        codes += [code for model in self.models for code in model.waived]
        codes = list(dict.fromkeys(codes))
        return Grid(codes, [(m.name, m.verdict, list(map(m.state_of, codes))) for m in self.models])


class LoneFigures(Examined, kw_only=True):
    """When one tokenizer is checked, its figures also stand at the top."""

    reference: str
    documents: int
    ignored: list[str]
    models: list[Examined]

    def summary(self, findings: list[Finding]) -> Summary:
        sides = [*(self.loaders or []), pinned(self.against or None, self.against_commit or None)]
        tried = f"{count(self.probes or 0, 'probe')} in {self.engine}" if self.engine else "no text"
        rows = [
            ("tokenizer", f"{pinned(self.name, self.commit)}, {self.vocabulary_size:,} tokens"),
            ("tried", tried),
            ("compared with", listing(filter(None, sides)) or "nothing"),
        ]
        more, tables = _about_text(self.documents, self.ignored, self.models)
        if is_ok(findings) and not self.against:
            alone = Hint(
                "A wrong split, normalizer or end token shows only {--against} a reference."
            )
            more.append(("not shown", alone))
        return Summary(verdict(findings), rows + more, tables=tables)


def _about_text(
    documents: int, ignored: list[str], models: list[Examined]
) -> tuple[list[tuple[str, str]], list[Table]]:
    rows = [("your text", count(documents, "document"))] if documents else []
    if ignored:
        rows.append(("ignored", listing(ignored)))
    tables = []
    measured = {model.name: model.density for model in models}
    for model in models:
        if model.tokens is not UNSET:
            spelt = [(str(t["id"]), repr(t["token"]), repr(t["text"])) for t in model.tokens]
            tables.append(Table(f"{model.name}, token by token", ("id", "token", "decoded"), spelt))
        if model.against and model.against_density:
            measured.setdefault(model.against, model.against_density)
    if lines := [[name, *each.cells()] for name, each in measured.items() if each]:
        header = ("tokenizer", "tokens", "per word", "per byte")
        tables.append(Table("Tokens for your text", header, lines))
    return rows, tables
