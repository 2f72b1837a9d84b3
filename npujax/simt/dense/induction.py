"""Works out the integers that a loop carries without looking at data, such as the cursor of a tile group."""

from __future__ import annotations

import numpy as np

from npujax.kernel import ir
from npujax.simt.dense.indices import TABLE, Axes, StaticIndex, points, shape_of, tabled, union
from npujax.simt.dense.state import State

MAX_STATEMENTS = 50_000  # over all iterations

History = list[StaticIndex]  # a variable's value as each iteration starts, and after the last


def histories(
    state: State, loop: ir.For, carried: list[ir.Var], start: StaticIndex, step: int, trips: int
) -> dict[ir.Var, History]:
    """They are those of a lane that stays in the loop throughout."""
    found = {v: [value] for v in carried if isinstance(value := state.get(v), StaticIndex)}
    body = _deciding(loop.body, set(found))
    if trips * len(list(ir.walk(body))) > MAX_STATEMENTS:
        return {}
    dry = state.fork()
    dry.is_dry = True
    for variable in carried:
        dry.define(variable, state.get(variable))
    for count in range(trips):
        if not found:
            break
        dry.body, dry.variables = [], {variable: dry.variables[variable] for variable in state.variables}
        dry.define(loop.result, start + count * step)
        dry.evaluate(dry, body)
        for variable, history in list(found.items()):
            if isinstance(value := dry.get(variable), StaticIndex) and _fits(value - history[0], trips):
                history.append(value)
            else:
                del found[variable]
    return {v: history for v, history in found.items() if _fits_together(history, trips)}


def _fits(change: StaticIndex, trips: int) -> bool:
    return not change.terms or points(change.axes) * trips <= 4 * TABLE


def _fits_together(history: History, trips: int) -> bool:
    return points(union(*((value - history[0]).axes for value in history))) * trips <= 4 * TABLE


def stacked(values: History, loop_axes: Axes) -> StaticIndex:
    """One value for each position along `loop_axes`, in row-major order, as one."""
    changes = [value - values[0] for value in values]
    others = union(*(change.axes for change in changes))
    table = np.stack([np.broadcast_to(change.over(others), shape_of(others)) for change in changes])
    axes = (*loop_axes, *others)
    order = sorted(range(len(axes)), key=axes.__getitem__)
    return values[0] + tabled(table.reshape(shape_of(axes)).transpose(order), union(axes))


def _deciding(body: ir.Body, variables: set[ir.Var]) -> ir.Body:
    """The integer statements and the control flow that these variables depend on."""

    def kept(statement: ir.Statement) -> ir.Body:
        if isinstance(statement, ir.Pure):
            return (
                (statement,) if statement.result in variables and not statement.result.dtype.is_float else ()
            )
        is_control = isinstance(statement, ir.Exit) or any(statement.bodies())
        return (statement,) if is_control and not isinstance(statement, ir.Launch | ir.Instruction) else ()

    while True:
        result = ir.rewritten(body, kept)
        needed = {variable for statement in ir.walk(result) for variable in statement.uses()}
        if needed <= variables:
            return result
        variables = variables | needed
