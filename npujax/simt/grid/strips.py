"""Reads and writes the regions of fractal tiles. Each line of a strip moves as one run of cells."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from npujax.kernel import ir
from npujax.ops.arrays import Encoded
from npujax.ops.sizes import ceil_div
from npujax.simt.common.memory import NOWHERE, Access
from npujax.simt.grid import tracing
from npujax.simt.grid.addressing import address, leading, offsets, size, strip_offsets
from npujax.simt.grid.lane import Lane


def read(lane: Lane, access: Access, region: ir.Region, strips: ir.Strips) -> jax.Array:
    """Return the logical matrix, as memory encodes it."""
    starts = _run_starts(lane, region, strips)
    runs = access.read_runs(lane.memory[access.buffer], starts, strips.width)
    lines = runs.reshape(len(starts), -1)[:, : region.view.shape[strips.axis]]
    return lines if strips.axis else lines.T


def write(
    lane: Lane, statement: ir.Statement, access: Access, region: ir.Region, strips: ir.Strips, value: Encoded
) -> None:
    """Write each run that has a valid element. As on the chip, the rest of such a run becomes zero."""
    view = region.view
    valid = leading(lane, view.shape, region.valid)
    bits = lane.math.to_memory(value, lane.active_elements & valid)
    bits = jnp.where(valid, bits, jnp.zeros((), bits.dtype))
    if access.buffer in lane.run.valued:
        addresses = address(lane, view) + strip_offsets(lane, view.shape, strips)
        tracing.stored_values(lane, statement, view, addresses, lane.active & valid, slice(None), bits)
    lines = bits if strips.axis else bits.T
    starts = _run_starts(lane, region, strips)
    strip_count = starts.shape[1]
    lines = jnp.pad(lines, ((0, 0), (0, strip_count * strips.width - lines.shape[1])))
    is_written = lane.active & (valid if strips.axis else valid.T)[:, :: strips.width]
    places = lane.across(jnp.where(is_written, starts, NOWHERE))
    runs = lane.across(lines).reshape(-1, strips.width)
    lane.memory[access.buffer] = access.write_runs(lane.memory[access.buffer], places, runs)


def _run_starts(lane: Lane, region: ir.Region, strips: ir.Strips) -> jax.Array:
    """Return the address of each run, by line and then by strip."""
    shape = region.view.shape
    counts = (shape[1 - strips.axis], ceil_div(shape[strips.axis], strips.width))
    strides = (strips.width, size(lane, strips.pitch) * strips.width)
    return address(lane, region.view) + offsets(counts, strides, np.int32)
