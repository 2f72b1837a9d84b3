"""Which values and buffers of a program depend on which."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.buffers import Buffer

Node = TypeVar("Node", bound=Hashable)
Holder = ir.Value | Buffer

# Statements that only compute their result from other scalars.
PURE = ir.Let | ir.Assign | ir.Apply | ir.Cast | ir.Bitcast | ir.Position


def reached(starts: Iterable[Node], edges: Mapping[Node, Iterable[Node]]) -> set[Node]:
    """The starts, and all that a chain of edges leads to from them."""
    found = set(starts)
    pending = list(found)
    while pending:
        fresh = set(edges.get(pending.pop(), ())) - found
        found |= fresh
        pending += fresh
    return found


def with_controls(
    body: ir.Body, controls: tuple[ir.Var, ...] = ()
) -> Iterator[tuple[ir.Statement, tuple[ir.Var, ...]]]:
    """Each statement, with the variables of the branches and loops that decide whether it runs."""
    for statement in body:
        yield statement, controls
        for inner in statement.bodies():
            yield from with_controls(inner, (*controls, *statement.uses()))
        if ir.escapes((statement,)):
            controls += tuple(
                variable
                for branch in ir.walk((statement,))
                if isinstance(branch, ir.If) and ir.escapes((branch,))
                for variable in branch.uses()
            )


def needed_by_trace(analysis: Analysis, valued: Iterable[Buffer], can_fault: bool) -> frozenset[Holder]:
    """What can change a traced run: its branches, addresses and faults, or the values stored in `valued`."""
    inputs: dict[Holder, list[Holder]] = {}
    roots: list[Holder] = []
    for statement in analysis.statements:
        if isinstance(statement, ir.Require) and not can_fault:
            continue
        read = [analysis.layout[view.allocation] for view in statement.views_read()]
        written = [analysis.layout[view.allocation] for view in statement.views_written()]
        data, steering = _operands(statement)
        results: list[Holder] = [*statement.results(), *written]
        for holder in results:
            inputs.setdefault(holder, []).extend((*data, *read))
        roots += steering
        if isinstance(statement, ir.TileApply) and statement.fault:
            roots += (*data, *read)
    return frozenset(reached([*roots, *valued], inputs))


def _operands(statement: ir.Statement) -> tuple[list[ir.Value], list[ir.Value]]:
    """The scalars that a statement only passes on, and those that steer it."""
    data: list[ir.Value] = []
    match statement:
        case _ if isinstance(statement, PURE | ir.Vote | ir.Shuffle | ir.WarpReduce):
            return list(statement.uses()), []
        case ir.Print():  # a traced run prints nothing
            return [], []
        case ir.Store() | ir.Fill():
            data = [statement.value]
        case ir.Atomic():
            data = list(statement.inputs)
        case ir.TileApply():
            data = [operand for operand in statement.inputs if not isinstance(operand, ir.Region)]
    steering: list[ir.Value] = list(statement.uses())
    for value in data:
        if value in steering:
            steering.remove(value)  # once only: it may be an index as well
    return data, steering
