"""The orders in which the vendor reduces one tile. docs/numerics.md and docs/pypto.md state them."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from npujax.ops import floats
from npujax.ops.dtypes import BF16, F16, F32, DType
from npujax.ops.elementwise import OPS, apply
from npujax.ops.identities import identity_value
from npujax.ops.intervals import sums
from npujax.ops.intervals.values import Interval
from npujax.ops.numerics import Numerics, Path
from npujax.ops.sizes import ceil_div, round_up
from npujax.ops.xla import LARGE, computed_once

GROUP_BYTES = 256  # what one cross-lane instruction reduces
_MOST_UNROLLED = 16  # additions in a row; a longer chain is quicker to compile as a loop
_MOST_READS = 12  # for each value that a pass writes; with more, XLA stores the terms whole

Combine = Callable[[jax.Array, jax.Array], jax.Array]


def _largest_of_intervals(x: jax.Array, dtype: DType, axes: tuple[int, ...]) -> jax.Array:
    return Interval(*(jnp.max(end, axes, initial=-jnp.inf) for end in Interval.of(x))).encoded


def _least_of_intervals(x: jax.Array, dtype: DType, axes: tuple[int, ...]) -> jax.Array:
    return Interval(*(jnp.min(end, axes, initial=jnp.inf) for end in Interval.of(x))).encoded


_ON_INTERVALS: dict[str, Callable[[jax.Array, DType, tuple[int, ...]], jax.Array]] = {
    "add": sums.summed,
    "maximum": _largest_of_intervals,
    "minimum": _least_of_intervals,
}


def identity(numerics: Numerics, name: str, dtype: DType) -> jax.Array:
    """Return the value that a reduction with op `name` starts from."""
    # On the fast path NaN would call for an exact run. An infinity differs only on data that is all NaN.
    if numerics.path is Path.FAST:
        name = {"maxnum": "maximum", "minnum": "minimum"}.get(name, name)
    return numerics.constant(identity_value(name, dtype), dtype)


def neutral(numerics: Numerics, name: str, dtype: DType) -> jax.Array:
    """Return the value that changes no operand: unlike +0, it leaves a -0 as it is."""
    if dtype.is_float and name == "add":
        return numerics.constant(-0.0, dtype)
    return identity(numerics, name, dtype)


def only_chooses(numerics: Numerics, op: str) -> bool:
    """Whether a reduction gives one of its elements, with no tangent or interval to work out."""
    return numerics.path in (Path.FAST, Path.EXACT) and op in ("maximum", "minimum")


def reduce_tile(
    numerics: Numerics,
    name: str,
    dtype: DType,
    x: jax.Array,
    axes: Sequence[int],
    counts: Sequence[int | jax.Array] | None = None,
    layers: Sequence[int] = (),
) -> jax.Array:
    """Reduce `axes` of an encoded array with op `name`, one at a time, outermost first.

    `counts` says how many leading values along each of `axes` take part; these may be run-time values.
    If `x` is not in memory, but combines several arrays lane by lane, `layers` may give their lengths along
    the first of `axes`. That only saves time.
    """
    padding = neutral(numerics, name, dtype)
    if numerics.path is Path.INTERVAL and dtype.is_float and name in _ON_INTERVALS:
        for axis, count in zip(axes, counts or (), strict=False):
            x = jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, axis) < count, x, padding)
        return numerics.decisions.settled(_ON_INTERVALS[name](x, dtype, tuple(axes)))
    is_large = numerics.in_float32 and x.size >= LARGE

    def reduced(x: jax.Array, combine: Combine, padding: jax.Array) -> jax.Array:
        for axis, count in zip(axes, counts or [x.shape[axis] for axis in axes], strict=True):
            group = GROUP_BYTES // dtype.itemsize if axis == x.ndim - 1 else 1
            if not isinstance(count, int):
                x = _combine_segments_at_run_time(x, axis, count, group, combine, padding)
            elif is_large and count > group:
                lengths = layers if layers and axis == axes[0] else [count]
                x = _first_pass(lax.slice_in_dim(x, 0, count, axis=axis), axis, group, combine, lengths)
            else:
                x = _combine_segments(lax.slice_in_dim(x, 0, count, axis=axis), axis, group, combine, padding)
            x = _fold(x, axis, group, combine, is_large)
        return lax.squeeze(x, tuple(axes))

    if numerics.path is Path.FAST and dtype in (F32, BF16, F16) and OPS[name].chooses:
        orient = jnp.negative if name in ("maximum", "maxnum") else jnp.positive
        least = reduced(orient(floats.to_float32(x, dtype)), _lesser_or_any_nan, jnp.float32(jnp.inf))
        return floats.from_float32(orient(least), dtype)
    return reduced(x, functools.partial(apply, numerics, name, dtype), padding)


def _lesser_or_any_nan(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return the minimum in three instructions, for the fast path, on which a NaN's bits do not matter.

    It ors the bits of two selects. They differ only for two zeros, where -0 then wins, and for a NaN, which
    stays a NaN.
    """
    bits = floats.to_bits(jnp.where(a < b, a, b)) | floats.to_bits(jnp.where(b < a, b, a))
    return floats.from_bits(bits, F32)


def sum_by_groups(numerics: Numerics, dtype: DType, x: jax.Array) -> jax.Array:
    """Sum the last axis as PyPTO does: each group as a tree, then the groups in turn from +0.

    Zeros of either sign at the end of the axis leave the result as it is.
    """

    def add(a: jax.Array, b: jax.Array) -> jax.Array:
        return apply(numerics, "add", dtype, a, b)

    zero = identity(numerics, "add", dtype)
    *outer, count = x.shape
    group = min(GROUP_BYTES // dtype.itemsize, 1 << (count - 1).bit_length())
    groups = _padded(x, x.ndim - 1, round_up(count, group), zero).reshape(*outer, -1, group)
    is_large = numerics.in_float32 and x.size >= LARGE
    totals = jnp.moveaxis(_fold(groups, x.ndim, group, add, is_large)[..., 0], -1, 0)
    start = jnp.broadcast_to(zero, outer)
    if len(totals) <= _MOST_UNROLLED:
        return functools.reduce(add, totals, start)
    return lax.scan(lambda total, part: (add(total, part), None), start, totals)[0]


def _segment_length(count: int, group: int) -> int:
    """Return half the largest power of two in `count`, but at least a group."""
    return max((1 << count.bit_length()) // 4, group)


def _padded(x: jax.Array, axis: int, length: int, padding: jax.Array) -> jax.Array:
    widths = [(0, length - size if dim == axis else 0, 0) for dim, size in enumerate(x.shape)]
    return x if length == x.shape[axis] else lax.pad(x, padding, widths)


def _combine_segments(x: jax.Array, axis: int, group: int, combine: Combine, padding: jax.Array) -> jax.Array:
    """Cut the axis into segments and combine them left to right, leaving a power of two of lanes."""
    count = x.shape[axis]
    # Lanes beyond the next power of two would hold nothing but padding.
    length = min(_segment_length(count, group), 1 << max(count - 1, 0).bit_length())
    total = _padded(lax.slice_in_dim(x, 0, min(length, count), axis=axis), axis, length, padding)
    for start in range(length, count, length):
        segment = lax.slice_in_dim(x, start, min(start + length, count), axis=axis)
        total = combine(total, _padded(segment, axis, length, padding))
    return total


def _combine_segments_at_run_time(
    x: jax.Array, axis: int, count: jax.Array, group: int, combine: Combine, padding: jax.Array
) -> jax.Array:
    """Do as `_combine_segments` does, for a run-time count. Lanes beyond the true length get padding."""
    count = count.astype(jnp.int32)
    if x.shape[axis] <= group:  # there is only one segment
        x = _combine_segments(x, axis, group, combine, padding)
        return jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, axis) < count, x, padding)
    width = _segment_length(x.shape[axis], group)
    length = jnp.maximum(jnp.int32(1) << jnp.maximum(30 - lax.clz(count), 0), group)
    x = _padded(x, axis, 4 * width, padding)  # there are never more than four segments
    lane = lax.broadcasted_iota(jnp.int32, [width if dim == axis else 1 for dim in range(x.ndim)], axis)

    def segment(number: int) -> jax.Array:
        present = (lane < length) & (number * length + lane < count)
        return jnp.where(present, lax.dynamic_slice_in_dim(x, number * length, width, axis), padding)

    return combine(combine(combine(segment(0), segment(1)), segment(2)), segment(3))


def _first_pass(x: jax.Array, axis: int, group: int, combine: Combine, layers: Sequence[int]) -> jax.Array:
    """Do as `_combine_segments` and the first levels of `_fold` do, in one pass and with no padding.

    XLA would store a padded segment, and with it all of `x`. So the lanes are computed in parts, which
    end where a segment or a layer does.
    """
    count = x.shape[axis]
    length = _segment_length(count, group)
    width = length
    while width > group and sum(ceil_div(layer, width // 2) for layer in layers) <= _MOST_READS:
        width //= 2

    def lanes(start: int, size: int, folded_to: int) -> jax.Array:
        """Return `size` lanes from `start` on, as they are once the axis is down to `folded_to` lanes."""
        if folded_to < length:
            return combine(lanes(start, size, 2 * folded_to), lanes(start + folded_to, size, 2 * folded_to))
        segments = (lax.slice_in_dim(x, at, at + size, axis=axis) for at in range(start, count, length))
        return functools.reduce(combine, segments)

    edges = sorted({0, width, *(end % width for end in (count, *layers))})
    parts = [lanes(start, end - start, width) for start, end in itertools.pairwise(edges)]
    # Without the barrier, XLA would concatenate anew for each slice that the next pass takes.
    return lax.optimization_barrier(jnp.concatenate(list(map(computed_once, parts)), axis))


def _fold(x: jax.Array, axis: int, group: int, combine: Combine, is_large: bool) -> jax.Array:
    """Reduce a power of two of lanes to one: half with half down to a group, then neighbours in pairs."""
    for level in range(1, x.shape[axis].bit_length()):
        if x.shape[axis] > group:
            x = combine(*jnp.split(x, 2, axis))
        else:
            x = combine(lax.slice_in_dim(x, 0, None, 2, axis), lax.slice_in_dim(x, 1, None, 2, axis))
        # A pass reads eight values for each that it writes. Left alone, XLA cuts the tree at poor places.
        if is_large and (level % 3 == 0 or x.shape[axis] == 1):
            x = computed_once(x)
    return x
