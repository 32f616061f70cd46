"""Trying every row of the embedding table, which text alone would never reach.

Running the whole model on all ids can take hours. So where a graph's lookup can be cut out, that
alone is run, and only the rows that it gets wrong go through the model.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import relative_error
from tokenproof.base.files import raise_if_out_of_memory
from tokenproof.base.findings import Finding, Where
from tokenproof.base.wording import count
from tokenproof.check.model import feeds
from tokenproof.check.model.cases import TextCases
from tokenproof.check.model.engines import open_session
from tokenproof.check.model.feeds import Arrays, Case
from tokenproof.check.model.figures import Figures, Limit, missed
from tokenproof.check.model.graph import Graph, read_model, subgraphs_of
from tokenproof.check.model.judge import LIMITS
from tokenproof.check.model.original import Original
from tokenproof.check.model.trial import Trial

RARE_TOKENS = "rare tokens"
_ROWS_IN_A_BATCH = 8
_WORST_IDS_TRIED = 8
# Up to this many weights times ids, running the whole model takes a few seconds.
_MOST_CHEAP_PRODUCTS = 1e11
# Rounding a sound table to 8 or 4 bits moves no row by this share of a usual row's size.
_BEYOND_ROUNDING = 0.5
# Consecutive ids are no real text, so a sound quantized model agrees less on them.
_LIMITS_FOR_ANY_IDS = [Limit("top1_agreement", least=0.1), Limit("median_error", most=0.9)]
_WHOLE_TABLE = "Export and quantize the model again, with its whole embedding table."


class _EmbeddingTable(NamedTuple):
    path: str
    rows: NDArray[Any]


def try_every_id(run: Trial, text: TextCases) -> list[Finding]:
    """Adds cases to the trial. A quantized engine fails no case, so it gets a fault instead."""
    original = run.wiring.original
    if not run.wiring.outputs or not (table := _table_of(original)):
        return []
    errors = _lookup_errors(run, text, table)
    if errors is not None:
        limit = _BEYOND_ROUNDING if run.is_lossy else LIMITS[run.precision]
        wrong = np.flatnonzero(~(errors <= limit))
        if len(wrong) and run.is_lossy:
            return [_wrong_rows(run, table, wrong)]
        if len(wrong):
            worst = np.sort(wrong[np.argsort(-errors[wrong])[:_WORST_IDS_TRIED]])
            _run(run, text.of_ids(worst[:, None]))
    weights = sum(weight.numel() for weight in original.module.parameters())
    if errors is None or weights * len(table.rows) <= _MOST_CHEAP_PRODUCTS:
        return _run_all(run, text, table, judges_rounded=errors is None)
    return []


def _table_of(original: Original) -> _EmbeddingTable | None:
    tables = [
        (name, part)
        for name, part in original.module.named_modules()
        if hasattr(part, "num_embeddings") and hasattr(part, "weight")
    ]
    size = original.config.get("vocab_size")
    for name, part in [pair for pair in tables if pair[1].num_embeddings == size] or tables:
        return _EmbeddingTable(original.prefix + name, feeds.as_array(part.weight))
    return None


def _batches(size: int, length: int) -> Iterator[NDArray[np.int64]]:
    """All ids. The last batch is filled up from the start."""
    step = _ROWS_IN_A_BATCH * length
    for first in range(0, size, step):
        yield (np.arange(first, first + step) % size).reshape(-1, length)


def _run(run: Trial, feed: Arrays) -> dict[str, Figures]:
    """The trial's own figures are about real text, so these cases get others."""
    figures: dict[str, Figures] = {}
    run.run(Case(RARE_TOKENS, feed), run.wiring.original(feed), figures)
    return figures


def _run_all(
    run: Trial, text: TextCases, table: _EmbeddingTable, judges_rounded: bool
) -> list[Finding]:
    for ids in _batches(len(table.rows), text.row_length):
        if run.failures():
            break
        figures = _run(run, text.of_ids(ids))
        if run.failures():  # Each id alone makes a smaller example, if one fails by itself.
            together = run.results.pop()
            _run(run, text.of_ids(ids.reshape(-1, 1)))
            run.results.append(together)
        for name, own in figures.items():
            if judges_rounded and (miss := missed(own, _LIMITS_FOR_ANY_IDS)):
                message = (
                    f"On the ids from {ids.flat[0]} to {ids.max()}, {name} of "
                    f"{run.wiring.engine.name} has {miss[0].figure} {miss[1]:.4g}."
                )
                return [Finding("beyond-rounding", "fault", message, hint=_WHOLE_TABLE)]
    return []


def _lookup_errors(
    run: Trial, text: TextCases, table: _EmbeddingTable
) -> NDArray[np.float32] | None:
    """For each id, how far the graph's row is from the model's. None if the graph hides them."""
    if (graph := run.wiring.engine.graph) is None:
        return None
    sizes = np.linalg.norm(table.rows, axis=1).astype(np.float32)
    sizes = np.maximum(sizes, np.median(sizes))
    errors = np.zeros(len(table.rows), np.float32)
    try:
        if not (names := _lookups(run, graph, text, table)):
            return None
        look_up = _VocabularyPart(run, graph, names)
        for ids in _batches(len(table.rows), text.row_length):
            for found in look_up(text.of_ids(ids)):
                distances = np.linalg.norm(found - table.rows[ids], axis=-1)
                errors[ids] = np.maximum(errors[ids], distances / sizes[ids])
    except Exception as error:  # Whatever stops a part of the graph, the whole is run instead.
        raise_if_out_of_memory(error)
        return None
    return errors


def _lookups(run: Trial, graph: Graph, text: TextCases, table: _EmbeddingTable) -> list[str]:
    """The graph's tensors that hold the table's rows. They are known by their values."""
    nodes = read_model(graph.path).graph.node
    gathered = {node.output[0] for node in nodes if node.op_type.startswith("Gather")}
    restored = (node for node in nodes if node.op_type == "DequantizeLinear")
    names = sorted(gathered | {node.output[0] for node in restored if node.input[0] in gathered})
    ids = text.of_shape(2, text.row_length)[feeds.IDS]
    expected = table.rows[ids]
    return [
        name
        for name, found in zip(
            names, _VocabularyPart(run, graph, names)(text.of_ids(ids)), strict=True
        )
        if found.shape == expected.shape and relative_error(expected, found) < _BEYOND_ROUNDING
    ]


class _VocabularyPart:
    """As much of a graph as these tensors need."""

    def __init__(self, run: Trial, graph: Graph, names: list[str]) -> None:
        model, needed = read_model(graph.path), set(names)
        for number in reversed(range(len(model.graph.node))):
            node = model.graph.node[number]
            if needed.isdisjoint(node.output) or subgraphs_of(node):
                del model.graph.node[number]
            else:
                needed.update(node.input)
        for values in (model.graph.input, model.graph.initializer):
            for number in reversed(range(len(values))):
                if values[number].name not in needed:
                    del values[number]
        del model.graph.output[:]
        for name in names:
            model.graph.output.add().name = name
        self._session, self._names = open_session(graph.path, model), names
        self._wiring, self._ports = run.wiring, [p for p in graph.inputs if p.name in needed]

    def __call__(self, feed: Arrays) -> list[NDArray[Any]]:
        roles, cache = self._wiring.inputs, self._wiring.cache
        feed = feeds.completed(feed, set(roles.values()))
        given = cache.empty(len(feed[feeds.IDS])) if cache else {}
        given |= {name: feed[role] for name, role in roles.items() if role in feed}
        inputs = {port.name: given[port.name].astype(port.dtype) for port in self._ports}
        return list(self._session.run(self._names, inputs))


def _wrong_rows(run: Trial, table: _EmbeddingTable, wrong: NDArray[np.intp]) -> Finding:
    message = (
        f"{run.wiring.engine.name} differs here by more than rounding explains: for "
        f"{count(len(wrong), 'id')}, the first being {wrong[0]}, it looks up another row."
    )
    return Finding("beyond-rounding", "fault", message, Where(module=table.path), hint=_WHOLE_TABLE)
