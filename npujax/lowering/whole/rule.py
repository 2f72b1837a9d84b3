"""What the rules for whole tensors share."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from npujax.graph import formula
from npujax.graph.ir import Node, Value
from npujax.lowering import formulas, pointwise
from npujax.lowering.formulas import Lanes
from npujax.lowering.frame import Frame
from npujax.ops.dtypes import DType
from npujax.ops.numerics import Numerics, Path

Arrays = Sequence[jax.Array]

# From a node's held operands to its held results. Addresses stay int32: a 32-bit caller's vmap and grad
# rewrite indexing after 64-bit types are switched off again.
Rule = Callable[[Frame, Node, Arrays], Arrays]


def all_lanes(shape: Sequence[int]) -> Lanes:
    return lambda: pointwise.positions([jnp.arange(size, dtype=jnp.int32) for size in shape], shape)


def zeros(frame: Frame, value: Value) -> jax.Array:
    return jnp.broadcast_to(frame.numerics.constant(0, value.type.dtype), frame.shape(value))


def is_unfilled(node: Node, number: int) -> bool:
    return number in node.attrs.get("unfilled", ())


def filled(frame: Frame, node: Node, operands: Arrays, number: int) -> jax.Array:
    """An operand that counts as zero if it is unfilled."""
    return zeros(frame, node.operands[number]) if is_unfilled(node, number) else operands[number]


def converted(
    frame: Frame, node: Node, x: jax.Array, source: DType, target: DType, *, unsigned: bool = False
) -> jax.Array:
    conversion = formula.convert(formula.Operand(0, source), target, unsigned=unsigned)
    return formulas.evaluate(frame, node, conversion, {0: x}, all_lanes(x.shape))


def stored(numerics: Numerics, held: jax.Array, dtype: DType) -> jax.Array:
    """A held value in the form that `npujax.ops.floats` works on, without its tangent."""
    return numerics.without_tangent(held, dtype) if numerics.path is Path.TANGENT else held
