"""Redoes, on the exact path, only those pieces of a large step that the fast path left in doubt.

The pieces lie along an axis of a parallel loop, so they are independent.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from npujax.autoschedule.loops import Cut
from npujax.autoschedule.nest import Compute, Fold, For, Reduction, Tile, Window, walk
from npujax.lowering.frame import Frame
from npujax.ops.batching import in_any_member
from npujax.ops.dtypes import BF16, F32, DType
from npujax.ops.xla import any_nan, from_memory, nans_along_middle

Arrays = list[jax.Array]

PIECE_ELEMENTS, FEWEST_PIECES, MOST_PIECES = 1 << 12, 32, 1024
_SHORTEST_RUN = 32  # of neighbours in memory; shorter ones are not vectorised


@dataclass(frozen=True)
class Pieces:
    """The last piece ends at the extent, so it may overlap the one before it."""

    cut: Cut
    extent: int
    length: int
    axes: Mapping[Tile, int | None]  # of the tiles read from outside the loop: the one that is cut, if any

    def doubts(self, axis: int, held: jax.Array, dtype: DType) -> jax.Array:
        """Which whole pieces of a float have a NaN. One that does not span `axis` speaks for them all."""
        if held.shape[axis : axis + 1] != (self.extent,):
            return any_nan(held, dtype)
        count = self.extent // self.length

        def by_piece(x: jax.Array) -> jax.Array:
            covered = lax.slice_in_dim(x, 0, count * self.length, axis=axis)
            return nans_along_middle(covered.reshape(math.prod(x.shape[:axis]), count, -1), dtype)

        return from_memory(by_piece, held)


def _axes_of(window: Window, cut: Cut) -> list[int | None]:
    return [axis for axis, other in enumerate(window) if other == cut] or [None]


def pieces_of(
    statement: For, cut: Cut, extent: int, shape_of: Callable[[Tile], Sequence[int]]
) -> Pieces | None:
    """None if the step is too small, reads a tile in several ways, or has a result that is not cut.

    None also without float32 or bfloat16, as other types are no quicker on the fast path.
    """
    inner = list(walk(statement.body))
    made = {tile for each in inner for tile in each.results}
    parts = [part for each in inner if isinstance(each, Compute | Fold) for part in each.operands.values()]
    parts += (part for each in inner if isinstance(each, Reduction) for part in each.inputs)
    ways = [
        (part.tile, axis) for part in parts if part.tile not in made for axis in _axes_of(part.window, cut)
    ]
    axes = dict(ways)
    tiles = (*made, *axes)
    if len(axes) < len(set(ways)) or not any(tile.value.type.dtype in (F32, BF16) for tile in tiles):
        return None
    if not all(tile in made and tile.window.count(cut) == 1 for tile in statement.yields):
        return None
    runs = (math.prod(shape_of(tile)[axis + 1 :]) for tile, axis in axes.items() if axis is not None)
    shortest = -(-_SHORTEST_RUN // max(runs, default=_SHORTEST_RUN))
    largest = max(math.prod(shape_of(tile)) for tile in tiles)
    count = min(largest // PIECE_ELEMENTS, extent // shortest, MOST_PIECES)
    return Pieces(cut, extent, extent // count, axes) if count >= FEWEST_PIECES else None


def mended(
    frame: Frame,
    pieces: Pieces,
    doubts: Sequence[jax.Array],
    inputs: Sequence[tuple[jax.Array, int]],
    results: Sequence[tuple[jax.Array, int]],
    redo: Callable[[Frame, jax.Array, Arrays], Arrays],
) -> Arrays:
    """Arrays come with the axis that is cut. `redo` takes a piece's start and its part of each input."""
    count, rest = divmod(pieces.extent, pieces.length)
    chosen = jnp.stack([jnp.broadcast_to(doubt, count) for doubt in doubts]).any(0)
    chosen = jnp.append(in_any_member(chosen), rest > 0)
    order = lax.sort_key_val(~chosen, lax.iota(jnp.int32, count + 1))[1]
    starts = jnp.minimum(order * pieces.length, pieces.extent - pieces.length)

    def fetched(number: jax.Array) -> tuple[jax.Array, Arrays]:
        start = lax.dynamic_index_in_dim(starts, number, keepdims=False)
        return start, [lax.dynamic_slice_in_dim(x, start, pieces.length, axis) for x, axis in inputs]

    def mend(frame: Frame, number: jax.Array, state: tuple[Arrays, tuple[jax.Array, Arrays]]) -> object:
        wholes, (start, parts) = state
        triples = zip(wholes, redo(frame, start, parts), results, strict=True)
        wholes = [lax.dynamic_update_slice_in_dim(x, new, start, axis) for x, new, (_, axis) in triples]
        return wholes, fetched(number + 1)  # sliced and computed in one step, a sum would not be vectorised

    start = ([x for x, _ in results], fetched(jnp.int32(0)))
    return frame.loop(jnp.sum(chosen, dtype=jnp.int32), mend, start)[0]
