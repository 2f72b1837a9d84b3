"""Causes that show in the values alone, with no kernel to run. Each is a guess at the device's output."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npujax.golden import numbers
from npujax.golden.case import Input, Output
from npujax.golden.explain.accumulators import NARROW_TYPES
from npujax.golden.numbers import Array
from npujax.ops.dtypes import DType

_SAMPLES, _MOST_MATCHES, _REACH = 8, 1 << 16, 1 << 23


@dataclass(frozen=True)
class Pattern:
    code: str
    text: str
    values_at: Callable[[Array], Array]  # given row-major positions
    is_rough: bool = False  # the device may miss the values by a rounding error


def misplaced(
    actual: Array, golden: Array, positions: Array, output: Output, inputs: Sequence[Input]
) -> Iterator[Pattern]:
    """The wrong elements hold something that lay in memory, and no result of their own."""
    if positions.size <= 2:
        return
    flat = golden.reshape(-1)
    held = actual.reshape(-1)[positions]
    values, counts = np.unique(numbers.bits(held), return_counts=True)
    if len(np.unique(numbers.bits(flat)[positions])) > 2:
        value = values[[counts.argmax()]].view(actual.dtype)
        is_flushed = (
            numbers.dtype_of(flat).is_float
            and numbers.is_subnormal(flat[positions]).all()
            and not numbers.anywhere(numbers.is_subnormal, actual)
        )
        if not is_flushed and np.isfinite(numbers.wide(flat[positions])).any():
            yield Pattern(
                "constant", f"the device holds {value[0]} there, whatever the golden", lambda at: value
            )
    if len(values) < 3:  # so few would match almost anything
        return
    for each in inputs:
        if (each.array.dtype, each.array.size) == (actual.dtype, actual.size):
            yield Pattern(
                "unchanged", f"the device holds the input {each.name}, unchanged", each.array.reshape(-1).take
            )
    if golden.ndim >= 2:
        yield Pattern("transposed", "the last two axes are swapped", golden.swapaxes(-1, -2).flat.__getitem__)
    for offset, words in _offsets(flat, held, positions, output):
        text = f"stale data: the device holds the golden's values from {words}"
        yield Pattern("stale", text, functools.partial(_shifted, flat, offset))


def _shifted(flat: Array, offset: int, positions: Array) -> Array:
    return flat.take(positions + offset, mode="clip")


def _offsets(flat: Array, held: Array, positions: Array, output: Output) -> Iterator[tuple[int, str]]:
    """The distances at which a few of the wrong values turn up in the golden."""
    votes: Counter[int] = Counter()
    for sample in np.unique(np.linspace(0, held.size - 1, _SAMPLES).astype(int)):
        start = max(int(positions[sample]) - _REACH, 0)
        nearby = numbers.bits(flat)[start : positions[sample] + _REACH]
        offsets = np.flatnonzero(nearby == numbers.bits(held)[sample]) + start - positions[sample]
        votes.update(offsets[np.argsort(np.abs(offsets))[:_MOST_MATCHES]].tolist())
    for offset in sorted(votes, key=lambda offset: (-votes[offset], abs(offset)))[:2]:
        words = f"{abs(offset):,} elements {'earlier' if offset < 0 else 'later'}"
        if tiles := output.tiles:
            for axis, size in zip(tiles.axes, tiles.sizes, strict=True):
                steps, rest = divmod(abs(offset), size * int(np.prod(tiles.shape[axis + 1 :])))
                if not rest and 0 < steps * size < tiles.shape[axis]:
                    words += f", {steps} tile{'s' * (steps > 1)} along axis {axis}"
        yield offset, words


def narrow_result(actual: Array, golden: Array, positions: Array, output: Output) -> Iterator[Pattern]:
    """The wrong elements are near the golden, but have no more digits than a 16-bit type."""
    if not numbers.dtype_of(actual).is_float or actual.itemsize < 4:
        return
    held, expected = actual.reshape(-1)[positions], golden.reshape(-1)[positions]
    is_near = numbers.distance(held, expected) < np.abs(numbers.wide(expected)) / 2
    if is_near.mean() < 0.5:
        return
    is_sum = output.label is not None and output.label.kind == "order-dependent"
    for dtype in NARROW_TYPES[::-1]:  # most numbers of bfloat16 are also numbers of float16
        if np.mean(_through(expected, dtype) == expected) < 0.5:
            what = "its accumulator, or the result, was" if is_sum else "the result was"
            text = f"the device's values all fit in {dtype.numpy.name}, so {what} held in that type"
            values_at = functools.partial(_through_at, actual.reshape(-1), dtype)
            yield Pattern("accumulator" if is_sum else "narrow", text, values_at)


def _through(x: Array, dtype: DType) -> Array:
    return numbers.narrowed(x, dtype).astype(x.dtype)


def _through_at(flat: Array, dtype: DType, positions: Array) -> Array:
    return _through(flat[positions], dtype)


def rewritten_values(
    golden: Array, reference: Array | None
) -> Iterator[tuple[str, str, Callable[[Array], Array], Array]]:
    """How a device that differs in its last step alone would change each element, and of which array."""
    dtype = numbers.dtype_of(golden)
    if not dtype.is_float:
        return
    limit = numbers.largest(dtype)
    if numbers.anywhere(numbers.is_subnormal, golden):
        yield "flush", "subnormal results are flushed to zero", numbers.flushed, golden
    if numbers.anywhere(np.isinf, golden):
        text = "infinities are saturated to the largest number"
        yield "saturate", text, lambda x: numbers.wide(x).clip(-limit, limit).astype(x.dtype), golden
    if reference is not None:
        text = "the device works in higher precision: it gives the float64 reference, rounded once"
        yield "precision", text, lambda x: numbers.narrowed(x, dtype), reference
