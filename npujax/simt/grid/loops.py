"""Loops: one `lax` loop runs while any lane is still in it, and each lane's mask says whether it is."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.kernel.analysis import Fault
from npujax.kernel.analysis.buffers import written_by
from npujax.kernel.analysis.loops import static_trips
from npujax.ops.batching import anywhere
from npujax.ops.faults import NO_FAULT
from npujax.ops.numerics import Path
from npujax.simt.grid import turns
from npujax.simt.grid.fences import Reads
from npujax.simt.grid.lanes import ITERATION, Lane
from npujax.simt.grid.memory import differs

Execute = Callable[[Lane, ir.Body], None]

# A loop that reads shared memory yields after this many iterations in which no lane left it.
TIME_SLICE = 4096
POLL_SLICE = 16  # the same, if it polls one cell: it may give up long before
INNER_ITERATIONS_PER_STEP = 16  # inside a `while` loop, `for` loops spend `max_steps` too
ITERATIONS_PER_STEP = 256  # one `for` loop may have this many times `max_steps`
COSTLY_COPY = 2**16  # cells; a smaller buffer is copied at each step sooner than fences are compiled
MAX_WIDENED_LANES = 2**22  # threads times iterations; it bounds the memory that one step takes


def state_of(body: ir.Body) -> list[ir.Var | ir.Launch]:
    """The keys of `Lane.values` that `body` may set."""
    statements = list(ir.walk(body))
    variables = dict.fromkeys(variable for statement in statements for variable in statement.results())
    return [*variables, *(statement for statement in statements if isinstance(statement, ir.Launch))]


def for_loop(lane: Lane, loop: ir.For, execute: Execute) -> None:
    run, trips = lane.run, static_trips(loop)
    is_independent = run.is_fast and loop in run.analysis.independent
    if trips and is_independent and run.blocks * lane.threads * trips <= MAX_WIDENED_LANES:
        _all_at_once(lane, loop, trips, execute)
    elif run.takes_turns or ir.escapes(loop.body):
        _until_all_leave(lane, loop, execute)
    else:
        _counted(lane, loop, execute)


def iteration_count(start: jax.Array, stop: jax.Array, step: jax.Array) -> jax.Array:
    """Counted in advance, because a position beyond `stop` may wrap around."""
    later = lax.div((stop - start - 1).astype(np.uint64), step.astype(np.uint64))
    return jnp.where(start < stop, jnp.minimum(later, 2**62).astype(np.int64) + 1, 0)


def _iteration_count(lane: Lane, loop: ir.For) -> jax.Array:
    return iteration_count(*map(lane.get, (loop.start, loop.stop, loop.step)))


def _one_iteration(lane: Lane, loop: ir.For, execute: Execute) -> None:
    lane.define(loop.result, lane.get(loop.start) + lane.values[loop.count] * lane.get(loop.step))
    execute(lane, loop.body)
    lane.define(loop.count, lane.values[loop.count] + 1)


def _until_all_leave(lane: Lane, loop: ir.For, execute: Execute) -> None:
    own = _iteration_count(lane, loop)

    def iteration(quiet: jax.Array) -> jax.Array:
        entered = lane.active
        _one_iteration(lane, loop, execute)
        done = lane.values[loop.count]
        lane.leave(loop.label, lane.active & (done >= own))
        _spend(lane, loop, lane.active & (done > ITERATIONS_PER_STEP * lane.run.max_steps), own)
        if lane.in_while:
            lane.update(
                steps=lane.status.steps + lane.anyone(entered & (done % INNER_ITERATIONS_PER_STEP == 0))
            )
        if not polls:
            return quiet
        quiet = jnp.where(lane.anyone(entered != lane.active), np.int32(0), quiet + 1)
        lane.update(advanced=lane.status.advanced | lane.anyone(entered))
        _yield(lane, loop, lane.active & (quiet >= POLL_SLICE))
        return quiet

    polls = loop in lane.run.analysis.watches
    lane.define(loop.count, jnp.int64(0))
    lane.leave(loop.label, lane.active & (own == 0))
    if polls and lane.run.takes_turns:
        turns.wake(lane, loop)
    _repeat(
        lane, loop, (loop,), [loop.label, *ir.escapes((loop,))], iteration, jnp.int32(0), static_trips(loop)
    )
    lane.arrive(loop.label)


def _spend(lane: Lane, loop: ir.For, is_over: jax.Array, iterations: jax.Array) -> None:
    trips = static_trips(loop)
    if trips is None or trips > ITERATIONS_PER_STEP * lane.run.max_steps:
        lane.fault(loop, Fault.TOO_MANY_STEPS, is_over, iterations)


def _yield(lane: Lane, loop: ir.For | ir.While, yielding: jax.Array) -> None:
    if lane.run.takes_turns:
        turns.park(lane, loop, yielding)
    else:
        lane.fault(loop, Fault.OWN, yielding)


def _counted(lane: Lane, loop: ir.For, execute: Execute) -> None:
    """No lane leaves early, so the number of steps is known, and no mask has to be carried or reduced."""
    entered, own = lane.active, jnp.where(lane.active, _iteration_count(lane, loop), 0)
    # A loop that is too long still starts, since a bad index in it tells more than its length does.
    is_too_long = own > ITERATIONS_PER_STEP * lane.run.max_steps
    most = lane.across(jnp.where(is_too_long, min(TIME_SLICE, lane.run.max_steps), own)).max()
    if lane.in_while:
        spent = lane.status.steps + most // INNER_ITERATIONS_PER_STEP
        lane.update(steps=jnp.minimum(spent, lane.run.max_steps).astype(np.int32))

    def iteration(nothing: None) -> None:
        lane.active = lane.values[loop.count] < own
        _one_iteration(lane, loop, execute)
        lane.active = lane.values[loop.count] < most

    lane.define(loop.count, jnp.int64(0))
    lane.active = most > 0
    _repeat(lane, loop, (loop,), [], iteration, None, static_trips(loop), is_uniform=True)
    _spend(lane, loop, is_too_long, own)
    lane.active = entered


def _all_at_once(lane: Lane, loop: ir.For, trips: int, execute: Execute) -> None:
    """Make the iterations a third axis of the grid. Which of them faults first is lost."""
    buffers = written_by(loop.body, lane.run.analysis.layout)
    lane.settle_doubts()

    def iteration(count: jax.Array) -> Any:
        values = lane.values | {loop.result: lane.get(loop.start) + count * lane.get(loop.step)}
        inner = dataclasses.replace(
            lane, iterations=trips, values=values, memory=dict(lane.memory), exits={}, doubts=[], notes=[]
        )
        inner.reads = Reads()
        execute(inner, loop.body)
        inner.settle_doubts()
        return [inner.memory[buffer] for buffer in buffers], inner.status

    cells, lane.status = jax.vmap(iteration, out_axes=None, axis_name=ITERATION)(lax.iota(np.int64, trips))
    lane.memory |= zip(buffers, cells, strict=True)


def while_loop(lane: Lane, loop: ir.While, execute: Execute) -> None:
    run, watch = lane.run, lane.run.analysis.watches[loop]

    def iteration(quiet: jax.Array) -> jax.Array:
        before, entered = lane.status, lane.active
        resumed = lane.anyone(turns.waits_inside(lane, loop))
        # A launch inside the loop keeps its threads' variables in vectors, and starts them afresh.
        old = {v: lane.values[v] for v in watch.variables if v in lane.values and not lane.values[v].ndim}
        lane.update(stirred=jnp.bool_(False))
        execute(lane, loop.body)

        changed = jnp.bool_(False)
        for variable, value in old.items():
            changed |= differs(value, lane.values[variable])
        someone_left = lane.anyone(entered != lane.active)
        moved = someone_left | lane.status.stirred | lane.anyone(lane.active & changed)
        lane.update(
            steps=lane.status.steps + lane.anyone(lane.active),
            stirred=before.stirred | lane.status.stirred,
            advanced=before.advanced | moved | (resumed & lane.status.advanced),
        )
        lane.fault(
            loop, Fault.TOO_MANY_STEPS, lane.active & (lane.status.steps > run.max_steps), run.max_steps
        )
        quiet = jnp.where(someone_left, np.int32(0), quiet + 1)
        stuck = lane.active & ~moved
        patience = POLL_SLICE if watch.polls else TIME_SLICE
        if run.takes_turns:
            lane.fault(loop, Fault.OWN, stuck & (lane.status.idle_rounds >= turns.HOPELESS))
        _yield(lane, loop, stuck | (lane.active & (quiet >= patience)) if watch.buffers else stuck)
        return quiet

    if run.takes_turns:
        turns.wake(lane, loop)
    outer, lane.in_while = lane.in_while, True
    _repeat(lane, loop, (loop,), [loop.label, *ir.escapes((loop,))], iteration, jnp.int32(0))
    lane.in_while = outer
    lane.arrive(loop.label)


def rounds(lane: Lane, body: ir.Body, execute: Execute) -> None:
    """Run the whole kernel again and again, until no lane is parked."""

    def one_round(nothing: None) -> None:
        execute(lane, body)
        lane.active, lane.waiting = jnp.bool_(False), jnp.abs(lane.waiting)
        idle_rounds = jnp.where(lane.status.advanced, np.int32(0), lane.status.idle_rounds + 1)
        lane.update(idle_rounds=idle_rounds, advanced=jnp.bool_(False), released=turns.all_at_barriers(lane))

    _repeat(lane, body[-1], body, [], one_round, None)


def _repeat(
    lane: Lane,
    statement: ir.Statement,
    body: ir.Body,
    labels: list[ir.Label],
    iteration: Callable[[Any], Any],
    extra: Any,
    trips: int | None = None,
    is_uniform: bool = False,
) -> None:
    """Call `iteration` while any lane is active or waits inside `statement`, and nothing has faulted.

    `is_uniform` promises that between iterations all lanes have the same mask.
    """
    lane.settle()
    keys = [key for key in state_of(body) if key in lane.values]
    buffers = written_by(body, lane.run.analysis.layout)
    values, memory, exits = lane.values, lane.memory, dict.fromkeys(labels, jnp.bool_(False)) | lane.exits
    lane.exits, reads = exits, lane.reads
    costly = [buffer for buffer in buffers if memory[buffer].size >= COSTLY_COPY]

    def inside() -> jax.Array:
        return lane.active | turns.waits_inside(lane, statement) if lane.run.takes_turns else lane.active

    def pack(extra: Any) -> Any:
        lane.settle()
        going = (inside() if is_uniform else lane.anyone(inside())) & (lane.status.site == NO_FAULT)
        parts = [
            [lane.values[k] for k in keys],
            [lane.memory[b] for b in buffers],
            [lane.exits[x] for x in labels],
        ]
        return going, parts, lane.active, lane.waiting, lane.status, extra

    def unpack(carry: Any) -> Any:
        _, parts, lane.active, lane.waiting, lane.status, extra = carry
        lane.values = values | dict(zip(keys, parts[0], strict=True))
        lane.memory = memory | dict(zip(buffers, parts[1], strict=True))
        lane.exits = exits | dict(zip(labels, parts[2], strict=True))
        return extra

    def step(carry: Any) -> Any:
        lane.reads = Reads(costly)
        carry, lane.reads = pack(iteration(unpack(carry))), reads
        return carry

    def going(carry: Any) -> jax.Array:
        return anywhere(carry[0])

    if lane.run.numerics.path is not Path.TANGENT:
        unpack(lax.while_loop(going, step, pack(extra)))
    elif trips is not None:
        unpack(lax.scan(lambda carry, _: (step(carry), None), pack(extra), length=trips)[0])
    else:
        side = math.isqrt(lane.run.max_gradient_steps - 1) + 1
        unpack(at_most(side, going, at_most(side, going, step))(pack(extra)))
        lane.fault(statement, Fault.TOO_MANY_GRADIENT_STEPS, inside(), side * side)
    reads.note_loop([lane.across(lane.active)])


def at_most(
    count: int, going: Callable[[Any], jax.Array], step: Callable[[Any], Any]
) -> Callable[[Any], Any]:
    """A loop that JAX can transpose. Two of these, nested, store only the square root of their steps."""

    @jax.checkpoint
    def guarded(carry: Any, _: None) -> tuple[Any, None]:
        return lax.cond(going(carry), step, lambda unchanged: unchanged, carry), None

    return lambda carry: lax.scan(guarded, carry, length=count)[0]
