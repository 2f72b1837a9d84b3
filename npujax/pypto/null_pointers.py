"""Pointer arguments with no memory behind them: None, or an empty tensor.

Operators pass these for optional inputs. A kernel may make views of one, and faults only if it uses them.
"""

from __future__ import annotations

from npujax.kernel import ir
from npujax.kernel.builder import FALSE, Builder

_HINT = "pass a tensor for it, or skip this access"


def is_null(allocation: ir.Allocation) -> bool:
    return not allocation.slot_bytes


def with_null_faults(body: ir.Body) -> ir.Body:
    """Return the body with a fault in place of each access through a null pointer."""
    result: list[ir.Statement] = []
    for statement in body:
        if isinstance(statement, ir.Instruction) or not statement.bodies():
            result += _as_fault(statement) or (statement,)
        else:
            result.append(statement.map_bodies(with_null_faults))
    return tuple(result)


def _as_fault(statement: ir.Statement) -> ir.Body:
    """Return the fault of an instruction or a scalar access, or nothing if it uses no null pointer."""
    touched = (view.allocation for inner in ir.walk((statement,)) for _, view in inner.effects())
    null = next(filter(is_null, touched), None)
    if null is None:
        return ()
    build = Builder(statement.at)
    is_empty: ir.Value = FALSE
    for size in statement.extent if isinstance(statement, ir.Instruction) else ():
        is_empty = build.apply("or", is_empty, build.test("eq", size, 0))
    message = f"this uses the memory of {null.name}, but that argument is None or empty"
    build.emit(ir.Require, is_empty, "out-of-bounds", message, (), _HINT)
    for variable in statement.results():
        build.emit(ir.Let, variable, ir.Const(0, variable.dtype))
    return tuple(build.statements)
