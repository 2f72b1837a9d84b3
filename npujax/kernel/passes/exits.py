"""Turns the jumps out of a loop into flags, so that every lane can go through all its iterations.

    for k in range(n):            going = True
        if a[k] > 0:              for k in range(n):
            break                     if going:
        total += a[k]                     if a[k] > 0: going = False
                                          else: total += a[k]

A `return` also sets a flag of its own, and jumps once the loop is over.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from npujax.kernel import ir
from npujax.ops.dtypes import BOOL

_TRUE = ir.Const(True, BOOL)
_FALSE = ir.Const(False, BOOL)


class Flagged(NamedTuple):
    before: ir.Body
    body: ir.Body  # replaces that of the loop. No jump leaves it.
    after: ir.Body
    going: ir.Var  # false in the lanes that have left the loop


def with_flags(loop: ir.For | ir.While) -> Flagged:
    """Return the parts that replace a loop which lanes may leave early."""
    going = ir.Var(BOOL)
    has_jumped = {label: ir.Var(BOOL) for label in ir.escapes((loop,))}
    end = ir.Label()

    def rewrite(statement: ir.Statement) -> ir.Body:
        if not isinstance(statement, ir.Exit) or statement.label not in (loop.label, *has_jumped):
            return (statement,)
        leave = (ir.Assign(statement.at, going, _FALSE), ir.Exit(statement.at, end))
        if statement.label is loop.label:
            return leave
        return (ir.Assign(statement.at, has_jumped[statement.label], _TRUE), *leave)

    iteration = ir.Scope(loop.at, ir.rewritten(loop.body, rewrite), end)
    return Flagged(
        before=(
            ir.Let(loop.at, going, _TRUE),
            *(ir.Let(loop.at, flag, _FALSE) for flag in has_jumped.values()),
        ),
        body=(ir.If(loop.at, going, (iteration,)),),
        after=tuple(ir.If(loop.at, flag, (ir.Exit(loop.at, label),)) for label, flag in has_jumped.items()),
        going=going,
    )


class LeadingExit(NamedTuple):
    """A test that comes before all that an iteration does, and is the only way out of its loop."""

    prelude: ir.Body  # computes `condition`
    condition: ir.Value
    label: ir.Label
    skipping: ir.For  # the loop with `continue` in place of the jump


def leading_exit(loop: ir.For) -> LeadingExit | None:
    """Return the loop's leading test, if it has one."""
    for number, statement in enumerate(loop.body):
        if isinstance(statement, ir.Pure) and not isinstance(statement, ir.Assign):
            continue
        prelude = loop.body[:number]
        rest = loop.body[number + 1 :]
        match statement:
            case ir.If(at, condition, then=(ir.Exit(label=label),), otherwise=()) if not ir.escapes(rest):
                body = (*prelude, ir.If(at, condition, (), rest))
                return LeadingExit(prelude, condition, label, dataclasses.replace(loop, body=body))
        break
    return None
