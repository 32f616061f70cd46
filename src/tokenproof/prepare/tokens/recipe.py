"""The recipe for token files: the fast engine first, and the reference if its proof fails."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenproof.base.files import Bytes
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.dataset.sources import sources_name
from tokenproof.inputs.batch import Fragment
from tokenproof.inputs.chunks import FileSegment, ParsedChunk
from tokenproof.inputs.corpus import Corpus
from tokenproof.inputs.ledger import without_skipped_documents
from tokenproof.inputs.reader import Reader
from tokenproof.jobs.manifest import Artifact, Manifest
from tokenproof.jobs.recipe import Assembled, Method, Output, Recipe
from tokenproof.jobs.results import Counts, Result
from tokenproof.jobs.tasks import Plan, one_task_per_segment
from tokenproof.jobs.workspace import Staging
from tokenproof.prepare.tokens.contents import Contents, SplitCounts
from tokenproof.prepare.tokens.document_format import DocumentFormat
from tokenproof.prepare.tokens.encode import ChunkEncoder
from tokenproof.prepare.tokens.figures import TokenFigures
from tokenproof.prepare.tokens.framing import framing_findings
from tokenproof.prepare.tokens.settings import RECIPE, TokenSettings
from tokenproof.prepare.tokens.writing import HeldOutFlags, Totals, write_chunks
from tokenproof.tokenizer.choice import fast_engine_for
from tokenproof.tokenizer.tokenizer_file import FILENAME as TOKENIZER


class TokenRecipe(Recipe):
    """A task encodes one chunk, and `assemble` writes them all into one dataset.

    With --part-size, a task encodes that much input and writes the files of one part itself.
    """

    name = RECIPE
    figures_type = TokenFigures
    settings: TokenSettings

    def __init__(
        self,
        document_format: DocumentFormat,
        splits: tuple[str, ...],
        prove: str,
        refuses_markers: bool,
    ) -> None:
        self.settings, file = document_format.settings, document_format.file
        self.tokenizer = Artifact(file.name, file.commit, file.sha256) if file else None
        self._format, self._splits, self._prove = document_format, splits, prove
        self._refuses_markers = refuses_markers
        self._reference = document_format.reference_name
        # A tokenizer that was passed as an object has no file, so `verify` needs a copy.
        self._copy = file.source if file and file.is_object else None
        in_parts = self.settings.part_size is not None
        self._names = [document_format.layout.names_of(split, in_parts) for split in splits]
        self._names += [re.escape(sources_name(split)) for split in splits]
        if self._copy:
            self._names.append(re.escape(TOKENIZER))

    def owns(self, name: str) -> bool:
        return any(re.fullmatch(pattern, name) for pattern in self._names)

    def reader(self) -> Reader:
        return Reader(self.settings, self._format.find_cut)

    def plan(self, corpus: Corpus) -> Plan:
        if (part_size := self.settings.part_size) is None:
            return super().plan(corpus)
        # These boundaries decide the output's files, so they must never change.
        parts: list[FileSegment] = []
        room = 0
        for segment in corpus.file_segments("--part-size", part_size):
            if not parts or segment.size // 2 > room or segment.split != parts[-1].split:
                parts.append(FileSegment([]))
                room = part_size
            parts[-1].spans.extend(segment.spans)
            room -= segment.size
        return one_task_per_segment(parts)

    def methods(self) -> list[Method]:
        plain = _Encoding(self._reference, ChunkEncoder(self._format, None))
        file = self._format.file
        if file is None or self._prove == "all" or not (load_engine := fast_engine_for(file)):
            return [plain]
        fast = ChunkEncoder(self._format, load_engine)
        return [_Encoding(f"fast engine, proven by {self._reference}", fast), plain]

    def assemble(self, results: Iterator[Result], out: Staging) -> Assembled:
        results = self._with_sources_written(results, out)
        if self.settings.part_size is None:
            chunks = ((each.fragment, each.counts, each.data) for each in results)
            totals = write_chunks(chunks, self._format, out.file, self._splits)
        else:
            totals = Totals()
            for result in results:
                totals.add(result.counts)
            if "val" in self._splits and not totals.documents.get("val"):
                write_chunks([], self._format, out.file, ["val"], part=0)
        if self._refuses_markers:
            totals.markers.require_few(sum(totals.documents.values()))
        if self._copy:
            out.file(TOKENIZER).write(self._copy.encode())
        share = totals.compared_bytes / totals.text_bytes if totals.text_bytes else 1.0
        stats = {
            "referred_documents": totals.referred,
            "compared_bytes": totals.compared_bytes,
            "compared_share": share,
        }
        return Assembled(msgspec.to_builtins(self._contents(totals)), self._findings(totals), stats)

    def describe(self, manifest: Manifest) -> dict[str, Any]:
        contents = msgspec.convert(manifest.contents, Contents)
        tokens = sum(split.tokens for split in contents.splits.values())
        return manifest.contents | {
            "layout": self.settings.layout,
            "before_text": [self._format.token(n) or str(n) for n in self._format.frame()[0]],
            "after_text": [self._format.token(n) or str(n) for n in self._format.frame()[1]],
            "tokens": tokens,
            "bytes_per_token": contents.text_bytes / tokens if tokens else None,
        }

    def is_satisfied_by(self, manifest: Manifest) -> bool:
        return self._prove == "sample" or manifest.contents.get("prove") == "all"

    def _with_sources_written(self, results: Iterator[Result], out: Staging) -> Iterator[Result]:
        files, flags = {name: out.file(sources_name(name)) for name in self._splits}, HeldOutFlags()
        for result in results:
            sources = flags.sources(result, result.data[-1])
            for split, file in files.items():
                file.write(sources[split].astype("<i8").tobytes())
            yield result

    def _contents(self, totals: Totals) -> Contents:
        if not totals.documents.get("train"):
            hint = Hint("Pass a smaller {--val}, or more documents.")
            raise Error("no-documents", "Every document was held out for validation.", hint=hint)
        return Contents(
            dtype=self._format.dtype.name,  # type: ignore[arg-type]
            vocabulary_size=self._format.vocabulary.size,
            end_id=self._format.vocabulary.end_id,
            text_bytes=totals.text_bytes,
            splits={
                split: SplitCounts(totals.documents.get(split, 0), totals.tokens.get(split, 0))
                for split in self._splits
            },
            engine=" and ".join(totals.engines),
            prove="all" if totals.engines == [self._reference] else self._prove,
            reference=self._reference,
        )

    def _findings(self, totals: Totals) -> list[Finding]:
        file, found = self._format.file, []
        if "val" in self._splits and not totals.documents.get("val"):
            hint = Hint(
                "Pass a larger {--val}, or cut plain text into more documents with {--documents} "
                "or {--separator}."
            )
            message = "No document was held out, so the validation files are empty."
            found.append(Finding("val-empty", "warning", message, hint=hint))
        if file and file.switched_off:
            message = f"The tokenizer's stored {' and '.join(file.switched_off)} was not applied."
            found.append(Finding("stored-setting-ignored", "note", message, Where(file.name)))
        found += framing_findings(self._format)
        return found + totals.losses.findings(file)


@dataclass(frozen=True)
class _Encoding:
    name: str
    encode: ChunkEncoder

    def __call__(self, chunks: Iterator[ParsedChunk[Any]], out: Staging, number: int) -> Output:
        document_format = self.encode.document_format
        if document_format.settings.part_size is None:
            return self.encode(next(chunks))
        flags, held_out = HeldOutFlags(), bytearray()

        def encoded() -> Iterator[tuple[Fragment, Counts, Sequence[Bytes]]]:
            for chunk in without_skipped_documents(chunks, document_format.settings.on_error):
                counts, data = self.encode(chunk)
                held_out.extend(flags.of_ending(chunk.fragment, data[-1]).tobytes())
                yield chunk.fragment, counts, data

        totals = write_chunks(encoded(), document_format, out.file, part=number)
        return Output(msgspec.to_builtins(totals), [held_out])
