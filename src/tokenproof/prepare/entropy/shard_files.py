"""BLT's shards: Arrow files of sample_id, text and entropies, each with an empty marker."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import offsets_from
from tokenproof.base.files import Stage, StagedFile
from tokenproof.base.findings import Damaged, Error, Where
from tokenproof.base.storage.paths import AnyPath, local_path, name_within
from tokenproof.dataset.tables.arrow import numbers_of
from tokenproof.dataset.tables.files import opened
from tokenproof.inputs.batch import damaged
from tokenproof.inputs.columnar import damage_as_unreadable, open_arrow
from tokenproof.inputs.compression import SUFFIXES

CHUNK_NAME = re.compile(r"([^.].*)\.chunk\.\d+\.jsonl")
SHARD_NAME = re.compile(r"(.+)\.shard_(\d+)\.arrow")
MARKER = ".complete"
SHARD_TEXT_BYTES = 2_500_000_000
_ROWS_IN_BATCH = 1000
# Arrow's offsets are int32, so a batch of very long rows closes early.
_MOST_BYTES_IN_BATCH = 256_000_000


def chunk_names(input_names: list[str]) -> list[str]:
    """A BLT name, `<dataset>.chunk.<number>.jsonl`, for each input. One that fits keeps its own."""
    plain = [
        n.removesuffix(Path(n).suffix) if n.lower().endswith(SUFFIXES) else n for n in input_names
    ]
    taken, names = {name for name in plain if CHUNK_NAME.fullmatch(name)}, dict[str, None]()
    numbers: dict[str, int] = {}
    for name in plain:
        if name not in taken or name in names:
            stem = name.lstrip(".").partition(".")[0]
            dataset = re.sub(r"[^\w-]+", "_", stem).strip("_") or "data"
            while name in names or name in taken or not CHUNK_NAME.fullmatch(name):
                numbers[dataset] = numbers.get(dataset, -1) + 1
                name = f"{dataset}.chunk.{numbers[dataset]:02}.jsonl"
        names[name] = None
    return list(names)


def shard_prefix(chunk_name: str, model_name: str) -> str:
    """The path in a `preprocess_dir`, up to the shard's number."""
    return f"{chunk_name.rpartition('.chunk.')[0]}/{model_name}/{chunk_name}.shard_"


class ShardWriter:
    """The shards of one input. There is always at least one."""

    def __init__(self, prefix: str, stage: Stage) -> None:
        self._prefix, self._stage = prefix, stage
        self._rows: list[tuple[str, bytes, NDArray[np.float16]]] = []
        self._number = self._held_bytes = self._shard_bytes = 0
        self._open()

    def add(self, sample_id: str, text: bytes, entropies: NDArray[np.float16]) -> None:
        if self._shard_bytes >= SHARD_TEXT_BYTES:
            self.finish()
            self._number, self._shard_bytes = self._number + 1, 0
            self._open()
        self._rows.append((sample_id, text, entropies))
        self._held_bytes += len(text)
        self._shard_bytes += len(text)
        if len(self._rows) == _ROWS_IN_BATCH or self._held_bytes > _MOST_BYTES_IN_BATCH:
            self._flush()

    def finish(self) -> None:
        self._flush()
        self._writer.close()
        self._file.finish()
        self._stage(f"{self._prefix}{self._number:02}.arrow{MARKER}").finish()

    def _open(self) -> None:
        import pyarrow as pa

        kinds = {"sample_id": pa.string(), "text": pa.string(), "entropies": pa.list_(pa.float16())}
        self._schema = pa.schema(
            pa.field(name, kind, nullable=False) for name, kind in kinds.items()
        )
        self._file = self._stage(f"{self._prefix}{self._number:02}.arrow")
        self._writer = pa.ipc.new_file(_Sink(self._file), self._schema)

    def _flush(self) -> None:
        import pyarrow as pa

        if self._rows:
            ids, texts, scores = zip(*self._rows, strict=True)
            offsets = offsets_from(list(map(len, scores))).astype(np.int32)
            columns = [ids, texts, pa.ListArray.from_arrays(offsets, np.concatenate(scores))]
            self._writer.write_batch(pa.record_batch(columns, self._schema))
        self._rows, self._held_bytes = [], 0


@dataclass
class _Sink:
    """As much of a file as pyarrow's writer needs."""

    file: StagedFile
    closed = False

    def write(self, data: Any) -> None:
        self.file.write(bytes(data))


@dataclass(frozen=True)
class ScoredRows:
    """One batch of a shard. Row i has `entropies[offsets[i]:offsets[i + 1]]`."""

    path: AnyPath
    first_row: int
    batch: Any
    entropies: NDArray[Any]
    offsets: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def texts(self) -> list[bytes]:
        return [text.encode() for text in self.batch.column("text").to_pylist()]

    def row(self, row: int) -> tuple[str, str, NDArray[Any]]:
        sample_id, text = (self.batch.column(name)[row].as_py() for name in ("sample_id", "text"))
        return sample_id, text, self.entropies[self.offsets[row] : self.offsets[row + 1]]

    def where(self, row: int, position: int | None = None) -> Where:
        return Where(str(self.path), None, self.first_row + row, "entropies", position)

    def require_sound(self) -> None:
        """Entropies of the wrong length or NaN would give wrong patches silently."""
        text = self.batch.column("text")
        edges = np.frombuffer(text.buffers()[1], "<i4" if str(text.type) == "string" else "<i8")
        due = np.diff(edges[text.offset : text.offset + len(self) + 1]) + 2
        found = np.diff(self.offsets)
        hint = "Score the text again."
        if (wrong := due != found).any():
            row = int(wrong.argmax())
            cause = f"{found[row]:,} entropies are stored for the text's {due[row]:,} tokens."
            raise Damaged("entropies-length", cause, self.where(row), hint)
        if (place := first_not_finite(self.entropies)) is not None:
            row = int(np.searchsorted(self.offsets, place, "right")) - 1
            where = self.where(row, place - int(self.offsets[row]))
            cause = f"This entropy is {self.entropies[place]}."
            raise Damaged("entropies-not-finite", cause, where, hint)


def first_not_finite(values: NDArray[Any]) -> int | None:
    if values.dtype == np.float16:
        # NumPy's float16 arithmetic is slow. As bits, infinities and NaNs are the largest values
        # of either sign.
        largest = (int(values.view(kind).max(initial=0)) for kind in (np.int16, np.uint16))
        if next(largest) < 0x7C00 and next(largest) < 0xFC00:
            return None
    broken = ~np.isfinite(values)
    return int(broken.argmax()) if broken.any() else None


def read_shard(path: AnyPath, first_row: int = 0) -> Iterator[ScoredRows]:
    """The batches that hold `first_row` and all later rows."""
    with opened(path) as (_, file), damage_as_unreadable("Arrow"):
        done = 0
        for batch in _batches(path, file):
            if batch.num_rows and done + batch.num_rows > first_row:
                if not _is_shard_schema(batch.schema) or any(c.null_count for c in batch.columns):
                    raise damaged(
                        "The columns are not sample_id, text and entropies, or have nulls."
                    )
                batch.validate(full=True)
                scores = batch.column("entropies")
                offsets = numbers_of(scores.offsets).astype(np.int64)
                flat = numbers_of(scores.values[offsets[0] : offsets[-1]])
                yield ScoredRows(path, done, batch, flat, offsets - offsets[0])
            done += batch.num_rows


def count_rows(path: AnyPath) -> int:
    with opened(path) as (_, file), damage_as_unreadable("Arrow"):
        return sum(batch.num_rows for batch in _batches(path, file))


def _batches(path: AnyPath, file: IO[bytes]) -> Iterator[Any]:
    import pyarrow as pa

    return open_arrow(pa.memory_map(str(path)) if local_path(path) else file, False)[1]


def find_shards(path: AnyPath) -> list[AnyPath]:
    """One file that has a shard's columns, or the shards in a `preprocess_dir`, in order."""
    if path.is_file():
        return [path] if SHARD_NAME.fullmatch(path.name) or _has_shard_columns(path) else []
    found = [file for depth in range(3) for file in path.glob("*/" * depth + "*.shard_*.arrow")]
    return in_shard_order([file for file in found if "/." not in f"/{name_within(path, file)}"])


def in_shard_order(files: list[AnyPath]) -> list[AnyPath]:
    """The files that are named like shards, sorted by folder, input and number."""
    named = [(file, match) for file in files if (match := SHARD_NAME.fullmatch(file.name))]
    named.sort(key=lambda pair: (str(pair[0].parent), pair[1][1], int(pair[1][2])))
    return [file for file, _ in named]


def require_marker(shard: AnyPath) -> None:
    if SHARD_NAME.fullmatch(shard.name) and not shard.with_name(shard.name + MARKER).exists():
        cause = f"There is no {MARKER} file beside this shard, so it may not be whole."
        hint = "Copy that too, or score it again."
        raise Damaged("marker-missing", cause, Where(str(shard)), hint)


def no_shards(place: object) -> Error:
    hint = "Run `prepare entropy` first."
    return Error("no-shards", "There are no entropy shards here.", Where(str(place)), hint)


def _has_shard_columns(path: AnyPath) -> bool:
    with opened(path) as (head, file):
        if not head.startswith(b"ARROW1") or not file.seekable():
            return False
        with damage_as_unreadable("Arrow"):
            return _is_shard_schema(open_arrow(file, is_stream=False)[0])


def _is_shard_schema(schema: Any) -> bool:
    kinds = {field.name: str(field.type) for field in schema}
    is_list = re.fullmatch(
        r"(large_)?list<\w+: (halffloat|float|double).*", kinds.get("entropies", "")
    )
    return bool(is_list) and "sample_id" in kinds and kinds.get("text", "").endswith("string")
