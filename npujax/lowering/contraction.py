"""The option `contract`: an add or subtract takes the product that feeds it unrounded."""

from collections.abc import Mapping

import jax

from npujax.graph.formula import Apply, Operand
from npujax.graph.ir import Node
from npujax.graph.ops import OPS, role
from npujax.graph.ops.row import Role
from npujax.ops.elementwise import apply
from npujax.ops.numerics import Numerics

Factors = tuple[jax.Array, jax.Array]


def plain_operands(node: Node, *names: str) -> list[int]:
    """The numbers of the two operands, if the node does nothing but apply one of these ops to floats."""
    rule = OPS[node.op].formula
    formula = rule(node) if rule and role(node) is Role.ELEMENTWISE and node.op != "linalg.generic" else None
    if not isinstance(formula, Apply) or formula.name not in names or not formula.dtype.is_float:
        return []
    numbers = [arg.number for arg in formula.args if isinstance(arg, Operand)]
    return numbers if len(numbers) == 2 else []


def contracted(
    numerics: Numerics, node: Node, operands: Mapping[int, jax.Array], products: Mapping[int, Factors]
) -> jax.Array | None:
    """Where both operands are products, the first is fused."""
    numbers, dtype = plain_operands(node, "add", "sub"), node.results[0].type.dtype
    side = next((side for side, number in enumerate(numbers) if number in products), None)
    if side is None:
        return None
    terms = [*products[numbers[side]], operands[numbers[1 - side]]]
    if plain_operands(node, "sub"):
        negated = 0 if side else 2
        terms[negated] = apply(numerics, "neg", dtype, terms[negated])
    return apply(numerics, "fma", dtype, *terms)
