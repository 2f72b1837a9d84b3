"""Splits the body of a loop into what each trip can do alone, and the *chain* that needs the trip before."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

from npujax.kernel import ir

_IN_A_CHAIN = ir.Pure | ir.Call | ir.Where | ir.If  # these touch no memory, and cannot fault


class Parts(NamedTuple):
    alone: ir.Body
    chain: ir.Body


def split(body: ir.Body) -> Parts | None:
    """Return the parts of a body, or None unless the chains of all trips may run after all the rest."""
    assigned = ir.assigned_in(body)
    chained = set(assigned) - defined_in(body)
    while True:
        parts = _parts(body, chained)
        results = {variable for statement in ir.walk(parts.chain) for variable in statement.results()}
        if results <= chained:
            break
        chained |= results
    if not all(isinstance(statement, _IN_A_CHAIN) for statement in ir.walk(parts.chain)):
        return None
    # By the time of the chain, an assigned variable has only its last value.
    return parts if all(each in chained for each in inputs_of(parts.chain) if each in assigned) else None


def defined_in(body: ir.Body) -> set[ir.Var]:
    """Return the variables that a body defines, and does not merely assign."""
    definitions = (statement for statement in ir.walk(body) if not isinstance(statement, ir.Assign))
    return {variable for statement in definitions for variable in statement.results()}


def inputs_of(body: ir.Body) -> list[ir.Var]:
    """Return the variables that a body reads and does not define, in order."""
    own = defined_in(body)
    used = (variable for statement in ir.walk(body) for variable in statement.uses())
    return list(dict.fromkeys(variable for variable in used if variable not in own))


def _parts(body: ir.Body, chained: Collection[ir.Var]) -> Parts:
    alone: list[ir.Statement] = []
    chain: list[ir.Statement] = []
    for statement in body:
        if not any(_touches(inner, chained) for inner in ir.walk((statement,))):
            alone.append(statement)
        elif _touches(statement, chained) or not isinstance(statement, ir.Where | ir.If):
            chain.append(statement)
        else:
            alone.append(statement.map_bodies(lambda inner: _parts(inner, chained).alone))
            chain.append(statement.map_bodies(lambda inner: _parts(inner, chained).chain))
    return Parts(tuple(alone), tuple(chain))


def _touches(statement: ir.Statement, variables: Collection[ir.Var]) -> bool:
    return any(variable in variables for variable in (*statement.results(), *statement.uses()))


def renamed(statement: ir.Statement, names: Mapping[ir.Var, ir.Var]) -> ir.Statement:
    """Return a statement with other variables in place of some, in its bodies too."""
    statement = statement.replacing(names)
    results = tuple(names.get(variable, variable) for variable in statement.results())
    if isinstance(statement, ir.Call | ir.Unstack):
        return dataclasses.replace(statement, outputs=results)
    if isinstance(statement, ir.Pure | ir.Load):
        return dataclasses.replace(statement, result=results[0])
    return statement.map_bodies(lambda body: tuple(renamed(inner, names) for inner in body))
