"""Emits the graph ops for array operations along axes: reductions, scans, sorts and products."""

import math
from collections.abc import Sequence
from typing import Any

from npujax.graph.ir import Value
from npujax.graph.tracing.elementwise import converted
from npujax.graph.tracing.emitter import Array, Emitter, Shape
from npujax.graph.tracing.layout import padded, reshaped
from npujax.ops.dtypes import BOOL, DType

# For each reduction, its combining op on floats, on integers and on booleans.
COMBINERS = {
    "sum": ("addf", "addi", "ori"),
    "prod": ("mulf", "muli", "andi"),
    "max": ("maximumf", "maxsi", "ori"),
    "min": ("minimumf", "minsi", "andi"),
    **{name: (f"{name}i",) * 3 for name in ("and", "or", "xor")},
}

AxisPairs = tuple[Sequence[int], Sequence[int]]  # axes of the left operand, and those of the right one


def _identity(combiner: str, dtype: DType) -> Any:
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return {"mul": 1, "max": low, "min": high, "and": -1}.get(combiner[:3], 0)


def _shape_without(x: Array, axes: Sequence[int]) -> Shape:
    return tuple(size for axis, size in enumerate(x.shape) if axis not in axes)


def reduced(emit: Emitter, name: str, x: Array, axes: Sequence[int]) -> Array:
    """Reduce `x` along `axes`. `name` is a key of COMBINERS."""
    if not axes:
        return x
    on_floats, on_integers, on_booleans = COMBINERS[name]
    combiner = on_floats if x.dtype.is_float else on_integers
    if x.dtype == BOOL:
        combiner = on_booleans
    shape = _shape_without(x, axes)
    init = emit.filled(_identity(combiner, x.dtype), x.dtype, shape)
    attrs = {"dimensions": tuple(sorted(axes)), "combiners": (f"arith.{combiner}",)}
    return Array.of(emit.into("linalg.reduce", [emit.tensor(x)], init, **attrs), shape)


def position_of_extreme(emit: Emitter, kind: str, x: Array, axis: int, dtype: DType) -> Array:
    """Return the index of the first "min" or "max" along an axis, as `dtype`."""
    emit.require(x.shape[axis], 1, f"arg{kind}")
    shape = _shape_without(x, [axis])
    inits = [emit.filled(_identity(kind, x.dtype), x.dtype, shape), emit.filled(0, dtype, shape)]
    _, index = emit.add(
        "hfusion.reduce_with_index",
        [emit.tensor(x)],
        [init.type for init in inits],
        inits,
        reduce_kind=f"{kind}ui" if x.dtype == BOOL else kind,
        dimensions=(axis,),
    )
    return Array.of(index, shape)


def scanned(emit: Emitter, name: str, x: Array, axis: int, *, reverse: bool) -> Array:
    """Return the "cumsum" or "cumprod" of `x`."""
    inputs = [emit.tensor(x)]
    return emit.computed(f"hfusion.{name}", inputs, x.dtype, x.shape, cum_dims=(axis,), reverse=reverse)


def sorted_along(emit: Emitter, x: Array, axis: int) -> Array:
    """Sort in ascending order. The compiler sorts only the last axis, so `axis` moves there and back."""
    order = [*(other for other in range(len(x.shape)) if other != axis), axis]
    x = emit.transposed(x, order)
    x = emit.computed("hfusion.sort", [emit.tensor(x)], x.dtype, x.shape, sort_axis=len(order) - 1)
    return emit.transposed(x, [order.index(axis) for axis in range(len(order))])


def _group_sizes(x: Array, groups: Sequence[Sequence[int]]) -> Shape:
    return tuple(math.prod(x.shape[axis] for axis in group) for group in groups)


def _grouped(emit: Emitter, x: Array, groups: Sequence[Sequence[int]]) -> Value:
    """Return `x` as a tensor with one axis for each group of its axes."""
    in_order = emit.transposed(x, [axis for group in groups for axis in group])
    return emit.tensor(reshaped(emit, in_order, _group_sizes(x, groups)))


def contracted(
    emit: Emitter, left: Array, right: Array, summed: AxisPairs, batched: AxisPairs, dtype: DType
) -> Array:
    """Multiply two arrays and sum over the `summed` axes, with one matmul.

    The result has the batch axes, then the other axes of `left`, then those of `right`.
    """
    left_summed, right_summed = summed
    left_batch, right_batch = batched
    wide = max((dtype, left.dtype, right.dtype), key=lambda dtype: dtype.bits)
    # The matmul's own cast would make -1 of true.
    left, right = (converted(emit, x, wide) if x.dtype == BOOL else x for x in (left, right))
    rows = [axis for axis in range(len(left.shape)) if axis not in (*left_summed, *left_batch)]
    columns = [axis for axis in range(len(right.shape)) if axis not in (*right_summed, *right_batch)]
    left_groups = [rows, left_summed]
    right_groups = [right_summed, columns]
    op = "linalg.matmul"
    if left_batch:
        op = "linalg.batch_matmul"
        left_groups.insert(0, left_batch)
        right_groups.insert(0, right_batch)
    elif columns and max(columns) < min(right_summed, default=0):
        op = "linalg.matmul_transpose_b"
        right_groups.reverse()
    inputs = [_grouped(emit, left, left_groups), _grouped(emit, right, right_groups)]
    flat = _group_sizes(left, left_groups[:-1]) + _group_sizes(right, [columns])
    product = Array.of(emit.into(op, inputs, emit.filled(0, wide, flat)), flat)
    shape = (*(left.shape[axis] for axis in (*left_batch, *rows)), *(right.shape[axis] for axis in columns))
    return reshaped(emit, converted(emit, product, dtype), shape)


def convolved(
    emit: Emitter,
    x: Array,
    weights: Array,
    shape: Shape,
    *,
    stride: Sequence[int],
    padding: Sequence[tuple[Any, Any]],
    dilation: Sequence[int],
    groups: int,
) -> Array:
    """Convolve `x` into a result of `shape`. Both have a batch axis, then channels, then spatial axes."""
    rank = len(shape) - 2
    margins = [low for low, _ in padding]
    if not all(isinstance(low, int) and low == high >= 0 for low, high in padding):  # the op pads evenly
        widths = [(0, 0, 0), (0, 0, 0), *((low, high, 0) for low, high in padding)]
        wide = tuple(size + sum(width) for size, width in zip(x.shape, widths, strict=True))
        x = padded(emit, x, emit.number(0, x.dtype), widths, wide)
        margins = [0] * rank
    inputs = [emit.tensor(x), emit.tensor(weights)]
    per_axis = {"stride": stride, "padding": margins, "dilation": dilation}
    attrs = {name: sizes[0] if len(set(sizes)) == 1 else tuple(sizes) for name, sizes in per_axis.items()}
    out = emit.empty(x.dtype, shape)
    return Array.of(emit.into(f"hfusion.conv{rank}d", inputs, out, groups=groups, **attrs), shape)
