"""The array ops that sort and merge records, from the largest value down.

A record has 8 bytes: the value, zeros up to byte 4, and then the index. It is held as elements of the
value's type.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops import extremes, floats
from npujax.ops.arrays import ArrayOp, Encoded
from npujax.ops.dtypes import BOOL
from npujax.ops.evaluate import Evaluator
from npujax.ops.intervals.values import Interval
from npujax.ops.numerics import Path

_MERGED_BLOCKS = 4
_SHORT = 32  # up to so many elements, comparing each with every other is quicker than a sort


def comparable(math: Evaluator, x: Encoded) -> jax.Array:
    """Return the values as float64 numbers, on any path but the fast one."""
    numerics = math.numerics
    if not x.dtype.is_float:
        return x.array.astype(np.float64)
    if numerics.path is Path.INTERVAL:
        return numerics.decisions.any_value(Interval.of(x.array))
    exact = numerics.without_tangent(x.array, x.dtype) if numerics.path is Path.TANGENT else x.array
    return floats.widen(exact, numerics.computed_in(x.dtype))


def _descending_keys(math: Evaluator, x: Encoded) -> jax.Array:
    """Return integers that rise as the floats fall. The two zeros are equal, and NaN comes last."""
    numerics = math.numerics
    dtype = numerics.computed_in(x.dtype)
    if numerics.path is Path.INTERVAL:
        values = comparable(math, x)
    else:
        values = numerics.without_tangent(x.array, x.dtype)
    keys = extremes.order_keys(values, is_rising=False)
    return jnp.where(floats.is_nan(values, dtype), np.iinfo(keys.dtype).max, keys)


def _sorting_order(*keys: jax.Array) -> jax.Array:
    """Return the positions along the last axis in a stable order of the keys, of which the first counts most.

    XLA's CPU back end is slow to sort several arrays together, so this does that only as a last resort.
    """
    *_, length = keys[0].shape
    positions = lax.broadcasted_iota(np.int32, keys[0].shape, keys[0].ndim - 1)
    if length <= _SHORT:
        return _order_by_counting(keys)
    widths = [1 if key.dtype == bool else 8 * key.dtype.itemsize for key in keys]
    position_width = length.bit_length()
    if sum(widths) + position_width > 63:
        return lax.sort((*keys, positions), num_keys=len(keys), is_stable=True)[-1]
    packed = jnp.int64(0)
    for key, width in zip((*keys, positions), (*widths, position_width), strict=True):
        packed = (packed << width) + key.astype(np.int64)
    return (lax.sort(packed, is_stable=False) & ((1 << position_width) - 1)).astype(np.int32)


def _order_by_counting(keys: Sequence[jax.Array]) -> jax.Array:
    """Do as `_sorting_order` does, by counting for each element those that come before it."""
    positions = lax.iota(np.int32, keys[0].shape[-1])
    is_before = positions < positions[:, None]
    for key in reversed(keys):
        own = key[..., None]
        other = key[..., None, :]
        is_before = (other < own) | (other == own) & is_before
    ranks = is_before.sum(-1, np.int32)
    return jnp.where(ranks[..., None, :] == positions[:, None], positions, 0).sum(-1, np.int32)


def _sort_runs(
    math: Evaluator, x: Encoded, numbers: Encoded, mask: Encoded, *, run: int, record: int
) -> list[Encoded]:
    """A `record` has so many elements. The second result says where it can hold the index."""
    rows, columns = x.array.shape
    indices = jnp.broadcast_to(numbers.array, x.array.shape)

    def in_runs(array: jax.Array) -> jax.Array:
        return jnp.pad(array, ((0, 0), (0, -columns % run))).reshape(rows, -1, run)

    bits = lax.bitcast_convert_type(indices, x.dtype.unsigned.numpy).reshape(rows, columns, -1)
    words = math.bitcast(Encoded(bits, x.dtype.unsigned), x.dtype).array
    # Widening to float64 would not keep the payload of a word that reads as NaN.
    holds_index = (words == words).all(2) if math.numerics.float64 else jnp.ones((rows, columns), bool)
    gap = [jnp.zeros_like(x.array)] * (record - 1 - words.shape[2])
    order = _sorting_order(~in_runs(mask.array), in_runs(_descending_keys(math, x)), in_runs(indices))
    fields = [x.array, *gap, *jnp.unstack(words, axis=2)]
    ordered = [jnp.take_along_axis(in_runs(field), order, 2) for field in fields]
    records = jnp.stack(ordered, axis=3).reshape(rows, -1)[:, : columns * record]
    return [x.moved(records), Encoded(holds_index, BOOL)]


def _merge_keys(math: Evaluator, records: Encoded) -> jax.Array:
    """Return keys whose sorted order is that of a merge, even of lists that are not sorted.

    A merge takes the best head each time, so each record's key is the worst value so far in its list.
    """
    values = records.moved(records.array[..., 0])
    return lax.cummax(_descending_keys(math, values), axis=values.array.ndim - 1)


def _merge_blocks(math: Evaluator, x: Encoded, *, length: int, record: int) -> list[Encoded]:
    blocks = x.array.reshape(-1, _MERGED_BLOCKS, length, record)
    merged_length = _MERGED_BLOCKS * length
    order = _sorting_order(_merge_keys(math, x.moved(blocks)).reshape(-1, merged_length))
    merged = jnp.take_along_axis(blocks.reshape(-1, merged_length, record), order[..., None], 1)
    return [x.moved(merged.reshape(1, -1))]


def _merge_lists(math: Evaluator, *operands: Encoded, record: int, width: int, stops: bool) -> list[Encoded]:
    """Each list is followed by its number of valid elements. The second result says which were produced.

    A merge that `stops` ends when its first list runs out.
    """
    lists = [x.moved(x.array.reshape(-1, record)) for x in operands[::2]]
    counts = [size.array.astype(np.int32) // record for size in operands[1::2]]
    remaining = jnp.concatenate(
        [count - lax.iota(np.int32, len(x.array)) for count, x in zip(counts, lists, strict=True)]
    )
    keys = jnp.concatenate([_merge_keys(math, x) for x in lists])
    order = _sorting_order(remaining <= 0, keys)
    merged = jnp.concatenate([x.array for x in lists])[order].reshape(1, -1)
    is_last = (remaining[order] == 1).astype(np.int32)
    none_ended_before = is_last.cumsum(dtype=np.int32) == is_last
    is_produced = jnp.repeat(none_ended_before | (not stops), record)
    return [lists[0].moved(merged[:, :width]), Encoded(is_produced[None, :width], BOOL)]


OPS = (
    ArrayOp(
        "sort_runs",
        "Records of values and indices, sorted in runs; a lower index wins.",
        _sort_runs,
        is_piecewise_linear=True,
    ),
    ArrayOp(
        "merge_blocks",
        "Each four neighbouring blocks of records, merged.",
        _merge_blocks,
        is_piecewise_linear=True,
    ),
    ArrayOp("merge_lists", "Several lists of records, merged.", _merge_lists, is_piecewise_linear=True),
)
