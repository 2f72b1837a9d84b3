"""Skips costly statements while no lane is active. Otherwise they run all the same, and write nothing."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from npujax.kernel import ir
from npujax.ops.arrays import Encoded
from npujax.ops.numerics import Path
from npujax.simt.grid.lane import Execute, Lane
from npujax.simt.grid.repetition import repeat, variables_set_by
from npujax.targets import ONE_VECTOR_CORE

# With fewer elements in all its arrays, a body takes less time to run than a test of it takes to compile.
_COSTLY = 2048


def unless_idle(lane: Lane, body: ir.Body, execute: Execute) -> None:
    """Run a body in which no lane is suspended."""
    if not _is_worth_a_test(lane, body):
        execute(lane, body)
        return

    for variable in _used_later(lane, body):  # the loop carries only variables that have a place
        zeros = jnp.zeros(variable.shape, lane.run.numerics.encoded_type(variable.dtype))
        lane.values.setdefault(variable, Encoded(zeros, variable.dtype))

    def once(_: jax.Array) -> jax.Array:
        execute(lane, body)
        at_end = lane.active
        lane.active = jnp.bool_(False)
        return at_end

    # A loop that runs at most once, because XLA would copy every buffer into a `cond`.
    lane.active = repeat(lane, body, once, lane.active, labels=ir.escapes(body))


def _used_later(lane: Lane, body: ir.Body) -> list[ir.Var]:
    """Return the variables that a body sets, and some statement outside it reads."""
    inside = set(ir.walk(body))
    outside = (each for each in lane.run.analysis.statements if each not in inside)
    used = {variable for statement in outside for variable in statement.uses()}
    return [variable for variable in variables_set_by(body) if variable in used]


def _is_worth_a_test(lane: Lane, body: ir.Body) -> bool:
    # The branches of a vector kernel mostly guard tails, so it is seldom idle unless it waits.
    is_often_idle = lane.run.may_suspend or lane.run.analysis.module.cores != ONE_VECTOR_CORE
    if lane.thread is not None or lane.run.numerics.path is Path.TANGENT or not is_often_idle:
        return False
    return _elements(body) >= _COSTLY


def _elements(body: ir.Body) -> int:
    """Count the elements that a body moves or computes outside its loops, which skip themselves."""
    count = 0
    for statement in body:
        if isinstance(statement, ir.Transfer):
            count += math.prod(statement.tile.view.shape)
        count += sum(math.prod(result.shape) for result in statement.results() if result.shape)
        if not isinstance(statement, ir.For | ir.While):
            count += sum(map(_elements, statement.bodies()))
    return count
