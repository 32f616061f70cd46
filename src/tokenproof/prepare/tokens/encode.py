"""The fast path: a chunk's texts to the bytes that will be stored. Plain twin: `reference.py`."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, compress, pairwise

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenproof.base.files import Bytes
from tokenproof.base.splits import is_held_out
from tokenproof.inputs.chunks import ParsedChunk
from tokenproof.jobs.recipe import Output
from tokenproof.prepare.tokens.document_format import DocumentFormat
from tokenproof.prepare.tokens.lost_text import LossWatch
from tokenproof.prepare.tokens.markers import MarkerWatch
from tokenproof.prepare.tokens.writing import Totals
from tokenproof.tokenizer.cuts import STRETCH_CHARACTERS, stretches_of
from tokenproof.tokenizer.engine import Encoded, Engine, LoadEngine
from tokenproof.tokenizer.json_tokenizer import tokenizer_of
from tokenproof.tokenizer.proof import Proof, proven_engine
from tokenproof.tokenizer.tokenizer import BYTES


@dataclass
class ChunkEncoder:
    """Encodes a chunk.

    The output's data is the ids and int64 lengths of the train documents, the same for val, and a
    held-out flag for each text. Later fragments of a long document count as train here, since only
    its first fragment decides the split.
    """

    document_format: DocumentFormat
    load_engine: LoadEngine | None

    def __call__(self, chunk: ParsedChunk[list[str]]) -> Output:
        texts, engine = chunk.records, self._engine
        proof = engine if isinstance(engine, Proof) else None
        if proof:
            proof.restart_counts()
        encoded = self._encode(texts)
        dtype = self.document_format.dtype
        view = encoded.ids.astype(dtype, copy=False).data.cast("B")
        bodies = [view[a:b] for a, b in pairwise((encoded.offsets * dtype.itemsize).tolist())]
        before, after = self.document_format.frame()
        before = before if chunk.fragment in (None, "first") else []
        after = after if chunk.fragment in (None, "last") else []
        opening, closing = (np.array(ids, dtype).tobytes() for ids in (before, after))
        lengths = (np.diff(encoded.offsets) + len(before) + len(after)).astype("<i8")

        held_out = self._held_out(chunk)
        data: list[Bytes] = []
        for chosen in (~held_out, held_out):
            ours = list(compress(bodies, chosen.tolist()))
            data += [_framed(ours, opening, closing), lengths[chosen].tobytes()]

        text_bytes = _utf8_length(texts) if self.document_format.file else len(encoded.ids)
        totals = Totals([engine.library], text_bytes, text_bytes)
        if proof:
            totals.compared_bytes = min(text_bytes, proof.compared_bytes)
            totals.referred = proof.referred
        if self._losses:
            totals.losses = self._losses.count(texts, encoded)
        if self._markers:
            totals.markers = self._markers.count(texts)
        return Output(msgspec.to_builtins(totals), [*data, held_out.tobytes()])

    @cached_property
    def _losses(self) -> LossWatch | None:
        file, parse_special = self.document_format.file, self.document_format.settings.parse_special
        return LossWatch(file, tokenizer_of(file, parse_special)) if file else None

    @cached_property
    def _markers(self) -> MarkerWatch | None:
        file, parse_special = self.document_format.file, self.document_format.settings.parse_special
        return MarkerWatch(file) if file and not parse_special else None

    @cached_property
    def _engine(self) -> Engine:
        file, parse_special = self.document_format.file, self.document_format.settings.parse_special
        if file is None:
            return BYTES
        return proven_engine(file, parse_special, self.load_engine)

    def _encode(self, texts: list[str]) -> Encoded:
        is_bytes = self.document_format.file is None
        if is_bytes or max(map(len, texts), default=0) <= STRETCH_CHARACTERS:
            return self._engine.encode_batch(texts)
        find_cut = self.document_format.find_cut
        cut = [stretches_of(text, find_cut, STRETCH_CHARACTERS) for text in texts]
        encoded = [self._engine.encode_batch(group) for group in _grouped(list(chain(*cut)))]
        lengths = np.concatenate([[0], *(np.diff(group.offsets) for group in encoded)])
        offsets = np.cumsum(lengths)[list(accumulate(map(len, cut), initial=0))]
        return Encoded(np.concatenate([group.ids for group in encoded]), offsets)

    def _held_out(self, chunk: ParsedChunk[list[str]]) -> NDArray[np.bool_]:
        texts, fraction = chunk.records, self.document_format.settings.val
        if fraction is None or chunk.fragment in ("middle", "last"):
            return np.full(len(texts), chunk.split == "val")
        return np.array([is_held_out(text, fraction) for text in texts], bool)


def _grouped(stretches: list[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    room = 0
    for stretch in stretches:
        if len(stretch) >= room:
            groups.append([])
            room = 2 * STRETCH_CHARACTERS
        groups[-1].append(stretch)
        room -= len(stretch)
    return groups


def _framed(bodies: list[memoryview], opening: bytes, closing: bytes) -> bytes:
    if not bodies:
        return b""
    joined: list[Bytes] = list(bodies)
    joined[0] = opening + joined[0]
    joined[-1] = bytes(joined[-1]) + closing
    return (closing + opening).join(joined)


def _utf8_length(texts: list[str]) -> int:
    return sum([len(text) if text.isascii() else len(text.encode()) for text in texts])
