"""Moves the window of a tensor a row at a time, where each row is one run of a known length."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from npujax.kernel import ir
from npujax.ops.arrays import Encoded
from npujax.ops.numerics import Path
from npujax.simt.common.memory import NOWHERE, is_cpu
from npujax.simt.grid import reporting
from npujax.simt.grid.addressing import access_to, address, leading, offsets, size
from npujax.simt.grid.lane import Lane


def run_axis(lane: Lane, statement: ir.Transfer) -> int | None:
    """Return the axis of the tile along which the window has whole runs, or None if it has none.

    A run of a ragged row might pass the end of the buffer, and XLA would then shift it.
    """
    run = lane.run
    tile = statement.tile
    buffer = run.analysis.layout[statement.tensor.allocation]
    if statement.strips or buffer in run.analysis.oversized or not run.needs(buffer):
        return None
    if statement.direction is not ir.Direction.LOAD:
        # Rows may overlap in part, and only this scatter applies them in order.
        is_ordered = is_cpu() and run.numerics.path is not Path.TANGENT and run.order_seed is None
        if not is_ordered or buffer in run.valued or buffer in run.analysis.awaited:
            return None
    elements = lane.memory[buffer].size // access_to(lane, statement.tensor, statement).cells_per_element
    filled = statement.filled or tile
    for axis in (1, 0):
        length = filled.view.shape[axis]
        is_one_run = ir.is_constant(statement.strides[axis], 1) and ir.is_constant(tile.valid[axis], length)
        if is_one_run and 1 < length <= elements:
            return axis
    return None


def read(lane: Lane, statement: ir.Transfer, axis: int) -> Encoded:
    access = access_to(lane, statement.tensor, statement)
    shape = (statement.filled or statement.tile).view.shape
    runs = access.read_runs(lane.memory[access.buffer], _starts(lane, statement, shape, axis), shape[axis])
    runs = lane.reads.after_read(access.buffer, runs, lane.across)
    return lane.math.from_memory(runs if axis else runs.T, access.dtype)


def write(lane: Lane, statement: ir.Transfer, axis: int, value: Encoded) -> None:
    access = access_to(lane, statement.tensor, statement)
    tile = statement.tile
    shape = tile.view.shape
    valid = lane.active & leading(lane, shape, tile.valid)
    bits = lane.math.to_memory(value, valid)
    is_written = valid[:, 0] if axis else valid[0]
    starts = lane.across(jnp.where(is_written, _starts(lane, statement, shape, axis), NOWHERE))
    starts = lane.reads.before_write(access.buffer, starts)
    runs = lane.across(bits if axis else bits.T).reshape(-1, shape[axis])
    reporting.flush_needs_exact(lane)
    lane.memory[access.buffer] = access.write_runs(lane.memory[access.buffer], starts, runs)


def _starts(lane: Lane, statement: ir.Transfer, shape: ir.Shape, axis: int) -> jax.Array:
    stride = size(lane, statement.strides[1 - axis])
    return address(lane, statement.tensor) + offsets((shape[1 - axis],), [stride])
