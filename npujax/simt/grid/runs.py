"""Loads and stores whose elements are aligned runs of neighbours, as most in register code are."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from npujax.kernel import ir
from npujax.ops.arrays import Encoded
from npujax.simt.common.memory import NOWHERE
from npujax.simt.grid import reporting
from npujax.simt.grid.addressing import access_to
from npujax.simt.grid.lane import Lane


def run_length(lane: Lane, statement: ir.Load | ir.Store, addresses: jax.Array) -> int | None:
    """Return the length of the runs in which an access can move, if it has any."""
    run = lane.run
    buffer = run.analysis.layout[statement.view.allocation]
    if run.traces or buffer in run.analysis.awaited or addresses.shape != statement.index[0].shape:
        return None
    return run.analysis.run_lengths.get(statement)


def read(lane: Lane, statement: ir.Load, addresses: jax.Array, length: int) -> Encoded:
    access = access_to(lane, statement.view, statement)
    runs = access.read_runs(lane.memory[access.buffer], addresses.reshape(-1, length)[:, 0], length)
    runs = lane.reads.after_read(access.buffer, runs, lane.across)
    return lane.math.from_memory(runs.reshape(addresses.shape), access.dtype)


def write(lane: Lane, statement: ir.Store, addresses: jax.Array, length: int) -> None:
    access = access_to(lane, statement.view, statement)
    buffer = access.buffer

    def everyones_runs(array: jax.Array) -> jax.Array:
        return lane.across(jnp.broadcast_to(array, addresses.shape)).reshape(-1, length)

    runs = everyones_runs(lane.math.to_memory(lane.get(statement.value), lane.active_elements))
    mask = None if lane.elements is None else everyones_runs(lane.elements)
    # A run that is masked off may lie anywhere, and must not rewrite another core's cells.
    starts = addresses.reshape(-1, length)[:, 0]
    size = buffer.bytes // access.dtype.itemsize
    is_own = (starts >= lane.core * size) & (starts < (lane.core + 1) * size)
    starts = lane.across(jnp.where(lane.active & is_own, starts, NOWHERE))
    starts = lane.reads.before_write(buffer, starts)
    reporting.flush_needs_exact(lane)
    lane.memory[buffer] = access.write_distinct_runs(lane.memory[buffer], starts, runs, mask)
