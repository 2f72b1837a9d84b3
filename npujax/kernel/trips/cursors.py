"""Computes each integer that a trip moves on by a constant from the number of the trip.

Post-update makes such *cursors*, and the front end reads one through a copy at the top of the loop.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from npujax.kernel import ir
from npujax.kernel.analysis.linear import LinearForms
from npujax.kernel.builder import Builder
from npujax.kernel.trips.variables import count_mentions
from npujax.ops.dtypes import I64


class Cursor(NamedTuple):
    copy: ir.Let  # the only statement of the loop that reads it
    move: ir.Assign  # the only one that changes it
    step: int


def without_cursors(loop: ir.For, forms: LinearForms) -> ir.Body:
    """Return statements that do what a loop does, in which it carries no cursor."""
    cursors = cursors_of(loop, forms)
    if not cursors:
        return (loop,)
    build = Builder(loop.at)
    at_entry = {cursor: build.copy(cursor.move.result) for cursor in cursors}

    def position(cursor: Cursor, trips: ir.Value) -> ir.Value:
        return build.apply("add", at_entry[cursor], build.apply("mul", trips, cursor.step))

    replaced = {statement for cursor in cursors for statement in (cursor.copy, cursor.move)}
    with build.into([]) as body:
        for cursor in cursors:
            build.emit(ir.Let, cursor.copy.result, position(cursor, loop.count))
        build.add(*(statement for statement in loop.body if statement not in replaced))
    build.add(dataclasses.replace(loop, body=tuple(body)))
    all_trips = _trip_count(build, loop)
    for cursor in cursors:
        build.emit(ir.Assign, cursor.move.result, position(cursor, all_trips))
    return tuple(build.statements)


def cursors_of(loop: ir.For, forms: LinearForms) -> list[Cursor]:
    """Return the variables that every trip copies, and then sets to that copy plus a constant."""
    assigned = set(ir.assigned_in(loop.body))
    if ir.escapes(loop.body) or loop.count.dtype != I64 or not assigned.isdisjoint(loop.uses()):
        return []
    mentions = count_mentions(loop.body)
    copies: dict[ir.Value, ir.Let] = {}  # by what they copy
    cursors = []
    for statement in loop.body:
        if isinstance(statement, ir.Let) and not statement.result.shape and statement.result not in assigned:
            copies[statement.value] = statement
        if isinstance(statement, ir.Assign) and statement.result in copies:
            copy = copies[statement.result]
            form = forms.of(statement.value)
            has_other_mentions = mentions[statement.result] > 2
            if form and form.terms == {copy.result: 1} and not has_other_mentions:
                cursors.append(Cursor(copy, statement, int(form.constant)))
    return cursors


def _trip_count(build: Builder, loop: ir.For) -> ir.Value:
    distance = build.apply("maxnum", build.apply("sub", loop.stop, loop.start), 0)
    rounded_up = build.apply("add", distance, build.apply("sub", loop.step, 1))
    return build.apply("floordiv", rounded_up, loop.step)
