"""Follows the lanes of a load that lie outside its buffer, and tests that none of them is used.

Each array that may hold such a lane gets a *shadow*: an array of booleans that is true there. Masks clear it
as they clear the lane. Where a lane's way is not followed, the lane counts as used.
"""

from __future__ import annotations

import functools
import math

from npujax.kernel import ir
from npujax.kernel.analysis.dependences import reached
from npujax.kernel.builder import FALSE
from npujax.ops.dtypes import BOOL
from npujax.pypto.builder import Builder
from npujax.pypto.vf import rows
from npujax.pypto.vf.memory import NOT_IN_A_TRANSFORM
from npujax.pypto.vf.reach import Reach
from npujax.pypto.vf.rows import Row

_MOVES = ("move_lanes", "regroup_bytes")


def with_shadows(build: Builder, body: ir.Body, outside: dict[ir.Var, ir.Value]) -> ir.Body:
    """Return the body with those tests. `outside` has the shadow of each such load's result."""
    return _Shadows(build, body, outside).body(body) if outside else body


def _is_followed(statement: ir.Statement) -> bool:
    """Whether the shadow of its result can be worked out from those of its operands."""
    if isinstance(statement, ir.Call):
        return statement.op in _MOVES
    return isinstance(statement, ir.Pure) and bool(statement.result.shape)


class _Shadows:
    """Copies a body, and adds the statements that compute shadows and test them."""

    def __init__(self, build: Builder, body: ir.Body, outside: dict[ir.Var, ir.Value]) -> None:
        self._build = build
        consumers: dict[ir.Var, list[ir.Var]] = {}
        for statement in filter(_is_followed, ir.walk(body)):
            for operand in statement.uses():
                consumers.setdefault(operand, []).extend(statement.results())
        self._affected = reached(outside, consumers)
        self._shadows: dict[ir.Value, ir.Value] = dict(outside.items())
        for variable in self._affected.intersection(ir.assigned_in(body)):
            self._shadows[variable] = ir.Var(BOOL, variable.shape)

    def body(self, body: ir.Body) -> ir.Body:
        build = self._build
        with build.into([]) as statements:
            for statement in body:
                with build.located(statement.at):
                    self._statement(statement)
        return tuple(statements)

    def _statement(self, statement: ir.Statement) -> None:
        build = self._build
        if not _is_followed(statement):
            if _uses_operands(statement):
                for operand in statement.uses():
                    if operand in self._shadows:
                        self._require_unused(self._shadows[operand])
            build.add(statement.map_bodies(self.body))
            return
        build.add(statement)
        (result,) = statement.results()
        if result not in self._affected:
            return
        if isinstance(statement, ir.Let | ir.Assign):
            own = self._shadows.setdefault(result, ir.Var(BOOL, result.shape))
            build.emit(type(statement), own, rows.read(build, self._row(statement.value), BOOL))
        else:
            self._shadows[result] = self._broadcast(self._computed(statement), result.shape)

    def _computed(self, statement: ir.Statement) -> ir.Value:
        """Return the shadow of a statement's result."""
        build = self._build
        match statement:
            case ir.Call():
                return rows.read(build, self._moved(statement), BOOL)
            case ir.Select(condition=condition, chosen=chosen, otherwise=otherwise):
                picked = build.select(condition, self._of(chosen), self._of(otherwise))
                return self._either(picked, self._of(condition))
            case ir.Apply(op="and", inputs=(left, right)) if left.dtype == BOOL:
                # A false flag decides the result, whatever the other is.
                may_hold = [self._either(flag, self._of(flag)) for flag in (left, right)]
                unknown = self._either(self._of(left), self._of(right))
                return build.apply("and", build.apply("and", *may_hold), unknown)
        return self._either(*map(self._of, statement.operands()))

    def _moved(self, call: ir.Call) -> Row:
        flags = rows.join(map(self._row, call.inputs))
        if call.op == "move_lanes":
            sources = call.attributes["sources"]
            assert isinstance(sources, tuple)
            return tuple(None if source == rows.NOWHERE else flags[source] for source in sources)
        (size,) = call.outputs[0].shape
        if size >= len(flags):
            return rows.repeated(flags, 1, size // len(flags))
        return rows.any_in_each(self._build, flags, len(flags) // size)

    def _of(self, value: ir.Value) -> ir.Value:
        return self._shadows.get(value, FALSE)

    def _row(self, value: ir.Value) -> Row:
        if value in self._shadows:
            return rows.row_of(self._shadows[value])
        return rows.zeros(math.prod(value.shape))

    def _either(self, *flags: ir.Value) -> ir.Value:
        possible = [flag for flag in flags if flag != FALSE] or [FALSE]
        return functools.reduce(functools.partial(self._build.apply, "or"), possible)

    def _broadcast(self, flags: ir.Value, shape: ir.Shape) -> ir.Value:
        if flags.shape == shape:
            return flags
        return rows.read(self._build, rows.row_of(flags) * shape[0], BOOL)

    def _require_unused(self, shadow: ir.Value) -> None:
        build = self._build
        is_known: list[ir.Value] = [build.apply("not", shadow)]
        if build.reach is Reach.UB:
            hint = "mask them off with vf.update_mask, or look at the load's offset"
            build.require(is_known, "out-of-bounds", "this uses lanes that were loaded outside UB", help=hint)
        else:
            message = "this uses lanes that were loaded outside their tile"
            build.require(is_known, "unsupported", message, (), NOT_IN_A_TRANSFORM, subcode="use-leaves-tile")


def _uses_operands(statement: ir.Statement) -> bool:
    """Whether an operand's lanes matter to it. A mask of mere arithmetic matters only at its `Select`."""
    if isinstance(statement, ir.Where):
        return not all(map(_is_followed, statement.body))
    return not isinstance(statement, ir.Probe)
