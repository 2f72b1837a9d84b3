"""Emits the graph ops for array operations that only move elements: reshapes, slices, joins and pads."""

from collections.abc import Iterator, Sequence
from typing import Any

from npujax.graph.ir import INDEX, Type
from npujax.graph.tracing.elementwise import converted
from npujax.graph.tracing.emitter import Array, Emitter, Shape
from npujax.ops.dtypes import I32, DType


def reshaped(emit: Emitter, x: Array, shape: Shape) -> Array:
    if x.is_scalar:
        return Array(x.base, shape, ())
    old = [axis for axis, size in enumerate(x.shape) if size != 1]
    new = [axis for axis, size in enumerate(shape) if size != 1]
    if [x.shape[axis] for axis in old] == [shape[axis] for axis in new] and set(x.axes) <= set(old):
        # Only axes of size 1 come or go, so the broadcast can stay implicit.
        return Array(x.base, shape, tuple(new[old.index(axis)] for axis in x.axes))
    return Array.of(emit.reshaped(emit.tensor(x), x.shape, shape), shape)


def spread(emit: Emitter, x: Array, shape: Shape, places: Sequence[int]) -> Array:
    """Broadcast `x` with its axis i at `places[i]`, which need not ascend."""
    order = sorted(range(len(places)), key=places.__getitem__)
    return emit.broadcast(emit.transposed(x, order), shape, sorted(places))


def tiled(emit: Emitter, x: Array, repeats: Sequence[Any]) -> Array:
    """Repeat `x` along each axis, as `numpy.tile` does."""
    pairs = list(zip(repeats, x.shape, strict=True))
    repeated = tuple(size for pair in pairs for size in pair)
    shape = tuple(count * size for count, size in pairs)
    return reshaped(emit, emit.broadcast(x, repeated, range(1, len(repeated), 2)), shape)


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
    """Return scalar arrays as the offsets of a slice. One that is out of range is a fault, not clamped."""
    return [
        int(emit.numbers[x.base])
        if x.base in emit.numbers
        else emit.add("arith.index_cast", [emit.element(x)], [INDEX])[0]
        for x in starts
    ]


def split(emit: Emitter, x: Array, axis: int, sizes: Sequence[Any]) -> Iterator[Array]:
    """Yield consecutive slices of these sizes along an axis."""
    offsets: list[Any] = [0] * len(x.shape)
    for size in sizes:
        yield sliced(emit, x, offsets, (*x.shape[:axis], size, *x.shape[axis + 1 :]))
        offsets[axis] += size


def joined(emit: Emitter, parts: Sequence[Array], axis: int, shape: Shape) -> Array:
    """Concatenate `parts` along an axis, into a result of `shape`."""
    whole = emit.computed("tensor.concat", list(map(emit.tensor, parts)), parts[0].dtype, shape, dim=axis)
    if axis == len(shape) - 1:
        emit.joined[whole] = parts
    return whole


def padded(emit: Emitter, x: Array, border: Array, widths: Sequence[Sequence[Any]], shape: Shape) -> Array:
    """Pad `x` with `border`. For each axis, `widths` says how many go before, after and between elements."""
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


def flipped(emit: Emitter, x: Array, axes: Sequence[int]) -> Array:
    for axis in axes:
        x = emit.computed("hfusion.flip", [emit.tensor(x)], x.dtype, x.shape, flip_axis=axis)
    return x


def iota(emit: Emitter, shape: Shape, axis: int, dtype: DType) -> Array:
    """Return an array in which each element is its own index along `axis`."""
    out = emit.empty(dtype if dtype.kind == "int" else I32, (shape[axis],))
    indices = Array(emit.into("hfusion.arange", [emit.size(1)], out), shape, (axis,))
    return converted(emit, indices, dtype)


def size_as_array(emit: Emitter, size: Any, dtype: DType) -> Array:
    if isinstance(size, int):
        return emit.number(size, dtype)
    return Array.of(emit.add("arith.index_cast", [emit.size(size)], [Type(dtype, is_tensor=False)])[0])
