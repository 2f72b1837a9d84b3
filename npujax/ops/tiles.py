"""The array ops behind tile operations that are not elementwise. Each array has rows and columns.

Where only part of a tile is valid, the caller has padded the rest with a value that does no harm.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops import extremes, floats, reductions
from npujax.ops.arrays import ArrayOp, Encoded, RuleKind
from npujax.ops.dtypes import BOOL, I32, I64, U8, U32, DType
from npujax.ops.evaluate import Evaluator
from npujax.ops.indexing import take
from npujax.ops.intervals.values import Interval
from npujax.ops.numerics import Path
from npujax.ops.sorts import comparable

_POSITION_STEP = 64  # `find_matches` numbers the elements of a row in whole steps
_BUCKETS = 256


def _transpose(math: Evaluator, x: Encoded) -> list[Encoded]:
    return [x.moved(x.array.T)]


def _concatenate(math: Evaluator, *parts: Encoded, axis: int) -> list[Encoded]:
    return [parts[0].moved(jnp.concatenate([part.array for part in parts], axis))]


def _repeat_columns(math: Evaluator, x: Encoded, *, count: int, width: int) -> list[Encoded]:
    return [x.moved(jnp.repeat(x.array, count, axis=1)[:, :width])]


def _pack_rows(math: Evaluator, x: Encoded, width: Encoded, *, length: int) -> list[Encoded]:
    if width.static_size is not None:
        run = x.array[:, : width.static_size].ravel()[:length]
        run = jnp.pad(run, (0, length - run.size))
    else:
        row, column = jnp.divmod(lax.iota(np.int32, length), jnp.maximum(width.array.astype(np.int32), 1))
        run = take(x.array.ravel(), row * x.array.shape[1] + column)
    return [x.moved(run[None])]


def _scatter(
    math: Evaluator, x: Encoded, offsets: Encoded, mask: Encoded, *, rows: int, columns: int, order: str
) -> list[Encoded]:
    values = x.array.ravel()
    size = rows * columns
    places = jnp.where(mask.array, offsets.array, size).astype(np.int32).ravel()
    senders = jnp.full(size, -1, np.int32).at[places].max(lax.iota(np.int32, values.size), mode="drop")
    result = jnp.where(senders >= 0, take(values, senders), jnp.zeros((), values.dtype))
    return [x.moved(result.reshape((rows, columns), order=order))]


def _reinterpret(math: Evaluator, x: Encoded, *, dtype: DType) -> list[Encoded]:
    if not dtype.is_float:
        x = x.moved(lax.stop_gradient(x.array))
    return [math.bitcast(x, dtype, math.at)]


def _pack_bits(math: Evaluator, flags: Encoded) -> list[Encoded]:
    rows, columns = flags.array.shape
    octets = jnp.pad(flags.array, ((0, 0), (0, -columns % 8))).reshape(rows, -1, 8)
    return [Encoded((octets.astype(np.uint8) << lax.iota(np.uint8, 8)).sum(2, np.uint8), U8)]


def _unpack_bits(math: Evaluator, packed: Encoded, *, width: int) -> list[Encoded]:
    bits = jnp.unpackbits(packed.array, axis=1, count=width, bitorder="little")
    return [Encoded(bits != 0, BOOL)]


def _reduce(math: Evaluator, x: Encoded, count: Encoded, *, op: str, axis: int, size: int) -> list[Encoded]:
    """`count` of a tile's `size` values along the axis are valid. The rest are neutral, or cut off."""
    numerics = math.numerics
    # Padding matters in two ways: it shapes the tree by which equal extremes share a derivative, and an op
    # with it makes a lone NaN the usual one.
    least = size if numerics.path is Path.TANGENT and op != "add" else min(size, 2)
    if x.array.shape[axis] < least:
        widths = [(0, least - length if own == axis else 0, 0) for own, length in enumerate(x.array.shape)]
        x = x.moved(lax.pad(x.array, reductions.neutral(numerics, op, x.dtype), widths))
    has_order = op == "add" and x.dtype.is_float and numerics.path is not Path.INTERVAL
    if reductions.only_chooses(numerics, op) and x.array.shape[axis] > 1:
        result = extremes.extreme(x.array, numerics.computed_in(x.dtype), axis, largest=op == "maximum")
    elif not has_order:
        result = reductions.reduce_tile(numerics, op, x.dtype, x.array, (axis,))
    elif axis == 0:
        result = _sum_of_rows(math, x)
    elif count.static_size is None:
        result = reductions.sum_by_groups(numerics, x.dtype, x.array)
    else:
        result = reductions.sum_by_groups(numerics, x.dtype, x.array[:, : max(count.static_size, 1)])
    return [x.moved(jnp.expand_dims(result, axis))]


def _sum_of_rows(math: Evaluator, x: Encoded) -> jax.Array:
    """Return the first row, plus the sum of each later pair of rows in turn."""

    def add(a: jax.Array, b: jax.Array) -> jax.Array:
        return math.apply("add", x.moved(a), x.moved(b)).array

    padding = reductions.neutral(math.numerics, "add", x.dtype)
    rest = x.array[1:]
    rest = lax.pad(rest, padding, [(0, len(rest) % 2, 0), (0, 0, 0)])
    pairs = add(rest[::2], rest[1::2])
    total, _ = lax.scan(lambda total, pair: (add(total, pair), None), x.array[0], pairs)
    return total


def _find_extreme(math: Evaluator, x: Encoded, *, largest: bool, axis: int, dtype: DType) -> list[Encoded]:
    """Only a better value replaces the best so far, and NaN is never better."""
    numerics = math.numerics
    if numerics.path is Path.INTERVAL and x.dtype.is_float:
        values = numerics.decisions.keys_for_extreme(Interval.of(x.array), axis, largest=largest)
    else:
        values = numerics.without_tangent(x.array, x.dtype)
    value_type = numerics.computed_in(x.dtype)
    is_hidden: jax.Array | bool = False
    if x.dtype.is_float:
        is_nan = floats.is_nan(values, value_type)
        if axis == 1:  # a group yields its best value first, which is NaN if it has one
            is_hidden = _anywhere_in_group(is_nan, reductions.GROUP_BYTES // x.dtype.itemsize)
        else:  # the search starts from row 0, and nothing is better than a NaN there
            is_hidden = is_nan | is_nan[:1]
    first = extremes.first_extreme(values, value_type, axis, largest=largest, is_hidden=is_hidden)
    return [Encoded(jnp.expand_dims(first, axis).astype(dtype.numpy), dtype)]


def _anywhere_in_group(flags: jax.Array, group: int) -> jax.Array:
    """Return, for each element, whether a flag is set in its group of so many columns."""
    rows, columns = flags.shape
    groups = jnp.pad(flags, ((0, 0), (0, -columns % group))).reshape(rows, -1, group)
    return jnp.repeat(extremes.greatest(groups, 2), group, axis=1)[:, :columns]


def _find_matches(
    math: Evaluator, x: Encoded, keys: Encoded, mask: Encoded, length: Encoded, *, greater: bool, width: int
) -> list[Encoded]:
    """`length` is the number of valid columns."""
    values = comparable(math, x)
    if x.dtype.name == "f32":
        values = jnp.rint(values)
    wanted = keys.array.astype(np.float64)
    is_match = mask.array & (values > wanted if greater else values == wanted)
    rows, columns = is_match.shape
    numbers = lax.broadcasted_iota(np.int32, is_match.shape, 1)
    packed = jnp.sort(jnp.where(is_match, numbers, columns), axis=1)
    packed = jnp.pad(packed, ((0, 0), (0, width)))[:, :width]
    pitch = length.array + -length.array % _POSITION_STEP
    positions = packed + lax.iota(np.int64, rows)[:, None] * pitch
    counts = is_match.sum(1, keepdims=True, dtype=np.int32)
    return [Encoded(positions, I64), Encoded(counts, I32)]


def _histogram(math: Evaluator, x: Encoded, mask: Encoded, prefix: Encoded | None = None) -> list[Encoded]:
    """With no `prefix` it counts top bytes, and else the low bytes of values whose upper bytes match it."""
    values = x.array.astype(np.uint32)
    top = x.dtype.bits - 8
    is_counted = mask.array
    if prefix is None:
        values >>= top
    else:
        for number in range(prefix.array.shape[1]):
            byte = (values >> (top - 8 * number)) & 255
            is_counted &= byte == prefix.array[:, number, None]
    buckets = (values & 255).astype(np.int32)
    rows = lax.broadcasted_iota(np.int32, values.shape, 0)
    counts = jnp.zeros((len(values), _BUCKETS), np.uint32).at[rows, buckets].add(is_counted.astype(np.uint32))
    return [Encoded(counts.cumsum(1, dtype=np.uint32), U32)]


OPS = (
    ArrayOp("transpose", "Rows become columns.", _transpose, RuleKind.MOVES),
    ArrayOp("concatenate", "Arrays end to end along an axis.", _concatenate, RuleKind.MOVES),
    ArrayOp("repeat_columns", "Each column so many times, cut to a width.", _repeat_columns, RuleKind.MOVES),
    ArrayOp("pack_rows", "The first elements of each row, end to end.", _pack_rows, RuleKind.MOVES),
    ArrayOp(
        "scatter", "Elements at their flat offsets among zeros; the last wins.", _scatter, RuleKind.MOVES
    ),
    ArrayOp(
        "reinterpret",
        "The bits as another type; integers carry no derivative.",
        _reinterpret,
        is_piecewise_linear=True,
    ),
    ArrayOp("pack_bits", "Eight booleans to a byte, the first in bit 0.", _pack_bits),
    ArrayOp("unpack_bits", "The inverse of pack_bits.", _unpack_bits),
    ArrayOp(
        "reduce",
        "One axis, combined in the vector core's order.",
        _reduce,
        RuleKind.FAST,
        is_piecewise_linear=True,
    ),
    ArrayOp("find_extreme", "The index of the first largest or smallest value.", _find_extreme),
    ArrayOp("find_matches", "Each row's positions that match its key, and their count.", _find_matches),
    ArrayOp("histogram", "Each row's cumulative counts of one byte.", _histogram),
)
