"""All checks on one tokenizer."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from tokenproof.base.findings import SEVERITIES, Error, Finding
from tokenproof.base.report.report import Report
from tokenproof.check.tokenizer import model_fit, structure, texts
from tokenproof.check.tokenizer.agreement import Agreement
from tokenproof.check.tokenizer.chat import Chat, doubled_start
from tokenproof.check.tokenizer.decoding import LoaderDecoding, Streaming, token_by_token
from tokenproof.check.tokenizer.gguf import GgufChecks
from tokenproof.check.tokenizer.report import Density, Examined
from tokenproof.check.tokenizer.round_trip import RoundTrip
from tokenproof.check.tokenizer.subject import Subject, declared, describe
from tokenproof.check.tokenizer.survey import Survey, TextCheck
from tokenproof.tokenizer.json_tokenizer import NAME, JsonTokenizer
from tokenproof.tokenizer.llama_cpp import Failed, FromGguf
from tokenproof.tokenizer.makers import FromMaker, FromSentencePiece
from tokenproof.tokenizer.opening import name_of, open_tokenizer
from tokenproof.tokenizer.pretrained import quiet_transformers
from tokenproof.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Examination:
    against: object
    documents: list[str]
    trust_remote_code: bool
    verbose: bool

    def __call__(self, given: object) -> Report:
        """Raises if the tokenizer or the reference cannot be loaded."""
        with _without_cycle_collection(), ExitStack() as stack:
            with suppress(Error):  # A missing library is reported by the check that needs it.
                stack.enter_context(quiet_transformers("tokenizer", "AutoTokenizer"))
            return self._examine(given)

    def _examine(self, given: object) -> Report:
        name = name_of(given)
        opened = open_tokenizer(given, self.trust_remote_code)
        subject, loaders, findings = describe(name, opened, self.trust_remote_code)
        figures = Examined(
            name=name,
            commit=opened.home.commit,
            vocabulary_size=len(subject.tokenizer.vocabulary),
            engine=_engine_of(subject.tokenizer),
            loaders=loaders,
            against=None,
            against_commit=None,
            probes=0,
            affected=[],
            density=None,
            against_density=None,
        )
        if empty := structure.empty_vocabulary(subject):
            return Report([empty, *findings], figures)
        other = reference = None
        if self.against is not None:
            other = open_tokenizer(self.against, self.trust_remote_code)
            reference = other.tokenizer
            figures.against, figures.against_commit = reference.name, other.home.commit
            findings += _align(subject, reference)
        on_text: list[tuple[Finding, int]] = []
        if isinstance(gguf := subject.tokenizer, FromGguf):
            checks = GgufChecks(
                subject, gguf, declared(other.tokenizer.name, other) if other else None
            )
            findings += checks.on_header()
            try:
                if gguf.program:
                    findings += checks.on_chat()
                    on_text = self._on_text(subject, reference, None, figures)
            except Failed as failed:
                findings.append(checks.failure(failed))
        else:
            round_trip = RoundTrip(subject)
            findings += _on_settings(subject, round_trip)
            on_text = self._on_text(subject, reference, round_trip, figures)
        ranked = [(finding, 0) for finding in findings] + on_text
        ranked.sort(key=lambda pair: (SEVERITIES.index(pair[0].severity), -pair[1]))
        figures.affected = [
            {
                "code": finding.code,
                "stage": finding.where and finding.where.field,
                "documents": documents,
                "share": documents / len(self.documents),
            }
            for finding, documents in ranked
            if documents
        ]
        return Report([finding for finding, _ in ranked], figures)

    def _on_text(
        self,
        subject: Subject,
        reference: Tokenizer | None,
        round_trip: RoundTrip | None,
        figures: Examined,
    ) -> list[tuple[Finding, int]]:
        """The findings, each with the documents that it affects. Figures go into `figures`.

        Without `round_trip`, nothing is decoded.
        """
        tokenizer = subject.tokenizer
        sides = [side for side in (tokenizer, reference, *subject.loaders) if side]
        agreements = _agreements(subject, reference)
        wrapping = [(finding, 0) for each in agreements for finding in each.wrapping()]
        on_ids: list[TextCheck[Any]] = [round_trip, *agreements] if round_trip else [*agreements]
        on_decoding: list[TextCheck[Any]] = [Streaming(subject)] if round_trip else []
        on_decoding += [LoaderDecoding(subject, loader) for loader in subject.loaders]
        fixed = texts.fixed_probes(sides) + (round_trip.probes() if round_trip else [])
        drawn = texts.vocabulary_probes(sides)
        drawn += texts.contest_probes(reference, tokenizer) if reference else []
        survey = Survey(any(side.is_slow_to_start for side in sides))
        # Run the texts even without a reference, since llama.cpp may crash on one.
        tokenizer.encode_all(fixed)
        survey.probe(on_ids + on_decoding, fixed)
        survey.probe(on_ids, drawn)
        survey.read(on_ids + on_decoding, self.documents)
        figures.probes = len(fixed) + len(drawn)
        if self.documents:
            figures.density = Density.of(tokenizer, self.documents)
            figures.against_density = Density.of(reference, self.documents) if reference else None
        if self.verbose:
            figures.tokens = token_by_token(subject)
        return wrapping + list(survey.findings())


def _engine_of(tokenizer: Tokenizer) -> str | None:
    if isinstance(tokenizer, FromGguf):
        return "llama.cpp" if tokenizer.program else None
    return tokenizer.package if isinstance(tokenizer, FromMaker) else NAME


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


def _agreements(subject: Subject, reference: Tokenizer | None) -> list[Agreement]:
    tokenizer = subject.tokenizer
    pairs = [(tokenizer, loader) for loader in subject.loaders if loader is not tokenizer]
    return [Agreement(subject, *pair) for pair in pairs] + (
        [Agreement(subject, reference, tokenizer)] if reference else []
    )


def _align(subject: Subject, reference: Tokenizer) -> Iterator[Finding]:
    for side, other in ((reference, subject.tokenizer), (subject.tokenizer, reference)):
        if not isinstance(side, FromSentencePiece) or isinstance(other, FromSentencePiece):
            continue
        message = "SentencePiece reads special-token text as plain text, so that was not compared."
        yield subject.finding("special-text-not-compared", "note", "added_tokens", message)
        if shift := side.follow_fairseq_numbering(other):
            message = f"SentencePiece's ids were moved up by {shift} first, as fairseq's models do."
            yield subject.finding("ids-shifted", "note", "model", message)


def _on_settings(subject: Subject, round_trip: RoundTrip) -> Iterator[Finding]:
    if isinstance(tokenizer := subject.tokenizer, JsonTokenizer):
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
