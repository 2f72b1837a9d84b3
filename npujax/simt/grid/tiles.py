"""Reads and writes the valid regions of tiles, for transfers and tile operations."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.kernel.analysis import Fault
from npujax.kernel.folding import wrapped
from npujax.memory.events import Kind
from npujax.ops.dtypes import I32, DType
from npujax.ops.numerics import Numerics
from npujax.simt.grid import atomics, notes
from npujax.simt.grid.lanes import Lane
from npujax.simt.grid.memory import NOWHERE, take

_ONE_RUN_A_BLOCK = lax.ScatterDimensionNumbers((1,), (), (0,))


_SMALL = 4096  # elements; up to here, a constant mask or grid is quicker to compile than its recipe


def _positions(shape: tuple[int, ...], numbers: Any, dtype: Any = np.int32) -> list[Any]:
    is_constant = math.prod(shape) <= _SMALL and all(isinstance(number, int) for number in numbers)
    return [(np if is_constant else jnp).arange(size, dtype=dtype) for size in shape]


def grid(shape: tuple[int, ...], strides: Any, dtype: Any = np.int32) -> jax.Array:
    rows, columns = _positions(shape, strides, dtype)
    return rows[:, None] * strides[0] + columns * strides[1]


def _is_one_run(region: ir.Region) -> bool:
    """Then it moves as a slice, which is much quicker than element by element."""
    (rows, columns), (row_stride, column_stride) = region.view.shape, region.view.strides
    is_dense = (rows == 1 or row_stride == columns) and (columns == 1 or column_stride == 1)
    return is_dense and region.whole is not None and rows * columns <= math.prod(region.whole)


@dataclass(frozen=True)
class Tiles:
    """One statement's access to its tiles. Values come and go as memory holds them."""

    lane: Lane
    statement: ir.Statement

    @property
    def exact(self) -> Numerics:
        return self.lane.run.stored

    def size(self, region: ir.Region, axis: int) -> Any:
        return self.number(region.valid[axis])

    def number(self, value: ir.Value, dtype: DType = I32) -> Any:
        if isinstance(value, ir.Const):
            return wrapped(int(value.value), dtype)  # if it wraps, a check has failed
        return self.lane.get(value).astype(dtype.numpy)

    def inside(self, region: ir.Region) -> jax.Array:
        sizes = [self.number(size) for size in region.valid]
        rows, columns = _positions(region.view.shape, sizes)
        return (rows < sizes[0])[:, None] & (columns < sizes[1])

    def valid(self, region: ir.Region) -> jax.Array:
        return self.lane.active & self.inside(region)

    @contextlib.contextmanager
    def unless_empty(self, region: ir.Region) -> Iterator[None]:
        """Leave out the blocks in which the region has no element, so that the checker hears nothing."""
        entered = self.lane.active
        if self.lane.run.traces:
            self.lane.active &= (self.size(region, 0) > 0) & (self.size(region, 1) > 0)
        yield
        self.lane.active = entered

    def read(self, operand: ir.Region | ir.Value) -> jax.Array:
        lane = self.lane
        if not isinstance(operand, ir.Region):
            return lane.for_memory(operand)
        notes.region(lane, self.statement, operand, "read")
        view, access = operand.view, lane.access(operand.view, self.statement)
        if not lane.run.needs(access.buffer):
            return jnp.zeros(view.shape, self.exact.encoded_type(view.dtype))
        if not _is_one_run(operand):
            return access.read(lane.memory[access.buffer], self._addresses(view))
        shape = view.shape + (access.cells_per_element,) * (access.cells_per_element > 1)
        return access.from_cells(self._run_of(view).reshape(shape))

    def _addresses(self, view: ir.View) -> jax.Array:
        return self.lane.address(view, ()) + grid(view.shape, view.strides)

    def _run_of(self, view: ir.View) -> jax.Array:
        access = self.lane.access(view, self.statement)
        start, count = (
            n * access.cells_per_element for n in (self.lane.address(view, ()), math.prod(view.shape))
        )
        return lax.dynamic_slice(
            self.lane.memory[access.buffer], (start,), (count,), allow_negative_indices=False
        )

    def write(self, region: ir.Region, values: jax.Array, where: jax.Array | None = None) -> None:
        lane, view = self.lane, region.view
        notes.result(
            lane,
            self.statement,
            region,
            "invalidate_data" if isinstance(self.statement, ir.Transfer) else "invalidate",
        )
        if not lane.run.needs(lane.run.analysis.layout[view.allocation]):
            return
        writing = self.valid(region) if where is None else self.valid(region) & where
        access, values = lane.access(view, self.statement), jnp.broadcast_to(values, view.shape)
        if not _is_one_run(region) or access.buffer in lane.run.analysis.awaited:
            lane.write(self.statement, view, writing, self._addresses(view), values)
            return
        count = access.cells_per_element
        # An inactive block may have any offset, and must not rewrite another block's cells.
        start = jnp.where(lane.active, lane.address(view, ()) * count, NOWHERE)
        run = jnp.where(
            jnp.repeat(writing.ravel(), count), access.to_cells(values).ravel(), self._run_of(view)
        )
        starts, runs = lane.across(start)[:, None], lane.across(run).reshape(lane.run.blocks, -1)
        lane.memory[access.buffer] = lax.scatter(
            lane.memory[access.buffer], starts, runs, _ONE_RUN_A_BLOCK, unique_indices=True, mode="drop"
        )

    def read_at(self, region: ir.Region, offsets: jax.Array, where: jax.Array) -> jax.Array:
        access, addresses = (
            self.lane.access(region.view, self.statement),
            self.lane.address(region.view, ()) + offsets,
        )
        notes.elements(self.lane, self.statement, region.view, "read", addresses, where)
        return access.read(self.lane.memory[access.buffer], addresses)

    def fail(self, failing: jax.Array, values: jax.Array) -> None:
        """Fault at the first failing element, with its value, row and column."""
        first = jnp.where(failing.ravel(), lax.iota(np.int32, failing.size), NOWHERE).min()
        value = take(jnp.broadcast_to(values, failing.shape).ravel(), first)
        self.lane.fault(self.statement, Fault.OWN, first != NOWHERE, value, *divmod(first, failing.shape[1]))


def transfer(lane: Lane, statement: ir.Transfer) -> None:
    tiles = Tiles(lane, statement)
    with tiles.unless_empty(statement.tile):
        if statement.direction == "load":
            _load(tiles, statement)
        else:
            _store(tiles, statement)


def _window(tiles: Tiles, statement: ir.Transfer, kind: Kind, shape: tuple[int, ...]) -> jax.Array:
    """Note the access to the tensor, and return an address in it for each element of `shape`."""
    lane = tiles.lane
    strides = [tiles.number(stride, lane.address_type(statement.tensor)) for stride in statement.strides]
    notes.box(lane, statement, statement.tensor, kind, map(lane.get, statement.tile.valid), strides)
    start = lane.address(statement.tensor, ())
    return start + grid(shape, strides, start.dtype)


def _load(tiles: Tiles, statement: ir.Transfer) -> None:
    lane, tile, filled = tiles.lane, statement.tile, statement.filled
    assert filled is not None
    window = _window(tiles, statement, "read", filled.view.shape)
    values = lane.read(lane.access(statement.tensor, statement), window)
    if filled.valid == tile.valid:
        tiles.write(filled, values)
        return
    axis = tile.inner_axis
    length = tiles.size(tile, axis)
    if statement.padding is None:
        tail = lax.slice_in_dim(values, 0, 1, axis=axis)
    else:
        tail = lane.stored(statement.padding)
    is_loaded = lax.broadcasted_iota(np.int32, values.shape, axis) < length
    tiles.write(filled, jnp.where(is_loaded, values, tail))
    if statement.padding is None:  # no kernel means to read those copies
        sizes = [tiles.size(filled, 0), tiles.size(filled, 1)]
        sizes[axis] -= length
        notes.box(lane, statement, tile.view, "invalidate", sizes, tile.view.strides, sizes[axis] > 0, length)


def _store(tiles: Tiles, statement: ir.Transfer) -> None:
    lane, tile = tiles.lane, statement.tile
    values = tiles.read(tile)
    if statement.direction == "atomic_store":
        window = _window(tiles, statement, "atomic", tile.view.shape)
        atomics.add_tile(lane, statement, tiles.valid(tile), window, values)
    else:
        window = _window(tiles, statement, "write", tile.view.shape)
        lane.write(statement, statement.tensor, tiles.valid(tile), window, values)


def fill(lane: Lane, statement: ir.Fill) -> None:
    view, size = statement.view, lane.get(statement.size)
    notes.box(lane, statement, view, "write", (1, size), (0, 1))
    for tile in lane.run.analysis.module.tiles:  # it borrows UB, and nothing says which bytes
        if tile in lane.run.analysis.layout:
            for address in tile.addresses:
                start = ir.Const((address - min(tile.addresses)) // tile.dtype.itemsize, statement.size.dtype)
                whole = dataclasses.replace(view, allocation=tile, dtype=tile.dtype, offset=start)
                notes.box(lane, statement, whole, "borrow", (1, math.prod(tile.shape)), (0, 1))
    offsets = lax.iota(np.int32, view.shape[0])
    value = lane.for_memory(statement.value)
    lane.write(statement, view, lane.active & (offsets < size), lane.address(view, ()) + offsets, value)
