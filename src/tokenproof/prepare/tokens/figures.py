"""The figures and the summary of `prepare tokens`."""

from msgspec import UNSET, UnsetType

from tokenproof.base.report.summary import pinned
from tokenproof.base.wording import count, percent, size
from tokenproof.jobs.figures import OutputFigures, by_split
from tokenproof.tokenizer.gigatoken_engine import Gigatoken


class TokenFigures(OutputFigures, kw_only=True):
    tokenizer: str
    layout: str
    dtype: str
    vocabulary_size: int
    end_id: int | None
    before_text: list[str]
    after_text: list[str]
    splits: dict[str, dict[str, int]]
    tokens: int
    text_bytes: int
    bytes_per_token: float | None
    engine: str
    prove: str
    reference: str | None
    # These are not in the manifest, so they are unset if the output was up to date.
    referred_documents: int | UnsetType = UNSET
    compared_bytes: int | UnsetType = UNSET
    compared_share: float | UnsetType = UNSET
    text_bytes_per_second: float | UnsetType = UNSET

    def __post_init__(self) -> None:
        if not self.up_to_date:
            self.text_bytes_per_second = self.text_bytes / self.seconds

    def own_rows(self) -> list[tuple[str, str]]:
        density = f", {self.bytes_per_token:.2f} bytes per token" if self.tokens else ""
        end = "no delimiter" if self.end_id is None else f"the delimiter is id {self.end_id}"
        rows = [
            ("documents", by_split(self.splits, "documents")),
            ("tokens", by_split(self.splits, "tokens") + density),
            ("tokenizer", f"{pinned(self.tokenizer, self.commit)}, stored as {self.dtype}"),
            ("document", f"{' '.join([*self.before_text, 'TEXT', *self.after_text])}; {end}"),
        ]
        if self.text_bytes_per_second is not UNSET:
            speed = f"{size(self.text_bytes)} of text in {self.seconds:.1f} s"
            rows.append(("speed", f"{speed}, {size(self.text_bytes_per_second)}/s"))
            rows += [("engine", self.engine), ("proof", self._proof())]
        return rows

    def _proof(self) -> str:
        """One sentence on how the ids were checked against the reference."""
        reference = self.reference
        if self.engine == reference:
            return f"The reference, {reference}, gave every id itself."
        if self.engine == Gigatoken.library:
            text = (
                f"The engine got only characters that it splits and normalizes as {reference} does"
            )
        else:
            text = f"The engine applies the merges of {reference}, and never cuts across one"
        if self.referred_documents:
            text += f"; {count(self.referred_documents, 'document')} went to the reference instead"
        return f"{text}, and {percent(self.compared_share or 0)} was compared id by id."
