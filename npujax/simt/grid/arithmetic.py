"""Statements that compute: on scalars, and on tiles."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from npujax.ops import casts, elementwise
from npujax.ops.dtypes import DType
from npujax.ops.numerics import Path
from npujax.simt import ir
from npujax.simt.grid.lanes import Lane


def compute(lane: Lane, op: str, dtype: DType, where: jax.Array, *operands: jax.Array) -> jax.Array:
    numerics = lane.run.numerics
    if numerics.path is Path.SMOOTH and dtype.is_float:
        # An inactive lane's zero cotangent, times the infinite slope of its garbage, would be NaN.
        operands = tuple(jnp.where(where, operand, 1) for operand in operands)
    if elementwise.OPS[op].result:
        for operand in operands:
            lane.doubt(operand, dtype, where)
    result = elementwise.apply(numerics, op, dtype, *operands)
    return numerics.admit(result, dtype) if elementwise.OPS[op].bitwise else result  # nextafter(0, 1) is tiny


def apply(lane: Lane, statement: ir.Apply) -> None:
    operands = map(lane.get, statement.operands)
    lane.define(
        statement.result, compute(lane, statement.op, statement.operands[0].dtype, lane.active, *operands)
    )


def cast(lane: Lane, statement: ir.Cast) -> None:
    source, target, value = statement.value.dtype, statement.result.dtype, lane.get(statement.value)
    if not target.is_float:
        lane.doubt(value, source)
    converted = casts.cast(lane.run.numerics, value, source, target, statement.rounding, statement.overflow)
    lane.define(statement.result, converted)


def bitcast(lane: Lane, statement: ir.Bitcast) -> None:
    value, source, target = statement.value, statement.value.dtype, statement.result.dtype
    lane.define(
        statement.result,
        casts.bitcast(lane.run.numerics, lane.for_memory(value), source, target, statement.at),
    )


def _grid(shape: tuple[int, ...], strides: tuple[int, ...]) -> jax.Array:
    rows, columns = (jnp.arange(size, dtype=np.int32) for size in shape)
    return rows[:, None] * strides[0] + columns * strides[1]


def _tile_addresses(lane: Lane, tile: ir.View) -> jax.Array:
    return lane.address(tile, ()) + _grid(tile.shape, tile.strides)


def _valid(lane: Lane, region: ir.Region) -> jax.Array:
    rows, columns = (
        jnp.arange(size, dtype=np.int32) < lane.get(valid).astype(np.int32)
        for size, valid in zip(region.view.shape, region.valid, strict=True)
    )
    return lane.active & rows[:, None] & columns


def _read(lane: Lane, statement: ir.Statement, view: ir.View, addresses: jax.Array) -> jax.Array:
    access = lane.access(view, statement)
    return access.read(lane.memory[access.buffer], addresses)


def transfer(lane: Lane, statement: ir.Transfer) -> None:
    tile, tensor = statement.tile.view, statement.tensor
    window = lane.address(tensor, statement.offsets) + _grid(tile.shape, (0, *tensor.strides)[-2:])
    ends = [(tensor, window), (tile, _tile_addresses(lane, tile))]
    source, (target, addresses) = ends if statement.direction == "load" else reversed(ends)
    lane.write(statement, target, _valid(lane, statement.tile), addresses, _read(lane, statement, *source))


def tile_apply(lane: Lane, statement: ir.TileApply) -> None:
    out, valid = statement.out.view, _valid(lane, statement.out)

    def fetch(operand: ir.Region | ir.Value) -> jax.Array:
        if not isinstance(operand, ir.Region):
            return lane.get(operand)
        stored = _read(lane, statement, operand.view, _tile_addresses(lane, operand.view))
        return lane.run.numerics.admit(stored, out.dtype)

    result = compute(lane, statement.op, out.dtype, valid, *map(fetch, statement.operands))
    lane.doubt(result, out.dtype, valid)
    lane.write(statement, out, valid, _tile_addresses(lane, out), result)
