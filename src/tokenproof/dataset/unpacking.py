"""Unpacking tables of ids into a temporary folder, for quick access to any row."""

import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from tokenproof.base.files import system_errors
from tokenproof.base.storage.paths import AnyPath
from tokenproof.dataset.id_columns import TableRows, read_rows
from tokenproof.dataset.layouts.bare import Bare, indexed_ids
from tokenproof.dataset.layouts.layout import Layout
from tokenproof.dataset.rows import Rows
from tokenproof.dataset.sources import History, OriginEntry
from tokenproof.dataset.split import Split, TableFacts
from tokenproof.dataset.stored import StoredIndex, StoredTokens, damaged
from tokenproof.dataset.tables.columns import Records

# The fields that hold a row's conversation. Readers are asked to leave them as they are.
CONVERSATION_FIELDS = ("messages", "tools", "chat_template_kwargs")


def unpack(
    layout: Layout, tables: Mapping[AnyPath, Iterable[Records]], dtype: np.dtype[Any]
) -> Split:
    scratch = tempfile.TemporaryDirectory(prefix="tokenproof-")
    files = [Path(scratch.name, name) for name in Bare().row_files("rows", is_packed=True)]
    texts, text_ends = Path(scratch.name, "rows.json"), Path(scratch.name, "rows.ends")
    facts = TableFacts(scratch)
    rows_in, tokens_in = dict.fromkeys(tables, 0), dict.fromkeys(tables, 0)
    has_mask, is_packed = None, False

    with system_errors(scratch.name), ExitStack() as stack:
        sinks = {
            file.suffix[1:]: stack.enter_context(file.open("wb"))
            for file in (*files, texts, text_ends)
        }
        texts_sink, ends_sink = sinks.pop("json"), sinks.pop("ends")
        writer = Bare().row_writer(dict(sinks), dtype, is_packed=True)
        for path, batches in tables.items():
            for records in batches:
                read = read_rows(path, records, rows_in[path])
                _require_fitting_ids(path, read.rows, dtype)
                if has_mask not in (None, read.has_mask):
                    cause = "Some records have labels or a mask for their ids, and others do not."
                    raise damaged(path, "bad-shape", cause, record=rows_in[path])
                has_mask, is_packed = read.has_mask, is_packed or read.is_packed
                _add_facts(facts, read)
                sources = read.rows.sources + facts.records - rows_in[path]
                writer.write(read.rows._replace(sources=sources))
                _write_conversations(records, read.rows, texts_sink, ends_sink)
                facts.records += records.count
                rows_in[path] += records.count
                tokens_in[path] += len(read.rows.ids)

    unpacked = Bare().read_listed(list(files), dtype)
    facts.row_ends = unpacked.row_ends
    facts.conversations = indexed_ids(texts, np.dtype("u1"), text_ends)
    origins = [OriginEntry.of_files("train", rows_in)]
    return Split(
        layout,
        _named_after_tables(unpacked.ids, tokens_in),
        mask=unpacked.mask if has_mask else None,
        row_ends=unpacked.row_ends if has_mask and is_packed else None,
        table=facts,
        history=History(next(iter(tables)).parent, origins, StoredIndex.of(files[-1])),
    )


def _add_facts(facts: TableFacts, read: TableRows) -> None:
    for finding in read.findings:
        facts.findings.setdefault(finding.code, finding)
    facts.refusal = facts.refusal or read.refusal
    if not facts.records:
        facts.is_causal = read.is_causal
    elif facts.is_causal and not read.is_causal and read.refusal:
        facts.findings.setdefault(read.refusal.code, read.refusal)


def _write_conversations(records: Records, rows: Rows, texts: IO[bytes], ends: IO[bytes]) -> None:
    """Each sequence's conversation as JSON. It is empty unless a record is just one sequence."""
    encoded = [b""] * len(rows.sources)
    if "messages" in records.nested and len(rows.sources) == records.count:
        for number, values in enumerate(zip(*records.nested.values(), strict=True)):
            conversation = dict(zip(records.nested, values, strict=True))
            if conversation["messages"] is not None:
                encoded[number] = msgspec.json.encode(conversation, enc_hook=_plain)
    lengths = np.array(list(map(len, encoded)), "<i8")
    ends.write((texts.tell() + lengths.cumsum()).tobytes())
    texts.writelines(encoded)


def _plain(value: Any) -> Any:
    """pandas holds a list of messages as an array."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _require_fitting_ids(path: AnyPath, rows: Rows, dtype: np.dtype[Any]) -> None:
    is_outside = (rows.ids < 0) | (rows.ids > np.iinfo(dtype).max)
    if is_outside.any():
        place = int(is_outside.argmax())
        cause = f"This record holds the id {rows.ids[place]}, which is in no vocabulary."
        record = int(rows.sources[rows.offsets.searchsorted(place, "right") - 1])
        raise damaged(path, "id-out-of-range", cause, record=record)


def _named_after_tables(unpacked: StoredTokens, tokens_in: dict[AnyPath, int]) -> StoredTokens:
    """The same ids, cut by the table that they came from, so that findings name that table."""
    [whole] = unpacked.files
    files, offset = [], 0
    for path, tokens in tokens_in.items():
        files.append(replace(whole, offset=offset, length=tokens, unpacked_from=path.absolute()))
        offset += tokens * whole.dtype.itemsize
    return StoredTokens(files, unpacked.ends)
