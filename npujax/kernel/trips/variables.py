"""Lists and renames the variables of a part of a loop."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping

from npujax.kernel import ir


def count_mentions(body: ir.Body) -> Counter[ir.Var]:
    """Return how often a body defines, assigns or reads each variable."""
    return Counter(x for statement in ir.walk(body) for x in (*statement.results(), *statement.uses()))


def defined_in(body: ir.Body) -> set[ir.Var]:
    """Return the variables that a body defines, and does not merely assign."""
    definitions = (statement for statement in ir.walk(body) if not isinstance(statement, ir.Assign))
    return {variable for statement in definitions for variable in statement.results()}


def inputs_of(body: ir.Body) -> list[ir.Var]:
    """Return the variables that a body reads and does not define, in order."""
    own = defined_in(body)
    used = (variable for statement in ir.walk(body) for variable in statement.uses())
    return list(dict.fromkeys(variable for variable in used if variable not in own))


def renamed(statement: ir.Statement, names: Mapping[ir.Var, ir.Var]) -> ir.Statement:
    """Return a statement with other variables in place of some, in its bodies too."""
    statement = statement.replacing(names)
    results = tuple(names.get(variable, variable) for variable in statement.results())
    if isinstance(statement, ir.Call | ir.Unstack):
        return dataclasses.replace(statement, outputs=results)
    if isinstance(statement, ir.Pure | ir.Load):
        return dataclasses.replace(statement, result=results[0])
    return statement.map_bodies(lambda body: tuple(renamed(inner, names) for inner in body))
