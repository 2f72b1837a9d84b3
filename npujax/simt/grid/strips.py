"""Reads and writes the regions of fractal tiles.

A region moves in *runs* of neighbouring cells. A run is a whole strip where that is known to be safe, which
is about twice as quick, and otherwise one line of a strip.
"""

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
    line_count = region.view.shape[1 - strips.axis]
    # A run that passed the end of the buffer would be shifted, and its valid lines with it.
    stays_inside = _is_all_of_a_tile(region) or _has_only_valid_lines(region, strips)
    lines_a_run = line_count if stays_inside else 1
    starts = _run_starts(lane, region, strips, lines_a_run)
    runs = access.read_runs(lane.memory[access.buffer], starts, lines_a_run * strips.width)
    by_line = runs.reshape(-1, line_count, strips.width).swapaxes(0, 1)
    lines = by_line.reshape(line_count, -1)[:, : region.view.shape[strips.axis]]
    return lines if strips.axis else lines.T


def write(
    lane: Lane, statement: ir.Statement, access: Access, region: ir.Region, strips: ir.Strips, value: Encoded
) -> None:
    """Write each line that has a valid element. As on the chip, the rest of such a line becomes zero."""
    view = region.view
    valid = leading(lane, view.shape, region.valid)
    bits = lane.math.to_memory(value, lane.active_elements & valid)
    bits = jnp.where(valid, bits, jnp.zeros((), bits.dtype))
    if access.buffer in lane.run.valued:
        addresses = address(lane, view) + strip_offsets(lane, view.shape, strips)
        tracing.stored_values(lane, statement, view, addresses, lane.active & valid, slice(None), bits)

    lines = bits if strips.axis else bits.T
    lines_a_run = len(lines) if _has_only_valid_lines(region, strips) else 1
    starts = _run_starts(lane, region, strips, lines_a_run)
    firsts = (valid.T if strips.axis else valid)[:: strips.width, ::lines_a_run]
    places = lane.across(jnp.where(lane.active & firsts, starts, NOWHERE))
    runs = lane.across(_by_strip(lines, strips.width)).reshape(-1, lines_a_run * strips.width)
    lane.memory[access.buffer] = access.write_runs(lane.memory[access.buffer], places, runs)


def _by_strip(lines: jax.Array, width: int) -> jax.Array:
    """Cut a matrix into strips of columns, and pad the last one with zeros."""
    padded = jnp.pad(lines, ((0, 0), (0, -lines.shape[1] % width)))
    return padded.reshape(len(lines), -1, width).swapaxes(0, 1)


def _is_all_of_a_tile(region: ir.Region) -> bool:
    return region.view.shape == region.whole


def _has_only_valid_lines(region: ir.Region, strips: ir.Strips) -> bool:
    """Whether it is known before the run that every line of the region's view is valid."""
    count = region.valid[1 - strips.axis]
    return isinstance(count, ir.Const) and count.value == region.view.shape[1 - strips.axis]


def _run_starts(lane: Lane, region: ir.Region, strips: ir.Strips, lines_a_run: int) -> jax.Array:
    """Return the address of each run, by strip and then by line."""
    shape = region.view.shape
    counts = (ceil_div(shape[strips.axis], strips.width), shape[1 - strips.axis] // lines_a_run)
    strides = (size(lane, strips.pitch) * strips.width, lines_a_run * strips.width)
    return address(lane, region.view) + offsets(counts, strides, np.int32)
