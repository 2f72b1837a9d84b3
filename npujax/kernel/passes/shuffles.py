"""A pass that reports the use of a value shuffled from an inactive lane.

The shuffle itself is fine: a reduction over a partial warp reads such lanes and then ignores them. So each
value that may stem from one gets a boolean shadow, and it is a fault only to branch on it, index with it or
store it.
"""

from __future__ import annotations

import dataclasses

from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, U32
from npujax.ops.modes import Overflow, Rounding

_COMPUTES = ir.Let | ir.Assign | ir.Apply | ir.Cast | ir.Bitcast | ir.Shuffle
_TRUE = ir.Const(True, BOOL)


def guard_shuffles(program: ir.Module) -> ir.Module:
    shadows: dict[ir.Var, ir.Var] = {}  # true where the variable is defined
    computing = [statement for statement in ir.walk(program.body) if isinstance(statement, _COMPUTES)]
    while suspects := [
        statement.result
        for statement in computing
        if statement.result not in shadows
        and (isinstance(statement, ir.Shuffle) or any(variable in shadows for variable in statement.uses()))
    ]:
        shadows |= {variable: ir.Var(BOOL) for variable in suspects}
    return dataclasses.replace(program, body=_guarded(program.body, shadows)) if shadows else program


def _guarded(body: ir.Body, shadows: dict[ir.Var, ir.Var]) -> ir.Body:
    result: list[ir.Statement] = []
    for statement in body:
        if isinstance(statement, ir.Shuffle):
            result += _require_defined(statement, [statement.source], shadows)
            result += _shuffle_shadow(statement, shadows)
        elif not isinstance(statement, _COMPUTES):
            result += _require_defined(statement, list(statement.uses()), shadows)
        elif statement.result in shadows:
            result += _computed_shadow(statement, shadows)
        result.append(statement.map_bodies(lambda inner: _guarded(inner, shadows)))
    return tuple(result)


def _require_defined(
    statement: ir.Statement, values: list[ir.Value], shadows: dict[ir.Var, ir.Var]
) -> list[ir.Statement]:
    message = "this uses a value that a warp shuffle read from an inactive lane, which is undefined"
    hint = "keep every lane of the warp active for the shuffle, or ignore its result in this thread"
    suspects = dict.fromkeys(
        shadows[value] for value in values if isinstance(value, ir.Var) and value in shadows
    )
    return [ir.Require(statement.at, shadow, "inactive-lane", message, help=hint) for shadow in suspects]


def _computed_shadow(statement: _COMPUTES, shadows: dict[ir.Var, ir.Var]) -> list[ir.Statement]:
    steps: list[ir.Statement] = []
    combined: ir.Value = _TRUE
    for variable in statement.uses():
        if variable in shadows:
            both = ir.Var(BOOL)
            steps.append(ir.Apply(statement.at, both, "and", (combined, shadows[variable])))
            combined = both
    kind = ir.Assign if isinstance(statement, ir.Assign) else ir.Let
    return [*steps, kind(statement.at, shadows[statement.result], combined)]


def _shuffle_shadow(shuffle: ir.Shuffle, shadows: dict[ir.Var, ir.Var]) -> list[ir.Statement]:
    """The source lane's bit in a ballot of the lanes that are active and hold a defined value."""
    at, (lanes, source, shifted, bit) = shuffle.at, (ir.Var(U32) for _ in range(4))
    defined = shadows.get(shuffle.value, _TRUE) if isinstance(shuffle.value, ir.Var) else _TRUE
    return [
        ir.Vote(at, lanes, defined),
        ir.Cast(at, source, shuffle.source, Rounding.RINT, Overflow.WRAP),
        ir.Apply(at, shifted, "shr", (lanes, source)),
        ir.Apply(at, bit, "and", (shifted, ir.Const(1, U32))),
        ir.Apply(at, shadows[shuffle.result], "ne", (bit, ir.Const(0, U32))),
    ]
