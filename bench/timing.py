"""Times calls so that their ratios hold on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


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


def milliseconds_within(seconds: float, *calls: Callable[[], Any]) -> list[float]:
    """Return medians of 5 to 21 turns: as many as fit, if each call has this long on average."""
    one_turn = sum(median_milliseconds(*calls, repeats=1)) / 1000
    repeats = int(np.clip(seconds * len(calls) / one_turn, 5, 21))
    return median_milliseconds(*calls, repeats=repeats)
