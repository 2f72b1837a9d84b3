"""Runs `Repeat`, the loop whose length depends on data, as a `while` loop."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from npujax.kernel.analysis.loops import ITERATIONS_PER_STEP
from npujax.ops.arrays import Encoded
from npujax.ops.batching import anywhere
from npujax.ops.indexing import take
from npujax.simt.common.loops import differentiable_while, iteration_count
from npujax.simt.common.memory import any_of, differs
from npujax.simt.dense import nodes
from npujax.simt.dense.carrying import Execute, LoopState, enter, following, leave, start
from npujax.simt.dense.conditions import Array
from npujax.simt.dense.frame import Frame, any_among, full, in_order, transposed
from npujax.simt.dense.indices import Axes, shape_of, union

BETWEEN_CHECKS = 256  # a data-dependent loop tests its flags after this many iterations, to stop early
BETWEEN_COUNTS = 8  # one with stragglers counts its lanes after this many


def repeat(frame: Frame, loop: nodes.Repeat, execute: Execute) -> None:
    has_failed = frame.needs_exact_or_fault()  # then the bounds may be anything
    done = _repeat_from(frame, loop, execute, first=0, has_failed=has_failed, is_real=True)
    _count(frame, loop, done)


def _repeat_from(
    frame: Frame,
    loop: nodes.Repeat,
    execute: Execute,
    first: ArrayLike,
    has_failed: jax.Array,
    is_real: ArrayLike,
) -> jax.Array:
    """Run a loop from iteration `first`, in the lanes that are real. Return the most that a lane has made."""
    run = frame.run
    limit = run.max_steps + 1 if loop.label in frame.program.whiles else ITERATIONS_PER_STEP * run.max_steps
    own_count = jnp.where(is_real, _own_count(frame, loop, limit + 1), 0)
    most = own_count.max()
    if not loop.going:
        has_failed |= most > limit
    between_checks = BETWEEN_COUNTS if loop.stragglers else BETWEEN_CHECKS

    def iteration(state: LoopState) -> LoopState:
        inner = enter(frame, loop, state)
        inner.define(loop.count, Encoded(state.done.astype(np.int64), loop.count.dtype))
        inner.define(loop.is_inside, Encoded(state.done < own_count, loop.is_inside.dtype))
        execute(inner, loop.body)
        return following(inner, loop, state)

    def has_more(state: LoopState, end: jax.Array) -> jax.Array:
        return state.is_going & (state.done < end)

    def remaining(state: LoopState) -> jax.Array:
        return (state.done < own_count).ravel()

    def is_sound(state: LoopState) -> jax.Array:
        return ~has_failed & ~any_of(state.flags.ravel())

    def may_go_on(state: LoopState) -> jax.Array:
        if loop.stragglers:
            return anywhere(
                (remaining(state).sum(dtype=np.int32) > loop.stragglers.axis.size) & is_sound(state)
            )
        return anywhere(has_more(state, most) & is_sound(state))

    def stretch(before: LoopState) -> LoopState:
        end = jnp.minimum(before.done + between_checks, most)
        after = lax.while_loop(lambda state: anywhere(has_more(state, end)), iteration, before)
        if loop.bounds:
            return after
        is_stuck = has_more(after, most) & ~_has_changed(before, after)
        return after._replace(flags=after.flags | is_stuck)

    state = start(frame, loop, jnp.asarray(first, own_count.dtype))
    if frame.is_tangent:
        state, _ = differentiable_while(may_go_on, iteration, state, run.max_gradient_steps)
    else:
        state = lax.while_loop(may_go_on, stretch, state)
    leave(frame, loop, state)
    if not loop.stragglers:
        frame.math.needs_exact.append(has_failed | has_more(state, most) | (state.done > limit))
        return state.done
    return _finish(frame, loop, execute, state.done, ~is_sound(state), remaining(state))


def _finish(
    frame: Frame,
    loop: nodes.Repeat,
    execute: Execute,
    first: jax.Array,
    has_failed: jax.Array,
    remaining: jax.Array,
) -> jax.Array:
    """Run the stragglers of a loop, and put their values back among those of the other lanes."""
    assert loop.stragglers
    axes, axis, inputs, rest = loop.stragglers
    (lanes,) = jnp.nonzero(remaining, size=axis.size, fill_value=remaining.size)
    lanes = lanes.astype(np.int32)

    def by_lane(array: Array) -> tuple[jax.Array, Axes]:
        """Return an array with a row for each position along `axes`, and its other axes."""
        others = tuple(own for own in array.axes if own not in axes)
        ordered = in_order(frame.get(array, union(axes, others)).array, (*axes, *others))
        return ordered.reshape(-1, *shape_of(others)), others

    for whole, part in inputs:
        rows, others = by_lane(whole)
        frame.arrays[part] = frame.arrays[whole].moved(
            transposed(take(rows, lanes), (axis, *others), part.axes)
        )
    done = _repeat_from(frame, rest, execute, first, has_failed, lanes < remaining.size)
    for carry, short in zip(loop.carries, rest.carries, strict=True):
        whole = carry.variable
        rows, others = by_lane(whole)
        new = frame.arrays[short.variable]
        rows = rows.at[lanes].set(transposed(new.array, short.variable.axes, (axis, *others)), mode="drop")
        order = (*axes, *others)
        frame.arrays[whole] = new.moved(transposed(rows.reshape(shape_of(order)), order, whole.axes))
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
