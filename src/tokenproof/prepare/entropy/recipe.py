"""The recipe for entropies: a task scores one chunk, and `assemble` writes BLT's shards."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import numpy as np

from tokenproof.base.findings import Error, Finding
from tokenproof.base.hints import Hint
from tokenproof.base.report.summary import amount, pinned
from tokenproof.base.wording import listing, size
from tokenproof.inputs.chunks import ParsedChunk
from tokenproof.inputs.input import Input
from tokenproof.inputs.reader import Reader
from tokenproof.jobs.figures import OutputFigures
from tokenproof.jobs.manifest import Manifest
from tokenproof.jobs.recipe import Assembled, Method, Output, Recipe
from tokenproof.jobs.results import Result
from tokenproof.jobs.workspace import Staging
from tokenproof.prepare.entropy.checkpoint import Checkpoint
from tokenproof.prepare.entropy.model import EntropyModel, load_model, torch
from tokenproof.prepare.entropy.scoring import score
from tokenproof.prepare.entropy.settings import RECIPE, EntropySettings
from tokenproof.prepare.entropy.shard_files import (
    ShardWriter,
    chunk_names,
    first_not_finite,
    shard_prefix,
)
from tokenproof.prepare.entropy.tokens import tokens_of

# A CPU scores a few hundred bytes a second, so its chunks are small: 8 kB is about half a minute.
_CHUNK_SCALE = {"cpu": 0.004, "cuda": 1.0}


class EntropyFigures(OutputFigures, kw_only=True):
    model: str
    precision: str
    device: str
    tokens: int
    file_paths: list[str]

    def own_rows(self) -> list[tuple[str, str]]:
        model = f"{pinned(self.model, self.commit)}, in {self.precision} on {self.device}"
        rows = [("scored", amount(self.tokens, self.documents)), ("model", model)]
        if not self.up_to_date:
            rows.append(("speed", f"{self.seconds:.1f} s, {size(self.tokens / self.seconds)}/s"))
        return rows


class EntropyRecipe(Recipe):
    name = RECIPE
    figures_type = EntropyFigures
    settings: EntropySettings

    def __init__(
        self, settings: EntropySettings, checkpoint: Checkpoint, device: str, inputs: list[Input]
    ) -> None:
        self.settings, self.model = settings, checkpoint.artifact()
        self.needs_gpu = device == "cuda"
        self._checkpoint, self._device = checkpoint, device
        self._input_names = [each.base_name for each in inputs]
        self._blt_names = chunk_names(self._input_names)
        self._prefixes = dict.fromkeys(
            shard_prefix(n, settings.model_name) for n in self._blt_names
        )

    def owns(self, name: str) -> bool:
        return name.rpartition("shard_")[0] + "shard_" in self._prefixes

    def reader(self) -> Reader:
        return Reader(self.settings, scale=_CHUNK_SCALE[self._device])

    def methods(self) -> list[Method]:
        return [_Scoring(self._checkpoint, self.settings, self._device)]

    def assemble(self, results: Iterator[Result], out: Staging) -> Assembled:
        writers: list[ShardWriter] = []
        prefixes = list(self._prefixes)

        def writer_of(number: int) -> ShardWriter:
            """An input without documents gets a shard too, so that BLT finds one for it."""
            while len(writers) <= number:
                if writers:
                    writers[-1].finish()
                writers.append(ShardWriter(prefixes[len(writers)], out.file))
            return writers[number]

        tokens, rows = 0, Counter[int]()
        for result in results:
            text, offsets, entropies = result.data
            scores = np.frombuffer(entropies, "<f2")
            spans = enumerate(pairwise(np.frombuffer(offsets, "<i8").tolist()))
            tokens += len(scores)
            for number, tally in result.tallies:
                writer = writer_of(number)
                for place, (row, (start, stop)) in enumerate(islice(spans, tally.documents)):
                    own_id = tally.ids.get(place, f"{self._input_names[number]}#{rows[number]}")
                    # A row has two more tokens than bytes: BOS and EOS.
                    own_text = bytes(text[start - 2 * row : stop - 2 * row - 2])
                    writer.add(own_id, own_text, scores[start:stop])
                    rows[number] += 1
        writer_of(len(prefixes) - 1).finish()
        contents = {"tokens": tokens, "device": self._device, "file_paths": self._blt_names}
        return Assembled(contents, self._trainer_notes())

    def _trainer_notes(self) -> list[Finding]:
        """BLT's trainer globs a source's folder for its files, and then looks up their shards."""
        notes = []
        pairs = zip(self._input_names, self._blt_names, strict=True)
        if renamed := [f"{ours} as {theirs}" for ours, theirs in pairs if ours != theirs]:
            files = listing(renamed, 3)
            message = f"BLT's trainer finds these shards only if its source folder has {files}."
            notes.append(Finding("blt-file-names", "note", message))
        name, most = Counter(n.rpartition(".chunk.")[0] for n in self._blt_names).most_common(1)[0]
        if most > 1:
            message = (
                f"{name} has {most} files. With fewer ranks, BLT's trainer leaves the others out "
                "without a word; with more, it needs a multiple of that number."
            )
            notes.append(Finding("blt-world-size", "note", message))
        return notes

    def describe(self, manifest: Manifest) -> dict[str, Any]:
        return manifest.contents | {"precision": self.settings.precision}


@dataclass
class _Scoring:
    """Scores a chunk. It stores the texts, their tokens' int64 offsets, and float16 entropies."""

    checkpoint: Checkpoint
    settings: EntropySettings
    device: str

    @property
    def name(self) -> str:
        return f"{self.device} {torch.__version__}"

    @cached_property
    def _model(self) -> EntropyModel:
        return load_model(self.checkpoint, self.device, self.settings.precision)

    def __call__(self, chunks: Iterator[ParsedChunk[Any]], out: Staging, number: int) -> Output:
        encoded = [text.encode() for text in next(chunks).records]
        tokens, offsets = tokens_of(encoded)
        threads = torch.get_num_threads()
        # One thread keeps results reproducible: the rounding of a sum depends on the number of
        # threads.
        torch.set_num_threads(1)
        try:
            scores = score(self._model, tokens, offsets, self.settings.carry_context).astype("<f2")
        except torch.OutOfMemoryError:
            hint = Hint("Free the GPU's memory, or pass {--device cpu}. Finished work is kept.")
            raise Error("out-of-memory", "The device ran out of memory.", hint=hint) from None
        finally:
            torch.set_num_threads(threads)
        if first_not_finite(scores) is not None:
            hint = Hint("Check its weights, or pass {--precision fp32}.")
            raise Error("bad-model", "The model gave NaN.", hint=hint)
        return Output({}, [b"".join(encoded), offsets.astype("<i8").tobytes(), scores.tobytes()])
