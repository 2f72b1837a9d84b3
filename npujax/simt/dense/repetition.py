"""Runs the loop nodes: `Steps` as a scan, and `Repeat` as a `while` loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel.analysis.loops import ITERATIONS_PER_STEP
from npujax.ops.arrays import Encoded
from npujax.ops.batching import anywhere
from npujax.ops.numerics import Path
from npujax.simt.common.fences import ReadOrder
from npujax.simt.common.loops import differentiable_while, iteration_count
from npujax.simt.common.memory import any_of, differs
from npujax.simt.dense import nodes
from npujax.simt.dense.conditions import Array
from npujax.simt.dense.frame import Frame, Spent, any_among, full
from npujax.simt.dense.indices import points, shape_of, without_serial
from npujax.simt.dense.patterns import carried_shape

# A gradient keeps the temporaries of a loop with up to this many lanes over all its steps. For a larger loop,
# it may compute them again.
KEPT = 2**22
# It also keeps them if the lanes are at most this many times the cells that the loop reads.
KEPT_PASSES = 4
BETWEEN_CHECKS = 256  # a data-dependent loop tests its flags after this many iterations, to stop early

Execute = Callable[[Frame, nodes.Body], None]


class _LoopState(NamedTuple):
    done: jax.Array  # the number of finished iterations
    values: list[Encoded]
    cells: list[jax.Array]
    flags: jax.Array  # set where the exact path is needed, or a check has failed
    spent: Spent
    is_going: jax.Array  # false once no lane meets the loop's `going`


def _carried(frame: Frame, loop: nodes.Loop, arrays: Iterable[Array]) -> list[Encoded]:
    """Return a value for each carry, in the one form and shape that it keeps through the loop."""
    values = []
    for carry, array in zip(loop.carries, arrays, strict=True):
        value = frame.math.for_arithmetic(frame.get(array, carry.variable.axes))
        values.append(value.moved(full(value.array, carry.variable.axes)))
    return values


def _start(frame: Frame, loop: nodes.Loop, count: jax.Array) -> _LoopState:
    # Flags stay in their lanes during the loop, since a reduction would cost more than a step.
    flags = jnp.zeros(shape_of(max(map(nodes.axes_of, loop.body), key=points, default=())), bool)
    values = _carried(frame, loop, (carry.initial for carry in loop.carries))
    written = {buffer: frame.memory[buffer] for buffer in nodes.written(loop.body)}
    cells = [each.reshape(carried_shape(loop.body, buffer, each.size)) for buffer, each in written.items()]
    return _LoopState(count, values, cells, flags, frame.spent, jnp.bool_(True))


def _enter(frame: Frame, loop: nodes.Loop, state: _LoopState) -> Frame:
    inner = frame.nested()
    inner.reads = ReadOrder(nodes.written(loop.body))
    inner.carried_shapes = dict(zip(nodes.written(loop.body), map(jnp.shape, state.cells), strict=True))
    _adopt(inner, loop, state)
    return inner


def _next(inner: Frame, loop: nodes.Loop, state: _LoopState) -> _LoopState:
    flags = any_among([state.flags, *(_fitted(each, state.flags.shape) for each in inner.take_flags())])
    values = _carried(inner, loop, (carry.next for carry in loop.carries))
    cells = [inner.memory[buffer].reshape(shape) for buffer, shape in inner.carried_shapes.items()]
    is_going = state.is_going
    if loop.going:
        is_going = any_of(inner.holds(loop.going, without_serial(loop.going.axes)).ravel())
    return _LoopState(state.done + 1, values, cells, flags, inner.spent, is_going)


def _fitted(flags: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Return flags that broadcast against `shape`, with one set if any of these is."""
    if flags.size == math.prod(shape):
        return flags.reshape(shape)
    broadcasts = flags.ndim == len(shape) and all(
        a in (1, b) for a, b in zip(flags.shape, shape, strict=True)
    )
    return flags if broadcasts else any_of(flags.ravel())


def _adopt(frame: Frame, loop: nodes.Loop, state: _LoopState) -> None:
    frame.arrays |= zip((carry.variable for carry in loop.carries), state.values, strict=True)
    frame.memory |= zip(nodes.written(loop.body), map(jnp.ravel, state.cells), strict=True)
    frame.spent = state.spent


def _leave(frame: Frame, loop: nodes.Loop, state: _LoopState) -> None:
    _adopt(frame, loop, state)
    frame.math.needs_exact.append(state.flags)
    frame.reads.after_loop([value.array for value in state.values])


def steps(frame: Frame, loop: nodes.Steps, execute: Execute) -> None:
    def step(state: _LoopState, _: None) -> tuple[_LoopState, None]:
        inner = _enter(frame, loop, state)
        inner.indices = frame.indices | {loop.axis: state.done}
        execute(inner, loop.body)
        return _next(inner, loop, state), None

    state = _start(frame, loop, jnp.int32(0))
    remaining = loop.axis.size
    side = math.isqrt(remaining)
    if loop.going and frame.run.numerics.path is not Path.TANGENT:
        state = lax.while_loop(
            lambda state: anywhere(state.is_going & (state.done < loop.axis.size)),
            lambda state: step(state, None)[0],
            state,
        )
        remaining = 0
    if frame.run.numerics.path is Path.TANGENT and _is_worth_recomputing(frame, loop, side):
        stretch = jax.checkpoint(lambda state, _: lax.scan(step, state, length=side), prevent_cse=False)
        state, _ = lax.scan(stretch, state, length=remaining // side)
        remaining %= side
    if remaining:
        state, _ = lax.scan(step, state, length=remaining)
    _leave(frame, loop, state)


def _is_worth_recomputing(frame: Frame, loop: nodes.Steps, stretches: int) -> bool:
    """Whether a gradient should keep the written tensors once for each stretch, and not every temporary.

    A *stretch* is a series of steps that the backward pass computes again as a whole. Each also makes a
    cotangent for all that is read, which is slow for a loop that streams a large tensor.
    """
    read = {node.buffer for node in nodes.walk(loop.body) if isinstance(node, nodes.Read)}
    cells_read = sum(frame.memory[buffer].size for buffer in read)
    cells_written = sum(frame.memory[buffer].size for buffer in nodes.written(loop.body))
    return nodes.work((loop,)) > max(KEPT, KEPT_PASSES * cells_read, stretches * cells_written)


def repeat(frame: Frame, loop: nodes.Repeat, execute: Execute) -> None:
    run = frame.run
    has_failed = frame.needs_exact_or_fault()  # then the bounds may be anything
    limit = run.max_steps + 1 if loop.label in frame.program.whiles else ITERATIONS_PER_STEP * run.max_steps
    own_count = _own_count(frame, loop, limit + 1)
    most = own_count.max()
    if not loop.going:
        has_failed |= most > limit

    def iteration(state: _LoopState) -> _LoopState:
        inner = _enter(frame, loop, state)
        inner.define(loop.count, Encoded(state.done.astype(np.int64), loop.count.dtype))
        inner.define(loop.is_inside, Encoded(state.done < own_count, loop.is_inside.dtype))
        execute(inner, loop.body)
        return _next(inner, loop, state)

    def has_more(state: _LoopState, end: jax.Array) -> jax.Array:
        return state.is_going & (state.done < end)

    def may_go_on(state: _LoopState) -> jax.Array:
        return anywhere(has_more(state, most) & ~has_failed & ~any_of(state.flags.ravel()))

    def stretch(before: _LoopState) -> _LoopState:
        end = jnp.minimum(before.done + BETWEEN_CHECKS, most)
        after = lax.while_loop(lambda state: anywhere(has_more(state, end)), iteration, before)
        if loop.bounds:
            return after
        return after._replace(flags=after.flags | (after.is_going & ~_has_changed(before, after)))

    state = _start(frame, loop, jnp.zeros((), own_count.dtype))
    if run.numerics.path is Path.TANGENT:
        state, _ = differentiable_while(may_go_on, iteration, state, run.max_gradient_steps)
    else:
        state = lax.while_loop(may_go_on, stretch, state)
    _leave(frame, loop, state)
    frame.math.needs_exact.append(has_failed | has_more(state, most) | (state.done > limit))
    _count(frame, loop, state.done)


def _own_count(frame: Frame, loop: nodes.Repeat, at_most: int) -> jax.Array:
    """Return how many iterations each lane makes unless it leaves early."""
    axes = loop.is_inside.axes
    count = jnp.int64(at_most)
    if loop.bounds:
        bounds = (frame.get(bound, axes).array for bound in loop.bounds)
        count = jnp.minimum(iteration_count(*jnp.broadcast_arrays(*bounds)), count)
    count = jnp.where(frame.holds(loop.active, axes), count, 0)
    return count.astype(np.int32) if at_most + BETWEEN_CHECKS < 2**31 else count


def _has_changed(before: _LoopState, after: _LoopState) -> jax.Array:
    """Whether a carried value differs. If none does after many iterations, a `while` loop is stuck."""
    pairs = zip(before.values, after.values, strict=True)
    return any_among([any_of(differs(old.array, new.array).ravel()) for old, new in pairs])


def _count(frame: Frame, loop: nodes.Repeat, done: jax.Array) -> None:
    trips = [
        jnp.maximum(most, done.astype(most.dtype)) if label is loop.label else most
        for label, most in zip(frame.counted, frame.spent.trips, strict=True)
    ]
    frame.spent = frame.spent._replace(trips=trips)
