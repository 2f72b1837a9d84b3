"""Scans, sort, reduce with index, gather, histogram and arange."""

import jax
import jax.numpy as jnp
from jax import lax

from npujax.diagnostics import error
from npujax.graph.ir import Node
from npujax.graph.ops.sequences import SCANS
from npujax.lowering.frame import Frame
from npujax.lowering.whole import indices
from npujax.lowering.whole.rule import Arrays, Rule, converted, filled, is_unfilled
from npujax.ops import floats
from npujax.ops.arrays import RuleKind
from npujax.ops.dtypes import BOOL, I32, I64, DType
from npujax.ops.intervals.sums import prefix_sums
from npujax.ops.intervals.values import Interval
from npujax.ops.numerics import Numerics, Path


def _scan(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    (axis,) = node.attrs["cum_dims"]
    dtype = node.result.type.dtype
    if operands[0].shape != frame.shape(node.result):
        message = (
            f"{node.op} from {node.inputs[0].type} to {node.result.type}: a scan keeps its input's shape"
        )
        raise error("unsupported", message, node.at)
    x = converted(frame, node, operands[0], node.inputs[0].type.dtype, dtype)
    if x.shape[axis] < 2:
        return [x]
    if node.attrs["reverse"]:
        return [jnp.flip(_running_totals(frame, SCANS[node.op], jnp.flip(x, axis), dtype, axis), axis)]
    return [_running_totals(frame, SCANS[node.op], x, dtype, axis)]


def _running_totals(frame: Frame, name: str, x: jax.Array, dtype: DType, axis: int) -> jax.Array:
    if frame.numerics.path is Path.INTERVAL and dtype.is_float and name == "add":
        return frame.numerics.decisions.settled(prefix_sums(x, dtype, axis))

    def step(total: jax.Array, element: jax.Array) -> tuple[jax.Array, jax.Array]:
        total = frame.math.compute(name, dtype, total, element)
        return total, total

    first, rest = jnp.split(jnp.moveaxis(x, axis, 0), [1])
    _, later = lax.scan(step, first.squeeze(0), rest)
    return jnp.moveaxis(jnp.concatenate([first, later]), 0, axis)


def _keys(
    numerics: Numerics, x: jax.Array, dtype: DType, *, unsigned: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Return integer keys that sort as `x` does, with NaN greatest, and a mask of where `x` is NaN."""
    if not dtype.is_float:
        if dtype == BOOL:  # read as signed, true is -1
            x = x.astype(jnp.int8) * (1 if unsigned else -1)
        keys = floats.to_bits(x) if unsigned else x
        return keys, jnp.zeros((), bool)
    x = numerics.without_tangent(x, dtype)
    dtype = numerics.computed_in(dtype)
    magnitude = floats.magnitude_bits(x, dtype).astype(dtype.signed.numpy)
    keys = jnp.where(floats.to_bits(x) >= floats.sign_bit(dtype), -magnitude, magnitude)
    is_nan = floats.is_nan(x, dtype)
    return jnp.where(is_nan, jnp.iinfo(keys.dtype).max, keys), is_nan


def _sort(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    (x,) = operands
    axis = node.attrs["sort_axis"] % x.ndim
    dtype = node.inputs[0].type.dtype
    compared = x
    if frame.numerics.path is Path.INTERVAL and dtype.is_float:
        compared = frame.numerics.decisions.any_value(Interval.of(x))
    keys, _ = _keys(frame.numerics, compared, dtype)
    if node.attrs["descending"]:
        keys = ~keys
    _, order = lax.sort((keys, lax.broadcasted_iota(jnp.int32, x.shape, axis)), axis, is_stable=True)
    positions = (converted(frame, node, order, I32, result.type.dtype) for result in node.results[1:])
    return [indices.along_axis(x, order, axis), *positions]


def _reduce_with_index(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    (axis,) = node.attrs["dimensions"]
    kind = node.attrs["reduce_kind"]
    dtype = node.inputs[0].type.dtype
    x, labels = _candidates(frame, node, operands, axis)
    compared = x
    if frame.numerics.path is Path.INTERVAL and dtype.is_float:
        largest = kind.startswith("max")
        compared = frame.numerics.decisions.keys_for_extreme(Interval.of(x), axis, largest=largest)
    unsigned = kind.endswith("ui") or node.attrs["unsigned_src"]
    keys, is_nan = _keys(frame.numerics, compared, dtype, unsigned=unsigned)
    if kind.startswith("min"):
        keys = jnp.where(is_nan, keys, ~keys)  # NaN still wins
    is_best = keys == keys.max(axis, keepdims=True)
    positions = indices.iotas(x.shape)[axis]
    if node.attrs["tie_break_left"]:
        winner = jnp.where(is_best, positions, x.shape[axis]).min(axis, keepdims=True)
    else:
        winner = jnp.where(is_best, positions, 0).max(axis, keepdims=True)
    return [indices.along_axis(array, winner, axis).squeeze(axis) for array in (x, labels)]


def _candidates(frame: Frame, node: Node, operands: Arrays, axis: int) -> tuple[jax.Array, jax.Array]:
    """Return the values among which a reduce with index chooses, and the index that each would give."""
    x = operands[0]
    index_type = node.results[1].type.dtype
    if len(node.inputs) == 2:
        labels = converted(frame, node, operands[1], node.inputs[1].type.dtype, index_type)
    else:
        labels = converted(frame, node, lax.broadcasted_iota(jnp.int32, x.shape, axis), I32, index_type)
    first_init = len(node.inputs)
    if is_unfilled(node, first_init) and x.shape[axis]:
        return x, labels

    def after_init(number: int, rest: jax.Array) -> jax.Array:
        return lax.concatenate([jnp.expand_dims(filled(frame, node, operands, number), axis), rest], axis)

    return after_init(first_init, x), after_init(first_init + 1, labels)


def _gather(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    axis = node.attrs["axis"]
    positions = frame.check_bounds(node, operands[1], operands[0].shape[axis])
    return [indices.along_axis(operands[0], positions, axis)]


def _histogram(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    bins = node.attrs["num_bins"]
    values = converted(frame, node, operands[0], node.inputs[0].type.dtype, I64, unsigned=True)
    counted = (values >= 0) & (values < bins)
    if len(operands) == 2:  # the second is a mask
        counted &= operands[1] != 0
    addresses = jnp.where(counted, values, 0).astype(jnp.int32).reshape(-1, 1)
    layout = lax.ScatterDimensionNumbers((), (0,), (0,))
    counts = lax.scatter_add(jnp.zeros(bins, jnp.int32), addresses, counted.ravel().astype(jnp.int32), layout)
    return [converted(frame, node, counts, I32, node.result.type.dtype)]


def _arange(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    shape = frame.shape(node.result)
    strides = list(operands[:-1])
    offset = strides.pop(0) if len(strides) > len(shape) else jnp.int64(0)
    total = jnp.broadcast_to(offset, shape)
    for stride, index in zip(strides, indices.iotas(shape), strict=True):
        total += stride * index.astype(jnp.int64)
    return [converted(frame, node, total, I64, node.result.type.dtype)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(SCANS, Rule(_scan, RuleKind.COMPOSED)),
    "hfusion.sort": Rule(_sort),
    "hfusion.reduce_with_index": Rule(_reduce_with_index),
    "hfusion.gather": Rule(_gather, RuleKind.COMPOSED),
    "hfusion.histogram": Rule(_histogram),
    "hfusion.arange": Rule(_arange),
}
