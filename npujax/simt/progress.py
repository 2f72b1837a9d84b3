"""Finds what decides whether a `while` loop ends.

An iteration that no thread leaves, and that changes none of these variables and buffers, will repeat for
ever unless another thread writes to the buffers. A spin counter that only gets reported is not among them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from npujax.simt import ir
from npujax.simt.layout import Buffer, Layout, written_by


@dataclass(frozen=True)
class Watch:
    variables: tuple[ir.Var, ...]
    buffers: frozenset[Buffer]  # only those that the kernel writes somewhere


def watches(program: ir.Program, layout: Layout) -> dict[ir.While, Watch]:
    loops = [statement for statement in ir.walk(program.body) if isinstance(statement, ir.While)]
    written = frozenset(written_by(program.body, layout))
    awaited: frozenset[Buffer] = frozenset()
    while True:  # a write that another loop waits for counts as progress too
        found = {loop: _watch(loop, layout, written, awaited) for loop in loops}
        everything = frozenset(buffer for watch in found.values() for buffer in watch.buffers)
        if everything == awaited:
            return found
        awaited = everything


def _watch(loop: ir.While, layout: Layout, written: frozenset[Buffer], awaited: frozenset[Buffer]) -> Watch:
    variables: set[ir.Var] = set()
    buffers: set[Buffer] = set()
    remaining = dict(_with_controls(loop.body, ()))

    def matters(statement: ir.Statement) -> bool:
        writes_awaited = any(layout[view.allocation] in awaited for view in ir.views_written(statement))
        return (
            isinstance(statement, ir.Exit)
            or writes_awaited
            or not variables.isdisjoint(ir.defined(statement))
        )

    while relevant := [statement for statement in remaining if matters(statement)]:
        for statement in relevant:
            variables.update(ir.used(statement), remaining.pop(statement))
            buffers.update(layout[view.allocation] for view in ir.views_read(statement))
    assigned = dict.fromkeys(s.result for s in ir.walk(loop.body) if isinstance(s, ir.Assign))
    return Watch(tuple(variable for variable in assigned if variable in variables), written & buffers)


def _with_controls(
    body: ir.Body, controls: tuple[ir.Var, ...]
) -> Iterator[tuple[ir.Statement, tuple[ir.Var, ...]]]:
    """Each statement, with the variables of the branches and loops around it."""
    for statement in body:
        yield statement, controls
        for inner in ir.bodies(statement).values():
            yield from _with_controls(inner, (*controls, *ir.used(statement)))
