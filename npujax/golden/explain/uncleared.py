"""Recognises an output that was not cleared, so that the device added its results onto what was there."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from npujax.golden import numbers
from npujax.golden.case import Case
from npujax.golden.explain.patterns import Pattern
from npujax.golden.numbers import Array
from npujax.ops.prefill import unwritten

CODE = "not-cleared"
OPENING = "the output was not cleared"
_MOST_RUNS = 1000


def start_of(case: Case, number: int) -> Array | None:
    """Return what a PyPTO Pro kernel's output holds before the run, if the kernel reads or updates it."""
    if case.origin.get("kernel", {}).get("kind") != "pypto":
        return None
    name = case.outputs[number].name
    return next((each.array for each in case.inputs if each.name == name and each.role == "tensor"), None)


def starts_from_zero(case: Case, number: int) -> bool:
    start = start_of(case, number)
    return start is not None and not numbers.anywhere(lambda x: x != 0, start)


def leftovers(actual: Array, golden: Array, positions: Array, *, is_known_sum: bool) -> Iterator[Pattern]:
    """Yield the patterns of results that were added onto the prefill, or onto those of earlier runs.

    Without `is_known_sum`, nothing is known of the kernel, and the text says so.
    """
    dtype = numbers.dtype_of(golden)
    if dtype.kind == "bool":
        return
    opening = OPENING if is_known_sum else f"if the kernel adds into its output, {OPENING}"
    flat = golden.reshape(-1)
    mark = unwritten(dtype)
    if is_known_sum or not dtype.is_float:
        text = f"{opening}: the results were added onto the prefill ({'NaN' if dtype.is_float else '0xA5'})"
        yield Pattern(CODE, text, functools.partial(_plus, flat, mark))
    with np.errstate(all="ignore"):
        ratios = numbers.wide(actual.reshape(-1)[positions]) / numbers.wide(flat[positions])
    ratios = ratios[np.isfinite(ratios)]
    runs = round(float(np.median(ratios))) if ratios.size else 0
    if 2 <= runs <= _MOST_RUNS:
        earlier = "an earlier run" if runs == 2 else f"{runs - 1:,} earlier runs"
        text = f"{opening}: it holds {runs:,} times the golden, as after {earlier}"
        yield Pattern(CODE, text, functools.partial(_times, flat, runs), is_rough=True)


def other_start(actual: Array, golden: Array, positions: Array) -> Iterator[Pattern]:
    """Yield the pattern in which every wrong sum is off by one constant, as if it had started from that."""
    if numbers.dtype_of(golden).kind == "bool" or positions.size <= 2:
        return
    flat = golden.reshape(-1)
    with np.errstate(all="ignore"):
        excess = actual.reshape(-1)[positions] - flat[positions]
    typical = excess[np.argsort(numbers.wide(excess))[excess.size // 2]]
    if np.isfinite(numbers.wide(typical)):
        text = f"{OPENING}: the results were added onto {typical!s}"
        yield Pattern(CODE, text, functools.partial(_plus, flat, typical), is_rough=True)


def _plus(flat: Array, start: Array, positions: Array) -> Array:
    with np.errstate(all="ignore"):
        return flat[positions] + start


def _times(flat: Array, runs: int, positions: Array) -> Array:
    dtype = numbers.dtype_of(flat)
    if dtype.is_float:
        return numbers.narrowed(numbers.wide(flat[positions]) * runs, dtype)
    return flat[positions] * np.asarray(runs).astype(flat.dtype)
