"""Runs the nodes that are not elementwise: array ops, warp functions, and launches on the grid."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from npujax.kernel import ir
from npujax.ops.arrays import Encoded
from npujax.ops.faults import NO_FAULT
from npujax.simt.common import warps
from npujax.simt.common.calls import call_for_each
from npujax.simt.common.memory import MANY_LANES
from npujax.simt.dense import nodes
from npujax.simt.dense.conditions import Array
from npujax.simt.dense.frame import Frame, full
from npujax.simt.dense.indices import Axes, points, shape_of
from npujax.simt.dense.state import element_axes
from npujax.simt.grid.lower import run_launch


def call(frame: Frame, node: nodes.Call) -> None:
    """Run the rule under a `vmap` for each axis of the lanes."""
    statement = node.statement
    sizes = {}
    arrays = {}
    for place, (given, value) in enumerate(zip(node.inputs, statement.inputs, strict=True)):
        if isinstance(given, Array):
            arrays[place] = _operand(frame, given, node.lanes, value.shape)
        else:
            sizes[place] = Encoded.static(given, value.dtype)
    mask_axes = node.lanes
    own_axes = element_axes(statement.outputs[0].shape)
    if any(axis in node.active.axes for axis in own_axes):
        mask_axes += own_axes
    active = full(frame.any_active(node.active, mask_axes), mask_axes)
    results = call_for_each(frame.math, statement, sizes, arrays, active, len(node.lanes))
    for array, result in zip(node.results, results, strict=True):
        frame.define(array, result.moved(result.array.reshape(shape_of(array.axes))))
        frame.materialise(array)  # fused into its readers, a rule's reshapes would keep them scalar


def _operand(frame: Frame, array: Array, lanes: Axes, shape: ir.Shape) -> Encoded:
    if array.dtype.is_float and not frame.arrays[array].is_raw:
        frame.materialise(array)  # a rule reads its operand several times
    return frame.get_full(array, (*lanes, *element_axes(shape)))


def in_warp(frame: Frame, node: nodes.InWarp) -> None:
    statement = node.statement
    lanes = tuple(sorted({*node.result.axes, node.threads}))
    thread_axis = lanes.index(node.threads)

    def threads_last(array: jax.Array) -> jax.Array:
        return jnp.moveaxis(full(array, lanes), thread_axis, -1)

    def for_each_thread(per_warp: jax.Array) -> jax.Array:
        if node.threads not in node.result.axes:
            return per_warp
        return jnp.repeat(per_warp, ir.WARP_SIZE, axis=-1)[..., : node.threads.size]

    if points(lanes) >= MANY_LANES:
        frame.materialise(node.inputs[0])  # or XLA would compute it again for each lane that reads it
    active = threads_last(frame.holds(node.active, lanes))
    value, *others = (jax.tree.map(threads_last, frame.get(array, lanes)) for array in node.inputs)
    if isinstance(statement, ir.Vote):
        result = Encoded(for_each_thread(warps.ballots(active & value.array)), statement.result.dtype)
    elif isinstance(statement, ir.WarpReduce):
        result = jax.tree.map(for_each_thread, warps.reduced(frame.math, statement.op, value, active))
    else:
        (source,) = others
        warp_starts = jax.lax.broadcasted_iota(np.int32, active.shape, active.ndim - 1) & -ir.WARP_SIZE
        sources = warp_starts + source.array.astype(np.int32)
        result = value.moved(jnp.take_along_axis(value.array, sources, axis=-1, mode="clip"))
    in_order = jnp.moveaxis(result.array, -1, thread_axis)
    frame.define(node.result, result.moved(in_order.reshape(shape_of(node.result.axes))))


def on_grid(frame: Frame, node: nodes.OnGrid) -> None:
    blocks = (node.blocks,)
    values = {variable: frame.get_full(array, blocks) for variable, array in node.inputs.items()}
    active = full(frame.holds(node.active, blocks), blocks)
    active &= ~frame.needs_exact_or_fault()  # or a loop might spin on junk
    assert frame.spent.on_grid is not None
    written, status = run_launch(frame.run, node.launch, active, values, frame.memory, frame.spent.on_grid)
    frame.memory |= written
    frame.spent = frame.spent._replace(on_grid=status.steps)
    frame.math.needs_exact.append(status.site != NO_FAULT)
