"""Moves each cross-core wait down to the first statement that it holds back.

On the chip a wait stalls one pipe, and a later set on another pipe can overtake it. An engine stalls the
whole core, so it must not do that any earlier than it has to.
"""

from __future__ import annotations

import dataclasses

from npujax.kernel import ir
from npujax.memory.events import SyncKind
from npujax.targets import Pipe


def delay_waits(module: ir.Module) -> ir.Module:
    return dataclasses.replace(module, body=_delayed(module.body))


def _delayed(body: ir.Body) -> ir.Body:
    result = [statement.map_bodies(_delayed) for statement in body]
    for number in reversed(range(len(result))):
        wait = result[number]
        if isinstance(wait, ir.Sync) and wait.kind is SyncKind.CROSS_CORE_WAIT:
            result.insert(_new_place(wait, result[number + 1 :]) + number, result.pop(number))
    return tuple(result)


def _new_place(wait: ir.Sync, following: list[ir.Statement]) -> int:
    """Return how many statements the wait should let go first: all up to the last set that overtakes it."""
    place = 0
    for count, statement in enumerate(following, start=1):
        inner = list(ir.walk((statement,)))
        if ir.escapes((statement,)) or any(_is_held_back(each, wait) for each in inner):
            break
        if any(isinstance(each, ir.Sync) and each.kind is SyncKind.CROSS_CORE_SET for each in inner):
            place = count
    return place


def _is_held_back(statement: ir.Statement, wait: ir.Sync) -> bool:
    (pipe,) = wait.pipes
    if pipe is Pipe.S or not set(statement.results()).isdisjoint(wait.uses()):
        return True
    match statement:
        case ir.Sync():
            return pipe in statement.pipes or not statement.pipes
        case ir.Instruction():
            return statement.pipe is pipe
        case ir.Launch():
            return pipe is Pipe.V
        case _:
            return isinstance(statement, ir.Barrier | ir.While)
