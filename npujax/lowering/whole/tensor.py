"""Making, measuring and reshaping tensors."""

import jax.numpy as jnp

from npujax.graph import dims
from npujax.graph.ir import Node
from npujax.graph.ops.arith import constant_elements
from npujax.lowering.frame import Frame
from npujax.lowering.whole.rule import Arrays, composed
from npujax.ops.dtypes import I64
from npujax.ops.prefill import unwritten


def _constant(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    elements = frame.numerics.constant(constant_elements(node), node.result.type.dtype)
    return [jnp.broadcast_to(elements, frame.shape(node.result))]


def _empty(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    dtype = node.result.type.dtype
    return [jnp.broadcast_to(frame.numerics.encode(unwritten(dtype), dtype), frame.shape(node.result))]


def _dim(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    size = dims.evaluate(frame.shapes.integer(node.result, node), frame.true_sizes)
    return [jnp.asarray(size, I64.numpy)]


def _reshape(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    return [operands[0].reshape(frame.shape(node.result))]


RULES = composed(
    {
        "arith.constant": _constant,
        "tensor.empty": _empty,
        "tensor.dim": _dim,
        "tensor.collapse_shape": _reshape,
        "tensor.expand_shape": _reshape,
    }
)
