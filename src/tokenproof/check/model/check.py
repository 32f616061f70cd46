"""`check_model`: from arguments to one report on every engine."""

import math
import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from tokenproof.base.arguments import bad_argument, idle_flag, require_integer, require_number
from tokenproof.base.arrays import smallest_tolerance
from tokenproof.base.extras import require
from tokenproof.base.files import StrPath
from tokenproof.base.findings import SEVERITIES, Finding, is_ok
from tokenproof.base.hints import Hint
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.base.report.report import Report
from tokenproof.check.model import engines, feeds
from tokenproof.check.model import inputs as sources
from tokenproof.check.model.feeds import IDS, MASK, Case
from tokenproof.check.model.graph import Graph
from tokenproof.check.model.inputs import Trials
from tokenproof.check.model.judge import Judge
from tokenproof.check.model.original import Original, open_original
from tokenproof.check.model.positions import settle_positions
from tokenproof.check.model.report import EngineFigures, Latency, ModelFigures
from tokenproof.check.model.trial import Trial
from tokenproof.check.model.verdict import Verdict
from tokenproof.check.model.vocabulary import try_every_id
from tokenproof.check.model.wiring import Rejected, wire
from tokenproof.inputs.input import Inputs
from tokenproof.inputs.keywords import SampleKeywords, read_settings
from tokenproof.inputs.options import ReadOptions
from tokenproof.inputs.sample import read_documents
from tokenproof.tokenizer.pretrained import model_size

_DOCUMENTS_READ = 32
_LENGTHS_A_TRACE_BAKES_IN = (*range(2, 65), 128, 256, 384, 512)


@hints_name_keywords
def check_model(
    name_or_module: Any,
    against: Any = None,
    *,
    engine: Any = (),
    text: Inputs | None = None,
    tokenizer: Any = None,
    inputs: StrPath | Mapping[str, Any] | None = None,
    max_length: int | None = None,
    tolerance: float | None = None,
    floor: float | None = None,
    trust_remote_code: bool = False,
    **keywords: Unpack[SampleKeywords],
) -> Report:
    """Compare a PyTorch model, by hub name, folder or object, with an export of it.

    `against` is an ONNX file. `engine` names one or several engines to run that file on or,
    without one, to export to. Either may also be your own engine: a callable from a dict of NumPy
    arrays, named as the model's arguments, to an array, a sequence or a dict of them. Its
    `precision` attribute, if any, is "float32", "float16", "bfloat16" or "int8".
    The other keywords are the flags of `tokenproof check model`.
    """
    if tolerance is not None:
        require_number("--tolerance", tolerance, 0)
    if floor is not None:
        require_number("--floor", floor, 0, 1)
    if max_length is not None:
        require_integer("--max-length", max_length, 1)
    if text is not None and inputs is not None:
        raise bad_argument(
            Hint("{--text} and {--inputs} both say what the model is given."), "Give only one."
        )
    wanted, graph = _engines_and_graph(engine, against)
    arrays = None if inputs is None else sources.read_arrays(inputs)
    options = ReadOptions(**read_settings(keywords))
    texts, findings = read_documents(text, options, _DOCUMENTS_READ)
    original = open_original(name_or_module, graph, trust_remote_code)
    with (
        original.evaluating(),
        warnings.catch_warnings(action="ignore"),
        tempfile.TemporaryDirectory(prefix="tokenproof-") as scratch,
    ):
        if arrays is None:
            tokenizer = sources.find_tokenizer(original, tokenizer, trust_remote_code)
            trials = sources.from_text(original, graph, tokenizer, texts, max_length)
        else:
            trials = sources.from_arrays(arrays, graph)
            for flag, value in (("--tokenizer", tokenizer), ("--max-length", max_length)):
                if value is not None:
                    findings.append(idle_flag(flag, Hint("{--inputs} is used as it is")))
        workshop = engines.Workshop(original, graph, trials.typical.feed, Path(scratch))
        made = map(workshop.engine, wanted)
        report = _compare(original, trials, made, tolerance, floor, is_given=graph is not None)
    report.findings += [*original.findings, *trials.findings, *findings]
    report.findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    return report


def _engines_and_graph(engine: Any, against: Any) -> tuple[list[Any], Graph | None]:
    wanted = [engine] if isinstance(engine, str) or callable(engine) else list(engine or ())
    if callable(against):
        wanted, against = [against, *wanted], None
    if against is not None and not isinstance(against, str | os.PathLike):
        raise bad_argument(
            f"`against` must be a path or a callable, not a {type(against).__name__}."
        )
    runs_graph = any(isinstance(each, str) and each != "torch.compile" for each in wanted)
    if not wanted or (against is not None and not runs_graph):
        wanted.insert(0, "onnxruntime")
    for each in wanted:
        engines.require_installed(each)
    distinct = [each for number, each in enumerate(wanted) if each not in wanted[:number]]
    return distinct, None if against is None else Graph.open(against)


def _compare(
    original: Original,
    trials: Trials,
    made: Iterable[engines.ModelEngine],
    tolerance: float | None,
    floor: float | None,
    is_given: bool,
) -> Report:
    """`is_given` says that the graph is the user's, and not an export of our own."""
    judge = Judge(original, trials.typical, trials.cases[0])
    runs = [Trial(wire(original, engine, trials.typical), judge, tolerance) for engine in made]
    findings: list[Finding] = []
    for run in runs:
        run.match(trials.typical)
        if is_given or run.wiring.engine.graph is None:
            findings += settle_positions(run, trials.cases)
    # Case by case, since all of a language model's logits would not fit in memory.
    for case in trials.cases:
        expected = original(case.feed)
        for run in runs:
            for form in _forms(run, case, trials):
                run.run(form, expected)
    own_time = Latency.of(partial(original, trials.typical.feed))
    rows = []
    for run in runs:
        _try_its_own_shape(run, trials)
        verdict = Verdict(run, trials, floor)
        # It is the slowest part, and a model that has failed already would fail on every id.
        found = try_every_id(run, trials.text) if trials.text and not verdict.has_failed else []
        found += verdict.findings()
        rows.append(_row(run, verdict, found, trials.typical, own_time))
        findings += found + _default_precision(run, trials)
    heads, hidden_size = model_size(original.config)
    figures = ModelFigures(
        model=original.name,
        commit=original.commit,
        model_class=type(original.module).__name__,
        heads=heads,
        hidden_size=hidden_size,
        reference=f"torch {require('torch', 'model', 'check model').__version__}",
        source=trials.source,
        samples=sum(feeds.batch_size(case.feed) or 1 for case in trials.cases),
        timed_shape=list(next(iter(trials.typical.feed.values())).shape),
        latency=own_time,
        engines=rows,
    )
    return Report(findings, figures)


def _default_precision(run: Trial, trials: Trials) -> list[Finding]:
    """Say what an engine's own lower precision would cost. It has no part in the verdict."""
    if (engine := run.wiring.engine.by_default) is None:
        return []
    trial = Trial(wire(run.wiring.original, engine, trials.typical), run.judge, None)
    trial.match(trials.typical)
    error = smallest_tolerance(trial.attempt(trials.typical).error)
    measured = f" There it is off by {error:.2g} (relative L2) on one batch." if error else ""
    message = (
        f"By default, {engine.name} runs this graph in {engine.precision} on this processor."
        f"{measured} The verdict is for the graph's own precision."
    )
    hint = "To serve what was checked, set INFERENCE_PRECISION_HINT to f32."
    return [Finding("engine-lowers-precision", "note", message, actual=error, hint=hint)]


def _forms(run: Trial, case: Case, trials: Trials) -> list[Case]:
    """The variants of a case to run: all at once and, with a cache, token by token."""
    wiring = run.wiring
    if not feeds.has_tokens(case.feed):
        return [case]
    pads_left = not feeds.real_tokens(case.feed)[:, 0].all()
    if pads_left and trials.text and MASK not in wiring.inputs.values():
        return []
    length = case.feed[IDS].shape[1]
    if wiring.cache is None or length == 1:
        return [case]
    # Short texts go one token at a time from near their start, and long ones only at their end.
    prefill = max(min(2, length - 1), length - 16)
    return [case, Case(f"{case.name}, step by step", case.feed, prefill)]


def _try_its_own_shape(run: Trial, trials: Trials) -> None:
    """A graph that refuses other shapes can still be wrong in the one that it was traced with."""
    graph = run.wiring.engine.graph
    if trials.text is None or graph is None or any(o.kind == "values" for _, o in run.results[:1]):
        return
    declared = next((p.shape for p in graph.inputs if run.wiring.inputs.get(p.name) == IDS), None)
    batch, length = declared if declared and len(declared) == 2 else (None, None)
    lengths = [length] if length else _LENGTHS_A_TRACE_BAKES_IN
    for tried in lengths:
        case = Case("its own shape", trials.text.of_shape(batch or 1, tried))
        try:
            run.wiring.run(case)
        except Rejected:
            continue
        run.run(case, run.wiring.original(case.feed))
        return


def _row(
    run: Trial, verdict: Verdict, found: list[Finding], timed: Case, own_time: Latency
) -> EngineFigures:
    wiring = run.wiring
    try:
        feed = next(wiring.steps(timed))[1]
        time = Latency.of(partial(wiring.engine, feed))
    except Rejected:
        time = None
    errors: dict[str, float] = {}
    for case, outcome in run.results:
        errors[case.name] = max(errors.get(case.name, 0), outcome.error)
    largest = verdict.largest_error if wiring.outputs else math.inf
    passed = "lossy" if run.is_lossy else "matches"
    return EngineFigures(
        name=wiring.engine.name,
        precision=run.precision,
        verdict=passed if is_ok(found) else "differs",
        tolerance=None if run.is_lossy and run.tolerance is None else run.limit,
        largest_error=largest if math.isfinite(largest) else None,
        smallest_tolerance=smallest_tolerance(largest),
        cases={name: error if math.isfinite(error) else None for name, error in errors.items()},
        figures={name: figures.result() for name, figures in run.figures.items() if figures},
        inputs=wiring.inputs,
        outputs=wiring.outputs,
        matched_by=wiring.matched_by,
        cache_tensors=len(wiring.cache.pairs) if wiring.cache else 0,
        diagnosis=verdict.diagnosis,
        layers=verdict.layers,
        latency=time,
        speed_up=own_time.median_ms / time.median_ms if time else None,
    )
