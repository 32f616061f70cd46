"""`prepare_entropy`: documents to the shards that BLT's training reads."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, pairwise

import msgspec
import numpy as np

from tokenproof.core.arguments import require_choice
from tokenproof.core.files import Bytes, Stage, StrPath, system_errors
from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Error, Report
from tokenproof.recipes.entropy.checkpoint import Checkpoint, find_checkpoint
from tokenproof.recipes.entropy.model import EntropyModel, device_for, load_model, torch
from tokenproof.recipes.entropy.scoring import score
from tokenproof.recipes.entropy.settings import RECIPE, EntropySettings
from tokenproof.recipes.entropy.shard_files import (
    ShardWriter,
    chunk_names,
    first_not_finite,
    shard_prefix,
)
from tokenproof.recipes.entropy.tokens import tokens_of
from tokenproof.records.corpus import Corpus
from tokenproof.records.discovery import Discovery
from tokenproof.records.options import no_cut
from tokenproof.records.parts import Part
from tokenproof.records.sources import Inputs
from tokenproof.shards.executor import Executor
from tokenproof.shards.job import Job, output_folder
from tokenproof.shards.manifest import REJECTED
from tokenproof.shards.pieces import InPieces
from tokenproof.shards.scan import Handled
from tokenproof.shards.way import Content, Facts
from tokenproof.storage.paths import AnyPath, as_path

# A CPU scores a few hundred bytes a second, so its pieces are small: 8 kB is about half a minute.
_BLOCK_SCALE = {"cpu": 0.004, "cuda": 1.0}


def prepare_entropy(
    inputs: Inputs,
    output: StrPath,
    model: StrPath,
    *,
    model_name: str = "transformer_100m",
    precision: str | None = None,
    device: str | None = None,
    carry_context: bool = False,
    text_field: str | None = None,
    documents: str = "file",
    separator: str | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    limit: int | None = None,
    on_error: str = "fail",
    workers: int | None = None,
    executor: str = "local",
    shard: str | tuple[int, int] | None = None,
    overwrite: bool = False,
    progress: OnProgress | None = None,
) -> Report:
    """Score every byte with an entropy model, and make `output` a BLT `preprocess_dir`.

    `model` is a checkpoint's folder, its file of weights, or a hub name. The device defaults to
    CUDA if there is one, and the precision to bf16 there and fp32 on a CPU. Raises
    `tokenproof.Error` if the job cannot be done; calling it again goes on where it broke.
    """
    started = time.perf_counter()
    require_choice("--device", device or "cpu", ("cpu", "cuda"))
    with Executor(executor, workers, shard) as running:
        device = device_for(running, device)
        settings = EntropySettings(
            model_name=model_name,
            precision=precision or ("bf16" if device == "cuda" else "fp32"),
            carry_context=bool(carry_context),
            text_field=text_field,
            documents=documents,
            separator=separator,
            input_format=input_format,
            encoding=encoding,
            limit=limit,
            on_error=on_error,
        )
        scorer = _Scorer(find_checkpoint(model), settings, device)
        report = _run(inputs, as_path(output), scorer, running, overwrite, progress)
    report.stats["seconds"] = time.perf_counter() - started
    return report


def _run(
    inputs: Inputs,
    output: AnyPath,
    scorer: "_Scorer",
    executor: Executor,
    overwrite: bool,
    progress: OnProgress | None,
) -> Report:
    settings, device = scorer.settings, scorer.device
    ours = set() if settings.on_error == "fail" else {REJECTED}
    folder = output_folder(
        output,
        lambda name: name in ours or name.rpartition("shard_")[0] + "shard_" in ours,
        executor.share,
    )
    discovery = Discovery(output, folder.is_output)
    discovery.add(inputs, "train")
    names = [os.path.basename(source.name) for source in discovery.sources]
    chunks = chunk_names(names)
    ours.update(prefixes := [shard_prefix(chunk, settings.model_name) for chunk in chunks])
    corpus = Corpus(discovery.sources, settings, no_cut, _BLOCK_SCALE[device], executor.hash_files)
    recorded, artifact = msgspec.to_builtins(settings), scorer.checkpoint.artifact()
    job = Job(RECIPE, recorded, artifact, corpus, folder, executor, overwrite, progress, "model")

    def make() -> dict[str, object]:
        method, join = f"{device} {torch.__version__}", partial(_join, names, prefixes)
        [facts] = job.run(InPieces(corpus, method, scorer, join, needs_gpu=device == "cuda"))
        job.require_documents()
        return {**facts, "device": device, "file_paths": chunks}

    with system_errors(output), folder, corpus:
        if (record := job.complete(make)) is None:
            return job.share_report()
    stats = {**job.stats(record), **record.contents, "precision": settings.precision}
    return Report(discovery.findings() + job.findings, stats)


@dataclass
class _Scorer:
    """Gives three sections: the texts, the int64 offsets of their tokens, and float16 entropies."""

    checkpoint: Checkpoint
    settings: EntropySettings
    device: str

    @cached_property
    def _model(self) -> EntropyModel:
        return load_model(self.checkpoint, self.device, self.settings.precision)

    def __call__(self, part: Part, texts: list[str]) -> tuple[list[Bytes], Facts]:
        encoded = [text.encode() for text in texts]
        tokens, offsets = tokens_of(encoded)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # The last bits of a sum depend on how many threads share it.
        try:
            scores = score(self._model, tokens, offsets, self.settings.carry_context).astype("<f2")
        except torch.OutOfMemoryError:
            hint = "Free the GPU's memory, or pass --device cpu. Finished pieces are kept."
            raise Error("out-of-memory", "The device ran out of memory.", hint=hint) from None
        finally:
            torch.set_num_threads(threads)
        if first_not_finite(scores) is not None:
            raise Error(
                "bad-model",
                "The model gave NaN.",
                hint="Check its weights, or pass --precision fp32.",
            )
        return [b"".join(encoded), offsets.astype("<i8").tobytes(), scores.tobytes()], {}


def _join(
    names: list[str],
    prefixes: list[str],
    parts: Iterator[Handled[Content]],
    stage: Stage,
    _: int | None,
) -> Facts:
    writers: list[ShardWriter] = []

    def writer_of(source: int) -> ShardWriter:
        """An input without documents gets a shard too, so that BLT finds one for it."""
        while len(writers) <= source:
            if writers:
                writers[-1].finish()
            writers.append(ShardWriter(prefixes[len(writers)], stage))
        return writers[source]

    tokens, rows = 0, Counter[int]()
    for handled in parts:
        text, offsets, entropies = handled.value.sections
        scores = np.frombuffer(entropies, "<f2")
        spans = enumerate(pairwise(np.frombuffer(offsets, "<i8").tolist()))
        tokens += len(scores)
        for source, tally in zip(handled.sources, handled.tallies, strict=True):
            writer = writer_of(source)
            for place, (row, (start, stop)) in enumerate(islice(spans, tally.documents)):
                own_id = tally.ids.get(place, f"{names[source]}#{rows[source]}")
                own_text = bytes(text[start - 2 * row : stop - 2 * row - 2])
                writer.add(own_id, own_text, scores[start:stop])
                rows[source] += 1
    writer_of(len(names) - 1).finish()
    return {"tokens": tokens}
