"""Finds the causes that show in the device's values alone, with no kernel to run."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npujax.diagnostics import plural
from npujax.golden import numbers
from npujax.golden.case import Input, Output, TileMap
from npujax.golden.explain.accumulators import NARROW_TYPES
from npujax.golden.numbers import Array
from npujax.ops.dtypes import DType
from npujax.pypto.layouts import BLOCK_BYTES, FRACTAL_LINES

_BLOCK_SIZES = (16, 32, 64, 128)
_SAMPLES = 8  # wrong values that are looked for elsewhere in the golden
_MOST_MATCHES = 1 << 16  # the most matches that count for each such value
_REACH = 1 << 23  # the search goes this many elements to each side of the wrong value


@dataclass(frozen=True)
class Pattern:
    """A possible cause, with the values that the wrong elements would then hold."""

    code: str
    text: str
    values_at: Callable[[Array], Array]  # takes flat positions, and gives the values there
    is_rough: bool = False  # the device may miss the values by a rounding error


def misplaced(
    actual: Array, golden: Array, positions: Array, output: Output, inputs: Sequence[Input]
) -> Iterator[Pattern]:
    """Yield the patterns in which the wrong elements hold something else that lay in memory."""
    if positions.size <= 2:
        return
    flat = golden.reshape(-1)
    expected = flat[positions]
    found = actual.reshape(-1)[positions]
    distinct, counts = np.unique(numbers.bits(found), return_counts=True)
    if len(np.unique(numbers.bits(expected))) > 2:
        commonest = distinct[[counts.argmax()]].view(actual.dtype)
        is_flushed = (
            numbers.dtype_of(flat).is_float
            and numbers.is_subnormal(expected).all()
            and not numbers.anywhere(numbers.is_subnormal, actual)
        )
        if not is_flushed and np.isfinite(numbers.wide(expected)).any():
            text = f"the device holds {commonest[0]} there, whatever the golden"
            yield Pattern("constant", text, lambda positions: commonest)
    if len(distinct) < 3:  # so few would match almost anything
        return
    for each in inputs:
        if each.array.dtype == actual.dtype and each.array.size == actual.size:
            text = f"the device holds the input {each.name}, unchanged"
            yield Pattern("unchanged", text, each.array.reshape(-1).take)
    if golden.ndim >= 2:
        yield _rearranged("transposed", "the last two axes are swapped", golden.swapaxes(-1, -2))
        yield from _in_fractals(golden)
    is_inexact = output.label is not None and output.label.kind != "exact"
    for offset in _likely_offsets(flat, found, positions):
        text = f"stale data: the device holds the golden's values from {_offset_text(offset, output.tiles)}"
        yield Pattern("stale", text, functools.partial(_shifted, flat, offset), is_rough=is_inexact)


def _rearranged(code: str, text: str, view: Array) -> Pattern:
    """Return the pattern of a view of the golden. It is rough, as a device's sums have other last bits."""
    return Pattern(code, text, view.flat.__getitem__, is_rough=True)


def _in_fractals(golden: Array) -> Iterator[Pattern]:
    """Yield the patterns in which the golden's last two axes are cut into blocks, which lie otherwise."""
    rows, columns = golden.shape[-2:]

    def pattern(code: str, text: str, shape: tuple[int, ...], first: int, second: int) -> Pattern:
        return _rearranged(code, text, golden.reshape(-1, *shape).swapaxes(first, second))

    for size in _BLOCK_SIZES:
        if rows % size == columns % size == 0:
            text = f"blocks of {size} x {size} are transposed"
            yield pattern("transposed", text, (size, columns // size, size), 1, 3)
    for width in dict.fromkeys((BLOCK_BYTES // golden.itemsize, FRACTAL_LINES)):  # the second is that of Acc
        if rows % FRACTAL_LINES == columns % width == 0:
            strips = columns // width
            layout = f"the NZ layout, in strips of {width} columns"
            text = f"the device's output has {layout}, and the golden does not"
            yield pattern("layout", text, (rows, strips, width), 1, 2)
            text = f"the golden has {layout}, and the device's output does not"
            yield pattern("layout", text, (strips, rows, width), 1, 2)


def _shifted(flat: Array, offset: int, positions: Array) -> Array:
    return flat.take(positions + offset, mode="clip")


def _likely_offsets(flat: Array, found: Array, positions: Array) -> list[int]:
    """Return the two distances at which a sample of the wrong values turns up in the golden most often."""
    votes: Counter[int] = Counter()
    for sample in np.unique(np.linspace(0, found.size - 1, _SAMPLES).astype(int)):
        start = max(int(positions[sample]) - _REACH, 0)
        nearby = numbers.bits(flat)[start : positions[sample] + _REACH]
        offsets = np.flatnonzero(nearby == numbers.bits(found)[sample]) + start - positions[sample]
        votes.update(offsets[np.argsort(np.abs(offsets))[:_MOST_MATCHES]].tolist())
    return sorted(votes, key=lambda offset: (-votes[offset], abs(offset)))[:2]


def _offset_text(offset: int, tiles: TileMap | None) -> str:
    """Return words such as `512 elements earlier, 1 tile along axis 0`."""
    text = f"{abs(offset):,} elements {'earlier' if offset < 0 else 'later'}"
    if tiles is None:
        return text
    for axis, size in zip(tiles.axes, tiles.sizes, strict=True):
        steps, rest = divmod(abs(offset), size * math.prod(tiles.shape[axis + 1 :]))
        if not rest and 0 < steps * size < tiles.shape[axis]:
            text += f", {plural(steps, 'tile')} along axis {axis}"
    return text


def narrow_result(actual: Array, golden: Array, positions: Array, output: Output) -> Iterator[Pattern]:
    """Yield the patterns in which the wrong elements are near the golden, but fit in a 16-bit type."""
    if not numbers.dtype_of(actual).is_float or actual.itemsize < 4:
        return
    found = actual.reshape(-1)[positions]
    expected = golden.reshape(-1)[positions]
    is_near = numbers.distance(found, expected) < np.abs(numbers.wide(expected)) / 2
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
    """Return `x` rounded to `dtype`, and widened again."""
    return numbers.narrowed(x, dtype).astype(x.dtype)


def _through_at(flat: Array, dtype: DType, positions: Array) -> Array:
    return _through(flat[positions], dtype)


def rewritten_values(
    golden: Array, reference: Array | None
) -> Iterator[tuple[str, str, Callable[[Array], Array], Array]]:
    """Yield the causes that change only a device's last step.

    Each is a code, a text, an elementwise function, and the array that the function turns into the device's.
    """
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
