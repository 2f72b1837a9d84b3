"""Times calls so that their ratios hold on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

ROUNDS = 3
LONGEST_BURST = 7  # calls
BURST_MILLISECONDS = 40


def finished(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """A call that waits for its results."""
    return lambda: jax.block_until_ready(function(*arguments))


def median_milliseconds(*calls: Callable[[], Any], repeats: int = 21) -> list[float]:
    """Calls take turns, so that a busy spell slows them alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(repeats):
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            taken.append(1000 * (time.perf_counter() - start))
    return [statistics.median(taken) for taken in times]


def steady_milliseconds(*calls: Callable[[], Any]) -> list[float]:
    """Return each call's median time when it is repeated. The calls take turns, in bursts.

    A call that frees much memory leaves the next one to pay for fresh pages, so a burst starts untimed.
    """
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, taken in zip(calls, times, strict=True):
            call()
            burst: list[float] = []
            while len(burst) < LONGEST_BURST and sum(burst) < BURST_MILLISECONDS:
                burst += median_milliseconds(call, repeats=1)
            taken += burst
    return [statistics.median(taken) for taken in times]
