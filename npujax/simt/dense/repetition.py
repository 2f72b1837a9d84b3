"""Runs `Repeat`, the loop whose length depends on data, as a `while` loop."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel.analysis.loops import ITERATIONS_PER_STEP
from npujax.ops.arrays import Encoded
from npujax.ops.batching import anywhere
from npujax.simt.common.loops import differentiable_while, iteration_count
from npujax.simt.common.memory import any_of, count_of, differs
from npujax.simt.dense import nodes, stragglers
from npujax.simt.dense.carrying import Execute, LoopState, enter, leave, next_state, start
from npujax.simt.dense.frame import Frame, any_among, full

BETWEEN_CHECKS = 256  # a data-dependent loop tests its flags after this many iterations, to stop early


def repeat(frame: Frame, loop: nodes.Repeat, execute: Execute) -> None:
    has_failed = frame.needs_exact_or_fault()  # then the bounds may be anything
    limit = _limit(frame, loop)
    own_count = _own_count(frame, loop, limit + 1)
    if not loop.going:
        has_failed |= own_count.max() > limit
    done = _run(frame, loop, execute, own_count, jnp.zeros((), own_count.dtype), has_failed)
    frame.math.needs_exact.append(has_failed | (done > limit))
    _count(frame, loop, done)


def _limit(frame: Frame, loop: nodes.Repeat) -> int:
    """Return the most iterations that a lane may begin. One more is let in, so that this can be seen."""
    max_steps = frame.run.max_steps
    return max_steps + 1 if loop.label in frame.program.whiles else ITERATIONS_PER_STEP * max_steps


def _run(
    frame: Frame,
    loop: nodes.Repeat,
    execute: Execute,
    own_count: jax.Array,
    first: jax.Array,
    has_failed: jax.Array,
) -> jax.Array:
    """Run a loop from iteration `first` on, and return the most iterations that a lane has made.

    An outer `while` tests the flags, and an inner one makes up to `BETWEEN_CHECKS` iterations in between.
    """
    few = loop.stragglers.axis.size if loop.stragglers else 0
    most = stragglers.bulk(own_count, few) if few and not loop.going else own_count.max()

    def iteration(state: LoopState) -> LoopState:
        inner = enter(frame, loop, state)
        inner.define(loop.count, Encoded(state.done.astype(np.int64), loop.count.dtype))
        inner.define(loop.is_inside, Encoded(state.done < own_count, loop.is_inside.dtype))
        execute(inner, loop.body)
        return next_state(inner, loop, state)

    def remaining(state: LoopState) -> jax.Array:
        return ((state.done < own_count) & state.is_going).ravel()

    def has_more(state: LoopState) -> jax.Array:
        return count_of(remaining(state)) > few if loop.going else state.done < most

    def has_no_flag(state: LoopState) -> jax.Array:
        return ~has_failed & ~any_of(state.flags.ravel())

    def may_go_on(state: LoopState) -> jax.Array:
        return anywhere(has_more(state) & has_no_flag(state))

    def between_checks(before: LoopState) -> LoopState:
        end = before.done + BETWEEN_CHECKS
        after = lax.while_loop(
            lambda state: anywhere(has_more(state) & (state.done < end)), iteration, before
        )
        if loop.bounds:
            return after
        is_stuck = has_more(after) & ~_has_changed(before, after)
        return after._replace(flags=after.flags | is_stuck)

    state = start(frame, loop, first)
    if frame.is_tangent:
        state, _ = differentiable_while(may_go_on, iteration, state, frame.run.max_gradient_steps)
        frame.math.needs_exact.append(has_more(state))
    else:
        state = lax.while_loop(may_go_on, between_checks, state)
    leave(frame, loop, state)
    if not loop.stragglers:
        return state.done
    lanes = stragglers.positions(remaining(state), few)
    stragglers.gather(frame, loop.stragglers, lanes)
    counts = own_count.ravel().at[lanes].get(mode="fill", fill_value=0)
    done = _run(frame, loop.stragglers.loop, execute, counts, state.done, ~has_no_flag(state))
    stragglers.put_back(frame, loop, loop.stragglers, lanes)
    return done


def _own_count(frame: Frame, loop: nodes.Repeat, at_most: int) -> jax.Array:
    """Return how many iterations each lane makes unless it leaves early."""
    axes = loop.is_inside.axes
    count = jnp.int64(at_most)
    if loop.bounds:
        bounds = (frame.get(bound, axes).array for bound in loop.bounds)
        count = jnp.minimum(iteration_count(*jnp.broadcast_arrays(*bounds)), count)
    count = full(jnp.where(frame.holds(loop.active, axes), count, 0), axes)
    return count.astype(np.int32) if at_most + BETWEEN_CHECKS < 2**31 else count


def _has_changed(before: LoopState, after: LoopState) -> jax.Array:
    """Whether a carried value differs. If none does after many iterations, a `while` loop is stuck."""
    pairs = zip(before.values, after.values, strict=True)
    return any_among([any_of(differs(old.array, new.array).ravel()) for old, new in pairs])


def _count(frame: Frame, loop: nodes.Repeat, done: jax.Array) -> None:
    trips = [
        jnp.maximum(most, done.astype(most.dtype)) if label is loop.label else most
        for label, most in zip(frame.counted, frame.spent.trips, strict=True)
    ]
    frame.spent = frame.spent._replace(trips=trips)
