"""Classifies a kernel's statements by the arithmetic that they do, and names them for messages."""

from typing import TypeGuard

from npujax.golden import sensitivity
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis


def described(statement: ir.Statement, analysis: Analysis) -> str:
    """Return words such as "exp at line 12". A part of a tile operation goes by that operation's name."""
    if isinstance(statement, ir.Transfer) and is_atomic(statement):
        what = "the atomic store"
    elif statement in analysis.instructions and not analysis.instructions[statement].is_register_code:
        what = analysis.instructions[statement].short_name
    elif isinstance(statement, ir.Apply):
        what = statement.op
    elif is_register_sum(statement):
        what = "the sum"
    elif isinstance(statement, ir.Atomic):
        what = f"atomic_{statement.op}"
    elif isinstance(statement, ir.WarpReduce):
        what = f"warp_{statement.op}"
    else:
        what = f"the {type(statement).__name__.lower()}"
    return sensitivity.named(what, statement.at)


def is_atomic(statement: ir.Statement) -> bool:
    return any(effect.kind is ir.EffectKind.ATOMIC for effect in statement.effects())


def is_reduction(statement: ir.Statement) -> TypeGuard[ir.Call]:
    return isinstance(statement, ir.Call) and statement.op in ("reduce", "reduce_lanes")


def is_product(statement: ir.Statement) -> TypeGuard[ir.Call]:
    return isinstance(statement, ir.Call) and statement.op == "matmul"


def is_tile_sum(statement: ir.Statement) -> TypeGuard[ir.Call]:
    return is_reduction(statement) and statement.op == "reduce" and float_op(statement) == "add"


def is_register_sum(statement: ir.Statement) -> TypeGuard[ir.Call]:
    return is_reduction(statement) and statement.op == "reduce_lanes" and float_op(statement) == "add"


def float_op(statement: ir.Statement) -> str | None:
    """Return the row of the op tables with which a statement computes floats, if there is one."""
    if not any(result.dtype.is_float for result in statement.results()):
        return None
    if is_reduction(statement):
        return str(statement.attributes["op"])
    return statement.op if isinstance(statement, ir.Apply | ir.WarpReduce) else None
