"""The plain reference for MLPerf's BERT samples, on Python's `random`. Fast twin: `samples.py`."""

import random
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.dataset.tables.rows import FixedRows
from tokenproof.prepare.bert.features import row_shape
from tokenproof.prepare.bert.reference_tokenizer import Document, PlainTokenizer
from tokenproof.prepare.bert.settings import BertSettings, picked

_ROWS_AT_ONCE = 512


class BertSample(NamedTuple):
    tokens: Sequence[int]
    a_length: int
    positions: Sequence[int]
    original_ids: Sequence[int]
    is_random_next: bool


class PlainRun:
    """`samples()` yields samples as they are made, and `finished()` gives their final order."""

    def __init__(self, text: str, ids: dict[str, int], settings: BertSettings) -> None:
        self._ids, self._settings = ids, settings
        self._continues_word = [entry.startswith("##") for entry in ids]
        self._random = random.Random(settings.random_seed)
        self._documents = PlainTokenizer(ids, settings).documents(text)

    def samples(self) -> Iterator[BertSample]:
        self._random.shuffle(self._documents)
        for _ in range(self._settings.dupe_factor):
            for document in self._documents:
                for a, b, is_random_next in self._pairs(document):
                    yield self._masked(*self._truncated(a, b), is_random_next)

    def finished(self, samples: list[BertSample]) -> list[BertSample]:
        """Shuffle and pick from all that `samples()` made, to give what the output holds."""
        self._random.shuffle(samples)
        if wanted := self._settings.eval_pick:
            return [samples[number] for number in picked(len(samples), wanted)]
        return samples

    def rows(self, samples: list[BertSample]) -> FixedRows:
        starts = range(0, len(samples), _ROWS_AT_ONCE)
        batches = (np.stack([self._row(s) for s in samples[n : n + _ROWS_AT_ONCE]]) for n in starts)
        return FixedRows(row_shape(self._settings), len(samples), batches)

    def _pairs(self, document: Document) -> Iterator[tuple[list[int], list[int], bool]]:
        draw = self._random
        target = self._settings.max_seq_length - 3
        if draw.random() < self._settings.short_seq_prob:
            target = draw.randint(2, target)
        start = 0
        while start < len(document):
            sentences = _sentences_reaching(target, document, start)
            in_a = 1 if len(sentences) == 1 else draw.randint(1, len(sentences) - 1)
            a = list(chain(*sentences[:in_a]))
            if len(sentences) == 1 or draw.random() < 0.5:
                for _ in range(10):
                    other = self._documents[draw.randrange(len(self._documents))]
                    if other is not document:
                        break
                b = _sentences_reaching(target - len(a), other, draw.randrange(len(other)))
                yield a, list(chain(*b)), True
                start += in_a
            else:
                yield a, list(chain(*sentences[in_a:])), False
                start += len(sentences)

    def _truncated(self, a: list[int], b: list[int]) -> tuple[deque[int], deque[int]]:
        first, second = deque(a), deque(b)
        while len(first) + len(second) > self._settings.max_seq_length - 3:
            longer = first if len(first) > len(second) else second
            if self._random.random() < 0.5:
                longer.popleft()
            else:
                longer.pop()
        return first, second

    def _masked(self, a: deque[int], b: deque[int], is_random_next: bool) -> BertSample:
        draw, ids = self._random, self._ids
        original = [ids["[CLS]"], *a, ids["[SEP]"], *b, ids["[SEP]"]]
        groups: list[list[int]] = []
        for place in chain(range(1, len(a) + 1), range(len(a) + 2, len(original) - 1)):
            may_join = self._settings.do_whole_word_mask and groups
            if may_join and self._continues_word[original[place]]:
                groups[-1].append(place)
            else:
                groups.append([place])
        draw.shuffle(groups)
        wanted = self._settings.predictions_for(len(original))
        tokens = array("i", original)
        chosen: list[int] = []
        for group in groups:
            if len(chosen) + len(group) > wanted:
                continue
            chosen += group
            for place in group:
                if draw.random() < 0.8:
                    tokens[place] = ids["[MASK]"]
                elif draw.random() >= 0.5:
                    tokens[place] = draw.randrange(len(ids))
        chosen.sort()
        labels = array("i", [original[place] for place in chosen])
        return BertSample(tokens, len(a), array("i", chosen), labels, is_random_next)

    def _row(self, sample: BertSample) -> NDArray[np.int32]:
        shape = row_shape(self._settings)
        row = np.zeros((1, shape.edges[-1]), np.int32)
        fields, length, masked = shape.fields(row), len(sample.tokens), len(sample.positions)
        fields["input_ids"][0, :length] = sample.tokens
        fields["input_mask"][0, :length] = 1
        fields["segment_ids"][0, sample.a_length + 2 : length] = 1
        fields["masked_lm_positions"][0, :masked] = sample.positions
        fields["masked_lm_ids"][0, :masked] = sample.original_ids
        fields["masked_lm_weights"][0, :masked] = 1.0
        fields["next_sentence_labels"][0, 0] = sample.is_random_next
        return row.reshape(-1)


def _sentences_reaching(tokens: int, document: Document, start: int) -> Document:
    """The fewest sentences from `start` on that have `tokens` tokens, and at least one sentence."""
    stop, total = start + 1, len(document[start])
    while total < tokens and stop < len(document):
        stop, total = stop + 1, total + len(document[stop])
    return document[start:stop]
