"""The fast path: from text to one run's samples, and from those to a file."""

import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import offsets_from
from tokenproof.base.files import StagedFile, sha256_file, sync_file
from tokenproof.dataset.tables import hdf5, pickles, tfrecord
from tokenproof.dataset.tables.rows import FixedRows
from tokenproof.inputs.batch import Unreadable
from tokenproof.prepare.bert import sample_kernels as kernels
from tokenproof.prepare.bert.features import hdf5_batches, row_shape
from tokenproof.prepare.bert.settings import BertSettings, picked
from tokenproof.prepare.bert.tokenizer import tokenize

_VALUES_AT_ONCE = 1 << 18


class Run:
    """All samples of one text, in a few hundred bytes each. `order` is the output's order."""

    def __init__(self, text: bytes, ids: dict[str, int], settings: BertSettings) -> None:
        self._ids, self._settings = ids, settings
        tokenized = tokenize(text, ids, settings)
        self._tokens = tokenized.tokens
        self.tokens, self.documents = len(tokenized.tokens), len(tokenized.document_edges) - 1
        self.lone_sentences = int((np.diff(tokenized.document_edges) == 1).sum())
        self.sentences = len(tokenized.sentence_edges) - 1
        if not self.documents:
            hint = "Leave it out, or check that the right file was named."
            raise Unreadable("no-documents", "There is no text in this input.", hint, None)

        generator = np.zeros(kernels.PLACE + 1, np.uint32)
        generator[: kernels.WORDS] = random.Random(settings.random_seed).getstate()[1][:-1]
        generator[kernels.PLACE] = kernels.PLACE
        documents = _shuffled(generator, self.documents)
        lengths = range(settings.max_seq_length + 1)
        predictions_for = np.array([settings.predictions_for(length) for length in lengths])
        continues_word = np.array([entry.startswith("##") for entry in ids], bool)
        # There is at most one sample per sentence. Pages that are never written take no memory.
        samples = np.empty((self.sentences, kernels.COLUMNS), np.int32)
        most_in_a_pass = self.sentences * int(predictions_for[-1])
        kind = np.int16 if max(*ids.values(), len(ids), len(lengths)) < 1 << 15 else np.int32
        changes, all_samples, used = np.empty((most_in_a_pass, 2), kind), [], 0
        for done in range(settings.dupe_factor):
            # Passes are of about equal size, so the array usually grows once.
            if len(changes) - used < most_in_a_pass:
                expected = used * settings.dupe_factor // done
                earlier, changes = changes, np.empty((expected + most_in_a_pass, 2), kind)
                changes[:used] = earlier[:used]
            made, changed = kernels.pair_and_mask(
                generator,
                tuple(tokenized),  # type: ignore[arg-type]
                documents,
                float(settings.short_seq_prob),
                predictions_for,
                settings.do_whole_word_mask,
                continues_word,
                ids["[MASK]"],
                np.empty((3, len(lengths)), np.int32),
                samples,
                changes[used:],
            )
            all_samples.append(samples[:made].copy())
            used += changed
        self._samples, self._changes = np.concatenate(all_samples), changes[:used]
        self._change_starts = offsets_from(self._samples[:, kernels.MASKED])
        self.order = _shuffled(generator, len(self._samples))
        if settings.eval_pick:
            self.order = self.order[picked(len(self.order), settings.eval_pick)]

    def write(self, path: Path, part: int = 0, parts: int = 1) -> str:
        """Write every `parts`th sample to disk in the settings' format. Returns the SHA-256."""
        rows = self.rows(part, parts)
        if self._settings.format == "hdf5":
            hdf5.write(path, rows.count, hdf5_batches(rows, self._settings.variable_length))
            sync_file(path)
            return sha256_file(path)
        file = StagedFile(path)
        try:
            (tfrecord if self._settings.format == "tfrecord" else pickles).write(file, rows)
            file.finish()
        finally:
            file.abandon()
        return file.sha256

    def rows(self, part: int = 0, parts: int = 1) -> FixedRows:
        numbers = np.ascontiguousarray(self.order[part::parts])
        return FixedRows(row_shape(self._settings), len(numbers), self._batches(numbers))

    def _batches(self, numbers: NDArray[np.int32]) -> Iterator[NDArray[np.int32]]:
        width = row_shape(self._settings).edges[-1]
        step = max(1, _VALUES_AT_ONCE // width)
        for start in range(0, len(numbers), step):
            chosen = numbers[start : start + step]
            rows = np.zeros((len(chosen), width), np.int32)
            kernels.fill_rows(
                self._tokens,
                self._samples,
                self._changes,
                self._change_starts,
                chosen,
                self._settings.max_seq_length,
                self._ids["[CLS]"],
                self._ids["[SEP]"],
                rows,
            )
            yield rows


def _shuffled(generator: NDArray[np.uint32], count: int) -> NDArray[np.int32]:
    items = np.arange(count, dtype=np.int32)
    kernels.shuffle(generator, items, count)
    return items
