"""Control dependence: which variables decide whether a lane gets to a statement."""

from __future__ import annotations

from collections.abc import Iterator

from npujax.kernel import ir

Controls = tuple[ir.Var, ...]


def own_controls(statement: ir.Statement) -> Controls:
    """Return the variables that decide whether, and how often, a lane runs a statement's bodies."""
    return tuple(statement.uses()) if isinstance(statement, ir.If | ir.For) else ()


def with_controls(
    body: ir.Body, controls: Controls = (), *, jumps: bool = True
) -> Iterator[tuple[ir.Statement, Controls]]:
    """Yield each statement, with the variables of the branches and loops around it.

    With `jumps`, those of an earlier `break`, `continue` or `return` that may skip it count too.
    """
    for statement in body:
        yield statement, controls
        for inner in statement.bodies():
            yield from with_controls(inner, controls + own_controls(statement), jumps=jumps)
        if jumps and ir.escapes((statement,)):
            branches = (each for each in ir.walk((statement,)) if isinstance(each, ir.If))
            for branch in branches:
                if ir.escapes((branch,)):
                    controls += own_controls(branch)
