"""Runs nodes on whole tensors: scalars, and the ops that are not computed tile by tile."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from npujax.graph.ir import Node
from npujax.graph.ops import indexing
from npujax.lowering import pointwise
from npujax.lowering.frame import Frame
from npujax.lowering.whole import tensor

Rule = Callable[[Frame, Node, Sequence[jax.Array]], Sequence[jax.Array]]

RULES: dict[str, Rule] = {**tensor.RULES}


def run_node(frame: Frame, node: Node, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Return the held results of a node, given all its held operands."""
    if indexing(node) is None:
        return RULES[node.op](frame, node, operands)
    shape = frame.shape(node.results[0])

    def lanes() -> tuple[jax.Array, jax.Array]:
        return pointwise.positions([jnp.arange(size, dtype=jnp.int32) for size in shape], shape)

    return pointwise.compute(frame, node, dict(enumerate(operands)), shape, lanes)
