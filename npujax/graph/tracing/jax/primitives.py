"""The rule for each JAX primitive that can be traced.

A rule reads the primitive's parameters and calls the shared emitter, which chooses the graph ops.
"""

from collections.abc import Callable

from npujax.graph.tracing import axes, elementwise, layout
from npujax.graph.tracing.elementwise import applied, converted
from npujax.graph.tracing.emitter import Array, Emitter
from npujax.graph.tracing.jax import gathers
from npujax.graph.tracing.jax.equation import Equation, Rule
from npujax.ops.dtypes import BOOL


def _arithmetic(emit: Emitter, step: Equation) -> Array:
    """Apply a function in the type of its result, which for a product may be wider than the operands."""
    return applied(emit, step.name, *(converted(emit, x, step.dtype) for x in step.inputs))


def _of_inputs(function: Callable[..., Array]) -> Rule:
    return lambda emit, step: function(emit, *step.inputs)


def _select_n(emit: Emitter, step: Equation) -> Array:
    which, chosen, *others = step.inputs
    for number, case in enumerate(others, start=1):
        mask = which if which.dtype == BOOL else applied(emit, "eq", which, number)
        chosen = elementwise.selected(emit, mask, case, chosen)
    return chosen


def _round(emit: Emitter, step: Equation) -> Array:
    to_even = step.params["rounding_method"].name == "TO_NEAREST_EVEN"
    return elementwise.rounded(emit, step.inputs[0], "rint" if to_even else "round")


def _reshape(emit: Emitter, step: Equation) -> Array:
    x = step.inputs[0]
    if step.params["dimensions"]:
        x = emit.transposed(x, step.params["dimensions"])
    return layout.reshaped(emit, x, step.shape)


def _slice(emit: Emitter, step: Equation) -> Array:
    params = step.params
    return layout.sliced(emit, step.inputs[0], params["start_indices"], step.shape, params["strides"])


def _dynamic_slice(emit: Emitter, step: Equation) -> Array:
    x, *starts = step.inputs
    return layout.sliced(emit, x, layout.offsets_of(emit, starts), step.shape)


def _dynamic_update_slice(emit: Emitter, step: Equation) -> Array:
    whole, part, *starts = step.inputs
    return layout.inserted(emit, part, whole, layout.offsets_of(emit, starts))


def _split(emit: Emitter, step: Equation) -> list[Array]:
    """Translate `split`, and `unstack`, whose parts have size 1 and lose the axis."""
    sizes = step.params.get("sizes") or [1] * len(step.shapes)
    parts = layout.split(emit, step.inputs[0], step.params["axis"], sizes)
    return [layout.reshaped(emit, part, shape) for part, shape in zip(parts, step.shapes, strict=True)]


def _stack(emit: Emitter, step: Equation) -> Array:
    axis = step.params["axis"]
    parts = [layout.reshaped(emit, x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in step.inputs]
    return layout.joined(emit, parts, axis, step.shape)


def _pad(emit: Emitter, step: Equation) -> Array:
    x, border = step.inputs
    return layout.padded(emit, x, border, step.params["padding_config"], step.shape)


def _reduce(emit: Emitter, step: Equation) -> Array:
    return axes.reduced(emit, step.name.removeprefix("reduce_"), step.inputs[0], step.params["axes"])


def _position_of_extreme(emit: Emitter, step: Equation) -> Array:
    (axis,) = step.params["axes"]
    return axes.position_of_extreme(emit, step.name.removeprefix("arg"), step.inputs[0], axis, step.dtype)


def _scan(emit: Emitter, step: Equation) -> Array:
    return axes.scanned(emit, step.name, step.inputs[0], step.params["axis"], reverse=step.params["reverse"])


def _sort(emit: Emitter, step: Equation) -> Array:
    if len(step.inputs) > 1 or step.inputs[0].dtype == BOOL:
        raise emit.refusal("a sort of booleans, or of several arrays as in argsort,")
    return axes.sorted_along(emit, step.inputs[0], step.params["dimension"])


def _dot(emit: Emitter, step: Equation) -> Array:
    left, right = step.inputs
    summed, batched = step.params["dimension_numbers"]
    return axes.contracted(emit, left, right, summed, batched, step.dtype)


def _convolution(emit: Emitter, step: Equation) -> Array:
    params = step.params
    rank = len(step.shape) - 2
    if not 1 <= rank <= 3 or set(params["lhs_dilation"]) != {1} or params["batch_group_count"] != 1:
        raise emit.refusal("a convolution that is transposed, or not of rank 1 to 3,")
    *input_orders, result_order = params["dimension_numbers"]
    x, weights = (
        converted(emit, emit.transposed(given, order), step.dtype)
        for given, order in zip(step.inputs, input_orders, strict=True)
    )
    result = axes.convolved(
        emit,
        x,
        weights,
        tuple(step.shape[axis] for axis in result_order),
        stride=params["window_strides"],
        padding=params["padding"],
        dilation=params["rhs_dilation"],
        groups=params["feature_group_count"],
    )
    return emit.transposed(result, [result_order.index(axis) for axis in range(rank + 2)])


RULES: dict[str, Rule] = {
    # Elementwise. The emitter's functions have the names of JAX's primitives.
    **dict.fromkeys(elementwise.FUNCTIONS, _arithmetic),
    **dict.fromkeys(elementwise.COMPARISONS, lambda emit, step: applied(emit, step.name, *step.inputs)),
    **{name: _of_inputs(function) for name, function in elementwise.COMPOSED.items()},
    **dict.fromkeys(("copy", "copy_p", "stop_gradient"), lambda emit, step: step.inputs[0]),
    "add_any": lambda emit, step: applied(emit, "add", *step.inputs),
    "select_n": _select_n,
    "round": _round,
    "integer_pow": lambda emit, step: elementwise.integer_power(emit, step.inputs[0], step.params["y"]),
    "convert_element_type": lambda emit, step: converted(emit, step.inputs[0], step.dtype),
    "bitcast_convert_type": lambda emit, step: elementwise.bitcast(emit, step.inputs[0], step.dtype),
    # Moving elements.
    "reshape": _reshape,
    "squeeze": lambda emit, step: layout.reshaped(emit, step.inputs[0], step.shape),
    "split": _split,
    "unstack": _split,
    "concatenate": lambda emit, step: layout.joined(emit, step.inputs, step.params["dimension"], step.shape),
    "stack": _stack,
    "broadcast_in_dim": lambda emit, step: layout.spread(
        emit, step.inputs[0], step.shape, step.params["broadcast_dimensions"]
    ),
    "tile": lambda emit, step: layout.tiled(emit, step.inputs[0], step.params["reps"]),
    "transpose": lambda emit, step: emit.transposed(step.inputs[0], step.params["permutation"]),
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "pad": _pad,
    "rev": lambda emit, step: layout.flipped(emit, step.inputs[0], step.params["dimensions"]),
    "iota": lambda emit, step: layout.iota(emit, step.shape, step.params["dimension"], step.dtype),
    "dim_as_value": lambda emit, step: layout.size_as_array(emit, step.params["dim"], step.dtype),
    **gathers.RULES,
    # Along axes.
    **{f"reduce_{name}": _reduce for name in axes.COMBINERS},
    **dict.fromkeys(("argmax", "argmin"), _position_of_extreme),
    **dict.fromkeys(("cumsum", "cumprod"), _scan),
    "sort": _sort,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
}
