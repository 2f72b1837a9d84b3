"""Implements the option `contract`: `a * b + c` becomes a fused multiply-add, which rounds only once."""

from collections.abc import Mapping

import jax

from npujax.graph.formula import Apply, Operand
from npujax.graph.ir import Node
from npujax.graph.ops import OPS, role
from npujax.graph.ops.row import Role
from npujax.ops.evaluate import Evaluator

Factors = tuple[jax.Array, jax.Array]


def plain_operands(node: Node, *names: str) -> list[int]:
    """Return the numbers of the two operands if the node only applies one of these ops to floats, else []."""
    formula_of = OPS[node.op].formula
    if not formula_of or role(node) is not Role.ELEMENTWISE or node.op == "linalg.generic":
        return []
    formula = formula_of(node)
    if not isinstance(formula, Apply) or formula.name not in names or not formula.dtype.is_float:
        return []
    numbers = [arg.number for arg in formula.args if isinstance(arg, Operand)]
    return numbers if len(numbers) == 2 else []


def contracted(
    math: Evaluator, node: Node, operands: Mapping[int, jax.Array], products: Mapping[int, Factors]
) -> jax.Array | None:
    """Return an add or subtract as a fused multiply-add, or None if it is neither or reads no product.

    `operands` and `products` are by operand number. `products` has the two factors of each operand that is a
    product. If both operands are products, the first is fused.
    """
    numbers = plain_operands(node, "add", "sub")
    if not any(number in products for number in numbers):
        return None
    left, right = numbers
    dtype = node.result.type.dtype
    subtracts = bool(plain_operands(node, "sub"))
    if left in products:
        a, b = products[left]
        addend = math.compute("neg", dtype, operands[right]) if subtracts else operands[right]
    else:
        a, b = products[right]
        a = math.compute("neg", dtype, a) if subtracts else a
        addend = operands[left]
    return math.compute("fma", dtype, a, b, addend)
