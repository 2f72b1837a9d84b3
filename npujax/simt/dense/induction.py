"""Evaluates a loop's induction variables: the integers that it carries without looking at data.

Examples are `p += 16` and the cursor of a tile group. Such a variable's history is a static index over the
loop's iterations, so it no longer keeps the loop from being vectorised.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from npujax.kernel import ir
from npujax.simt.dense.conditions import Array
from npujax.simt.dense.indices import (
    MAX_ENTRIES,
    Axis,
    StaticIndex,
    along,
    from_table,
    points,
    shape_of,
    union,
)
from npujax.simt.dense.state import HISTORY, State, symbolic_axis
from npujax.simt.dense.values import Value, of_array

MAX_SLICE_STATEMENTS = 50_000  # the most statements to evaluate, over all iterations
MAX_HISTORY_ENTRIES = 4 * MAX_ENTRIES

Histories = dict[ir.Var, StaticIndex]


def history_axis(trips: int) -> Axis:
    """Return the axis of a history: it has an index for the start of each iteration, and for the end."""
    return Axis(HISTORY, trips + 1, is_serial=True)


def histories(
    state: State, loop: ir.For, carried: list[ir.Var], start: StaticIndex, step: int, trips: int
) -> Histories:
    """Return the history of each carried variable that stays static, in a lane that makes all `trips`."""
    initial = {variable: state.get(variable) for variable in carried}
    static = {variable: value for variable, value in initial.items() if isinstance(value, StaticIndex)}
    if not static:
        return {}
    body = _backward_slice(loop.body, set(static))

    def after(count: StaticIndex, before: Mapping[ir.Var, StaticIndex]) -> Histories:
        """Return the variables that are static after an iteration, given those that are before it."""
        scratch = state.scratch()
        scratch.integers_only = True
        for variable in carried:
            scratch.define(variable, before.get(variable) or of_array(Array(variable.dtype)))
        scratch.define(loop.result, state.lanes.index(start + count * step))
        scratch.define(loop.count, count)
        scratch.evaluate(scratch, body)
        values: dict[ir.Var, Value] = {variable: scratch.get(variable) for variable in before}
        return {variable: value for variable, value in values.items() if isinstance(value, StaticIndex)}

    axis = history_axis(trips)
    second = after(StaticIndex(0), static)
    changes = {variable: value - static[variable] for variable, value in second.items()}
    if all(change.is_constant for change in changes.values()):
        # Each may grow by the same amount in every iteration. One symbolic iteration proves that.
        guesses = {each: static[each] + along(axis) * change.base for each, change in changes.items()}
        count = along(symbolic_axis(trips))
        found = after(count, {each: guess.substituted(axis, count) for each, guess in guesses.items()})
        expected = {each: guess.substituted(axis, count + 1) for each, guess in guesses.items()}
        if all(each in found and found[each].equals(value) for each, value in expected.items()):
            return guesses
    if trips * len(list(ir.walk(body))) > MAX_SLICE_STATEMENTS:
        return {}
    rows = [static]
    for number in range(trips):
        row = after(StaticIndex(number), rows[-1])
        rows.append({each: value for each, value in row.items() if _fits([static[each], value], trips)})
        if not rows[-1]:
            return {}
    columns = {variable: [row[variable] for row in rows] for variable in rows[-1]}
    return {variable: _stacked(values, axis) for variable, values in columns.items() if _fits(values, trips)}


def _fits(values: list[StaticIndex], trips: int) -> bool:
    """Whether a table of how these values differ, with an entry for each iteration, is small enough."""
    axes = union(*((value - values[0]).axes for value in values[1:]))
    return points(axes) * trips <= MAX_HISTORY_ENTRIES


def _stacked(values: list[StaticIndex], axis: Axis) -> StaticIndex:
    """Return the index that takes these values along `axis`, which comes before all of theirs."""
    changes = [value - values[0] for value in values]
    others = union(*(change.axes for change in changes))
    table = np.stack([np.broadcast_to(change.over(others), shape_of(others)) for change in changes])
    return values[0] + from_table(table, (axis, *others))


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
