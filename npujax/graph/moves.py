"""Tells which ops only move elements, and which may drop them.

The fast path uses both answers. An argument that is only moved needs no guard against underflow. A float that
is dropped could hide an underflow, so derivatives of such a graph are not taken on the fast path.
"""

from npujax.graph.formula import Cast, Operand, Select, walk
from npujax.graph.ir import Node
from npujax.graph.ops import OPS, formula_of, loops, role
from npujax.graph.ops.row import Role
from npujax.ops.dtypes import BF16, F32


def only_moves(node: Node) -> bool:
    """Whether each element of the first input turns up once in the result, with its value unchanged.

    A cast from float16 does not count. A float16 is never tiny, so the result's readers need no guard if
    the cast is taken for arithmetic.
    """
    if role(node) in (Role.RESHAPE, Role.TRANSPOSE):
        return True
    rule = OPS[node.op].formula if role(node) in (Role.LOAD, Role.STORE, Role.ELEMENTWISE) else None
    if rule is None or node.body or not node.inputs[0].type.rank:
        return False
    source = Operand(0, node.inputs[0].type.dtype)
    formula = rule(node)
    is_widened = isinstance(formula, Cast) and formula.args == (source,) and formula.dtype == F32
    return formula == source or (is_widened and source.dtype == BF16)


def may_drop_floats(node: Node) -> bool:
    """Whether an element of a float tensor may have no part in the result, as in a slice or a select."""
    formula = formula_of(node)
    if formula:
        return any(isinstance(expr, Select) and expr.dtype.is_float for expr in walk(formula))
    reads_floats = any(value.type.dtype.is_float for value in node.operands)
    return reads_floats and (bool(node.body) or (role(node) is Role.OTHER and loops(node) is None))
