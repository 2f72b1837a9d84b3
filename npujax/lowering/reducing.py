"""The arithmetic of a `linalg.reduce`, in the vendor's order.

The order changes how a value is rounded, but not its derivative. So values are combined without their
tangents, and `finish` attaches the tangent of a plain JAX reduce.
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
from npujax.ops.dtypes import BOOL, F32, DType
from npujax.ops.elementwise import OPS
from npujax.ops.evaluate import Evaluator
from npujax.ops.floats import to_float32
from npujax.ops.numerics import Numerics, Path
from npujax.ops.sizes import round_up
from npujax.ops.transposing import transposed_early
from npujax.ops.xla import LARGE, computed_once, is_beyond_cpu_cache

UNROLLED_TILES = 8  # up to here, the tiles of a step are added in one fused pass
FUSED_TILES = 2  # up to this many whole tiles, the accumulator is folded without being stored

Counts = Sequence[int | jax.Array]  # how many leading values take part, along each reduced axis


def _product(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    if x.dtype != jnp.float64:
        return jnp.prod(x, axes)
    return transposed_early(lambda given: [jnp.prod(given[0], axes)], [x])[0]


_PLAIN_REDUCES: dict[str, Callable[[jax.Array, tuple[int, ...]], jax.Array]] = {
    "add": jnp.sum,
    "mul": _product,
    "maximum": functools.partial(jnp.max, initial=-math.inf),
    "minimum": functools.partial(jnp.min, initial=math.inf),
    "maxnum": lambda x, axes: jnp.max(x, axes, initial=-math.inf, where=x == x),
    "minnum": lambda x, axes: jnp.min(x, axes, initial=math.inf, where=x == x),
}


@dataclass(frozen=True)
class Combiner:
    """The binary op, such as an add, that makes one result of a reduce.

    It gives floats for floats, so it never sets the evaluator's `needs_exact`.
    """

    evaluator: Evaluator
    name: str
    dtype: DType
    op_type: DType  # the dtype, with the sign that the op gives it
    axes: tuple[int, ...]

    @staticmethod
    def of(evaluator: Evaluator, combiner: str, dtype: DType, axes: Sequence[int] = ()) -> Combiner:
        """Return the combiner for an MLIR op name, such as `arith.addf`."""
        function = COMBINERS[combiner]
        name = function.name
        op_type = dtype.unsigned if function.unsigned and dtype != BOOL else dtype
        if dtype == BOOL and not function.unsigned:  # read as signed, true is -1
            name = {"maximum": "minimum", "minimum": "maximum"}.get(name, name)
        return Combiner(evaluator, name, dtype, op_type, tuple(sorted(axes)))

    def _to_op_type(self, x: jax.Array) -> jax.Array:
        return x if self.op_type == self.dtype else lax.bitcast_convert_type(x, self.op_type.numpy)

    def _from_op_type(self, x: jax.Array) -> jax.Array:
        return x if self.op_type == self.dtype else lax.bitcast_convert_type(x, self.dtype.numpy)

    def identity(self) -> jax.Array:
        return self._from_op_type(reductions.identity(self.evaluator.numerics, self.name, self.op_type))

    def neutral(self) -> jax.Array:
        return self._from_op_type(reductions.neutral(self.evaluator.numerics, self.name, self.op_type))

    def combine(self, a: jax.Array, b: jax.Array) -> jax.Array:
        result = self.evaluator.compute(self.name, self.op_type, self._to_op_type(a), self._to_op_type(b))
        return self._from_op_type(result)

    def fold(self, x: jax.Array, counts: Counts, layers: Sequence[int] = ()) -> jax.Array:
        """Reduce the axes of one tile. `reductions.reduce_tile` explains the other arguments."""
        numerics = self.evaluator.numerics
        total = reductions.reduce_tile(
            numerics, self.name, self.op_type, self._to_op_type(x), self.axes, counts, layers
        )
        return self._from_op_type(total)

    def fold_cores(self, accumulator: jax.Array, counts: Counts, axis: int, cores: int) -> jax.Array:
        """Reduce each core's accumulator, and return the results stacked by core.

        Along `axis`, `accumulator` holds the lanes of core 0, then those of core 1, and so on.
        """
        shape = accumulator.shape
        by_core = accumulator.reshape(*shape[:axis], cores, shape[axis] // cores, *shape[axis + 1 :])
        shifted = dataclasses.replace(self, axes=tuple(axis + 1 for axis in self.axes))
        return shifted.fold(jnp.moveaxis(by_core, axis, 0), counts)

    def combine_tiles(self, total: jax.Array, x: jax.Array, lanes: Mapping[int, int]) -> jax.Array:
        """Combine the tiles of `x` into `total` in loop order. `lanes` is {split axis: tile size}."""
        starts = [range(0, x.shape[axis], width) for axis, width in lanes.items()]
        if math.prod(map(len, starts)) > UNROLLED_TILES:
            return self.combine_stacked(total, self._stacked_tiles(x, lanes))
        whole_tiles = math.prod(x.shape[axis] // width for axis, width in lanes.items())
        is_large = self.evaluator.numerics.in_float32 and total.size >= LARGE
        for number, corner in enumerate(itertools.product(*starts), start=1):
            tile = x
            for (axis, width), start in zip(lanes.items(), corner, strict=True):
                tile = lax.slice_in_dim(tile, start, min(start + width, x.shape[axis]), axis=axis)
            total = self._combine_tile(total, tile)
            if is_large and whole_tiles > FUSED_TILES and number == whole_tiles:
                total = computed_once(total)
        return total

    def _combine_tile(self, total: jax.Array, tile: jax.Array) -> jax.Array:
        """Combine a tile, which may be short, into the first lanes of `total`."""
        short_axes = [axis for axis, size in enumerate(tile.shape) if size < total.shape[axis]]
        if len(short_axes) != 1 or not self.evaluator.numerics.in_float32:
            return self.combine(total, self._padded(tile, total.shape))
        (axis,) = short_axes
        reached, rest = jnp.split(total, [tile.shape[axis]], axis)  # XLA would not vectorise padding
        return jnp.concatenate([self.combine(reached, tile), rest], axis)

    def combine_stacked(self, total: jax.Array, tiles: jax.Array) -> jax.Array:
        """Combine stacked tiles into `total`, lane by lane, in order."""
        if len(tiles) > UNROLLED_TILES:
            return lax.scan(lambda total, tile: (self.combine(total, tile), None), total, tiles)[0]
        return functools.reduce(self.combine, jnp.unstack(tiles), total)

    def _stacked_tiles(self, x: jax.Array, lanes: Mapping[int, int]) -> jax.Array:
        """Cut `x` into tiles, and stack them in loop order."""
        x = self._padded(x, [round_up(size, lanes.get(axis, 1)) for axis, size in enumerate(x.shape)])
        counts = [size // lanes[axis] if axis in lanes else 1 for axis, size in enumerate(x.shape)]
        tile_shape = [lanes.get(axis, size) for axis, size in enumerate(x.shape)]
        # Each axis becomes two: the tile's number, and the position in the tile.
        split = x.reshape([size for pair in zip(counts, tile_shape, strict=True) for size in pair])
        loop_order = [*lanes, *(axis for axis in range(x.ndim) if axis not in lanes)]
        number_axes = [2 * axis for axis in loop_order]
        position_axes = range(1, split.ndim, 2)
        return split.transpose([*number_axes, *position_axes]).reshape(math.prod(counts), *tile_shape)

    def _padded(self, x: jax.Array, shape: Sequence[int]) -> jax.Array:
        if x.shape == tuple(shape):
            return x
        widths = [(0, wanted - size, 0) for wanted, size in zip(shape, x.shape, strict=True)]
        return lax.pad(x, self.neutral(), widths)


def combiners(frame: Frame, node: Node) -> list[Combiner]:
    """Return a combiner for each result of a reduce."""
    evaluator = Evaluator(frame.numerics.exact) if frame.numerics.path is Path.TANGENT else frame.math
    return [
        Combiner.of(evaluator, name, result.type.dtype, node.attrs["dimensions"])
        for name, result in zip(node.attrs["combiners"], node.results, strict=True)
    ]


def reduce_block(
    frame: Frame, node: Node, operands: Mapping[int, jax.Array], counts: Counts
) -> list[jax.Array]:
    """Return the results of a reduce whose axes all lie whole in the operands."""
    results = []
    for number, combiner in enumerate(combiners(frame, node)):
        terms = operands[number]
        total = combiner.fold(frame.numerics.without_tangent(terms, combiner.dtype), counts)
        results.append(finish(frame, combiner, total[None], init_of(node, number, operands), terms))
    return results


def finish(
    frame: Frame, combiner: Combiner, parts: jax.Array, init: jax.Array | None, terms: jax.Array | None
) -> jax.Array:
    """Return a reduce's result: the init combined in turn with each `parts[core]`.

    An `init` of None stands for the identity. `terms` is the reduce's whole input, from which the tangent
    path takes the derivative.
    """
    numerics = frame.numerics
    start = combiner.identity() if init is None else numerics.without_tangent(init, combiner.dtype)
    result = combiner.combine_stacked(jnp.broadcast_to(start, parts.shape[1:]), parts)
    if numerics.path is not Path.TANGENT or not combiner.dtype.is_float:
        return result
    if terms is None:  # an axis of size 0 has no steps
        return numerics.with_tangent(result, jnp.zeros(()) if init is None else init, combiner.dtype)
    is_extremum = combiner.name in ("maximum", "minimum")
    if is_extremum and terms.dtype == jnp.float32 and is_beyond_cpu_cache(terms.shape):
        real = _extremum_with_tangent(numerics, combiner, parts, terms)
    else:
        real = _PLAIN_REDUCES[combiner.name](terms, combiner.axes)
    if init is not None:
        combine = OPS[combiner.name].real
        assert combine is not None
        real = combine(init, real)
    return numerics.with_tangent(result, real, combiner.dtype)


def _extremum_with_tangent(
    numerics: Numerics, combiner: Combiner, parts: jax.Array, terms: jax.Array
) -> jax.Array:
    """Return the extremum of `parts`, with the mean tangent of the terms that equal it.

    That is JAX's own rule, but JAX would find the extremum again, and store two arrays like `terms`.
    """
    extremum = combiner.combine_stacked(parts[0], parts[1:])
    value = lax.expand_dims(to_float32(extremum, combiner.dtype), combiner.axes)
    ties = (terms == value).astype(jnp.float32)
    count = reductions.reduce_tile(numerics.on(Path.FAST), "add", F32, ties, combiner.axes)
    return numerics.with_tangent(extremum, jnp.sum(terms * ties, combiner.axes) / count, combiner.dtype)


def init_of(node: Node, number: int, operands: Mapping[int, jax.Array]) -> jax.Array | None:
    """Return the start value of result `number`, or None if the program never filled that tensor."""
    operand = len(node.results) + number
    return None if operand in node.attrs.get("unfilled", ()) else operands[operand]
