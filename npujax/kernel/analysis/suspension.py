"""Finds where a core may be suspended, and which variables it must keep until it resumes.

A *segment* is a run of statements at none of which a core is suspended. A core goes through one in a single
round, so the variables that no other statement mentions need no place between rounds.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from npujax.kernel import ir


@dataclass(frozen=True)
class Suspension:
    statements: frozenset[ir.Statement]  # those at which a core may be suspended, and all around them
    kept: frozenset[ir.Var]

    def parts(self, body: ir.Body) -> Iterator[tuple[bool, ir.Body]]:
        """Cut a body into segments and what lies between. Yield each part with whether it is a segment."""
        return _parts(body, self.statements)


def suspension(body: ir.Body, waiting_loops: Collection[ir.Statement]) -> Suspension:
    """Return the suspension points of a module's body, given the loops in which a lane may give way."""
    statements = frozenset(_suspending(body, waiting_loops, in_launch=False))
    homes: dict[ir.Var, set[ir.Statement | None]] = {}
    for statement, segment in _with_segments(body, statements):
        for variable in (*statement.results(), *statement.uses()):
            homes.setdefault(variable, set()).add(segment)
    defined = {variable for statement in ir.walk(body) for variable in statement.results()}
    kept = (variable for variable in defined if len(homes[variable]) > 1 or None in homes[variable])
    return Suspension(statements, frozenset(kept))


def _suspending(
    body: ir.Body, waiting_loops: Collection[ir.Statement], in_launch: bool
) -> list[ir.Statement]:
    found: list[ir.Statement] = []
    for statement in body:
        is_in_launch = in_launch or isinstance(statement, ir.Launch)
        inner = [
            each for part in statement.bodies() for each in _suspending(part, waiting_loops, is_in_launch)
        ]
        waits_for_flag = isinstance(statement, ir.Sync) and statement.stalls
        waits_for_cores = isinstance(statement, ir.Barrier) and not in_launch
        if inner or waits_for_flag or waits_for_cores or statement in waiting_loops:
            found += (statement, *inner)
    return found


def _parts(body: ir.Body, suspending: frozenset[ir.Statement]) -> Iterator[tuple[bool, ir.Body]]:
    for is_segment, part in itertools.groupby(body, lambda statement: statement not in suspending):
        yield is_segment, tuple(part)


def _with_segments(
    body: ir.Body, suspending: frozenset[ir.Statement]
) -> Iterator[tuple[ir.Statement, ir.Statement | None]]:
    """Yield every statement with the first statement of its segment, or with None if it is in none."""
    for is_segment, part in _parts(body, suspending):
        if is_segment:
            yield from ((statement, part[0]) for statement in ir.walk(part))
            continue
        for statement in part:
            if isinstance(statement, ir.Launch):  # a thread may wait for others almost anywhere
                yield from ((inner, None) for inner in ir.walk((statement,)))
                continue
            yield statement, None
            for inner_body in statement.bodies():
                yield from _with_segments(inner_body, suspending)
