"""JAX's primitives that work along axes: reductions, scans, sorting and products."""

import math
from collections.abc import Sequence
from typing import Any

from npujax.graph.ir import Value
from npujax.graph.tracing.elementwise import converted
from npujax.graph.tracing.emitter import Array, Emitter
from npujax.graph.tracing.equation import Equation, Rule
from npujax.graph.tracing.layout import padded, reshaped
from npujax.ops.dtypes import BOOL, DType

# By primitive: the combining op for floats, for integers and for booleans.
_COMBINERS = {
    "reduce_sum": ("addf", "addi", "ori"),
    "reduce_prod": ("mulf", "muli", "andi"),
    "reduce_max": ("maximumf", "maxsi", "ori"),
    "reduce_min": ("minimumf", "minsi", "andi"),
    **{f"reduce_{name}": (f"{name}i",) * 3 for name in ("and", "or", "xor")},
}


def _identity(combiner: str, dtype: DType) -> Any:
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return {"mul": 1, "max": low, "min": high, "and": -1}.get(combiner[:3], 0)


def _reduce(emit: Emitter, equation: Equation) -> Array:
    (x,), axes = equation.inputs, tuple(sorted(equation.params["axes"]))
    if not axes:
        return x
    combiner = _COMBINERS[equation.name][0 if x.dtype.is_float else 2 if x.dtype == BOOL else 1]
    init = emit.filled(_identity(combiner, x.dtype), x.dtype, equation.shape)
    total = emit.into(
        "linalg.reduce", [emit.tensor(x)], init, dimensions=axes, combiners=(f"arith.{combiner}",)
    )
    return Array.of(total, equation.shape)


def _position_of_extreme(emit: Emitter, equation: Equation) -> Array:
    (x,), kind = equation.inputs, equation.name.removeprefix("arg")
    emit.require(x.shape[equation.params["axes"][0]], 1, equation.name)
    inits = [
        emit.filled(_identity(kind, x.dtype), x.dtype, equation.shape),
        emit.filled(0, equation.dtype, equation.shape),
    ]
    attrs = {"reduce_kind": kind + "ui" * (x.dtype == BOOL), "dimensions": tuple(equation.params["axes"])}
    found = emit.add(
        "hfusion.reduce_with_index", [emit.tensor(x)], [v.type for v in inits], inits, None, **attrs
    )
    return Array.of(found[1], equation.shape)


def _scan(emit: Emitter, equation: Equation) -> Array:
    (x,), params = equation.inputs, equation.params
    attrs = {"cum_dims": (params["axis"],), "reverse": params["reverse"]}
    return emit.computed(f"hfusion.{equation.name}", [emit.tensor(x)], x.dtype, x.shape, **attrs)


def _sort(emit: Emitter, equation: Equation) -> Array:
    x, axis = equation.inputs[0], equation.params["dimension"]
    if len(equation.inputs) > 1 or x.dtype == BOOL:
        raise emit.refusal("a sort of booleans, or of several arrays as in argsort,")
    order = [*(other for other in range(len(x.shape)) if other != axis), axis]  # the compiler sorts the last
    x = emit.transposed(x, order)
    x = emit.computed("hfusion.sort", [emit.tensor(x)], x.dtype, x.shape, sort_axis=len(order) - 1)
    return emit.transposed(x, [order.index(axis) for axis in range(len(order))])


def _grouped(emit: Emitter, x: Array, groups: Sequence[Sequence[int]]) -> Value:
    """A tensor with one axis for each group of axes."""
    shape = tuple(math.prod(x.shape[axis] for axis in group) for group in groups)
    return emit.tensor(
        reshaped(emit, emit.transposed(x, [axis for group in groups for axis in group]), shape)
    )


def _dot(emit: Emitter, equation: Equation) -> Array:
    (left, right), ((left_k, right_k), (left_b, right_b)) = (
        equation.inputs,
        equation.params["dimension_numbers"],
    )
    wide = max((equation.dtype, left.dtype, right.dtype), key=lambda dtype: dtype.bits)
    left, right = (converted(emit, x, wide) if x.dtype == BOOL else x for x in (left, right))  # not to -1
    rows = [axis for axis in range(len(left.shape)) if axis not in (*left_k, *left_b)]
    columns = [axis for axis in range(len(right.shape)) if axis not in (*right_k, *right_b)]
    is_transposed = not left_b and bool(columns) and max(columns) < min(right_k, default=0)
    a = _grouped(emit, left, [left_b, rows, left_k][not left_b :])
    b = _grouped(
        emit, right, [columns, right_k] if is_transposed else [right_b, right_k, columns][not left_b :]
    )
    sides = [(left, left_b), (left, rows), (right, columns)][not left_b :]
    shape = tuple(math.prod(x.shape[axis] for axis in group) for x, group in sides)
    op = "batch_matmul" if left_b else "matmul_transpose_b" if is_transposed else "matmul"
    product = Array.of(emit.into(f"linalg.{op}", [a, b], emit.filled(0, wide, shape)), shape)
    return reshaped(emit, converted(emit, product, equation.dtype), equation.shape)


def _convolution(emit: Emitter, equation: Equation) -> Array:
    params, rank = equation.params, len(equation.shape) - 2
    layout, padding = params["dimension_numbers"], params["padding"]
    if not 1 <= rank <= 3 or set(params["lhs_dilation"]) != {1} or params["batch_group_count"] != 1:
        raise emit.refusal("a convolution that is transposed, or not of rank 1 to 3,")
    x, weights = (
        converted(emit, emit.transposed(given, order), equation.dtype)
        for given, order in zip(equation.inputs, layout[:2], strict=True)
    )
    if not all(isinstance(low, int) and low == high >= 0 for low, high in padding):  # the op pads evenly
        widths = [(0, 0, 0)] * 2 + [(low, high, 0) for low, high in padding]
        wide = tuple(size + sum(width) for size, width in zip(x.shape, widths, strict=True))
        x, padding = padded(emit, x, emit.number(0, x.dtype), widths, wide), [(0, 0)] * rank
    inputs, margins = [emit.tensor(x), emit.tensor(weights)], [low for low, _ in padding]
    attrs = {"stride": params["window_strides"], "padding": margins, "dilation": params["rhs_dilation"]}
    attrs = {name: sizes[0] if len(set(sizes)) == 1 else tuple(sizes) for name, sizes in attrs.items()}
    shape = tuple(equation.shape[axis] for axis in layout.out_spec)
    out = emit.empty(equation.dtype, shape)
    total = emit.into(f"hfusion.conv{rank}d", inputs, out, groups=params["feature_group_count"], **attrs)
    return emit.transposed(Array.of(total, shape), [layout.out_spec.index(axis) for axis in range(rank + 2)])


RULES: dict[str, Rule] = {
    **dict.fromkeys(_COMBINERS, _reduce),
    **dict.fromkeys(("argmax", "argmin"), _position_of_extreme),
    **dict.fromkeys(("cumsum", "cumprod"), _scan),
    "sort": _sort,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
}
