"""Splits the body of a loop into what each trip can do alone, and the *chain* that needs the trip before."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from npujax.kernel import ir
from npujax.kernel.trips.variables import defined_in, inputs_of

_IN_A_CHAIN = ir.Pure | ir.Call | ir.Where | ir.If  # these touch no memory, and cannot fault


class Parts(NamedTuple):
    alone: ir.Body
    chain: ir.Body


def split(body: ir.Body) -> Parts | None:
    """Return the parts of a body, or None unless the chains of all trips may run after all the rest."""
    assigned = set(ir.assigned_in(body))
    chained = assigned - defined_in(body)
    while True:  # whatever a statement of the chain sets belongs to the chain too
        parts = _parts(body, chained)
        results = {variable for statement in ir.walk(parts.chain) for variable in statement.results()}
        if results <= chained:
            break
        chained |= results
    if not all(isinstance(statement, _IN_A_CHAIN) for statement in ir.walk(parts.chain)):
        return None
    # By the time of the chain, a variable that the other part assigns has only its last value.
    assigned_alone = assigned - chained
    return parts if assigned_alone.isdisjoint(inputs_of(parts.chain)) else None


def _parts(body: ir.Body, chained: Collection[ir.Var]) -> Parts:
    """Sort statements by whether they mention a chained variable. A branch or a mask may go to both parts."""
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
