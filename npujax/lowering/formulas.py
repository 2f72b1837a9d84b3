"""Evaluates an op's formula on held arrays."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from npujax.graph.formula import Apply, Bitcast, Cast, Constant, Expr, Operand
from npujax.graph.ir import Node
from npujax.lowering.frame import Frame
from npujax.ops import casts, elementwise

# Gives each lane's row-major position in the whole result, and whether the lane is more than padding.
Lanes = Callable[[], tuple[jax.Array, jax.Array]]


def evaluate(
    frame: Frame, node: Node, expr: Expr, operands: Mapping[int, jax.Array], lanes: Lanes
) -> jax.Array:
    """`operands` are held, by number, and broadcast against each other."""
    numerics = frame.numerics
    if isinstance(expr, Operand):
        return operands[expr.number]
    if isinstance(expr, Constant):
        return numerics.constant(expr.value, expr.dtype)
    args = [evaluate(frame, node, arg, operands, lanes) for arg in expr.args]
    source = expr.args[-1].dtype
    if source.is_float and (not expr.dtype.is_float or isinstance(expr, Bitcast)):
        for arg in args:
            frame.doubt(arg, source)
    if isinstance(expr, Apply):
        if (by_zero := elementwise.divides_by_zero(expr.name, source, *args)) is not None:
            positions, present = lanes()
            frame.division_by_zero(node, by_zero & present, positions)
        return elementwise.apply(numerics, expr.name, source, *args)
    if isinstance(expr, Cast):
        return casts.cast(numerics, args[0], source, expr.dtype, expr.rounding, expr.overflow)
    if isinstance(expr, Bitcast):
        return casts.bitcast(numerics, args[0], source, expr.dtype, node.at)
    return jnp.where(args[0], args[1], args[2])
