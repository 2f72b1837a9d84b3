"""Finds what decides whether a `while` loop ends, so that the grid engine can tell when it is stuck.

A loop's *watch* is the variables and buffers on which its exits depend. An iteration that no thread leaves,
and that changes none of them, will repeat for ever unless another thread writes to the buffers. A spin
counter that only gets reported is not in the watch.

A loop that gives up after some tries changes its counter in each iteration, yet it may be waiting too. So a
loop is said to *poll* if an exit depends on an element that the kernel writes, and whose address is the same
in every iteration.
"""

from __future__ import annotations

from dataclasses import dataclass

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer, Layout, written_by
from npujax.kernel.analysis.controls import with_controls


@dataclass(frozen=True)
class Watch:
    """What decides whether one loop ends."""

    variables: tuple[ir.Var, ...]
    buffers: frozenset[Buffer]  # only those that the kernel writes somewhere
    polls: bool


def watches(module: ir.Module, layout: Layout) -> dict[ir.While | ir.For, Watch]:
    """Return the watch of each `while` loop, and of each `for` loop that polls."""
    loops = [statement for statement in ir.walk(module.body) if isinstance(statement, ir.While | ir.For)]
    # A `for` loop that no lane leaves early cannot poll.
    loops = [loop for loop in loops if isinstance(loop, ir.While) or ir.escapes(loop.body)]
    written = frozenset(written_by(module.body, layout))
    awaited: frozenset[Buffer] = frozenset()
    while True:  # a write that another loop waits for counts as progress too
        found = {loop: _watch(loop, layout, written, awaited) for loop in loops}
        found = {loop: watch for loop, watch in found.items() if isinstance(loop, ir.While) or watch.polls}
        all_awaited = frozenset(buffer for watch in found.values() for buffer in watch.buffers)
        if all_awaited == awaited:
            return found
        awaited = all_awaited


def _watch(
    loop: ir.While | ir.For, layout: Layout, written: frozenset[Buffer], awaited: frozenset[Buffer]
) -> Watch:
    statements, variables = _deciding(loop, layout, awaited)
    read = {layout[view.allocation] for statement in statements for view in statement.views_read()}
    varying = _varying(loop)
    polls = any(
        layout[each.view.allocation] in written and varying.isdisjoint((each.view.offset, *each.index))
        for each in statements
        if isinstance(each, ir.Load | ir.Atomic)
    )
    assigned = [variable for variable in ir.assigned_in(loop.body) if variable in variables]
    return Watch(tuple(assigned), written & read, polls)


def _deciding(
    loop: ir.While | ir.For, layout: Layout, awaited: frozenset[Buffer]
) -> tuple[list[ir.Statement], set[ir.Var]]:
    """Return the statements and variables on which the loop's exits and its awaited writes depend."""
    ways_out = ir.escapes(loop.body)
    statements: list[ir.Statement] = []
    variables: set[ir.Var] = set()
    remaining = dict(with_controls(loop.body, jumps=False))

    def matters(statement: ir.Statement) -> bool:
        if isinstance(statement, ir.Exit):
            return isinstance(loop, ir.While) or statement.label in ways_out
        writes_awaited = any(layout[view.allocation] in awaited for view in statement.views_written())
        if writes_awaited and isinstance(loop, ir.While):
            return True
        return not variables.isdisjoint(statement.results())

    while found := [statement for statement in remaining if matters(statement)]:
        statements += found
        for statement in found:
            variables.update(statement.uses(), remaining.pop(statement))
    return statements, variables


def _varying(loop: ir.While | ir.For) -> set[ir.Value]:
    """Return the variables that may differ from one iteration to the next."""
    found: set[ir.Value] = set(ir.assigned_in(loop.body))
    for statement in ir.walk((loop,)):
        is_function = isinstance(statement, ir.Let | ir.Apply | ir.Cast | ir.Position)
        if not is_function or not found.isdisjoint(statement.uses()):
            found.update(statement.results())
    return found
