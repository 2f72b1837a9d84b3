"""A place in a loop nest: what the enclosing loops cover in their current step, and the tiles in sight."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from npujax.autoschedule.loops import Cut
from npujax.autoschedule.nest import Part, Statement, Tile
from npujax.graph import dims
from npujax.graph.dims import Dim
from npujax.graph.ir import Value
from npujax.lowering.chunks import Chunks
from npujax.lowering.frame import Frame
from npujax.ops.arrays import Encoded
from npujax.options import Options


@dataclass(frozen=True)
class Span:
    """What one step covers of an axis."""

    start: int | jax.Array
    size: int
    scattered: jax.Array | None = None  # if tile sizes are run-time values, each lane's index on the axis
    is_cut_out: bool = False  # whether the scope's arrays are already sliced to this span

    def indices(self) -> jax.Array:
        if self.scattered is not None:
            return self.scattered
        return self.start + jnp.arange(self.size, dtype=jnp.int32)

    def of(self, x: jax.Array, axis: int) -> jax.Array:
        """Return the part of `x` that this span covers along `axis`."""
        if self.is_cut_out:
            return x
        if self.scattered is not None:
            return jnp.take(x, self.scattered, axis, mode="clip")
        if isinstance(self.start, int):
            return lax.slice_in_dim(x, self.start, self.start + self.size, axis=axis)
        return lax.dynamic_slice_in_dim(x, self.start, self.size, axis, allow_negative_indices=False)


@dataclass(frozen=True)
class Scope:
    """One trace of a loop's body, or of the nest's outermost statements."""

    frame: Frame
    options: Options
    tiles: dict[Tile, Encoded]
    narrow_arguments: Mapping[Value, jax.Array]  # 16-bit floats, as the caller gave them: see `to_slice_at`
    spans: Mapping[Cut, Span] = field(default_factory=dict)
    factors: dict[Tile, list[Encoded]] = field(default_factory=dict)  # by product, for the option `contract`
    last_terms: dict[Tile, jax.Array] = field(default_factory=dict)  # each accumulator's latest input
    chunks: Chunks | None = None  # set while a step runs on the fast path before `recomputation`

    def size(self, dim: Dim) -> int:
        return dims.evaluate(dim, self.frame.sizes)

    def true_size(self, dim: Dim) -> Any:
        return dims.evaluate(dim, self.frame.true_sizes)

    def shape(self, tile: Tile) -> list[int]:
        """Return the shape of a tile in the current step."""
        return [
            self.spans[cut].size if cut and cut in self.spans else self.size(size)
            for cut, size in zip(tile.window, tile.shape, strict=True)
        ]

    def fetch(self, part: Part) -> Encoded:
        """Return the elements that a statement reads of a tile."""
        starts = [self.spans[cut].start for cut in part.window if cut]
        return self.cut(self.to_slice_at(part.tile, starts), part)

    def to_slice_at(self, tile: Tile, starts: Sequence[int | jax.Array]) -> Encoded:
        """Return a tile, in a form that is quick to slice at these starts."""
        argument = self.narrow_arguments.get(tile.value)
        if argument is None or all(isinstance(start, int) for start in starts):
            return self.tiles[tile]
        # Encoding is a bitcast. Before a loop it would copy the whole array; tied to the step, it fuses
        # with the slice.
        tied, _ = lax.optimization_barrier((argument, starts))
        return self.frame.math.from_argument(tied, self.tiles[tile].dtype)

    def cut(self, x: Encoded, part: Part) -> Encoded:
        """Return the given part of `x`, which has the shape of the part's tile."""
        for axis, (own, wanted) in enumerate(zip(part.tile.window, part.window, strict=True)):
            if wanted and not own:
                x = x.moved(self.spans[wanted].of(x.array, axis))
        return x

    def frame_for(self, tile: Tile) -> Frame:
        """Return the frame in which to compute a tile. With `chunks`, it flags NaNs chunk by chunk."""
        if self.chunks is None or self.chunks.cut not in tile.window:
            return self.frame
        find_nans = functools.partial(self.chunks.find_nans, tile.window.index(self.chunks.cut))
        return dataclasses.replace(self.frame, math=dataclasses.replace(self.frame.math, find_nans=find_nans))

    def within(self, frame: Frame) -> Scope:
        """Return the scope of a loop's body, whose tiles are not seen after the loop."""
        return dataclasses.replace(self, frame=frame, tiles=dict(self.tiles))

    def inside(self, frame: Frame, cut: Cut, span: Span) -> Scope:
        """Return the scope of one step of a loop along `cut`."""
        return dataclasses.replace(self.within(frame), spans={**self.spans, cut: span})


Step = Callable[[Scope, Any], Any]  # from the state before one step of a loop to the state after it
RunStatements = Callable[[Scope, Sequence[Statement]], None]
