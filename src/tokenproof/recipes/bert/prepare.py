"""`prepare_bert`: one independent run for each input file, as MLPerf does it."""

import os
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tokenproof.core.arguments import bad_argument, require_choice
from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Error, Report, Where
from tokenproof.recipes.bert.settings import PRESETS, RECIPE, SUFFIXES, BertSettings
from tokenproof.recipes.bert.text import read_lines
from tokenproof.recipes.bert.vocabulary import find_vocabulary
from tokenproof.records.corpus import Corpus
from tokenproof.records.discovery import Discovery
from tokenproof.records.options import ReadOptions, no_cut
from tokenproof.records.sources import Inputs, Source, file_source
from tokenproof.shards.direct import Converted, FileByFile
from tokenproof.shards.executor import Executor
from tokenproof.shards.job import Job, output_folder
from tokenproof.shards.manifest import REJECTED
from tokenproof.storage.paths import AnyPath, as_path


def prepare_bert(
    inputs: Inputs,
    output: StrPath,
    vocab: StrPath,
    *,
    preset: str | None = None,
    format: str = "tfrecord",
    variable_length: bool = False,
    max_seq_length: int | None = None,
    max_predictions_per_seq: int | None = None,
    random_seed: int = 12345,
    dupe_factor: int = 10,
    masked_lm_prob: float = 0.15,
    short_seq_prob: float = 0.1,
    do_lower_case: bool = True,
    do_whole_word_mask: bool = False,
    preserve_unused_tokens: bool = False,
    eval_pick: int | None = None,
    on_error: str = "fail",
    workers: int | None = None,
    executor: str = "local",
    shard: str | tuple[int, int] | None = None,
    overwrite: bool = False,
    progress: OnProgress | None = None,
) -> Report:
    """Write BERT pre-training samples for each input file, and a manifest, in the folder `output`.

    Inputs are plain text with a sentence on each line and a blank line between documents. `vocab`
    is a hub name, a `vocab.txt`, or its folder. The two lengths default to 128 and 20, or to the
    preset's. Raises `tokenproof.Error` if the job cannot be done.
    """
    started = time.perf_counter()
    running = Executor(executor, workers, shard)
    if preset is not None:
        require_choice("--preset", preset, list(PRESETS))
    lengths = {"max_seq_length": max_seq_length, "max_predictions_per_seq": max_predictions_per_seq}
    given = {name: value for name, value in lengths.items() if value is not None}
    settings = BertSettings(
        **PRESETS.get(preset or "", {}) | given,
        random_seed=random_seed,
        dupe_factor=dupe_factor,
        masked_lm_prob=masked_lm_prob,
        short_seq_prob=short_seq_prob,
        do_lower_case=bool(do_lower_case),
        do_whole_word_mask=bool(do_whole_word_mask),
        preserve_unused_tokens=bool(preserve_unused_tokens),
        eval_pick=eval_pick,
        format=format,
        variable_length=bool(variable_length),
        on_error=on_error,
    )
    vocabulary = find_vocabulary(vocab)
    place = as_path(output)
    written = set() if on_error == "fail" else {REJECTED}
    folder = output_folder(place, written.__contains__, running.share)
    discovery = Discovery(place, folder.is_output)
    discovery.add(inputs, "train")
    with running, system_errors(place), ExitStack() as stack:
        sources = [_on_disk(source, running, stack) for source in discovery.sources]
        written.update(names := _output_names(sources, SUFFIXES[format]))
        stack.enter_context(folder)
        options = ReadOptions(on_error=on_error)
        corpus = stack.enter_context(Corpus(sources, options, no_cut, hash_with=running.hash_files))
        recorded = msgspec.to_builtins(settings)
        job = Job(
            RECIPE, recorded, vocabulary.artifact, corpus, folder, running, overwrite, progress
        )

        def make() -> dict[str, object]:
            facts = job.run(FileByFile(corpus, _Converter(vocabulary.ids, settings), names))
            files = [{"name": name, **own} for name, own in zip(names, facts, strict=True)]
            return {"vocabulary_size": len(vocabulary.ids), "files": files}

        if (record := job.complete(make)) is None:
            return job.share_report()
    figures = ("samples", "documents", "tokens")
    stats = {
        **job.stats(record),
        **{name: sum(file[name] for file in record.contents["files"]) for name in figures},
        "format": format,
        "max_seq_length": settings.max_seq_length,
        "max_predictions_per_seq": settings.max_predictions_per_seq,
        "seconds": time.perf_counter() - started,
    }
    return Report(discovery.findings() + job.findings, stats)


@dataclass(frozen=True)
class _Converter:
    ids: dict[str, int]
    settings: BertSettings

    def __call__(self, source: AnyPath, target: Path) -> Converted:
        text, tally = read_lines(source, self.settings.on_error)
        if tally.rejections and self.settings.on_error == "fail":
            return Converted(tally, None, {})
        from tokenproof.recipes.bert.samples import Run  # Numba, which only workers need.

        run = Run(text, self.ids, self.settings)
        sha256 = run.write(target)
        figures = {"samples": len(run.order), "documents": run.documents, "tokens": run.tokens}
        return Converted(tally, sha256, dict(figures))


def _on_disk(source: Source, executor: Executor, stack: ExitStack) -> Source:
    """A run needs all of its text, so a pipe is first copied to a temporary file."""
    if source.records is not None:
        raise bad_argument(
            "prepare bert needs text files, and was given none.", "Pass their paths."
        )
    if source.size is not None:
        return source
    if executor.is_spread:
        raise bad_argument("Other machines cannot read a pipe.", "Save it as a file first.")
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "stdin")
    with (
        source.path.open("rb") if source.path else sys.stdin.buffer as pipe,
        path.open("wb") as copy,
    ):
        shutil.copyfileobj(pipe, copy)
    return file_source(path, source.split)


def _output_names(sources: list[Source], suffix: str) -> list[str]:
    owners: dict[str, Source] = {}
    for source in sources:
        name = os.path.basename(source.name).lstrip(".").replace("\\", "_") + suffix
        if name in owners:
            cause = f"This input and {owners[name].name} would both be written to {name}."
            raise Error(
                "name-clash", cause, Where(source.name), "Rename one, or prepare them apart."
            )
        owners[name] = source
    return list(owners)
