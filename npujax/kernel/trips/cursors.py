"""Computes each integer that a trip moves on by a constant from the number of the trip.

Post-update makes such *cursors*, and the front end reads one through a copy at the top of the loop.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from npujax.kernel import ir
from npujax.kernel.analysis.linear import LinearForms
from npujax.kernel.builder import Builder
from npujax.ops.dtypes import I64


class _Cursor(NamedTuple):
    copy: ir.Let  # the only statement of the loop that reads it
    move: ir.Assign
    step: int


def without_cursors(loop: ir.For, forms: LinearForms) -> ir.Body:
    """Return statements that do what a loop does, in which it carries no cursor."""
    cursors = list(_cursors(loop, forms))
    if not cursors:
        return (loop,)
    build = Builder(loop.at)
    entries = [build.copy(cursor.move.result) for cursor in cursors]
    with build.into([]) as body:
        for cursor, entry in zip(cursors, entries, strict=True):
            position = build.apply("add", entry, build.apply("mul", loop.count, cursor.step))
            build.emit(ir.Let, cursor.copy.result, position)
        replaced = {statement for cursor in cursors for statement in (cursor.copy, cursor.move)}
        build.add(*(statement for statement in loop.body if statement not in replaced))
    build.add(dataclasses.replace(loop, body=tuple(body)))
    trips = _trip_count(build, loop)
    for cursor, entry in zip(cursors, entries, strict=True):
        build.emit(
            ir.Assign, cursor.move.result, build.apply("add", entry, build.apply("mul", trips, cursor.step))
        )
    return tuple(build.statements)


def _cursors(loop: ir.For, forms: LinearForms) -> Iterator[_Cursor]:
    statements = list(ir.walk(loop.body))
    changed = {variable for statement in statements for variable in statement.results()}
    if ir.escapes(loop.body) or loop.count.dtype != I64 or not changed.isdisjoint(loop.uses()):
        return
    for move in loop.body:
        if not isinstance(move, ir.Assign):
            continue
        copy, *others = (each for each in statements if move.result in (*each.uses(), *each.results()))
        if others != [move] or copy not in loop.body or not isinstance(copy, ir.Let):
            continue
        form = forms.of(move.value)
        if copy.value is move.result and form and form.terms == {copy.result: 1} and not move.result.shape:
            yield _Cursor(copy, move, int(form.constant))


def _trip_count(build: Builder, loop: ir.For) -> ir.Value:
    distance = build.apply("maxnum", build.apply("sub", loop.stop, loop.start), 0)
    rounded_up = build.apply("add", distance, build.apply("sub", loop.step, 1))
    return build.apply("floordiv", rounded_up, loop.step)
