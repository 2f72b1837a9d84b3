"""Gives the statements of a loop one more axis, in front, with an entry for each of several trips."""

from __future__ import annotations

import dataclasses
import itertools

from npujax.kernel import ir
from npujax.kernel.builder import Builder
from npujax.kernel.trips.fission import Parts
from npujax.kernel.trips.variables import count_mentions, defined_in, inputs_of, renamed

_ELEMENTWISE = ir.Pure | ir.Call | ir.Load | ir.Store | ir.Require | ir.Where


def _varying_in(loop: ir.For, body: ir.Body) -> set[ir.Var]:
    """Return the variables of a part of a loop's body that may differ between trips."""
    varying = {loop.result, loop.count, *ir.assigned_in(body)}
    for statement in ir.walk(body):
        if not varying.isdisjoint(statement.uses()):
            varying.update(statement.results())
    return varying


def can_widen(loop: ir.For, body: ir.Body) -> bool:
    """Whether all trips can share the statements of a part of the loop's body."""
    varying = _varying_in(loop, body)

    def is_possible(statement: ir.Statement) -> bool:
        match statement:
            case ir.Store():
                return statement.view.offset not in varying and statement.index[0] in varying
            case ir.Load():
                return statement.view.offset not in varying
            case ir.For():
                return varying.isdisjoint(statement.uses())
            case ir.If() if statement.condition in varying:  # a loop in it may be too long for any trip
                return not any(isinstance(each, ir.For) for each in ir.walk((statement,)))
        return isinstance(statement, _ELEMENTWISE | ir.If | ir.Unstack)

    return all(map(is_possible, ir.walk(body)))


class Widener:
    """Emits so many trips of a loop at once."""

    def __init__(self, build: Builder, loop: ir.For, parts: Parts, trips: int) -> None:
        self._build = build
        self._loop = loop
        self._parts = parts
        self._trips = trips
        # The new axis lies in front of all others, so that any two variables still broadcast.
        self._rank = max([1, *(len(variable.shape) for variable in count_mentions(parts.alone))])
        self._wide = {variable: self._with_axis(variable) for variable in _varying_in(loop, parts.alone)}

    def _with_axis(self, variable: ir.Var) -> ir.Var:
        padding = (1,) * (self._rank - len(variable.shape))
        return dataclasses.replace(variable, shape=(self._trips, *padding, *variable.shape))

    def emit(self, start: ir.Value, done: ir.Value, *, may_end: bool) -> None:
        """Emit the trips that follow `done` others. The counter of the first is `start`.

        If the loop `may_end` before the last of them, they run under a mask of those that it makes.
        """
        build = self._build
        loop = self._loop
        counters = self._wide[loop.result]
        numbers = build.iota(counters.dtype, counters.shape, axis=0)
        build.emit(ir.Apply, counters, "add", (start, build.apply("mul", numbers, loop.step)))
        build.emit(ir.Apply, self._wide[loop.count], "add", (done, numbers))
        is_made = build.test("lt", counters, loop.stop) if may_end else None
        alone = tuple(renamed(statement, self._wide) for statement in self._parts.alone)
        build.add(*_masked(ir.rewritten(alone, _on_arrays), is_made))
        if self._parts.chain:
            self._emit_chains(is_made)

    def _emit_chains(self, is_made: ir.Var | None) -> None:
        """Emit a copy of the chain for each trip."""
        chain = self._parts.chain
        inputs = [variable for variable in inputs_of(chain) if variable in self._wide]
        by_trip = {variable: self._unstacked(self._wide[variable], variable.shape) for variable in inputs}
        masks = self._unstacked(is_made, ()) if is_made else (None,) * self._trips
        for trip, mask in enumerate(masks):
            names = {variable: dataclasses.replace(variable) for variable in defined_in(chain)}
            names.update({variable: by_trip[variable][trip] for variable in inputs})
            self._build.add(*_masked(tuple(renamed(statement, names) for statement in chain), mask))

    def _unstacked(self, wide: ir.Var, shape: ir.Shape) -> tuple[ir.Var, ...]:
        entries = tuple(ir.Var(wide.dtype, shape) for _ in range(self._trips))
        self._build.emit(ir.Unstack, entries, wide, -len(wide.shape))
        return entries


def _on_arrays(statement: ir.Statement) -> ir.Body:
    """Return what takes the place of a statement whose operands may now have more axes than it allows."""
    build = Builder(statement.at)
    match statement:
        case ir.If() if statement.condition.shape:
            fails = build.apply("not", statement.condition)
            build.add(*_masked(statement.then, statement.condition), *_masked(statement.otherwise, fails))
        case ir.CreateMask(sizes=(size,)) if size.shape:
            lanes = build.iota(size.dtype, statement.result.shape[-1:], axis=0)
            build.emit(ir.Apply, statement.result, "lt", (lanes, size))
        case ir.Call():
            build.add(dataclasses.replace(statement, is_by_rows=True))
        case _:
            build.add(statement)
    return tuple(build.statements)


def _masked(body: ir.Body, mask: ir.Value | None) -> ir.Body:
    """Return the body with each run of elementwise statements under a mask, in its loops and branches too."""
    if mask is None:
        return body
    result: list[ir.Statement] = []
    for is_elementwise, group in itertools.groupby(body, lambda each: isinstance(each, _ELEMENTWISE)):
        statements = tuple(group)
        if is_elementwise:
            result.append(ir.Where(statements[0].at, statements, mask))
        else:
            result += (each.map_bodies(lambda inner: _masked(inner, mask)) for each in statements)
    return tuple(result)
