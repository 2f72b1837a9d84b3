"""Sorts and merges. A record has 8 bytes: the value, zeros up to byte 4, and then the index."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops import casts, floats
from npujax.ops.dtypes import DType
from npujax.ops.intervals.values import Interval
from npujax.ops.numerics import Path
from npujax.simt.grid.tiles import Tiles

RECORD_BYTES = 8
RUN = 32


def real_values(tiles: Tiles, held: jax.Array, dtype: DType) -> jax.Array:
    """As float64, for comparing."""
    numerics = tiles.exact
    if numerics.path is Path.INTERVAL and dtype.is_float:
        return numerics.decisions.any_value(Interval.of(held))
    stored = numerics.without_tangent(held, dtype) if numerics.path is Path.TANGENT else held
    return floats.widen(stored, numerics.computed_in(dtype)) if dtype.is_float else stored.astype(np.float64)


def _descending(tiles: Tiles, held: jax.Array, dtype: DType) -> jax.Array:
    """Integers that rise as the values fall. The two zeros are equal, and NaN comes last."""
    values = real_values(tiles, held, dtype)
    size = floats.to_bits(jnp.abs(values)).astype(np.int64)
    return jnp.where(values != values, 2**63 - 1, jnp.where(values > 0, -size, size))


def _order(*keys: jax.Array) -> jax.Array:
    positions = lax.broadcasted_iota(np.int32, keys[0].shape, keys[0].ndim - 1)
    return lax.sort((*keys, positions), num_keys=len(keys), is_stable=True)[-1]


def _sort(tiles: Tiles, call: Any) -> None:
    (out,), (source, numbers) = call.outs, call.inputs
    dtype, (rows, columns), inside = source.view.dtype, source.view.shape, tiles.inside(source)
    values, indices = tiles.read(source), jnp.broadcast_to(tiles.read(numbers), source.view.shape)

    def in_runs(array: jax.Array) -> jax.Array:
        return jnp.pad(array, ((0, 0), (0, -columns % RUN))).reshape(rows, -1, RUN)

    bits = lax.bitcast_convert_type(indices, dtype.unsigned.numpy).reshape(rows, columns, -1)
    words = casts.bitcast(tiles.exact, bits, dtype.unsigned, dtype)
    if tiles.exact.float64:  # widening would not keep the payload of a word that reads as NaN
        tiles.fail(tiles.valid(source) & (words != words).any(2), indices)
    gap = [jnp.zeros_like(values)] * (RECORD_BYTES // dtype.itemsize - 1 - words.shape[2])
    order = _order(~in_runs(inside), in_runs(_descending(tiles, values, dtype)), in_runs(indices))
    fields = [jnp.take_along_axis(in_runs(x), order, 2) for x in (values, *gap, *jnp.unstack(words, axis=2))]
    tiles.write(out, jnp.stack(fields, axis=3).reshape(rows, -1)[:, : out.view.shape[1]])


def _merge_keys(tiles: Tiles, records: jax.Array, dtype: DType) -> jax.Array:
    """A merge takes the best head each time. Sorting by the worst value so far in each list does the same."""
    return lax.cummax(_descending(tiles, records[..., 0], dtype), axis=records.ndim - 2)


def _merge_blocks(tiles: Tiles, call: Any) -> None:
    (source,), (length,) = call.inputs, call.settings
    each = RECORD_BYTES // source.view.dtype.itemsize
    records = tiles.read(source).reshape(-1, 4, length, each)
    order = _order(_merge_keys(tiles, records, source.view.dtype).reshape(-1, 4 * length))
    merged = jnp.take_along_axis(records.reshape(-1, 4 * length, each), order[..., None], 1)
    tiles.write(call.outs[0], merged.reshape(1, -1))


def _merge_lists(tiles: Tiles, call: Any) -> None:
    (out,), (stops,) = call.outs, call.settings
    dtype = out.view.dtype
    each = RECORD_BYTES // dtype.itemsize
    lists = [tiles.read(source).reshape(-1, each) for source in call.inputs]
    left = jnp.concatenate(  # how many records of its list each record is from the end
        [
            tiles.size(s, 1) // each - lax.iota(np.int32, len(x))
            for s, x in zip(call.inputs, lists, strict=True)
        ]
    )
    order = _order(left <= 0, jnp.concatenate([_merge_keys(tiles, records, dtype) for records in lists]))
    ends = (left[order] == 1).astype(np.int32)
    taken = jnp.repeat((ends.cumsum(dtype=np.int32) == ends) | (not stops), each)
    width = out.view.shape[1]
    tiles.write(out, jnp.concatenate(lists)[order].reshape(1, -1)[:, :width], taken[:width])


RULES: dict[str, Callable[[Tiles, Any], None]] = {
    "sort": _sort,
    "merge_blocks": _merge_blocks,
    "merge_lists": _merge_lists,
}
