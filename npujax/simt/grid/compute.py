"""The statements that compute, on scalars and arrays alike. The evaluator does the work."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.ops.array_ops import ARRAY_OPS
from npujax.ops.arrays import Encoded
from npujax.ops.elementwise import OPS
from npujax.ops.fences import materialised
from npujax.ops.xla import computed_once
from npujax.simt.common.calls import call_for_each
from npujax.simt.grid.addressing import leading
from npujax.simt.grid.lane import Lane
from npujax.targets import CoreKind


def let(lane: Lane, statement: ir.Let) -> None:
    value = lane.get(statement.value)
    if statement.value.shape != statement.result.shape:
        value = value.moved(jnp.broadcast_to(value.array, statement.result.shape))
    lane.define(statement.result, value)


def assign(lane: Lane, statement: ir.Assign) -> None:
    lane.assign(statement.result, lane.get(statement.value))


def apply(lane: Lane, statement: ir.Apply) -> None:
    result = statement.result
    operands = map(lane.get, statement.inputs)
    value = lane.math.apply(statement.op, *operands, active=lane.mask_for(result.shape))
    if result.shape and lane.run.is_fast and result.dtype.is_float and OPS[statement.op].short:
        value = value.moved(computed_once(value.array))  # or XLA would copy the polynomial into each reader
    lane.define(result, value)


def cast(lane: Lane, statement: ir.Cast) -> None:
    result = statement.result
    value = lane.get(statement.value)
    active = lane.mask_for(result.shape)
    lane.define(result, lane.math.cast(value, result.dtype, statement.rounding, statement.overflow, active))


def bitcast(lane: Lane, statement: ir.Bitcast) -> None:
    result = statement.result
    value = lane.get(statement.value)
    lane.define(result, lane.math.bitcast(value, result.dtype, statement.at, lane.mask_for(result.shape)))


def select(lane: Lane, statement: ir.Select) -> None:
    condition = lane.integer(statement.condition)
    chosen = lane.math.select(condition, lane.get(statement.chosen), lane.get(statement.otherwise))
    lane.define(statement.result, chosen)


def call(lane: Lane, statement: ir.Call) -> None:
    operands = [
        Encoded.static(x.value, x.dtype) if ir.is_static_size(x) else lane.get(x) for x in statement.inputs
    ]
    if statement.is_by_rows:
        results = _call_by_rows(lane, statement, operands)
    else:
        op = ARRAY_OPS[statement.op]
        results = lane.math.call(op, operands, statement.attributes, lane.active_elements, statement.at)
    for variable, result in zip(statement.outputs, results, strict=True):
        assert (result.dtype, result.array.shape) == (variable.dtype, variable.shape), statement.op
        lane.define(variable, result)


def _call_by_rows(lane: Lane, statement: ir.Call, operands: Sequence[Encoded]) -> list[Encoded]:
    """Call the rule for each row. An operand with fewer than two axes is the same for all rows."""
    rows = np.broadcast_shapes(*(value.shape[:-1] for value in statement.inputs))
    shared = {place: x for place, x in enumerate(operands) if x.array.ndim < 2}
    own = {
        place: x.moved(jnp.broadcast_to(x.array, (*rows, x.array.shape[-1])))
        for place, x in enumerate(operands)
        if place not in shared
    }
    flags_per_row = lane.active_elements.shape[-1] if lane.active_elements.ndim else 1
    mask_shape = (*rows, flags_per_row)
    active = jnp.broadcast_to(lane.mask_for(mask_shape), mask_shape)
    if flags_per_row == 1:
        active = active[..., 0]
    results = call_for_each(lane.math, statement, shared, own, active, len(rows))
    return [x.moved(x.array.reshape(each.shape)) for x, each in zip(results, statement.outputs, strict=True)]


def unstack(lane: Lane, statement: ir.Unstack) -> None:
    value = lane.get(statement.value)
    array = value.array
    if value.dtype.is_float and not value.is_raw:
        array = materialised(array)  # or XLA would compute it again for these readers
    for variable, entry in zip(statement.outputs, jnp.unstack(array, axis=statement.axis), strict=True):
        lane.define(variable, value.moved(entry.reshape(variable.shape)))


def iota(lane: Lane, statement: ir.Iota) -> None:
    result = statement.result
    lane.define_integer(result, lax.broadcasted_iota(result.dtype.numpy, result.shape, statement.axis))


def create_mask(lane: Lane, statement: ir.CreateMask) -> None:
    lane.define_integer(statement.result, leading(lane, statement.result.shape, statement.sizes))


def position(lane: Lane, statement: ir.Position) -> None:
    cores = lane.run.analysis.module.cores
    positions = {
        ir.Coordinate.THREAD: lambda: lane.thread,
        ir.Coordinate.SUBBLOCK: lambda: lane.core % len(cores) - cores.index(lane.kind),
        ir.Coordinate.IS_CUBE: lambda: lane.kind is CoreKind.CUBE,
        ir.Coordinate.BLOCK: lambda: lane.block,
        ir.Coordinate.BLOCK_COUNT: lambda: lane.run.blocks,
    }
    number = jnp.asarray(positions[statement.of]())
    lane.define_integer(statement.result, number.astype(statement.result.dtype.numpy))


def skip(lane: Lane, statement: ir.Statement) -> None:
    """Give zeros for results that cannot change a trace, which is much quicker to compile."""
    for variable in statement.results():
        zero = np.zeros((), lane.run.numerics.encoded_type(variable.dtype))
        lane.define(variable, Encoded(np.broadcast_to(zero, variable.shape), variable.dtype))  # type: ignore[arg-type]
