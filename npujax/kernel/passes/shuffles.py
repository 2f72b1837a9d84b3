"""Adds the checks that report the use of a value shuffled from an inactive lane.

The shuffle itself is fine: a reduction over a partial warp reads such lanes and then ignores them. So each
value that may stem from one gets a boolean shadow, and it is a fault only to branch on it, index with it or
store it.

Here a *lane* is one of the 32 threads of a warp.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from npujax.kernel import ir
from npujax.kernel.analysis.dependences import reached
from npujax.kernel.builder import TRUE, Builder
from npujax.ops.dtypes import BOOL, U32
from npujax.ops.modes import Overflow, Rounding

Shadows = dict[ir.Value, ir.Var]  # a shadow is true in the lanes where its variable is defined

_MESSAGE = "this uses a value that a warp shuffle read from an inactive lane, which is undefined"
_HINT = "keep every lane of the warp active for the shuffle, or ignore its result in this thread"


def guard_shuffles(module: ir.Module) -> ir.Module:
    statements = list(ir.walk(module.body))
    shuffled = [statement.result for statement in statements if isinstance(statement, ir.Shuffle)]
    if not shuffled:
        return module
    users: dict[ir.Var, list[ir.Var]] = {}
    for statement in statements:
        if isinstance(statement, ir.Pure):
            for variable in statement.uses():
                users.setdefault(variable, []).append(statement.result)
    shadows: Shadows = {variable: ir.Var(BOOL) for variable in reached(shuffled, users)}
    body = ir.rewritten(module.body, lambda statement: _guarded(statement, shadows))
    return dataclasses.replace(module, body=body)


def _guarded(statement: ir.Statement, shadows: Shadows) -> ir.Body:
    """Return the statement, preceded by checks of its operands or by the shadow of its result."""
    build = Builder(statement.at)
    if isinstance(statement, ir.Shuffle):
        _require_defined(build, [statement.source], shadows)
        _shadow_of_shuffle(build, statement, shadows)
    elif not isinstance(statement, ir.Pure):
        _require_defined(build, statement.operands(), shadows)
    elif statement.result in shadows:
        is_defined: ir.Value = TRUE
        for operand in statement.operands():
            if operand in shadows:
                is_defined = build.apply("and", is_defined, shadows[operand])
        kind = ir.Assign if isinstance(statement, ir.Assign) else ir.Let
        build.emit(kind, shadows[statement.result], is_defined)
    return (*build.statements, statement)


def _require_defined(build: Builder, values: Sequence[ir.Value], shadows: Shadows) -> None:
    for shadow in dict.fromkeys(shadows[value] for value in values if value in shadows):
        build.add(ir.Require(build.at, shadow, "inactive-lane", _MESSAGE, help=_HINT))


def _shadow_of_shuffle(build: Builder, shuffle: ir.Shuffle, shadows: Shadows) -> None:
    """Emit the source lane's bit in a ballot of the lanes that are active and hold a defined value."""
    ballot = build.define(ir.Vote, U32, shadows.get(shuffle.value, TRUE))
    source = build.define(ir.Cast, U32, shuffle.source, Rounding.RINT, Overflow.WRAP)
    bit = build.apply("and", build.apply("shr", ballot, source), 1)
    build.emit(ir.Apply, shadows[shuffle.result], "ne", (bit, ir.Const(0, U32)))
