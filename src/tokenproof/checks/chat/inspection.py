"""`inspect` on chat data: how much is trained, and one sequence with its trained tokens marked."""

from typing import Any

import numpy as np

from tokenproof.checks.inputs import source_of
from tokenproof.checks.tokens.lengths import describe_lengths, length_counts
from tokenproof.core.arguments import bad_argument
from tokenproof.core.files import StrPath
from tokenproof.core.report import Error, Finding, Report
from tokenproof.core.source import Source
from tokenproof.core.wording import count, from_here
from tokenproof.datasets.chat import ChatFolder, unpacked
from tokenproof.datasets.documents import Documents
from tokenproof.datasets.tables import Tables
from tokenproof.encoders.opening import find_tokenizer
from tokenproof.encoders.reference import load_reference
from tokenproof.encoders.spelling import spelt_tokens, whole_characters
from tokenproof.encoders.tokenizer_file import TokenizerFile
from tokenproof.encoders.vocabulary import added_tokens
from tokenproof.layouts.chat import StoredChats
from tokenproof.layouts.chat_rows import Rows
from tokenproof.layouts.stored import SLICE_ITEMS

_PREVIEW_TOKENS, _MOST_TOKENS_SHOWN = 2_000, 200_000


def inspect_chat(
    dataset: ChatFolder | Tables, number: int | None, split: str, tokenizer: StrPath | None
) -> Report:
    report, folder = Report(), dataset if isinstance(dataset, ChatFolder) else None
    if isinstance(dataset, ChatFolder):
        names = dict.fromkeys([*dataset.contents.splits, split])
        documents = {name: Documents(dataset, name) for name in names}
        splits = {name: each.chats for name, each in documents.items() if each.chats}
        layout = dataset.settings.layout
    else:
        splits, layout = {split: unpacked(dataset.batches())}, dataset.files[0].format
    stored, figures = splits[split], {name: _figures(each) for name, each in splits.items()}
    if (number or 0) >= stored.sources.length:
        held = count(stored.sources.length, "sequence")
        raise bad_argument(
            f"There is no sequence {number or 0}: the split has {held}, counted from 0."
        )
    sequence = stored.sequences(number or 0, (number or 0) + 1)
    source = Source(record=int(sequence.sources[0]))
    source = source_of(documents[split], number, report) if folder else source
    file = _tokenizer(folder, tokenizer, report)
    report.stats = {
        "path": str(dataset.path),
        "layout": layout,
        "dtype": folder.contents.dtype if folder else None,
        "tokenizer": file and from_here(file.name),
        **{
            key: sum(each[key] for each in figures.values())
            for key in ("tokens", "trained_tokens", "documents")
        },
        "splits": figures,
        "document": {
            "split": split,
            "number": number or 0,
            "source": source._asdict(),
            **_shown(sequence, _PREVIEW_TOKENS if number is None else _MOST_TOKENS_SHOWN, file),
        },
    }
    return report


def _tokenizer(
    folder: ChatFolder | None, tokenizer: StrPath | None, report: Report
) -> TokenizerFile | None:
    cause = ""
    try:
        if folder or tokenizer is not None:
            return folder.tokenizer(tokenizer) if folder else find_tokenizer(tokenizer or "")
    except Error as error:
        if tokenizer is not None:
            raise
        cause = f" {error.finding.message}"
    hint = "Pass --tokenizer with the one that made them."
    report.findings.append(
        Finding("not-decoded", "note", f"The ids were not decoded.{cause}", hint=hint)
    )
    return None


def _figures(stored: StoredChats) -> dict[str, Any]:
    assert stored.tokens.ends is not None
    stored.tokens.ends.check()
    starts = range(0, stored.mask.length, SLICE_ITEMS)
    slices = (stored.mask.values[start : start + SLICE_ITEMS] for start in starts)
    return {
        "tokens": len(stored.tokens),
        "trained_tokens": int(sum(map(np.count_nonzero, slices))),
        "documents": stored.sources.length,
        "rows": stored.row_count,
        "lengths": describe_lengths(length_counts(stored.tokens)),
    }


def _shown(sequence: Rows, most: int, file: TokenizerFile | None) -> dict[str, Any]:
    """`pieces` has an entry for each token, or for the few that share a character."""
    ids, mask = sequence.ids[:most].tolist(), sequence.mask[:most].tolist()
    spelt, added = [(f"{number} ", 1) for number in ids], set[int | None]()
    if file:
        tokenizer = load_reference(file, True)
        if max(ids) > tokenizer.largest_id():
            raise bad_argument(f"The id {max(ids)} is not in the vocabulary of {file.name}.")
        ids = whole_characters(ids, tokenizer.decode) if len(sequence.ids) > most else ids
        spelt = list(spelt_tokens(ids, tokenizer.decode))
        added = set(map(tokenizer.token_to_id, added_tokens(file)))
    pieces, start = [], 0
    for text, tokens in spelt:
        own, is_trained = ids[start : start + tokens], any(mask[start : start + tokens])
        pieces.append({"text": text, "ids": own, "trained": is_trained, "added": own[0] in added})
        start += tokens
    return {
        "tokens": len(sequence.ids),
        "trained_tokens": int(sequence.mask.sum()),
        "ids": ids,
        "trained": mask[: len(ids)],
        "text": "".join(text for text, _ in spelt) if file else None,
        "pieces": pieces,
    }
