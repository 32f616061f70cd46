"""The recipe for BERT samples: one task and one output for each input file, as in MLPerf."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.report.summary import amount, pinned
from tokenproof.inputs.ambiguities import doubt
from tokenproof.inputs.chunks import ParsedChunk
from tokenproof.inputs.corpus import Corpus
from tokenproof.inputs.input import Input
from tokenproof.inputs.options import ReadOptions
from tokenproof.inputs.reader import Reader
from tokenproof.jobs.figures import OutputFigures
from tokenproof.jobs.manifest import Manifest
from tokenproof.jobs.recipe import Assembled, Method, Output, Recipe
from tokenproof.jobs.results import Result
from tokenproof.jobs.tasks import Plan, one_task_per_segment
from tokenproof.jobs.workspace import Staging
from tokenproof.prepare.bert.settings import RECIPE, SUFFIXES, BertSettings
from tokenproof.prepare.bert.text import WholeFileReader, whole_file
from tokenproof.prepare.bert.vocabulary import BertVocabulary

_MOSTLY, _FEWEST_SENTENCES = 0.9, 100


class BertFigures(OutputFigures, kw_only=True):
    tokenizer: str
    format: str
    samples: int
    tokens: int
    max_seq_length: int
    max_predictions_per_seq: int

    def own_rows(self) -> list[tuple[str, str]]:
        shape = f"length {self.max_seq_length}, up to {self.max_predictions_per_seq} predictions"
        rows = [
            ("text", amount(self.tokens, self.documents)),
            ("samples", f"{self.samples:,}, {shape}"),
            ("vocabulary", pinned(self.tokenizer, self.commit)),
        ]
        if not self.up_to_date:
            rate = self.samples / self.seconds
            rows.append(("speed", f"{self.seconds:.1f} s, {rate:,.0f} samples/s"))
        return rows


class BertRecipe(Recipe):
    name = RECIPE
    figures_type = BertFigures
    settings: BertSettings

    def __init__(
        self, settings: BertSettings, vocabulary: BertVocabulary, inputs: list[Input]
    ) -> None:
        self.settings, self.tokenizer, self._ids = settings, vocabulary.artifact, vocabulary.ids
        self._input_names: dict[str, str] = {}
        for each in inputs:
            if (name := _output_name(each.base_name, settings)) in self._input_names:
                cause = f"This input and {self._input_names[name]} would both be written to {name}."
                hint = "Rename one, or prepare them apart."
                raise Error("name-clash", cause, Where(each.name), hint)
            self._input_names[name] = each.name

    def owns(self, name: str) -> bool:
        return name in self._input_names

    def reader(self) -> Reader:
        return WholeFileReader(ReadOptions(on_error=self.settings.on_error))

    def plan(self, corpus: Corpus) -> Plan:
        return one_task_per_segment(whole_file(each, n) for n, each in enumerate(corpus.inputs))

    def most_workers(self, corpus: Corpus) -> int:
        return len(corpus.inputs)

    def methods(self) -> list[Method]:
        return [_Sampling(self._ids, self.settings)]

    def assemble(self, results: Iterator[Result], out: Staging) -> Assembled:
        files = [result.counts for result in results]
        return Assembled({"vocabulary_size": len(self._ids), "files": files})

    def describe(self, manifest: Manifest) -> dict[str, Any]:
        files = manifest.contents["files"]
        return {
            **{key: sum(file[key] for file in files) for key in ("samples", "documents", "tokens")},
            "format": self.settings.format,
            "max_seq_length": self.settings.max_seq_length,
            "max_predictions_per_seq": self.settings.max_predictions_per_seq,
        }


@dataclass(frozen=True)
class _Sampling:
    ids: dict[str, int]
    settings: BertSettings
    name = "kernels"

    def __call__(self, chunks: Iterator[ParsedChunk[Any]], out: Staging, number: int) -> Output:
        [(input_name, text)] = (chunk := next(chunks)).records
        from tokenproof.prepare.bert.samples import Run  # It imports Numba, which is slow.

        run, name = Run(text, self.ids, self.settings), _output_name(input_name, self.settings)
        out.write_with(name, run.write)
        faults = _pair_faults(run.documents, run.sentences, run.lone_sentences)
        chunk.tallies[0][1].findings += faults
        counts = {"samples": len(run.order), "documents": run.documents, "tokens": run.tokens}
        return Output({"name": name, **counts})


def _pair_faults(documents: int, sentences: int, lone_sentences: int) -> list[Finding]:
    """The next-sentence task needs documents of several sentences, and more than one document."""
    if documents == 1:
        cause = "There is no blank line, so each random sentence comes from the same document."
    elif lone_sentences >= _MOSTLY * documents:
        cause = (
            "Nearly every document is a single line, so hardly any pair is a true next sentence."
        )
    else:
        return []
    hint = "Put each sentence on a line of its own, and a blank line between documents."
    found = doubt("pairs-useless", cause, hint)
    return [found] if documents == 1 or sentences >= _FEWEST_SENTENCES else []


def _output_name(input_name: str, settings: BertSettings) -> str:
    return input_name.lstrip(".").replace("\\", "_") + SUFFIXES[settings.format]
