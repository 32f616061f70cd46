"""All checks on one tokenizer."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from tokenproof.checks.pretrained import quiet_transformers
from tokenproof.checks.tokenizer import model_fit, structure, texts
from tokenproof.checks.tokenizer.agreement import Agreement
from tokenproof.checks.tokenizer.chat import Chat, doubled_start
from tokenproof.checks.tokenizer.decoding import LoaderDecoding, Streaming, token_by_token
from tokenproof.checks.tokenizer.opening import name_of, open_tokenizer
from tokenproof.checks.tokenizer.round_trip import RoundTrip
from tokenproof.checks.tokenizer.subject import Subject, describe
from tokenproof.checks.tokenizer.survey import Survey, TextCheck
from tokenproof.core.report import SEVERITIES, Error, Finding, Report
from tokenproof.encoders.implementations import FromFile, FromSentencePiece, Implementation


@dataclass(frozen=True)
class Examination:
    against: object
    documents: list[str]
    trust_remote_code: bool
    verbose: bool

    def __call__(self, given: object) -> Report:
        """Raises if the tokenizer or the reference cannot be loaded."""
        with _without_cycle_collection(), ExitStack() as stack:
            with suppress(Error):  # Its absence is reported where it matters.
                stack.enter_context(quiet_transformers("tokenizer", "AutoTokenizer"))
            return self._examine(given)

    def _examine(self, given: object) -> Report:
        name = name_of(given)
        opened = open_tokenizer(given, self.trust_remote_code)
        subject, loaders, findings = describe(name, opened, self.trust_remote_code)
        stats: dict[str, Any] = {
            "name": name,
            "commit": opened.home.commit,
            "vocabulary_size": len(subject.tokenizer.vocabulary),
            "loaders": loaders,
            "against": None,
            "against_commit": None,
            "probes": 0,
            "affected": [],
        }
        if empty := structure.empty_vocabulary(subject):
            return Report([empty, *findings], stats)
        reference = None
        if self.against is not None:
            other = open_tokenizer(self.against, self.trust_remote_code)
            reference = other.tokenizer
            stats |= {"against": reference.name, "against_commit": other.home.commit}
            findings += _align(subject, reference)
        round_trip = RoundTrip(subject)
        agreements = _agreements(subject, reference)
        findings += [finding for agreement in agreements for finding in agreement.wrapping()]
        findings += _on_settings(subject, round_trip)
        survey, stats["probes"] = self._survey(
            subject, reference, [round_trip, *agreements], round_trip.probes()
        )
        ranked = [(finding, None) for finding in findings] + list(survey.findings())
        ranked.sort(key=lambda pair: (SEVERITIES.index(pair[0].severity), -(pair[1] or 0)))
        stats["affected"] = [
            {
                "code": finding.code,
                "stage": finding.where and finding.where.field,
                "documents": documents,
                "share": documents / len(self.documents),
            }
            for finding, documents in ranked
            if documents
        ]
        if self.verbose:
            stats["tokens"] = token_by_token(subject)
        return Report([finding for finding, _ in ranked], stats)

    def _survey(
        self,
        subject: Subject,
        reference: Implementation | None,
        on_ids: list[TextCheck[Any]],
        probes: list[str],
    ) -> tuple[Survey, int]:
        sides = [side for side in (subject.tokenizer, reference, *subject.loaders) if side]
        on_decoding: list[TextCheck[Any]] = [Streaming(subject)]
        on_decoding += [LoaderDecoding(subject, loader) for loader in subject.loaders]
        fixed = texts.fixed_probes(sides) + probes
        drawn = texts.vocabulary_probes(sides)
        drawn += texts.contest_probes(reference, subject.tokenizer) if reference else []
        survey = Survey()
        survey.probe(on_ids + on_decoding, fixed)
        survey.probe(on_ids, drawn)
        survey.read(on_ids + on_decoding, self.documents)
        return survey, len(fixed) + len(drawn)


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Vocabularies are many small objects, and with torch imported each collection is slow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _agreements(subject: Subject, reference: Implementation | None) -> list[Agreement]:
    tokenizer = subject.tokenizer
    pairs = [(tokenizer, loader) for loader in subject.loaders if loader is not tokenizer]
    return [Agreement(subject, *pair) for pair in pairs] + (
        [Agreement(subject, reference, tokenizer)] if reference else []
    )


def _align(subject: Subject, reference: Implementation) -> Iterator[Finding]:
    for side, other in ((reference, subject.tokenizer), (subject.tokenizer, reference)):
        if not isinstance(side, FromSentencePiece) or isinstance(other, FromSentencePiece):
            continue
        message = "SentencePiece reads special-token text as plain text, so that was not compared."
        yield subject.finding("special-text-not-compared", "note", "added_tokens", message)
        if shift := side.follow_fairseq_numbering(other):
            message = f"SentencePiece's ids were moved up by {shift} first, as fairseq's models do."
            yield subject.finding("ids-shifted", "note", "model", message)


def _on_settings(subject: Subject, round_trip: RoundTrip) -> Iterator[Finding]:
    if isinstance(tokenizer := subject.tokenizer, FromFile):
        yield from structure.stored_settings(subject, tokenizer)
        yield from structure.shared_ids(subject, tokenizer)
        yield from structure.unbuilt_tokens(subject, tokenizer)
    yield from model_fit.embedding_rows(subject)
    yield from model_fit.special_roles(subject)
    yield from model_fit.length_limit(subject)
    chat = Chat(subject, round_trip) if subject.templates else None
    closer = chat.closer() if chat else None
    yield from chat.findings() if chat else ()
    yield from doubled_start(subject, chat.sample() if chat else None)
    yield from model_fit.stop_ids(subject, closer)
    yield from model_fit.pad_is_end(subject, closer)
