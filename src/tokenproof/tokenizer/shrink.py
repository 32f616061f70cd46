"""Cutting a failing text down to the least that still fails."""

from collections.abc import Callable

# Bounds the work on a text that fails only when it is long.
_MOST_CHARACTERS_TRIED = 20_000_000
_LEAST_COST_OF_A_TRY = 1_000
_COST_OF_A_SLOW_TRY = 250_000


def shrink(text: str, fails: Callable[[str], bool], is_slow: bool = False) -> str:
    """Remove ever smaller stretches, until no single character can go.

    `is_slow` says that each try starts a program, so that only a few are made.
    """
    least_cost = _COST_OF_A_SLOW_TRY if is_slow else _LEAST_COST_OF_A_TRY
    budget = _MOST_CHARACTERS_TRIED
    step = max(1, len(text) // 2)
    while text and budget > 0:
        length_before, start = len(text), 0
        while start < len(text) and budget > 0:
            candidate = text[:start] + text[start + step :]
            budget -= len(candidate) + least_cost
            if fails(candidate):
                text = candidate
            else:
                start += step
        if step == 1 and len(text) == length_before:
            break
        step = max(1, min(step, len(text)) // 2)
    return text
