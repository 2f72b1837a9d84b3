"""Evaluates the formula of an elementwise op."""

from collections.abc import Callable, Mapping

import jax

from npujax.graph.formula import Apply, Bitcast, Cast, Constant, Expr, Operand, Select
from npujax.graph.ir import Node
from npujax.lowering.frame import Frame
from npujax.ops.arrays import Encoded
from npujax.ops.elementwise import divides_by_zero
from npujax.ops.xla import LARGE, computed_once

# Returns each lane's row-major position in the whole result, and whether the lane is more than padding.
# It is a function because only an op that can fault needs them.
Lanes = Callable[[], tuple[jax.Array, jax.Array]]


def evaluate(
    frame: Frame, node: Node, expr: Expr, operands: Mapping[int, jax.Array], lanes: Lanes
) -> jax.Array:
    """Return the value of `expr`. The `operands` are given by number, and broadcast against each other."""
    math = frame.math

    def value_of(expr: Expr) -> Encoded:
        args = [value_of(arg) for arg in expr.args]
        match expr:
            case Operand():
                return Encoded(operands[expr.number], expr.dtype)
            case Constant():
                return Encoded(frame.numerics.constant(expr.value, expr.dtype), expr.dtype)
            case Apply():
                by_zero = divides_by_zero(expr.name, args[-1].dtype, args[-1].array)
                if by_zero is not None:
                    positions, present = lanes()
                    frame.check_division(node, by_zero & present, positions)
                return math.apply(expr.name, *args)
            case Cast():
                (x,) = args
                is_searched_for_nans = math.is_fast and not x.is_raw and not expr.dtype.is_float
                if is_searched_for_nans and x.array.size >= LARGE:  # so it has two readers
                    x = x.moved(computed_once(x.array))
                return math.cast(x, expr.dtype, expr.rounding, expr.overflow)
            case Bitcast():
                return math.bitcast(args[0], expr.dtype, node.at)
            case Select():
                return math.select(args[0].array, args[1], args[2])

    return math.for_arithmetic(value_of(expr)).array
