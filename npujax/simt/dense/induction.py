"""Evaluates a loop's induction variables: the integers that it carries without looking at data.

Examples are `p += 16` and the cursor of a tile group. The statements that such a variable depends on are
evaluated for one iteration after another. Its history is then a static index over the loop's axis, so the
variable no longer keeps the loop from being vectorised.
"""

from __future__ import annotations

import numpy as np

from npujax.kernel import ir
from npujax.simt.dense.indices import MAX_ENTRIES, Axes, StaticIndex, from_table, points, shape_of, union
from npujax.simt.dense.state import State

MAX_STATEMENTS = 50_000  # the most statements to evaluate, over all iterations
MAX_HISTORY_ENTRIES = 4 * MAX_ENTRIES

History = list[StaticIndex]  # a variable's value as each iteration starts, and after the last


def histories(
    state: State, loop: ir.For, carried: list[ir.Var], start: StaticIndex, step: int, trips: int
) -> dict[ir.Var, History]:
    """Return the history of each carried variable that stays static, in a lane that makes all `trips`."""
    initial = {variable: state.get(variable) for variable in carried}
    found = {variable: [value] for variable, value in initial.items() if isinstance(value, StaticIndex)}
    body = _backward_slice(loop.body, set(found))
    if trips * len(list(ir.walk(body))) > MAX_STATEMENTS:
        return {}
    scratch = state.fork()
    scratch.integers_only = True
    for variable, value in initial.items():
        scratch.define(variable, value)
    for count in range(trips):
        if not found:
            break
        # Forget the nodes and the local variables of the previous iteration.
        scratch.body = []
        scratch.variables = {variable: scratch.variables[variable] for variable in state.variables}
        scratch.define(loop.result, start + count * step)
        scratch.evaluate(scratch, body)
        for variable, history in list(found.items()):
            value = scratch.get(variable)
            if isinstance(value, StaticIndex) and _fits([history[0], value], trips):
                history.append(value)
            else:
                del found[variable]
    return {variable: history for variable, history in found.items() if _fits(history, trips)}


def _fits(values: History, trips: int) -> bool:
    """Whether a table of how these values differ, with an entry for each iteration, is small enough."""
    axes = union(*((value - values[0]).axes for value in values[1:]))
    return points(axes) * trips <= MAX_HISTORY_ENTRIES


def stacked(values: History, loop_axes: Axes) -> StaticIndex:
    """Return the index that takes these values, in row-major order, at the positions along `loop_axes`."""
    changes = [value - values[0] for value in values]
    others = union(*(change.axes for change in changes))
    table = np.stack([np.broadcast_to(change.over(others), shape_of(others)) for change in changes])
    axes = (*loop_axes, *others)
    order = sorted(range(len(axes)), key=lambda number: axes[number])
    return values[0] + from_table(table.reshape(shape_of(axes)).transpose(order), union(axes))


def _backward_slice(body: ir.Body, variables: set[ir.Var]) -> ir.Body:
    """Return the control flow of a body, and the integer statements that it and `variables` depend on."""

    def kept(statement: ir.Statement) -> ir.Body:
        if isinstance(statement, ir.Pure):
            is_kept = statement.result in variables and not statement.result.dtype.is_float
        elif isinstance(statement, ir.Launch | ir.Instruction):
            is_kept = False  # they change no variable outside them
        else:
            is_kept = isinstance(statement, ir.Exit) or any(statement.bodies())
        return (statement,) if is_kept else ()

    while True:
        result = ir.rewritten(body, kept)
        needed = {variable for statement in ir.walk(result) for variable in statement.uses()}
        if needed <= variables:
            return result
        variables = variables | needed
