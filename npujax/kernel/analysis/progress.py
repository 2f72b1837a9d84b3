"""Finds what decides whether a `while` loop ends.

An iteration that no thread leaves, and that changes none of these variables and buffers, will repeat for
ever unless another thread writes to the buffers. A spin counter that only gets reported is not among them.

A loop that gives up after some tries does change. It *polls* if what ends it early is one written cell.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer, Layout, written_by


@dataclass(frozen=True)
class Watch:
    variables: tuple[ir.Var, ...]
    buffers: frozenset[Buffer]  # only those that the kernel writes somewhere
    polls: bool


def watches(program: ir.Module, layout: Layout) -> dict[ir.While | ir.For, Watch]:
    loops = [statement for statement in ir.walk(program.body) if isinstance(statement, ir.While | ir.For)]
    written = frozenset(written_by(program.body, layout))
    awaited: frozenset[Buffer] = frozenset()
    while True:  # a write that another loop waits for counts as progress too
        found = {loop: _watch(loop, layout, written, awaited) for loop in loops}
        found = {loop: watch for loop, watch in found.items() if isinstance(loop, ir.While) or watch.polls}
        everything = frozenset(buffer for watch in found.values() for buffer in watch.buffers)
        if everything == awaited:
            return found
        awaited = everything


def _watch(
    loop: ir.While | ir.For, layout: Layout, written: frozenset[Buffer], awaited: frozenset[Buffer]
) -> Watch:
    variables: set[ir.Var] = set()
    buffers: set[Buffer] = set()
    remaining = dict(_with_controls(loop.body, ()))

    ways_out = ir.escapes(loop.body)
    reads: list[ir.Load | ir.Atomic] = []

    def matters(statement: ir.Statement) -> bool:
        if isinstance(loop, ir.For) and isinstance(statement, ir.Exit):
            return statement.label in ways_out
        writes_awaited = any(layout[view.allocation] in awaited for view in statement.views_written())
        return (
            isinstance(statement, ir.Exit)
            or (writes_awaited and isinstance(loop, ir.While))
            or not variables.isdisjoint(statement.results())
        )

    while relevant := [statement for statement in remaining if matters(statement)]:
        for statement in relevant:
            variables.update(statement.uses(), remaining.pop(statement))
            buffers.update(layout[view.allocation] for view in statement.views_read())
            reads += [statement] if isinstance(statement, ir.Load | ir.Atomic) else []
    varying = _varying(loop)
    polls = any(
        layout[read.view.allocation] in written and varying.isdisjoint((read.view.offset, *read.index))
        for read in reads
    )
    assigned = dict.fromkeys(s.result for s in ir.walk(loop.body) if isinstance(s, ir.Assign))
    return Watch(tuple(variable for variable in assigned if variable in variables), written & buffers, polls)


def _varying(loop: ir.While | ir.For) -> set[ir.Value]:
    """The variables that may differ from one iteration to the next."""
    found: set[ir.Value] = {s.result for s in ir.walk(loop.body) if isinstance(s, ir.Assign)}
    for statement in ir.walk((loop,)):
        is_function = isinstance(statement, ir.Let | ir.Apply | ir.Cast | ir.Position)
        if not is_function or not found.isdisjoint(statement.uses()):
            found.update(statement.results())
    return found


def _with_controls(
    body: ir.Body, controls: tuple[ir.Var, ...]
) -> Iterator[tuple[ir.Statement, tuple[ir.Var, ...]]]:
    """Each statement, with the variables of the branches and loops around it."""
    for statement in body:
        yield statement, controls
        for inner in statement.bodies():
            yield from _with_controls(inner, (*controls, *statement.uses()))
