"""Translates JAX's `gather` and `scatter`, which it records for indexing with arrays or symbolic sizes.

The graph has no op as general. A gather becomes a slice and at most one `hfusion.gather`, and a scatter
becomes an `insert_slice`. Other forms are refused.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from npujax.graph.tracing.elementwise import applied, converted, selected
from npujax.graph.tracing.emitter import Array, Emitter
from npujax.graph.tracing.jax.equation import Equation, Rule
from npujax.graph.tracing.layout import inserted, offsets_of, reshaped, size_as_array, sliced, spread
from npujax.ops.dtypes import I32


def _gather(emit: Emitter, equation: Equation) -> Array:
    """Slice the axes that have one index for the whole result, and look up along the others."""
    x, starts = equation.inputs
    layout = equation.params["dimension_numbers"]
    sizes = equation.params["slice_sizes"]
    batch = starts.shape[:-1]
    indices = dict(zip(layout.start_index_map, _components(emit, starts), strict=True))
    indices = _clipped(emit, equation, indices, sizes)
    varying = {axis: index for axis, index in indices.items() if any(batch[n] != 1 for n in index.axes)}
    if not varying and math.prod(batch) != 1:
        varying = indices
    if any(sizes[axis] != 1 for axis in varying) or (not varying and math.prod(batch) != 1):
        raise emit.refusal("a gather of windows", "index single elements, rows or columns")
    offsets = [
        offsets_of(emit, [indices[axis]])[0] if axis in indices and axis not in varying else 0
        for axis in range(len(sizes))
    ]
    whole = (*varying, *layout.operand_batching_dims)
    shape = tuple(x.shape[axis] if axis in whole else size for axis, size in enumerate(sizes))
    x = x if shape == x.shape and all(n == 0 for n in offsets) else sliced(emit, x, offsets, shape)
    return reshaped(emit, _looked_up(emit, equation, x, varying) if varying else x, equation.shape)


def _clipped(
    emit: Emitter, equation: Equation, indices: dict[int, Array], window: Sequence[Any]
) -> dict[int, Array]:
    """Clamp the indices under `mode="clip"`.

    The other modes are JAX's defaults rather than the user's wish, so there a bad index stays a fault.
    """
    if equation.params["mode"].name != "CLIP":
        return indices

    def clipped(axis: int, index: Array) -> Array:
        index = converted(emit, index, I32) if index.dtype.bits < I32.bits else index
        last = size_as_array(emit, equation.inputs[0].shape[axis] - window[axis], index.dtype)
        return applied(emit, "min", applied(emit, "max", index, 0), last)

    return {axis: clipped(axis, index) for axis, index in indices.items()}


def _components(emit: Emitter, starts: Array) -> list[Array]:
    """Return the index array for each indexed axis. They lie side by side in the last axis of `starts`."""
    *batch, count = starts.shape
    parts = emit.joined.get(starts, [starts])
    if len(parts) != count:
        parts = [sliced(emit, starts, [0] * len(batch) + [n], (*batch, 1)) for n in range(count)]
    return [reshaped(emit, part, tuple(batch)) for part in parts]


def _linear(emit: Emitter, x: Array, indices: Mapping[int, Array]) -> Array:
    """Combine the indices of several axes into one. It is -1, and so a fault, where any is out of range."""
    (_, total), *others = indices.items()
    for axis, index in others:
        dtype = max(I32, index.dtype, key=lambda dtype: dtype.bits)
        total, index = converted(emit, total, dtype), converted(emit, index, dtype)
        size = size_as_array(emit, x.shape[axis], dtype)
        fits = applied(emit, "and", applied(emit, "ge", index, 0), applied(emit, "lt", index, size))
        total = applied(emit, "add", applied(emit, "mul", total, size), index)
        total = selected(emit, fits, total, emit.number(-1, dtype))
    return total


def _looked_up(emit: Emitter, equation: Equation, x: Array, indices: Mapping[int, Array]) -> Array:
    """Index `x` with an array for each of some axes.

    `hfusion.gather` works along one axis and takes an index for each element of its result. So the indexed
    axes are merged, the index is broadcast, and the result is transposed into JAX's order.
    """
    layout = equation.params["dimension_numbers"]
    index = _linear(emit, x, indices)
    batched = dict(zip(layout.start_indices_batching_dims, layout.operand_batching_dims, strict=True))
    free = [number for number in range(len(index.shape)) if number not in batched]
    rest = [own for own in range(len(x.shape)) if own not in indices]
    axis = min(indices)

    def around(middle: Sequence[Any]) -> tuple[Any, ...]:
        """Return the shape of `x` with `middle` in place of the indexed axes."""
        return (*x.shape[:axis], *middle, *(x.shape[own] for own in rest[axis:]))

    def place(own: int) -> int:
        """Return where an axis of `x` that is not indexed lies in the gathered array."""
        return own if own < axis else rest.index(own) + len(free)

    merged = emit.transposed(x, [*rest[:axis], *indices, *rest[axis:]])
    merged = reshaped(emit, merged, around([math.prod(x.shape[own] for own in indices)]))
    middle = [index.shape[number] for number in free]
    places = [place(batched[n]) if n in batched else axis + free.index(n) for n in range(len(index.shape))]
    index = reshaped(emit, spread(emit, index, around(middle), places), around([math.prod(middle)]))
    inputs = [emit.tensor(merged), emit.tensor(index)]
    found = Array.of(
        emit.into("hfusion.gather", inputs, emit.empty(x.dtype, index.shape), axis=axis), index.shape
    )
    # JAX's result has the axes of the slice at `offset_dims`, and those of the index between them.
    windows = [
        own for own in range(len(x.shape)) if own not in (*layout.collapsed_slice_dims, *batched.values())
    ]
    wanted = []
    for number in range(len(equation.shape)):
        if number not in layout.offset_dims:
            wanted.append(places.pop(0))
            continue
        own = windows.pop(0)
        if own in rest:
            wanted.append(place(own))
    found = reshaped(emit, found, around(middle))
    return emit.transposed(found, wanted + [n for n in range(len(found.shape)) if n not in wanted])


def _scatter(emit: Emitter, equation: Equation) -> Array:
    """Translate `x.at[...]` with integers and plain slices, which changes one block of `x`."""
    x, starts, update = equation.inputs
    layout = equation.params["dimension_numbers"]
    if len(starts.shape) != 1:
        raise emit.refusal(f"a {equation.name} with an index array or a stride", "use jnp.where")
    sizes = iter(update.shape)
    shape = tuple(1 if axis in layout.inserted_window_dims else next(sizes) for axis in range(len(x.shape)))
    given = dict(zip(layout.scatter_dims_to_operand_dims, _components(emit, starts), strict=True))
    given = _clipped(emit, equation, given, shape)
    offsets = [offsets_of(emit, [given[axis]])[0] if axis in given else 0 for axis in range(len(x.shape))]
    part = reshaped(emit, update, shape)
    if equation.name == "scatter" and equation.params["update_jaxpr"] is not None:
        raise emit.refusal("`.at[...].apply`")
    if equation.name != "scatter":
        part = applied(emit, equation.name.removeprefix("scatter-"), sliced(emit, x, offsets, shape), part)
    return inserted(emit, part, x, offsets)


RULES: dict[str, Rule] = {
    "gather": _gather,
    "scatter": _scatter,
    **{f"scatter-{name}": _scatter for name in ("add", "sub", "mul", "min", "max")},
}
