"""Shows a tile operation as one step, to the analyses that do not follow its arrays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeGuard

from npujax.kernel import ir


def is_tile_op(statement: ir.Statement) -> TypeGuard[ir.Instruction]:
    """Whether it is an instruction that computes on arrays, and not a transfer, a fill or a dump."""
    if not isinstance(statement, ir.Instruction):
        return False
    return not all(isinstance(part, ir.Transfer | ir.Fill | ir.Dump) for part in statement.body)


def steps(body: ir.Body) -> Iterator[ir.Statement]:
    """Yield the statements as `ir.walk` does, but treat each tile operation as a leaf."""
    for statement in ir.walk_outside_instructions(body):
        if isinstance(statement, ir.Instruction) and not is_tile_op(statement):
            yield from statement.body
        else:
            yield statement


def parts(step: ir.Statement) -> list[ir.Statement]:
    """Return the step and, if it is an instruction, all that is in it."""
    return list(ir.walk((step,))) if isinstance(step, ir.Instruction) else [step]


def uses(step: ir.Statement) -> list[ir.Var]:
    """Return the variables that a step takes from the code around it."""
    if not isinstance(step, ir.Instruction):
        return step.uses()
    own = {variable for part in parts(step) for variable in part.results()}
    return [variable for part in parts(step) for variable in part.uses() if variable not in own]


def views_read(step: ir.Statement) -> list[ir.View]:
    return [view for part in parts(step) for view in part.views_read()]


def views_written(step: ir.Statement) -> list[ir.View]:
    return [view for part in parts(step) for view in part.views_written()]
