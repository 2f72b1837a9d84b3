"""Turns a step on a mutable `Lane` into a `lax` loop, which carries whatever the step may change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer, written_by
from npujax.kernel.analysis.faults import Fault
from npujax.ops.arrays import Encoded
from npujax.ops.batching import anywhere
from npujax.ops.faults import NO_FAULT
from npujax.ops.numerics import Path
from npujax.simt.common.loops import differentiable_while
from npujax.simt.common.read_order import ReadOrder
from npujax.simt.grid import reporting, scheduling
from npujax.simt.grid.lane import Lane, Status

# A buffer with fewer cells gets no `ReadOrder` hints: copying it at each step costs less than compiling them.
COSTLY_COPY = 2**16


class _Carry(NamedTuple):
    is_going: jax.Array
    values: list[Encoded]
    threads_waiting: list[jax.Array]
    memory: list[jax.Array]
    exits: list[jax.Array]
    active: jax.Array
    waiting: jax.Array
    status: Status
    extra: Any


def variables_set_by(body: ir.Body) -> list[ir.Var]:
    """Return the variables that a body may set, less those that are local to an instruction."""
    statements = ir.walk_outside_instructions(body)
    return list(dict.fromkeys(variable for statement in statements for variable in statement.results()))


def read_order(lane: Lane, written: Sequence[Buffer]) -> ReadOrder:
    """Return the order for one step of a loop that writes these buffers."""
    return ReadOrder(buffer for buffer in written if lane.memory[buffer].size >= COSTLY_COPY)


def repeat(
    lane: Lane,
    body: ir.Body,
    iteration: Callable[[Any], Any],
    extra: Any = None,
    *,
    labels: Sequence[ir.Label] = (),
    trips: int | None = None,
    is_uniform: bool = False,
) -> Any:
    """Call `extra = iteration(extra)` while any lane is active or waits in `body`, and none has faulted.

    Return the last `extra`. An iteration may change what `body` does, and jump to `labels`. `trips` bounds
    their number, if that is known. `is_uniform` promises that between iterations all lanes have the same
    mask.
    """
    reporting.flush(lane)
    run = lane.run
    # Assigned inside an instruction, a variable from outside is carried too.
    changed = dict.fromkeys(variable for inner in ir.walk(body) for variable in inner.results())
    variables = [variable for variable in changed if variable in lane.values]
    launches = [
        inner for inner in ir.walk(body) if isinstance(inner, ir.Launch) and inner in lane.threads_waiting
    ]
    buffers = written_by(body, run.analysis.layout)
    lane.exits = dict.fromkeys(labels, jnp.bool_(False)) | lane.exits
    values = lane.values
    threads_waiting = lane.threads_waiting
    memory = lane.memory
    exits = lane.exits
    reads = lane.reads

    def is_inside() -> jax.Array:
        return lane.active | scheduling.waits_inside(lane, body) if lane.may_suspend else lane.active

    def pack(extra: Any) -> _Carry:
        reporting.flush(lane)
        anyone_inside = is_inside() if is_uniform else lane.anyone(is_inside())
        return _Carry(
            is_going=anyone_inside & (lane.status.site == NO_FAULT),
            values=[lane.math.for_arithmetic(lane.values[variable]) for variable in variables],
            threads_waiting=[lane.threads_waiting[launch] for launch in launches],
            memory=[lane.memory[buffer] for buffer in buffers],
            exits=[lane.exits[label] for label in labels],
            active=lane.active,
            waiting=lane.waiting,
            status=lane.status,
            extra=extra,
        )

    def unpack(carry: _Carry) -> Any:
        lane.values = values | dict(zip(variables, carry.values, strict=True))
        lane.threads_waiting = threads_waiting | dict(zip(launches, carry.threads_waiting, strict=True))
        lane.memory = memory | dict(zip(buffers, carry.memory, strict=True))
        lane.exits = exits | dict(zip(labels, carry.exits, strict=True))
        lane.active = carry.active
        lane.waiting = carry.waiting
        lane.status = carry.status
        return carry.extra

    def step(carry: _Carry) -> _Carry:
        lane.reads = read_order(lane, buffers)
        carry = pack(iteration(unpack(carry)))
        lane.reads = reads
        return carry

    def is_going(carry: _Carry) -> jax.Array:
        return anywhere(carry.is_going)

    start = pack(extra)
    if run.numerics.path is not Path.TANGENT:
        extra = unpack(lax.while_loop(is_going, step, start))
    elif trips is not None:
        end, _ = lax.scan(lambda carry, _: (step(carry), None), start, length=trips)
        extra = unpack(end)
    else:
        end, limit = differentiable_while(is_going, step, start, run.max_gradient_steps)
        extra = unpack(end)
        reporting.fault(lane, body[-1], Fault.TOO_MANY_GRADIENT_STEPS, is_inside(), limit)
    reads.after_loop([lane.across(lane.active)])
    return extra
