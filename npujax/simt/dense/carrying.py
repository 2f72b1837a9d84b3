"""The state that a loop node passes from each step to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from npujax.ops.arrays import Encoded
from npujax.simt.common.memory import any_of
from npujax.simt.common.read_order import ReadOrder
from npujax.simt.dense import nodes
from npujax.simt.dense.conditions import ALWAYS, Array
from npujax.simt.dense.frame import Frame, LaneFlags, Spent, any_among, full
from npujax.simt.dense.indices import Axes, aligned, points, shape_of, without_serial
from npujax.simt.dense.patterns import carried_shape

Execute = Callable[[Frame, nodes.Body], None]


class LoopState(NamedTuple):
    done: jax.Array  # the number of finished iterations
    values: list[Encoded]
    cells: list[jax.Array]
    flags: jax.Array  # set where the exact path is needed, or a check has failed
    spent: Spent
    is_going: jax.Array  # the loop's `going` after the last iteration, in each of its lanes


def _carried(frame: Frame, loop: nodes.Loop, arrays: Iterable[Array]) -> list[Encoded]:
    """Return a value for each carry, in the one form and shape that it keeps through the loop."""
    values = []
    for carry, array in zip(loop.carries, arrays, strict=True):
        value = frame.math.for_arithmetic(frame.get(array, carry.variable.axes))
        values.append(value.moved(full(value.array, carry.variable.axes)))
    return values


def start(frame: Frame, loop: nodes.Loop, count: jax.Array) -> LoopState:
    """Return the state before a loop, with `count` iterations done."""
    flags = jnp.zeros(shape_of(_flag_axes(loop)), bool)
    values = _carried(frame, loop, (carry.initial for carry in loop.carries))
    written = {buffer: frame.memory[buffer] for buffer in nodes.written(loop.body)}
    cells = [each.reshape(carried_shape(loop.body, buffer, each.size)) for buffer, each in written.items()]
    is_going = jnp.ones(shape_of(_going_axes(loop)), bool)
    return LoopState(count, values, cells, flags, frame.spent, is_going)


def _going_axes(loop: nodes.Loop) -> Axes:
    if not loop.going:
        return ()
    return loop.is_inside.axes if isinstance(loop, nodes.Repeat) else without_serial(loop.going.axes)


def enter(frame: Frame, loop: nodes.Loop, state: LoopState) -> Frame:
    """Return the frame for a step that starts in this state."""
    inner = frame.nested()
    inner.reads = ReadOrder(nodes.written(loop.body))
    inner.carried_shapes = dict(zip(nodes.written(loop.body), map(jnp.shape, state.cells), strict=True))
    _adopt(inner, loop, state)
    return inner


def next_state(inner: Frame, loop: nodes.Loop, state: LoopState) -> LoopState:
    """Return the state after a step, from the frame that ran it."""
    flags = any_among([state.flags, *_flags_over(inner, _flag_axes(loop))])
    values = _carried(inner, loop, (carry.next for carry in loop.carries))
    cells = [inner.memory[buffer].reshape(shape) for buffer, shape in inner.carried_shapes.items()]
    is_going = state.is_going
    if loop.going:
        is_going = full(inner.holds(loop.going, _going_axes(loop)), _going_axes(loop))
    return LoopState(state.done + 1, values, cells, flags, inner.spent, is_going)


def _flag_axes(loop: nodes.Loop) -> Axes:
    """Return the axes of a loop's flags. They stay in their lanes: a reduction costs more than a step."""
    return max(map(nodes.axes_of, loop.body), key=points, default=())


def _flags_over(inner: Frame, axes: Axes) -> list[jax.Array]:
    """Take a frame's flags, as arrays that broadcast against `axes`."""
    fitting = [each for each in inner.lane_flags if set(each.axes) <= set(axes)]
    inner.lane_flags = [each for each in inner.lane_flags if not set(each.axes) <= set(axes)]
    others = [any_of(flags.ravel()) for flags in inner.take_flags()]
    return [aligned(full(each.array, each.axes), each.axes, axes) for each in fitting] + others


def _adopt(frame: Frame, loop: nodes.Loop, state: LoopState) -> None:
    frame.arrays |= zip((carry.variable for carry in loop.carries), state.values, strict=True)
    frame.memory |= zip(nodes.written(loop.body), map(jnp.ravel, state.cells), strict=True)
    frame.spent = state.spent


def leave(frame: Frame, loop: nodes.Loop, state: LoopState) -> None:
    """Give the frame around a loop its final values, memory and flags."""
    _adopt(frame, loop, state)
    frame.lane_flags.append(LaneFlags(state.flags, _flag_axes(loop), ALWAYS))
    frame.reads.after_loop([value.array for value in state.values])
