"""Cuts a large step of a parallel loop into chunks, each of which can be recomputed alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import jax
from jax import lax

from npujax.autoschedule.loops import Cut
from npujax.autoschedule.nest import Compute, Fold, For, Part, Reduction, Tile, Window, walk
from npujax.ops.dtypes import BF16, F32, DType
from npujax.ops.sizes import ceil_div
from npujax.ops.xla import any_nan, nans_along_middle, unfused

CHUNK_ELEMENTS = 1 << 12
FEWEST_CHUNKS = 32
MOST_CHUNKS = 1024
SHORTEST_RUN = 32  # XLA does not vectorise a run of fewer adjacent elements than this


@dataclass(frozen=True)
class Chunks:
    """Equal parts of the axis of `cut`. The last ends at the extent, so it may overlap the one before."""

    cut: Cut
    extent: int
    length: int
    inputs: Mapping[Tile, int | None]  # for each tile from outside the loop, its axis along `cut`, or None

    def find_nans(self, axis: int, array: jax.Array, dtype: DType) -> jax.Array:
        """Return for each full chunk whether it holds a NaN. A broadcast along `axis` gives one flag."""
        if axis >= array.ndim or array.shape[axis] != self.extent:
            return any_nan(array, dtype)
        count = self.extent // self.length

        def by_chunk(x: jax.Array) -> jax.Array:
            covered = lax.slice_in_dim(x, 0, count * self.length, axis=axis)
            return nans_along_middle(covered.reshape(math.prod(x.shape[:axis]), count, -1), dtype)

        return unfused(by_chunk, array)


def chunks_of(loop: For, cut: Cut, extent: int, shape_of: Callable[[Tile], Sequence[int]]) -> Chunks | None:
    """Return the chunks of one step along `cut`, or None if it cannot be cut or would gain nothing."""
    made = {tile for statement in walk(loop.body) for tile in statement.results}
    reads = [
        (part.tile, axis)
        for part in _parts_read(loop)
        if part.tile not in made
        for axis in _axes_along(cut, part.window)
    ]
    inputs = dict(reads)
    if len(inputs) < len(set(reads)):  # a tile is read along several of its axes
        return None
    if not all(tile in made and tile.window.count(cut) == 1 for tile in loop.yields):
        return None
    tiles = (*made, *inputs)
    if not any(tile.value.type.dtype in (F32, BF16) for tile in tiles):  # no other type gains by a fast run
        return None
    runs = (math.prod(shape_of(tile)[axis + 1 :]) for tile, axis in inputs.items() if axis is not None)
    least_length = ceil_div(SHORTEST_RUN, max(runs, default=SHORTEST_RUN))
    largest = max(math.prod(shape_of(tile)) for tile in tiles)
    count = min(largest // CHUNK_ELEMENTS, extent // least_length, MOST_CHUNKS)
    return Chunks(cut, extent, extent // count, inputs) if count >= FEWEST_CHUNKS else None


def _parts_read(loop: For) -> Iterator[Part]:
    for statement in walk(loop.body):
        if isinstance(statement, Compute | Fold):
            yield from statement.operands.values()
    for statement in walk(loop.body):
        if isinstance(statement, Reduction):
            yield from statement.inputs


def _axes_along(cut: Cut, window: Window) -> list[int | None]:
    return [axis for axis, other in enumerate(window) if other == cut] or [None]
