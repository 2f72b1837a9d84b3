"""Control dependence: which variables decide whether a lane (a thread or a core) gets to a statement."""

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

    With `jumps`, the conditions of an earlier `break`, `continue` or `return` that may skip the statement are
    included.
    """
    for statement in body:
        yield statement, controls
        for inner in statement.bodies():
            yield from with_controls(inner, controls + own_controls(statement), jumps=jumps)
        if jumps and statement.bodies() and ir.escapes((statement,)):
            branches = (each for each in ir.walk((statement,)) if isinstance(each, ir.If))
            for branch in branches:
                if ir.escapes((branch,)):
                    controls += own_controls(branch)


def with_clauses(
    body: ir.Body, clauses: tuple[Controls, ...] = ()
) -> Iterator[tuple[ir.Statement, tuple[Controls, ...]]]:
    """Yield each statement, with a *clause* for each branch, loop or jump that may skip it.

    A clause is the variables that decide one of these. Unlike `with_controls`, this also counts a later
    `break`, which skips the statement's further iterations.
    """
    for statement in body:
        yield statement, clauses
        inner = (*clauses, own_controls(statement))
        if isinstance(statement, ir.While | ir.For):
            inner += _exit_clauses(statement.body)
        for part in statement.bodies():
            yield from with_clauses(part, inner)
        clauses += _exit_clauses((statement,))


def _exit_clauses(body: ir.Body) -> tuple[Controls, ...]:
    """Return the variables that decide each jump out of `body`."""
    ways_out = ir.escapes(body)
    return tuple(clause for label, clause in _exits(body, ()) if label in ways_out)


def _exits(body: ir.Body, around: Controls) -> list[tuple[ir.Label, Controls]]:
    """Return the label of each jump in `body`, with the variables that decide whether a lane takes it."""
    found: list[tuple[ir.Label, Controls]] = []
    for statement in body:
        if isinstance(statement, ir.Exit):
            found.append((statement.label, around))
        parts = statement.bodies()
        inner = [each for part in parts for each in _exits(part, (*around, *own_controls(statement)))]
        found += inner
        # A lane gets to a later jump only if it has not taken this one.
        ways_out = ir.escapes((statement,)) if inner else []
        passed = (variable for label, clause in inner if label in ways_out for variable in clause)
        around = tuple(dict.fromkeys((*around, *passed)))
    return found
