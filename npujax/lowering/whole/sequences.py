"""Scans, sort, reduce with index, gather, histogram and arange."""

import jax
import jax.numpy as jnp
from jax import lax

from npujax.diagnostics import error
from npujax.graph.ir import Node
from npujax.graph.ops.sequences import SCANS
from npujax.lowering.frame import Frame
from npujax.lowering.whole import indices
from npujax.lowering.whole.rule import Arrays, Rule, converted, filled, is_unfilled, stored
from npujax.ops import floats
from npujax.ops.dtypes import BOOL, I32, I64, DType
from npujax.ops.elementwise import apply
from npujax.ops.intervals.sums import prefix_sums
from npujax.ops.intervals.values import Interval
from npujax.ops.numerics import Path


def _scan(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    (axis,), dtype, reverse = node.attrs["cum_dims"], node.result.type.dtype, node.attrs["reverse"]
    if operands[0].shape != frame.shape(node.result):
        message = (
            f"{node.op} from {node.inputs[0].type} to {node.result.type}: a scan keeps its input's shape"
        )
        raise error("unsupported", message, node.at)
    x = converted(frame, node, operands[0], node.inputs[0].type.dtype, dtype)
    if x.shape[axis] < 2:
        return [x]
    if frame.numerics.path is Path.INTERVAL and dtype.is_float and SCANS[node.op] == "add":
        totals = frame.numerics.decisions.settled(
            prefix_sums(jnp.flip(x, axis) if reverse else x, dtype, axis)
        )
        return [jnp.flip(totals, axis) if reverse else totals]

    def step(total: jax.Array, element: jax.Array) -> tuple[jax.Array, jax.Array]:
        total = apply(frame.numerics, SCANS[node.op], dtype, total, element)
        return total, total

    first, rest = jnp.split(jnp.moveaxis(jnp.flip(x, axis) if reverse else x, axis, 0), [1])
    totals = jnp.moveaxis(jnp.concatenate([first, lax.scan(step, first.squeeze(0), rest)[1]]), 0, axis)
    return [jnp.flip(totals, axis) if reverse else totals]


def _keys(frame: Frame, x: jax.Array, dtype: DType, *, unsigned: bool = False) -> tuple[jax.Array, jax.Array]:
    """Integers in the order of `x`, with NaN on top; and where it is NaN."""
    if not dtype.is_float:
        if dtype == BOOL:  # read as signed, true is -1
            x = x.astype(jnp.int8) * (1 if unsigned else -1)
        return floats.to_bits(x) if unsigned else x, jnp.zeros((), bool)
    frame.doubt(x, dtype)
    x, dtype = stored(frame.numerics, x, dtype), frame.numerics.computed_in(dtype)
    magnitude = floats.magnitude_bits(x, dtype).astype(dtype.signed.numpy)
    keys, nan = (
        jnp.where(floats.to_bits(x) >= floats.sign_bit(dtype), -magnitude, magnitude),
        floats.is_nan(x, dtype),
    )
    return jnp.where(nan, jnp.iinfo(keys.dtype).max, keys), nan


def _sort(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    x, axis = operands[0], node.attrs["sort_axis"] % operands[0].ndim
    dtype = node.inputs[0].type.dtype
    is_uncertain = frame.numerics.path is Path.INTERVAL and dtype.is_float
    keys, _ = _keys(frame, frame.numerics.decisions.any_value(Interval.of(x)) if is_uncertain else x, dtype)
    positions = lax.broadcasted_iota(jnp.int32, x.shape, axis)
    order = lax.sort((~keys if node.attrs["descending"] else keys, positions), axis, is_stable=True)[1]
    numbered = (converted(frame, node, order, I32, result.type.dtype) for result in node.results[1:])
    return [indices.along_axis(x, order, axis), *numbered]


def _reduce_with_index(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    (axis,), kind, first_out = node.attrs["dimensions"], node.attrs["reduce_kind"], len(node.inputs)
    x, index_type = operands[0], node.results[1].type.dtype
    if len(node.inputs) == 2:
        labels = converted(frame, node, operands[1], node.inputs[1].type.dtype, index_type)
    else:
        labels = converted(frame, node, lax.broadcasted_iota(jnp.int32, x.shape, axis), I32, index_type)
    if not is_unfilled(node, first_out) or not x.shape[axis]:
        x, labels = (
            lax.concatenate([jnp.expand_dims(filled(frame, node, operands, first_out + n), axis), rest], axis)
            for n, rest in enumerate((x, labels))
        )
    unsigned = kind.endswith("ui") or node.attrs["unsigned_src"]
    dtype = node.inputs[0].type.dtype
    compared = x
    if frame.numerics.path is Path.INTERVAL and dtype.is_float:
        compared = frame.numerics.decisions.keys_for_extreme(
            Interval.of(x), axis, largest=kind.startswith("max")
        )
    keys, nan = _keys(frame, compared, dtype, unsigned=unsigned)
    keys = jnp.where(nan, keys, ~keys) if kind.startswith("min") else keys
    best, positions = keys == keys.max(axis, keepdims=True), indices.iotas(x.shape)[axis]
    if node.attrs["tie_break_left"]:
        winner = jnp.where(best, positions, x.shape[axis]).min(axis, keepdims=True)
    else:
        winner = jnp.where(best, positions, 0).max(axis, keepdims=True)
    return [indices.along_axis(array, winner, axis).squeeze(axis) for array in (x, labels)]


def _gather(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    axis = node.attrs["axis"]
    return [
        indices.along_axis(operands[0], frame.check_bounds(node, operands[1], operands[0].shape[axis]), axis)
    ]


def _histogram(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    bins, dtype = node.attrs["num_bins"], node.result.type.dtype
    values = converted(frame, node, operands[0], node.inputs[0].type.dtype, I64, unsigned=True)
    counted = (values >= 0) & (values < bins) & (operands[1] != 0 if len(operands) == 2 else True)
    addresses = jnp.where(counted, values, 0).astype(jnp.int32).reshape(-1, 1)
    layout = lax.ScatterDimensionNumbers((), (0,), (0,))
    counts = lax.scatter_add(jnp.zeros(bins, jnp.int32), addresses, counted.ravel().astype(jnp.int32), layout)
    return [converted(frame, node, counts, I32, dtype)]


def _arange(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    shape, numbers = frame.shape(node.result), list(operands[:-1])
    total = jnp.broadcast_to(numbers.pop(0) if len(numbers) > len(shape) else jnp.int64(0), shape)
    for stride, index in zip(numbers, indices.iotas(shape), strict=True):
        total += stride * index.astype(jnp.int64)
    return [converted(frame, node, total, I64, node.result.type.dtype)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(SCANS, _scan),
    "hfusion.sort": _sort,
    "hfusion.reduce_with_index": _reduce_with_index,
    "hfusion.gather": _gather,
    "hfusion.histogram": _histogram,
    "hfusion.arange": _arange,
}
