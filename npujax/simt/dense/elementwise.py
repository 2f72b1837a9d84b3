"""Runs the nodes that only compute or rearrange arrays."""

from __future__ import annotations

import jax.numpy as jnp
from jax import lax

from npujax.kernel import ir
from npujax.ops.arrays import Encoded
from npujax.simt.dense import boxes, nodes
from npujax.simt.dense.frame import Frame, LaneFlags
from npujax.simt.dense.indices import StaticIndex, along, points, shape_of, without_serial

# XLA computes each part of a concatenation by itself, and so repeats what they share. Selects share it.
_MAX_CONCATENATED = 4
_WORTH_A_FENCE = 2**12  # lanes


def constant(frame: Frame, node: nodes.Constant) -> None:
    dtype = node.result.dtype
    frame.positional.add(node.result)
    if isinstance(node.value, StaticIndex):
        values = frame.index(node.value, node.result.axes)
        frame.define(node.result, Encoded(values.astype(dtype.numpy), dtype))
    else:
        frame.define(node.result, frame.math.constant(node.value.value, dtype))


def holds(frame: Frame, node: nodes.Holds) -> None:
    frame.define(node.result, Encoded(frame.holds(node.condition, node.result.axes), node.result.dtype))


def compute(frame: Frame, node: nodes.Compute) -> None:
    statement = node.statement
    dtype = node.result.dtype
    axes = node.result.axes
    _materialise_broadcast(frame, node)
    math = frame.math.nested()
    active = None if node.active.is_always else frame.any_active(node.active, axes)
    operands = [frame.get(operand, axes) for operand in node.inputs]
    if isinstance(statement, ir.Apply):
        result = math.apply(statement.op, *operands, active=active)
    elif isinstance(statement, ir.Cast):
        result = math.cast(operands[0], dtype, statement.rounding, statement.overflow, active)
    else:
        result = math.bitcast(operands[0], dtype, statement.at, active)
    frame.define(node.result, result)
    if frame.positional.issuperset(node.inputs):
        frame.positional.add(node.result)
    frame.lane_flags += (LaneFlags(flags, axes, node.active) for flags in math.needs_exact)


def _materialise_broadcast(frame: Frame, node: nodes.Compute) -> None:
    """Keep XLA from computing a small float operand again for each element of a much larger result.

    One that only follows from the lanes' positions, such as a weight of a resize, is quicker to compute
    again.
    """
    lanes = points(node.result.axes)
    if lanes < _WORTH_A_FENCE or frame.is_tangent:
        return
    for operand in node.inputs:
        is_computed = operand.dtype.is_float and not frame.arrays[operand].is_raw
        if is_computed and operand not in frame.positional and 8 * points(operand.axes) <= lanes:
            frame.materialise(operand, fewest=2)


def select(frame: Frame, node: nodes.Select) -> None:
    axes = node.result.axes
    chosen = frame.get(node.chosen, axes)
    otherwise = frame.get(node.otherwise, axes)
    frame.define(node.result, frame.math.select(frame.holds(node.condition, axes), chosen, otherwise))


def stack(frame: Frame, node: nodes.Stack) -> None:
    axes = node.result.axes
    values = [frame.get(value, axes) for value in node.values]
    if len(values) <= _MAX_CONCATENATED:
        shape = [1 if axis == node.axis else axis.size for axis in axes]
        parts = [value.moved(jnp.broadcast_to(value.array, shape)) for value in values]
        frame.define(node.result, frame.math.concatenate(parts, axes.index(node.axis)))
        return
    positions = frame.index(along(node.axis), axes)
    result = values[0]
    for number, value in enumerate(values[1:], start=1):
        result = frame.math.select(positions == number, value, result)
    frame.define(node.result, result)


def pick(frame: Frame, node: nodes.Pick) -> None:
    value = frame.get(node.value, node.value.axes)
    number = node.value.axes.index(node.axis)
    frame.define(node.result, value.moved(lax.index_in_dim(value.array, node.index, number, keepdims=False)))


def resize(frame: Frame, node: nodes.Resize) -> None:
    if node.starts and frame.indices:
        frame.materialise(node.value)  # LLVM vectorises nothing that reads a step's slice at several places
    places = sorted({(axis.place, axis.number) for axis in node.value.axes + node.result.axes})
    old_sizes = {(axis.place, axis.number): axis.size for axis in node.value.axes}
    new_sizes = {(axis.place, axis.number): axis.size for axis in node.result.axes}
    value = frame.arrays[node.value]
    array = value.array.reshape([old_sizes.get(place, 1) for place in places])
    array = array[tuple(slice(node.starts.get(place), None) for place, _ in places)]
    array = boxes.resized(array, [new_sizes.get(place, 1) for place in places])
    frame.define(node.result, value.moved(array.reshape(shape_of(node.result.axes))))


def check(frame: Frame, node: nodes.Assert) -> None:
    axes = without_serial(node.condition.axes)
    fails = frame.any_active(node.active, axes) & ~frame.holds(node.condition, axes)
    frame.lane_flags.append(LaneFlags(fails, axes, node.active))
