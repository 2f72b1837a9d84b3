"""JAX's primitives that move elements: reshapes, slices and joins."""

from collections.abc import Sequence
from typing import Any

from npujax.graph.ir import INDEX, Type
from npujax.graph.tracing.elementwise import converted
from npujax.graph.tracing.emitter import Array, Emitter, Shape
from npujax.graph.tracing.equation import Equation, Rule
from npujax.ops.dtypes import I32, DType


def reshaped(emit: Emitter, x: Array, shape: Shape) -> Array:
    old, new = ([axis for axis, size in enumerate(sizes) if size != 1] for sizes in (x.shape, shape))
    if x.is_scalar:
        return Array(x.base, shape, ())
    places = dict(zip(old, new, strict=False))
    if [x.shape[axis] for axis in old] == [shape[axis] for axis in new] and set(x.axes) <= set(old):
        return Array(x.base, shape, tuple(places[axis] for axis in x.axes))  # only axes of size 1 come or go
    return Array.of(emit.reshaped(emit.tensor(x), x.shape, shape), shape)


def _reshape(emit: Emitter, equation: Equation) -> Array:
    x, order = equation.inputs[0], equation.params["dimensions"] if equation.name == "reshape" else None
    return reshaped(emit, emit.transposed(x, order) if order else x, equation.shape)


def spread(emit: Emitter, x: Array, shape: Shape, places: Sequence[int]) -> Array:
    """Broadcast `x` with its axis i at `places[i]`, which need not ascend."""
    order = sorted(range(len(places)), key=places.__getitem__)
    return emit.broadcast(emit.transposed(x, order), shape, sorted(places))


def _tile(emit: Emitter, equation: Equation) -> Array:
    x = equation.inputs[0]
    repeated = tuple(size for pair in zip(equation.params["reps"], x.shape, strict=True) for size in pair)
    return reshaped(emit, emit.broadcast(x, repeated, range(1, len(repeated), 2)), equation.shape)


def _window(emit: Emitter, offsets: Sequence[Any], shape: Shape, strides: Sequence[Any] | None = None) -> Any:
    return emit.mixed(static_offsets=offsets, static_sizes=shape, static_strides=strides or (1,) * len(shape))


def sliced(emit: Emitter, x: Array, offsets: Sequence[Any], shape: Shape, strides: Any = None) -> Array:
    for size in shape:
        emit.require(size, 0, "this slice")
    operands, attrs = _window(emit, offsets, shape, strides)
    return emit.computed("tensor.extract_slice", [emit.tensor(x), *operands], x.dtype, shape, **attrs)


def inserted(emit: Emitter, part: Array, whole: Array, offsets: Sequence[Any], strides: Any = None) -> Array:
    operands, attrs = _window(emit, offsets, part.shape, strides)
    inputs = [emit.tensor(part), emit.tensor(whole), *operands]
    return emit.computed("tensor.insert_slice", inputs, whole.dtype, whole.shape, **attrs)


def offsets_of(emit: Emitter, starts: Sequence[Array]) -> list[Any]:
    """JAX would clamp a start that is out of range; in the graph it is a fault."""
    return [
        int(emit.numbers[x.base])
        if x.base in emit.numbers
        else emit.add("arith.index_cast", [emit.element(x)], [INDEX])[0]
        for x in starts
    ]


def _slice(emit: Emitter, equation: Equation) -> Array:
    params = equation.params
    return sliced(emit, equation.inputs[0], params["start_indices"], equation.shape, params["strides"])


def _split(emit: Emitter, equation: Equation) -> list[Array]:
    x, axis, parts = equation.inputs[0], equation.params["axis"], []
    offsets: list[Any] = [0] * len(x.shape)
    for shape, size in zip(
        equation.shapes, equation.params.get("sizes") or [1] * len(equation.shapes), strict=True
    ):
        part = sliced(emit, x, offsets, (*x.shape[:axis], size, *x.shape[axis + 1 :]))
        parts.append(reshaped(emit, part, shape))
        offsets[axis] += size
    return parts


def _joined(emit: Emitter, equation: Equation) -> Array:
    parts, axis = equation.inputs, equation.params["axis" if equation.name == "stack" else "dimension"]
    if equation.name == "stack":
        parts = [reshaped(emit, x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts]
    inputs = list(map(emit.tensor, parts))
    whole = emit.computed("tensor.concat", inputs, equation.dtype, equation.shape, dim=axis)
    if axis == len(whole.shape) - 1:
        emit.joined[whole] = parts
    return whole


def _pad(emit: Emitter, equation: Equation) -> Array:
    x, border = equation.inputs
    return padded(emit, x, border, equation.params["padding_config"], equation.shape)


def padded(emit: Emitter, x: Array, border: Array, widths: Sequence[Sequence[Any]], shape: Shape) -> Array:
    """For each axis, `widths` has the elements to add before, after and between those of `x`."""
    if not widths:
        return x
    low, high, gaps = zip(*widths, strict=True)
    if any(isinstance(width, int) and width < 0 for width in low + high):
        raise emit.refusal("a pad with a negative width", "slice instead")
    if any(gap != 0 for gap in gaps):
        return inserted(emit, x, emit.broadcast(border, shape, ()), low, [gap + 1 for gap in gaps])
    operands, attrs = emit.mixed(static_low=low, static_high=high)
    inputs = [emit.tensor(x), *operands, emit.element(border)]
    return emit.computed("tensor.pad", inputs, x.dtype, shape, **attrs)


def _reverse(emit: Emitter, equation: Equation) -> Array:
    x = equation.inputs[0]
    for axis in equation.params["dimensions"]:
        x = emit.computed("hfusion.flip", [emit.tensor(x)], x.dtype, x.shape, flip_axis=axis)
    return x


def _iota(emit: Emitter, equation: Equation) -> Array:
    axis, dtype = equation.params["dimension"], equation.dtype if equation.dtype.kind == "int" else I32
    out = emit.empty(dtype, (equation.shape[axis],))
    counted = Array(emit.into("hfusion.arange", [emit.size(1)], out), equation.shape, (axis,))
    return converted(emit, counted, equation.dtype)


def size_as_array(emit: Emitter, size: Any, dtype: DType) -> Array:
    if isinstance(size, int):
        return emit.number(size, dtype)
    return Array.of(emit.add("arith.index_cast", [emit.size(size)], [Type(dtype, is_tensor=False)])[0])


RULES: dict[str, Rule] = {
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    **dict.fromkeys(("split", "unstack"), _split),
    **dict.fromkeys(("concatenate", "stack"), _joined),
    "broadcast_in_dim": lambda emit, step: spread(
        emit, step.inputs[0], step.shape, step.params["broadcast_dimensions"]
    ),
    "tile": _tile,
    "transpose": lambda emit, step: emit.transposed(step.inputs[0], step.params["permutation"]),
    "slice": _slice,
    "dynamic_slice": lambda emit, step: sliced(
        emit, step.inputs[0], offsets_of(emit, step.inputs[1:]), step.shape
    ),
    "dynamic_update_slice": lambda emit, step: inserted(
        emit, step.inputs[1], step.inputs[0], offsets_of(emit, step.inputs[2:])
    ),
    "pad": _pad,
    "rev": _reverse,
    "iota": _iota,
    "dim_as_value": lambda emit, step: size_as_array(emit, step.params["dim"], step.dtype),
}
