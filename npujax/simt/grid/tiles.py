"""The statements that move whole tiles: between variables and regions, and between regions and tensors."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.memory.events import Kind
from npujax.ops.arrays import Encoded
from npujax.simt.common.memory import NOWHERE, Access
from npujax.simt.grid import accesses, rows, strips, tracing
from npujax.simt.grid.addressing import (
    access_to,
    address,
    address_type,
    leading,
    offsets,
    size,
    strip_offsets,
)
from npujax.simt.grid.lane import Lane
from npujax.targets import UB, Owner


def read_region(lane: Lane, statement: ir.ReadRegion) -> None:
    lane.define(statement.result, _read(lane, statement, statement.region))


def write_region(lane: Lane, statement: ir.WriteRegion) -> None:
    tracing.result(lane, statement, statement.region, rest="invalidate")
    _write(lane, statement, statement.region, lane.get(statement.value))


def invalidate(lane: Lane, statement: ir.Invalidate) -> None:
    tracing.region(lane, statement, statement.region, "write")
    tracing.region(lane, statement, statement.region, "invalidate")


def _valid(lane: Lane, region: ir.Region) -> jax.Array:
    return lane.active_elements & leading(lane, region.view.shape, region.valid)


def _addresses(lane: Lane, view: ir.View) -> jax.Array:
    return address(lane, view) + offsets(view.shape, view.strides)


def _is_contiguous(region: ir.Region) -> bool:
    """Whether a region's view is one range of cells, so that it moves as a slice."""
    height, width = region.view.shape
    row_stride, column_stride = region.view.strides
    is_dense = (height == 1 or row_stride == width) and (width == 1 or column_stride == 1)
    return is_dense and region.whole is not None and height * width <= math.prod(region.whole)


def _contiguous_cells(lane: Lane, access: Access, view: ir.View) -> jax.Array:
    start = address(lane, view) * access.cells_per_element
    count = math.prod(view.shape) * access.cells_per_element
    return lax.dynamic_slice(lane.memory[access.buffer], (start,), (count,), allow_negative_indices=False)


def _read(lane: Lane, statement: ir.Statement, region: ir.Region) -> Encoded:
    tracing.region(lane, statement, region, "read")
    view = region.view
    access = access_to(lane, view, statement)
    if not lane.run.needs(access.buffer):
        values = jnp.zeros(view.shape, access.numerics.encoded_type(view.dtype))
    elif region.strips:
        values = strips.read(lane, access, region, region.strips)
    elif _is_contiguous(region):
        values = access.elements(_contiguous_cells(lane, access, view)).reshape(view.shape)
    else:
        values = access.read(lane.memory[access.buffer], _addresses(lane, view))
    return lane.math.from_memory(values, view.dtype)


def _write(lane: Lane, statement: ir.Statement, region: ir.Region, value: Encoded) -> None:
    view = region.view
    access = access_to(lane, view, statement)
    buffer = access.buffer
    if not lane.run.needs(buffer):
        return
    if region.strips:
        strips.write(lane, statement, access, region, region.strips, value)
        return
    valid = _valid(lane, region)
    is_private = buffer.owner is Owner.CORE and buffer not in lane.run.analysis.awaited
    if not (is_private and _is_contiguous(region)):
        accesses.write(lane, statement, view, valid, _addresses(lane, view), value)
        return
    bits = jnp.broadcast_to(lane.math.to_memory(value, valid), view.shape)
    # An inactive core may have any offset, and must not rewrite another core's cells.
    starts = lane.across(jnp.where(lane.active, address(lane, view), NOWHERE))
    runs, mask = (lane.across(each).reshape(len(lane.cores), -1) for each in (bits, valid))
    lane.memory[buffer] = access.write_distinct_runs(lane.memory[buffer], starts, runs, mask)


def transfer(lane: Lane, statement: ir.Transfer) -> None:
    if statement.direction is ir.Direction.LOAD:
        _load(lane, statement)
        return
    tile = statement.tile
    value = lane.get(statement.converted) if statement.converted else _read(lane, statement, tile)
    is_atomic = statement.direction is ir.Direction.ATOMIC_STORE
    _record_window(lane, statement, "atomic" if is_atomic else "write")
    axis = None if is_atomic else rows.run_axis(lane, statement)
    if axis is not None:
        rows.write(lane, statement, axis, value)
        return
    valid = _valid(lane, tile)
    window = _window(lane, statement, tile.view.shape)
    if is_atomic:
        accesses.update(lane, statement, statement.tensor, "add", valid, window, [value], is_used=False)
    else:
        accesses.write(lane, statement, statement.tensor, valid, window, value)


def _record_window(lane: Lane, statement: ir.Transfer, kind: Kind) -> None:
    sizes = map(lane.integer, statement.tile.valid)
    strides = map(lane.integer, statement.strides)
    tracing.box(lane, statement, statement.tensor, kind, sizes, strides, strips=statement.strips)


def _window(lane: Lane, statement: ir.Transfer, shape: ir.Shape) -> jax.Array:
    """Return an address in the tensor for each element of `shape`."""
    tensor = statement.tensor
    dtype = address_type(lane, tensor)
    strides = [size(lane, stride, dtype) for stride in statement.strides]
    start = address(lane, tensor)
    if statement.strips:
        return start + strip_offsets(lane, shape, statement.strips, dtype)
    return start + offsets(shape, strides, start.dtype)


def _load(lane: Lane, statement: ir.Transfer) -> None:
    """Copy the window into the tile, and fill the rest of each row's last 32-byte block."""
    tile = statement.tile
    filled = statement.filled or tile
    _record_window(lane, statement, "read")
    run_axis = rows.run_axis(lane, statement)
    if run_axis is None:
        window = _window(lane, statement, filled.view.shape)
        value = accesses.read(lane, access_to(lane, statement.tensor, statement), window)
    else:
        value = rows.read(lane, statement, run_axis)
    tracing.result(lane, statement, filled, rest="invalidate_data")
    if filled.valid == tile.valid:
        _write(lane, statement, filled, value)
        return
    axis = tile.inner_axis
    length = size(lane, tile.valid[axis])
    if statement.padding is None:
        tail = value.moved(lax.slice_in_dim(value.array, 0, 1, axis=axis))
    else:
        tail = lane.get(statement.padding)
    is_loaded = lax.broadcasted_iota(np.int32, filled.view.shape, axis) < length
    _write(lane, statement, filled, lane.math.select(is_loaded, value, tail))
    if statement.padding is None:  # the tail only repeats the first element, so it counts as undefined
        sizes = [size(lane, count) for count in filled.valid]
        sizes[axis] -= length
        tracing.box(
            lane, statement, tile.view, "invalidate", sizes, tile.view.strides, sizes[axis] > 0, length
        )


def fill(lane: Lane, statement: ir.Fill) -> None:
    view = statement.view
    count = lane.integer(statement.size)
    tracing.box(lane, statement, view, "write", (1, count), (0, 1))
    _record_use_of_all_tiles(lane, statement)
    positions = lax.iota(np.int32, view.shape[0])
    active = lane.active & (positions < count)
    accesses.write(lane, statement, view, active, address(lane, view) + positions, lane.get(statement.value))


def _record_use_of_all_tiles(lane: Lane, statement: ir.Fill) -> None:
    """Tell the checker that a fill may have read any tile: the chip stages it somewhere in UB."""
    analysis = lane.run.analysis
    for tile in analysis.module.tiles:
        if tile not in analysis.layout or tile.space is not UB:
            continue
        for slot in tile.addresses:
            start = ir.Const((slot - min(tile.addresses)) // tile.dtype.itemsize, statement.size.dtype)
            whole = dataclasses.replace(statement.view, allocation=tile, dtype=tile.dtype, offset=start)
            tracing.box(lane, statement, whole, "possible_read", (1, math.prod(tile.shape)), (0, 1))
