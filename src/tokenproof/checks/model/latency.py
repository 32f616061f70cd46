"""How long one call takes."""

import time
from collections.abc import Callable

import numpy as np

_WARM_UP_CALLS = 2
_FEWEST_CALLS, _MOST_CALLS = 5, 100
_SECONDS = 1.0


def latency(call: Callable[[], object]) -> dict[str, float]:
    for _ in range(_WARM_UP_CALLS):
        call()
    times: list[float] = []
    while len(times) < _FEWEST_CALLS or (sum(times) < _SECONDS and len(times) < _MOST_CALLS):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    median, p95 = np.percentile(times, [50, 95]) * 1000
    return {"median_ms": float(median), "p95_ms": float(p95), "calls": len(times)}
