"""Exports of causal models that are not told their positions, and so must count them."""

from dataclasses import replace

from tokenproof.base.findings import Finding
from tokenproof.check.model.cases import LEFT_PADDED
from tokenproof.check.model.feeds import MASK, POSITIONS, Case
from tokenproof.check.model.judge import LIMITS
from tokenproof.check.model.trial import Trial
from tokenproof.check.model.wiring import Rejected


def settle_positions(run: Trial, cases: list[Case]) -> list[Finding]:
    """After padding on the left, `generate` counts positions from the first real token.

    If the engine does that by itself, the model is given those positions from now on.
    """
    original, inputs = run.wiring.original, run.wiring.inputs.values()
    case = next((case for case in cases if case.name == LEFT_PADDED), None)
    if case is None or POSITIONS in inputs or MASK not in inputs or not original.takes(POSITIONS):
        return []
    try:
        actual = run.wiring(case)
    except Rejected:
        return []
    plain = original(case.feed)
    counted = replace(original, also_given={*original.also_given, POSITIONS})(case.feed)
    # Rotary positions are relative, so they do not depend on where the count begins.
    if run.judge.outcome(case.feed, counted, plain).error <= LIMITS[original.precision]:
        return []
    errors = [run.judge.outcome(case.feed, side, actual).error for side in (counted, plain)]
    if errors[0] < errors[1]:
        original.also_given.add(POSITIONS)
        return []
    message = (
        f"{run.wiring.engine.name} takes no position_ids, and counts positions through the "
        "padding. Rows that are padded on the left get other outputs than generate() gives them."
    )
    hint = "Export it with position_ids, or serve it without padding on the left."
    return [Finding("positions-missing", "warning", message, hint=hint)]
