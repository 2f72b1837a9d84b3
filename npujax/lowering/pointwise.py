"""Computes one block of an op that can be tiled: a step of several tiles, or the whole tensor."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from npujax.graph.ir import Node
from npujax.graph.ops import OPS, indexing, read_operands
from npujax.lowering import formulas, reducing
from npujax.lowering.formulas import Lanes
from npujax.lowering.frame import Frame
from npujax.ops.numerics import Path
from npujax.ops.xla import broadcast_for_gradient


def positions(
    indices: Sequence[jax.Array], extents: Sequence[int | jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Return two arrays by lane of a block: its row-major position in the tensor, and whether it exists.

    `indices[axis]` has the tensor's indices that the block covers along that axis. A lane at or beyond
    `extents[axis]` is padding, and does not exist.
    """
    position = jnp.int32(0)
    present = jnp.ones((), bool)
    for index, extent in zip(indices, extents, strict=True):
        position = position[..., None] * jnp.asarray(extent, jnp.int32) + index
        present = present[..., None] & (index < extent)
    return position, present


def compute(
    frame: Frame, node: Node, operands: Mapping[int, jax.Array], shape: Sequence[int], lanes: Lanes
) -> list[jax.Array]:
    """Return a block of each result, of the given shape. `operands` has blocks by operand number."""
    maps = indexing(node)
    assert maps is not None
    formula_of = OPS[node.op].formula
    if formula_of is None:
        counts = [frame.true_shape(node.inputs[0])[axis] for axis in maps.reduced]
        return reducing.reduce_block(frame, node, operands, counts)
    aligned = {n: _along_loops(operands[n], maps.operands[n], maps.rank) for n in read_operands(node)}
    result = formulas.evaluate(frame, node, formula_of(node), aligned, lanes)
    if frame.numerics.path is Path.TANGENT:
        return [broadcast_for_gradient(result, shape)]
    return [jnp.broadcast_to(result, shape)]


def _along_loops(x: jax.Array, loops: Sequence[int], rank: int) -> jax.Array:
    """Give an operand the axes of the op's loops, with size 1 where it has none."""
    x = x.transpose(sorted(range(x.ndim), key=lambda axis: loops[axis]))
    return lax.expand_dims(x, [loop for loop in range(rank) if loop not in loops]) if loops else x
