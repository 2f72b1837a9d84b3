"""JAX's primitives that move elements: reshapes, slices, joins and look-ups."""

import math
from collections.abc import Sequence
from typing import Any

from npujax.graph.ir import INDEX, Type
from npujax.graph.tracing.elementwise import converted
from npujax.graph.tracing.emitter import Array, Emitter, Shape
from npujax.graph.tracing.equation import Equation, Rule
from npujax.ops.dtypes import I32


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


def _broadcast(emit: Emitter, equation: Equation) -> Array:
    places = list(equation.params["broadcast_dimensions"])
    order = sorted(range(len(places)), key=places.__getitem__)
    return emit.broadcast(emit.transposed(equation.inputs[0], order), equation.shape, sorted(places))


def _tile(emit: Emitter, equation: Equation) -> Array:
    x = equation.inputs[0]
    spread = tuple(size for pair in zip(equation.params["reps"], x.shape, strict=True) for size in pair)
    return reshaped(emit, emit.broadcast(x, spread, range(1, len(spread), 2)), equation.shape)


def _window(emit: Emitter, offsets: Sequence[Any], shape: Shape, strides: Sequence[Any] | None = None) -> Any:
    return emit.mixed(static_offsets=offsets, static_sizes=shape, static_strides=strides or (1,) * len(shape))


def _sliced(emit: Emitter, x: Array, offsets: Sequence[Any], shape: Shape, strides: Any = None) -> Array:
    operands, attrs = _window(emit, offsets, shape, strides)
    return emit.computed("tensor.extract_slice", [emit.tensor(x), *operands], x.dtype, shape, **attrs)


def _inserted(emit: Emitter, part: Array, whole: Array, offsets: Sequence[Any], strides: Any = None) -> Array:
    operands, attrs = _window(emit, offsets, part.shape, strides)
    inputs = [emit.tensor(part), emit.tensor(whole), *operands]
    return emit.computed("tensor.insert_slice", inputs, whole.dtype, whole.shape, **attrs)


def _offsets(emit: Emitter, starts: Sequence[Array]) -> list[Any]:
    """JAX would clamp a start that is out of range; in the graph it is a fault."""
    return [
        int(emit.numbers[x.base])
        if x.base in emit.numbers
        else emit.add("arith.index_cast", [emit.element(x)], [INDEX])[0]
        for x in starts
    ]


def _slice(emit: Emitter, equation: Equation) -> Array:
    params = equation.params
    return _sliced(emit, equation.inputs[0], params["start_indices"], equation.shape, params["strides"])


def _split(emit: Emitter, equation: Equation) -> list[Array]:
    x, axis, parts = equation.inputs[0], equation.params["axis"], []
    offsets: list[Any] = [0] * len(x.shape)
    for shape, size in zip(
        equation.shapes, equation.params.get("sizes") or [1] * len(equation.shapes), strict=True
    ):
        part = _sliced(emit, x, offsets, (*x.shape[:axis], size, *x.shape[axis + 1 :]))
        parts.append(reshaped(emit, part, shape))
        offsets[axis] += size
    return parts


def _joined(emit: Emitter, equation: Equation) -> Array:
    parts, axis = equation.inputs, equation.params["axis" if equation.name == "stack" else "dimension"]
    if equation.name == "stack":
        parts = [reshaped(emit, x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts]
    return emit.computed(
        "tensor.concat", list(map(emit.tensor, parts)), equation.dtype, equation.shape, dim=axis
    )


def _pad(emit: Emitter, equation: Equation) -> Array:
    (x, border), widths = equation.inputs, equation.params["padding_config"]
    if not widths:
        return x
    low, high, gaps = zip(*widths, strict=True)
    if any(isinstance(width, int) and width < 0 for width in low + high):
        raise emit.refusal("a pad with a negative width", "slice instead")
    if any(gap != 0 for gap in gaps):
        return _inserted(emit, x, emit.broadcast(border, equation.shape, ()), low, [gap + 1 for gap in gaps])
    operands, attrs = emit.mixed(static_low=low, static_high=high)
    inputs = [emit.tensor(x), *operands, emit.element(border)]
    return emit.computed("tensor.pad", inputs, x.dtype, equation.shape, **attrs)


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


def _size_as_value(emit: Emitter, equation: Equation) -> Array:
    declared = Type(equation.dtype, is_tensor=False)
    return Array.of(emit.add("arith.index_cast", [emit.size(equation.params["dim"])], [declared])[0])


def _gather(emit: Emitter, equation: Equation) -> Array:
    (x, starts), layout, sizes = (
        equation.inputs,
        equation.params["dimension_numbers"],
        equation.params["slice_sizes"],
    )
    if len(starts.shape) == 1:  # one window, as slicing with symbolic sizes gives
        offsets: list[Any] = [0] * len(sizes)
        for number, axis in enumerate(layout.start_index_map):
            start = Array.of(starts.base) if starts.is_scalar else _sliced(emit, starts, [number], (1,))
            (offsets[axis],) = _offsets(emit, [start])
        return reshaped(emit, _sliced(emit, x, offsets, tuple(sizes)), equation.shape)
    picked = [axis for axis in layout.start_index_map if axis in layout.collapsed_slice_dims]
    if len(picked) != 1 or len(layout.start_index_map) != 1:
        raise emit.refusal("a gather with index arrays along several axes", "index one axis at a time")
    windows = [
        a for a in range(len(sizes)) if a not in (*layout.collapsed_slice_dims, *layout.operand_batching_dims)
    ]
    shape = tuple(
        x.shape[a] if a in (*picked, *layout.operand_batching_dims) else n for a, n in enumerate(sizes)
    )
    x = x if shape == x.shape else _sliced(emit, x, [0] * len(shape), shape)
    return _gathered(emit, equation, x, picked[0], windows)


def _gathered(emit: Emitter, equation: Equation, x: Array, axis: int, windows: Sequence[int]) -> Array:
    """`hfusion.gather` takes an index for each element of its result, which is laid out like `x`."""
    layout, starts = equation.params["dimension_numbers"], equation.inputs[1]
    starts = reshaped(emit, starts, starts.shape[:-1])
    batched = dict(zip(layout.start_indices_batching_dims, layout.operand_batching_dims, strict=True))
    free = [number for number in range(len(starts.shape)) if number not in batched]
    middle = [starts.shape[number] for number in free]
    spread, flat = (
        (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]) for sizes in (middle, [math.prod(middle)])
    )

    def place(own: int) -> int:
        return own if own < axis else own + len(free) - 1

    places = [place(batched[n]) if n in batched else axis + free.index(n) for n in range(len(starts.shape))]
    order = sorted(range(len(places)), key=places.__getitem__)
    index = reshaped(emit, emit.broadcast(emit.transposed(starts, order), spread, sorted(places)), flat)
    found = emit.into(
        "hfusion.gather", [emit.tensor(x), emit.tensor(index)], emit.empty(x.dtype, flat), axis=axis
    )
    own = iter(map(place, windows))
    wanted = [next(own) if n in layout.offset_dims else places.pop(0) for n in range(len(equation.shape))]
    wanted += [number for number in range(len(spread)) if number not in wanted]
    return reshaped(
        emit, emit.transposed(reshaped(emit, Array.of(found, flat), spread), wanted), equation.shape
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    **dict.fromkeys(("split", "unstack"), _split),
    **dict.fromkeys(("concatenate", "stack"), _joined),
    "broadcast_in_dim": _broadcast,
    "tile": _tile,
    "transpose": lambda emit, step: emit.transposed(step.inputs[0], step.params["permutation"]),
    "slice": _slice,
    "dynamic_slice": lambda emit, step: _sliced(
        emit, step.inputs[0], _offsets(emit, step.inputs[1:]), step.shape
    ),
    "dynamic_update_slice": lambda emit, step: _inserted(
        emit, step.inputs[1], step.inputs[0], _offsets(emit, step.inputs[2:])
    ),
    "pad": _pad,
    "rev": _reverse,
    "iota": _iota,
    "dim_as_value": _size_as_value,
    "gather": _gather,
}
