"""Reads and writes the regions of fractal tiles.

A region moves in *runs* of neighbouring cells. A run is a whole strip where that is known to be safe, which
is quicker, and otherwise one line of a strip. A tile whose layout nothing can observe is kept row by row, and
moves as one run.
"""

from __future__ import annotations

import math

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
    if access.buffer in lane.run.analysis.unobserved_fractals:
        shape = region.view.shape
        run = access.read_runs(lane.memory[access.buffer], address(lane, region.view), math.prod(shape))
        return run.reshape(shape)
    line_count = region.view.shape[1 - strips.axis]
    # A run that passed the end of the buffer would be shifted, and its valid lines with it.
    stays_inside = region.view.shape == region.whole or _has_only_valid_lines(region, strips)
    lines_per_run = line_count if stays_inside else 1
    starts = _run_starts(lane, region, strips, lines_per_run)
    runs = access.read_runs(lane.memory[access.buffer], starts, lines_per_run * strips.width)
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
    if access.buffer in lane.run.analysis.unobserved_fractals:
        _write_runs(lane, access, lane.active, address(lane, view), bits)
        return
    lines = bits if strips.axis else bits.T
    lines_per_run = len(lines) if _has_only_valid_lines(region, strips) else 1
    starts = _run_starts(lane, region, strips, lines_per_run)
    valid_by_strip = (valid.T if strips.axis else valid)[:: strips.width]
    is_written = lane.active & valid_by_strip[:, ::lines_per_run]  # a run's first element decides
    _write_runs(lane, access, is_written, starts, _by_strip(lines, strips.width))


def _write_runs(
    lane: Lane, access: Access, is_written: jax.Array, starts: jax.Array, bits: jax.Array
) -> None:
    """Cut `bits` into a run for each start, and write those of all cores."""
    places = lane.across(jnp.where(is_written, starts, NOWHERE))
    runs = lane.across(bits).reshape(len(places), -1)
    lane.memory[access.buffer] = access.write_runs(lane.memory[access.buffer], places, runs)


def _by_strip(lines: jax.Array, width: int) -> jax.Array:
    """Cut a matrix into strips of columns, and pad the last one with zeros."""
    padded = jnp.pad(lines, ((0, 0), (0, -lines.shape[1] % width)))
    return padded.reshape(len(lines), -1, width).swapaxes(0, 1)


def _has_only_valid_lines(region: ir.Region, strips: ir.Strips) -> bool:
    """Whether it is known before the run that every line of the region's view is valid."""
    return ir.is_constant(region.valid[1 - strips.axis], region.view.shape[1 - strips.axis])


def _run_starts(lane: Lane, region: ir.Region, strips: ir.Strips, lines_per_run: int) -> jax.Array:
    """Return the address of each run, by strip and then by line."""
    shape = region.view.shape
    counts = (ceil_div(shape[strips.axis], strips.width), shape[1 - strips.axis] // lines_per_run)
    strides = (size(lane, strips.pitch) * strips.width, lines_per_run * strips.width)
    return address(lane, region.view) + offsets(counts, strides, np.int32)
