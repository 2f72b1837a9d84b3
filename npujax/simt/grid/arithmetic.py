"""Statements that compute: on scalars, and what tile operations share with them."""

from __future__ import annotations

from typing import Protocol

import jax
import jax.numpy as jnp

from npujax.kernel import ir
from npujax.ops import casts, elementwise
from npujax.ops.dtypes import DType
from npujax.ops.numerics import Path
from npujax.simt.grid.lanes import Lane, Run


class Doubting(Protocol):
    @property
    def run(self) -> Run: ...

    def doubt(self, held: jax.Array, dtype: DType, where: jax.Array) -> None: ...


def compute(lane: Doubting, op: str, dtype: DType, where: jax.Array, *operands: jax.Array) -> jax.Array:
    numerics = lane.run.numerics
    if numerics.path is Path.TANGENT and dtype.is_float:
        # An inactive lane's zero cotangent, times the infinite slope of its garbage, would be NaN.
        operands = tuple(jnp.where(where, operand, 1) for operand in operands)
    if elementwise.OPS[op].result:
        for operand in operands:
            lane.doubt(operand, dtype, where)
    result = elementwise.apply(numerics, op, dtype, *operands)
    return numerics.admit(result, dtype) if elementwise.OPS[op].bitwise else result  # nextafter(0, 1) is tiny


def apply(lane: Lane, statement: ir.Apply) -> None:
    operands = map(lane.get, statement.inputs)
    lane.define(
        statement.result, compute(lane, statement.op, statement.inputs[0].dtype, lane.active, *operands)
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
