"""BLT's iterators over shards, and their saved states."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from tokenproof.base.arguments import bad_argument, require_integer
from tokenproof.compat.blt.patcher import PatcherArgs, PatchingModeEnum
from tokenproof.compat.blt.strict import Strict
from tokenproof.compat.blt.tokenizer import TokenizerArgs
from tokenproof.inputs.corpus import Corpus
from tokenproof.inputs.input import file_input
from tokenproof.inputs.reader import Reader
from tokenproof.prepare.entropy import shard_files
from tokenproof.prepare.entropy.model import torch
from tokenproof.prepare.entropy.settings import EntropySettings


class BltExample(Strict):
    sample_id: str
    text: str
    tokens: list[int] | None = None
    entropies: list[float] | None = None
    patch_lengths: list[int] | None = None
    mask: list[bool] | None = None


class ArrowFileIteratorState(Strict):
    """`row_num` counts the rows read by all workers. Beyond the total, it wraps around."""

    file_path: str | None
    row_num: int
    num_workers: int
    worker_id: int
    preprocess_dir: str | None
    dataset_files: list[str] | None
    entropy_model_name: str | None
    arrow_batch_size: int = 100
    s3_profile: str | None
    filesystem_type: Literal["file", "s3"] | None = None
    file_format: Literal["arrow", "json"]

    def build(self) -> "ArrowFileIterator":
        return ArrowFileIterator(self)


class ArrowFileIterator:
    """`create_iter` goes on from `row_num`. Once it has run out, the next starts a new pass."""

    def __init__(self, state: ArrowFileIteratorState) -> None:
        if require_integer("worker_id", state.worker_id, 0) >= state.num_workers:
            raise bad_argument(f"Worker {state.worker_id} is not one of {state.num_workers}.")
        self.row_num = require_integer("row_num", state.row_num, 0)
        self.dataset_files = _files_of(state)
        resolved = {"dataset_files": self.dataset_files, "filesystem_type": "file"}
        self._state = state.model_copy(
            update=resolved | ({"preprocess_dir": None} if state.dataset_files else {})
        )
        self._ran_out = False

    def get_state(self) -> ArrowFileIteratorState:
        return self._state.model_copy(update={"row_num": self.row_num})

    def create_iter(self) -> Iterator[BltExample]:
        state, paths = self._state, list(map(Path, self.dataset_files))
        is_arrow = state.file_format == "arrow"
        sizes = [
            shard_files.count_rows(p) if is_arrow else sum(1 for _ in _json_rows(p)) for p in paths
        ]
        total = sum(sizes)
        start = 0 if self._ran_out else self.row_num
        if start > total:
            start %= max(1, total)
        read_examples = _arrow_examples if is_arrow else _json_examples
        self.row_num, self._ran_out, before = start, False, 0
        for path, size in zip(paths, sizes, strict=True):
            first = max(0, start - before)
            first += (state.worker_id - before - first) % state.num_workers
            wanted = range(first, size, state.num_workers)
            if wanted:
                for row, example in read_examples(path, wanted):
                    self.row_num = before + row + 1
                    yield example
            before += size
        self.row_num, self._ran_out = total, True


class PreprocessIteratorState(Strict):
    arrow_file_iterator_state: ArrowFileIteratorState
    add_tokens: bool
    add_patches: bool
    tokenizer_args: TokenizerArgs
    patcher_args: PatcherArgs

    def build(self) -> "PreprocessIterator":
        settings = {name: value for name, value in self if name != "arrow_file_iterator_state"}
        return PreprocessIterator(self.arrow_file_iterator_state.build(), **settings)


class PreprocessIterator:
    """Adds tokens, a mask, and patch lengths from the stored entropies."""

    def __init__(
        self,
        arrow_iterator: ArrowFileIterator,
        *,
        patcher_args: PatcherArgs,
        tokenizer_args: TokenizerArgs,
        add_tokens: bool = True,
        add_patches: bool = True,
    ) -> None:
        self.arrow_iterator = arrow_iterator
        self.patcher_args, self.tokenizer_args = patcher_args, tokenizer_args
        self.add_tokens, self.add_patches = add_tokens, add_patches

    def get_state(self) -> PreprocessIteratorState:
        return PreprocessIteratorState(
            arrow_file_iterator_state=self.arrow_iterator.get_state(),
            add_tokens=self.add_tokens,
            add_patches=self.add_patches,
            tokenizer_args=self.tokenizer_args,
            patcher_args=self.patcher_args,
        )

    def create_iter(self) -> Iterator[BltExample]:
        tokenizer = self.tokenizer_args.build()
        patcher = self.patcher_args.build() if self.add_patches else None
        uses_entropies = self.patcher_args.patching_mode == PatchingModeEnum.entropy
        for example in self.arrow_iterator.create_iter():
            tokens = tokenizer.encode(example.text) if self.add_tokens or patcher else None
            if patcher:
                stored = None
                if uses_entropies and example.entropies:
                    stored = torch.tensor([example.entropies])
                lengths, _ = patcher.patch(torch.tensor([tokens]), entropies=stored)
                example.patch_lengths = lengths[0].tolist()
            if self.add_tokens and tokens is not None:
                example.tokens, example.mask = tokens, [True] * len(tokens)
            yield example


def _files_of(state: ArrowFileIteratorState) -> list[str]:
    if any("://" in name for name in [state.preprocess_dir or "", *(state.dataset_files or ())]):
        raise bad_argument("Only local shards can be read.", "Copy them to this machine first.")
    if state.dataset_files or (state.file_path and state.file_format == "json"):
        return list(state.dataset_files or [state.file_path or ""])
    name = os.path.basename(state.file_path or "")
    if not (
        shard_files.CHUNK_NAME.fullmatch(name) and state.preprocess_dir and state.entropy_model_name
    ):
        raise bad_argument(
            "Give dataset_files, or else preprocess_dir, entropy_model_name and a file_path "
            f"named <dataset>.chunk.<number>.jsonl; got {state.file_path!r}."
        )
    prefix = os.path.join(
        state.preprocess_dir, shard_files.shard_prefix(name, state.entropy_model_name)
    )
    found = [
        file
        for file in glob.glob(f"{glob.escape(prefix)}*.arrow")
        if file[len(prefix) : -6].isdecimal()
    ]
    if not found:
        raise shard_files.no_shards(f"{prefix}*.arrow")
    for file in found:
        shard_files.require_marker(Path(file))
    return sorted(found, key=lambda file: int(file[len(prefix) : -6]))


def _arrow_examples(path: Path, wanted: range) -> Iterator[tuple[int, BltExample]]:
    for rows in shard_files.read_shard(path, wanted.start):
        rows.require_sound()
        for row in filter(wanted.__contains__, range(rows.first_row, rows.first_row + len(rows))):
            sample_id, text, entropies = rows.row(row - rows.first_row)
            yield row, BltExample(sample_id=sample_id, text=text, entropies=entropies.tolist())


def _json_examples(path: Path, wanted: range) -> Iterator[tuple[int, BltExample]]:
    for row, (sample_id, text) in enumerate(_json_rows(path)):
        if row in wanted:
            yield row, BltExample(sample_id=sample_id or f"{path.name}#{row}", text=text)


def _json_rows(path: Path) -> Iterator[tuple[str | None, str]]:
    reader = Reader(EntropySettings(input_format="json"))
    reader.missing_flags = ("--on-error", "--encoding", "--include", "--text-field")
    with Corpus([file_input(path, "train")], reader) as corpus:
        for chunk in corpus.read(corpus.ledger()):
            ids = (tally.ids.get(n) for _, tally in chunk.tallies for n in range(tally.documents))
            yield from zip(ids, chunk.records, strict=True)
