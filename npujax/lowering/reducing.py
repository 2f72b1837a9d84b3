"""One result of a `linalg.reduce`: its lane-wise accumulator, and the fold that ends it.

A combiner works on exact values. A derivative does not depend on the order, so it comes from a plain reduce.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from npujax.graph.ir import Node
from npujax.graph.ops.axes import COMBINERS
from npujax.lowering.frame import Frame
from npujax.ops import reductions
from npujax.ops.dtypes import BOOL, DType
from npujax.ops.elementwise import OPS, apply
from npujax.ops.numerics import Numerics, Path
from npujax.ops.transposing import transposed_early

UNROLLED_TILES = 8  # up to here, the tiles of a step are added in one fused pass


def _product(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    if x.dtype != jnp.float64:
        return jnp.prod(x, axes)
    return transposed_early(lambda given: [jnp.prod(given[0], axes)], [x])[0]


_PLAIN: dict[str, Callable[[jax.Array, tuple[int, ...]], jax.Array]] = {
    "add": jnp.sum,
    "mul": _product,
    "maximum": functools.partial(jnp.max, initial=-math.inf),
    "minimum": functools.partial(jnp.min, initial=math.inf),
    "maxnum": lambda x, axes: jnp.max(x, axes, initial=-math.inf, where=x == x),
    "minnum": lambda x, axes: jnp.min(x, axes, initial=math.inf, where=x == x),
}


@dataclass(frozen=True)
class Combiner:
    numerics: Numerics
    name: str
    dtype: DType
    reading: DType  # the dtype, with the sign that the combining op gives it
    axes: tuple[int, ...]

    @staticmethod
    def of(frame: Frame, node: Node, number: int) -> Combiner:
        function, dtype = COMBINERS[node.attrs["combiners"][number]], node.results[number].type.dtype
        name, reading = function.name, dtype.unsigned if function.unsigned and dtype != BOOL else dtype
        if dtype == BOOL and not function.unsigned:  # read as signed, true is -1
            name = {"maximum": "minimum", "minimum": "maximum"}.get(name, name)
        numerics = frame.numerics.exact if frame.numerics.path is Path.TANGENT else frame.numerics
        return Combiner(numerics, name, dtype, reading, tuple(sorted(node.attrs["dimensions"])))

    def _read(self, x: jax.Array) -> jax.Array:
        return x if self.reading == self.dtype else lax.bitcast_convert_type(x, self.reading.numpy)

    def _stored(self, x: jax.Array) -> jax.Array:
        return x if self.reading == self.dtype else lax.bitcast_convert_type(x, self.dtype.numpy)

    def identity(self) -> jax.Array:
        return self._stored(reductions.identity(self.numerics, self.name, self.reading))

    def neutral(self) -> jax.Array:
        return self._stored(reductions.neutral(self.numerics, self.name, self.reading))

    def combine(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return self._stored(apply(self.numerics, self.name, self.reading, self._read(a), self._read(b)))

    def fold(self, x: jax.Array, counts: Sequence[int | jax.Array] | None = None) -> jax.Array:
        return self._stored(
            reductions.reduce_tile(self.numerics, self.name, self.reading, self._read(x), self.axes, counts)
        )

    def fold_cores(
        self, lanes: jax.Array, counts: Sequence[int | jax.Array], axis: int, cores: int
    ) -> jax.Array:
        """Fold an accumulator in which `axis` holds the lanes of one core after another. Cores come first."""
        shape = (*lanes.shape[:axis], cores, lanes.shape[axis] // cores, *lanes.shape[axis + 1 :])
        shifted = dataclasses.replace(self, axes=tuple(axis + 1 for axis in self.axes))
        return shifted.fold(jnp.moveaxis(lanes.reshape(shape), axis, 0), counts)

    def as_tiles(self, x: jax.Array, lanes: Mapping[int, int]) -> jax.Array:
        """Cut the given axes into tiles of that many lanes, and stack the tiles in loop order."""
        widths = [(0, -size % lanes.get(axis, size or 1), 0) for axis, size in enumerate(x.shape)]
        x = lax.pad(x, self.neutral(), widths) if any(high for _, high, _ in widths) else x
        counts = [size // lanes[axis] if axis in lanes else 1 for axis, size in enumerate(x.shape)]
        tile = [lanes.get(axis, size) for axis, size in enumerate(x.shape)]
        split = x.reshape([size for pair in zip(counts, tile, strict=True) for size in pair])
        order = [*lanes, *(axis for axis in range(x.ndim) if axis not in lanes)]
        split = split.transpose([*(2 * axis for axis in order), *range(1, split.ndim, 2)])
        return split.reshape(math.prod(counts), *tile)

    def gather(self, total: jax.Array, x: jax.Array, lanes: Mapping[int, int]) -> jax.Array:
        """Combine the tiles of `x` into `total`, lane by lane, in loop order."""
        starts = [range(0, x.shape[axis], width) for axis, width in lanes.items()]
        if math.prod(map(len, starts)) > UNROLLED_TILES:
            return self.accumulate(total, self.as_tiles(x, lanes))
        for corner in itertools.product(*starts):
            tile = x
            for (axis, width), start in zip(lanes.items(), corner, strict=True):
                tile = lax.slice_in_dim(tile, start, min(start + width, x.shape[axis]), axis=axis)
            missing = [(0, whole - size, 0) for whole, size in zip(total.shape, tile.shape, strict=True)]
            total = self.combine(
                total, tile if tile.shape == total.shape else lax.pad(tile, self.neutral(), missing)
            )
        return total

    def accumulate(self, total: jax.Array, tiles: jax.Array) -> jax.Array:
        """Combine stacked tiles into `total`, lane by lane, in order."""
        if len(tiles) > UNROLLED_TILES:
            return lax.scan(lambda total, tile: (self.combine(total, tile), None), total, tiles)[0]
        for tile in jnp.unstack(tiles):
            total = self.combine(total, tile)
        return total


def combiners(frame: Frame, node: Node) -> list[Combiner]:
    return [Combiner.of(frame, node, number) for number in range(len(node.results))]


def exact(frame: Frame, x: jax.Array, combiner: Combiner) -> jax.Array:
    return frame.numerics.without_tangent(x, combiner.dtype) if frame.numerics.path is Path.TANGENT else x


def finished(
    frame: Frame, combiner: Combiner, parts: jax.Array, init: jax.Array | None, terms: jax.Array | None
) -> jax.Array:
    """Combine the init, or the identity for none, with each of `parts`. Derivatives need all the `terms`."""
    start = combiner.identity() if init is None else exact(frame, init, combiner)
    result = combiner.accumulate(jnp.broadcast_to(start, parts.shape[1:]), parts)
    if frame.numerics.path is not Path.TANGENT or not combiner.dtype.is_float:
        return result
    if terms is None:  # an axis of size 0 has no steps
        return frame.numerics.with_tangent(result, jnp.zeros(()) if init is None else init, combiner.dtype)
    real = _PLAIN[combiner.name](terms, combiner.axes)
    combine = OPS[combiner.name].real
    assert combine is not None
    return frame.numerics.with_tangent(result, real if init is None else combine(init, real), combiner.dtype)


def init_of(node: Node, number: int, operands: Mapping[int, jax.Array]) -> jax.Array | None:
    operand = len(node.results) + number
    return None if operand in node.attrs.get("unfilled", ()) else operands[operand]
