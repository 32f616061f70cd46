"""Choosing where a check's inputs come from: the user's arrays, text, or random numbers."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokenproof.base.arguments import bad_argument
from tokenproof.base.files import StrPath, system_errors
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.base.wording import cause_of, size
from tokenproof.check.model import feeds
from tokenproof.check.model.cases import (
    PADDED,
    PAIRS,
    TextCases,
    TokenizedTexts,
    built_in_texts,
    longest_length,
)
from tokenproof.check.model.feeds import TYPES, Arrays, Case
from tokenproof.check.model.graph import Graph
from tokenproof.check.model.original import Original
from tokenproof.tokenizer.pretrained import from_pretrained

MAX_ARRAY_BYTES = 2_000_000_000
_NPZ_HINT = "Save them with numpy.savez(FILE, name=array), named as the model's arguments."
_RANDOM = Finding(
    "inputs-random",
    "warning",
    "The model has no tokenizer, so its inputs were random.",
    hint=Hint("Real ones show more: pass {--tokenizer}, or {--inputs}."),
)


@dataclass
class Trials:
    source: str
    cases: list[Case]
    text: TextCases | None = None
    tokenizer: Any = None
    findings: list[Finding] = field(default_factory=list)

    @property
    def typical(self) -> Case:
        """The case to export, match and time with. It has several rows, padding and token types."""
        by_name = {case.name: case for case in reversed(self.cases)}
        return (
            by_name.get(PAIRS)
            or by_name.get(PADDED)
            or max(self.cases, key=lambda case: feeds.batch_size(case.feed) or 0)
        )


def read_arrays(given: StrPath | Mapping[str, Any]) -> Arrays:
    if isinstance(given, Mapping):
        arrays, where = {name: feeds.as_array(value) for name, value in given.items()}, None
    else:
        arrays, where = _read_npz(os.path.expanduser(given)), Where(os.fspath(given))
    if not arrays or any(a.dtype.kind not in "biuf" or not a.size for a in arrays.values()):
        raise Error(
            "bad-inputs", "The inputs must be arrays of numbers, and not empty.", where, _NPZ_HINT
        )
    return arrays


def from_arrays(arrays: Arrays, graph: Graph | None) -> Trials:
    cases = [Case("the given inputs", arrays)]
    has_free_batch = graph is None or all(
        not port.shape or not port.shape[0] for port in graph.inputs
    )
    if has_free_batch and (feeds.batch_size(arrays) or 1) > 1:
        cases.insert(0, Case("the first row alone", feeds.rows_of(arrays, [0])))
    return Trials("given arrays", cases)


def from_text(
    original: Original, graph: Graph | None, tokenizer: Any, texts: list[str], longest: int | None
) -> Trials:
    """Without a tokenizer there are random ids or, for a model that takes none, random floats."""
    takes_floats = graph and all(port.dtype.kind == "f" for port in graph.inputs)
    if graph and takes_floats and not original.takes(feeds.IDS):
        return _random_floats(graph)
    findings, source = [], "your text" if texts else "built-in text"
    if tokenizer is not None:
        rows = TokenizedTexts.of_texts(tokenizer, texts or built_in_texts())
        if not rows.singles:
            raise bad_argument(
                "The text gives no tokens.", Hint("Pass {--text} with other documents.")
            )
    elif texts:
        raise bad_argument(
            Hint("The model has no tokenizer for {--text}."), Hint("Name one with {--tokenizer}.")
        )
    else:
        rows, findings, source = _random_rows(original), [_RANDOM], "random ids"
    affordable, limit = longest_length(original)
    if limit and longest is None and affordable < limit:
        message = (
            f"The model takes {limit:,} tokens, and the longest text tried has {affordable:,}."
        )
        findings.append(
            Finding("length-limited", "note", message, hint=Hint("Pass {--max-length} for more."))
        )
    text = TextCases(original, rows, longest or affordable)
    return Trials(source, text.cases(), text, tokenizer, findings)


def find_tokenizer(original: Original, given: Any, trust_remote_code: bool) -> Any:
    if given is not None and not isinstance(given, str | os.PathLike):
        return given
    if given is not None:
        path = os.fspath(given)
        name, _, revision = (path, "", "") if os.path.exists(path) else path.partition("@")
        return from_pretrained("AutoTokenizer", "model", name, revision or None, trust_remote_code)
    if not (name := original.config.get("_name_or_path", "")):
        return None
    try:
        found = from_pretrained("AutoTokenizer", "model", name, original.commit, trust_remote_code)
    except Error:
        return None
    # From a config.json alone, transformers makes a tokenizer that knows no text.
    return found if len(found) > len(found.get_added_vocab()) + 1 else None


def _random_rows(original: Original) -> TokenizedTexts:
    parts = original.module.modules()
    table = next((part for part in parts if hasattr(part, "num_embeddings")), None)
    if table is None or (original.pretrained is original.module and not original.takes(feeds.IDS)):
        raise bad_argument(
            Hint("This model does not take text, so it needs {--inputs}."), _NPZ_HINT
        )
    config = original.config
    has_types = config.get("type_vocab_size", 0) > 1 and original.takes(TYPES)
    rows = config.get("vocab_size") or table.num_embeddings
    return TokenizedTexts.at_random(rows, config.get("pad_token_id") or 0, has_types)


def _random_floats(graph: Graph) -> Trials:
    if any(port.shape is None or None in port.shape[2:] for port in graph.inputs):
        raise bad_argument(
            Hint("The graph leaves its sizes open, so it needs {--inputs}."), _NPZ_HINT
        )
    draw = np.random.default_rng(0)
    arrays = {
        port.name: draw.standard_normal([size or 5 for size in port.shape or ()], np.float32)
        for port in graph.inputs
    }
    return Trials("random numbers", from_arrays(arrays, graph).cases, findings=[_RANDOM])


def _read_npz(path: str) -> Arrays:
    with system_errors(path), open(path, "rb") as file:
        try:
            if sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()) > MAX_ARRAY_BYTES:
                raise ValueError(f"it holds more than {size(MAX_ARRAY_BYTES)}")
            file.seek(0)
            return {n: np.asarray(a) for n, a in np.load(file, allow_pickle=False).items()}
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            cause = f"This cannot be read as an .npz file of arrays ({cause_of(error)})."
            raise Error("bad-inputs", cause, Where(path), _NPZ_HINT) from None
