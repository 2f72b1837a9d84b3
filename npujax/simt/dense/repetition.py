"""Runs the loop nodes: `Steps` as a scan, and `Repeat` as a `while` loop over groups of lanes."""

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
from npujax.simt.common.memory import any_of, is_cpu
from npujax.simt.dense import grouping, nodes
from npujax.simt.dense.conditions import Array
from npujax.simt.dense.frame import Frame, any_among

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
    while_steps: jax.Array | None  # as in `Frame`


def _carried(frame: Frame, loop: nodes.Loop, arrays: Iterable[Array]) -> list[Encoded]:
    """Return a value for each carry, in the one form and shape that it keeps through the loop."""
    values = []
    for carry, array in zip(loop.carries, arrays, strict=True):
        value = frame.math.for_arithmetic(frame.get(array, carry.variable.axes))
        values.append(value.moved(frame.full(value.array, carry.variable.axes)))
    return values


def _start(frame: Frame, loop: nodes.Loop, count: jax.Array, flags: jax.Array) -> _LoopState:
    values = _carried(frame, loop, (carry.initial for carry in loop.carries))
    cells = [frame.memory[buffer] for buffer in nodes.written(loop.body)]
    return _LoopState(count, values, cells, flags, frame.while_steps)


def _enter(frame: Frame, loop: nodes.Loop, state: _LoopState) -> Frame:
    inner = frame.nested()
    inner.reads = ReadOrder(nodes.written(loop.body))
    _adopt(inner, loop, state)
    return inner


def _next(inner: Frame, loop: nodes.Loop, state: _LoopState, flags: jax.Array) -> _LoopState:
    values = _carried(inner, loop, (carry.next for carry in loop.carries))
    cells = [inner.memory[buffer] for buffer in nodes.written(loop.body)]
    return _LoopState(state.done + 1, values, cells, state.flags | flags, inner.while_steps)


def _adopt(frame: Frame, loop: nodes.Loop, state: _LoopState) -> None:
    frame.arrays |= zip((carry.variable for carry in loop.carries), state.values, strict=True)
    frame.memory |= zip(nodes.written(loop.body), state.cells, strict=True)
    frame.while_steps = state.while_steps


def _leave(frame: Frame, loop: nodes.Loop, state: _LoopState) -> None:
    _adopt(frame, loop, state)
    frame.math.needs_exact.append(state.flags)
    frame.reads.after_loop([value.array for value in state.values])


def steps(frame: Frame, loop: nodes.Steps, execute: Execute) -> None:
    def step(state: _LoopState, _: None) -> tuple[_LoopState, None]:
        inner = _enter(frame, loop, state)
        inner.indices = frame.indices | {loop.axis: state.done}
        execute(inner, loop.body)
        return _next(inner, loop, state, inner.needs_exact_or_fault()), None

    state = _start(frame, loop, jnp.int32(0), jnp.bool_(False))
    remaining = loop.axis.size
    side = math.isqrt(remaining)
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
    has_failed = frame.needs_exact_or_fault()  # then the bounds may be anything
    shape = frame.shape(loop.lanes)
    may_split = is_cpu() and not frame.chunks and frame.run.numerics.path is not Path.TANGENT
    sizes = grouping.group_shape(loop) if may_split else shape
    counts = [whole // size for whole, size in zip(shape, sizes, strict=True)]
    if math.prod(counts) == 1:
        _leave(frame, loop, _until_done(frame, loop, has_failed, execute))
        return

    def one_group(has_failed: jax.Array, number: jax.Array) -> tuple[jax.Array, list[Encoded]]:
        group = frame.nested()
        places = zip(loop.lanes, jnp.unravel_index(number, counts), sizes, strict=True)
        group.chunks = {axis: (place * size, size) for axis, place, size in places if size < axis.size}
        state = _until_done(group, loop, has_failed, execute)
        return state.flags, state.values

    has_failed, stacked = lax.scan(one_group, has_failed, lax.iota(np.int32, math.prod(counts)))
    values = [
        value.moved(value.array.reshape(frame.shape(carry.variable.axes)))
        for carry, value in zip(loop.carries, stacked, strict=True)
    ]
    _leave(frame, loop, _LoopState(jnp.int64(0), values, [], has_failed, frame.while_steps))


def _until_done(frame: Frame, loop: nodes.Repeat, has_failed: jax.Array, execute: Execute) -> _LoopState:
    """Run a loop until its last lane is done, and return its state with the flags reduced to one."""
    run = frame.run
    shape = frame.shape(loop.lanes)
    start, stop, step = (frame.get(bound, loop.lanes).array for bound in loop.bounds)
    own_count = iteration_count(*jnp.broadcast_arrays(start, stop, step))
    own_count = jnp.where(frame.mask(loop.mask, loop.lanes), own_count, 0)
    most = own_count.max()
    limit = ITERATIONS_PER_STEP * run.max_steps
    has_failed |= most > limit
    if limit < 2**31:
        own_count = own_count.astype(np.int32)

    def iteration(state: _LoopState) -> _LoopState:
        inner = _enter(frame, loop, state)
        is_inside = state.done.astype(own_count.dtype) < own_count
        inner.define(loop.position, Encoded(start + state.done * step, loop.position.dtype))
        inner.define(loop.is_inside, Encoded(is_inside, loop.is_inside.dtype))
        execute(inner, loop.body)
        # Flags stay in their lanes for now, since a reduction would cost more than the iteration.
        flags = [
            x.reshape(shape) if x.size == state.flags.size else any_of(x.ravel())
            for x in inner.math.take_flags()
        ]
        return _next(inner, loop, state, any_among([jnp.bool_(False), *flags]))

    def is_going(state: _LoopState) -> jax.Array:
        return anywhere((state.done < most) & ~has_failed & ~any_of(state.flags.ravel()))

    def stretch(state: _LoopState) -> _LoopState:
        end = jnp.minimum(state.done + BETWEEN_CHECKS, most)
        return lax.while_loop(lambda state: anywhere(state.done < end), iteration, state)

    state = _start(frame, loop, jnp.int64(0), jnp.zeros(shape, bool))
    if run.numerics.path is Path.TANGENT:
        state, most_steps = differentiable_while(is_going, iteration, state, run.max_gradient_steps)
        has_failed |= most > most_steps
    else:
        state = lax.while_loop(is_going, stretch, state)
    return state._replace(flags=has_failed | any_of(state.flags.ravel()))
