"""What a rule for whole tensors is, and the helpers that the rules share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from npujax.graph import formula
from npujax.graph.ir import Node, Value
from npujax.lowering import formulas, pointwise
from npujax.lowering.formulas import Lanes
from npujax.lowering.frame import Frame
from npujax.ops.arrays import RuleKind
from npujax.ops.dtypes import DType

Arrays = Sequence[jax.Array]
NodeFunction = Callable[[Frame, Node, Arrays], Arrays]


@dataclass(frozen=True)
class Rule:
    """How to compute a node's results from its operands, all of them arrays that `frame.numerics` encodes.

    Arithmetic on floats goes through `frame.math`. Addresses stay int32: a 32-bit caller's `vmap` and `grad`
    rewrite indexing after 64-bit types are switched off again.
    """

    compute: NodeFunction
    kind: RuleKind = RuleKind.EXACT


def composed(functions: Mapping[str, NodeFunction]) -> dict[str, Rule]:
    """Return rules for functions that do nothing with floats but move them and pass them to `frame.math`."""
    return {name: Rule(function, RuleKind.COMPOSED) for name, function in functions.items()}


def all_lanes(shape: Sequence[int]) -> Lanes:
    return lambda: pointwise.positions([jnp.arange(size, dtype=jnp.int32) for size in shape], shape)


def zeros(frame: Frame, value: Value) -> jax.Array:
    return jnp.broadcast_to(frame.numerics.constant(0, value.type.dtype), frame.shape(value))


def is_unfilled(node: Node, number: int) -> bool:
    return number in node.attrs.get("unfilled", ())


def filled(frame: Frame, node: Node, operands: Arrays, number: int) -> jax.Array:
    """Return an operand, or zeros if nothing has filled it."""
    return zeros(frame, node.operands[number]) if is_unfilled(node, number) else operands[number]


def converted(
    frame: Frame, node: Node, x: jax.Array, source: DType, target: DType, *, unsigned: bool = False
) -> jax.Array:
    """Return `x` after MLIR's plain conversion. `unsigned` says how to read and write integers."""
    conversion = formula.convert(formula.Operand(0, source), target, unsigned=unsigned)
    return formulas.evaluate(frame, node, conversion, {0: x}, all_lanes(x.shape))
