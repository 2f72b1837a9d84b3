"""Emits the graph ops for elementwise array operations, spelled as the vendor's front ends spell them.

The spelling matters: the compiler fuses `linalg.elemwise_binary`, but not `linalg.add`. Operations on scalars
become `arith` ops, and those on constants are folded.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npujax.graph.ir import Type, Value
from npujax.graph.ops import OPS
from npujax.graph.tracing.emitter import Array, Emitter, tensor_type
from npujax.ops.dtypes import BOOL, DType

_SHARED = (
    "sqrt rsqrt tanh sin cos tan asin acos atan sinh asinh acosh atanh erf exp2 expm1 log1p lgamma atan2"
)

# For each function, the dialect of its `elemwise_*` op and that op's `fun`.
_NAMED = {
    **{name: ("linalg", name) for name in ("exp", "log", "floor", "ceil", "abs", "add", "sub", "mul", "div")},
    **{name: ("hfusion", name) for name in _SHARED.split()},
    **{name: ("hfusion", f"v{name}") for name in ("and", "or", "xor", "not")},
    "neg": ("linalg", "negf"),
    "max": ("linalg", "max_signed"),
    "min": ("linalg", "min_signed"),
    "absi": ("hfusion", "absi"),
    "pow": ("hfusion", "powf"),
    "powi": ("hfusion", "powi"),
    "rem": ("hfusion", "mod"),
    "shift_left": ("hfusion", "shli"),
    "shift_right_arithmetic": ("hfusion", "shrsi"),
    "shift_right_logical": ("hfusion", "shrui"),
}
_OWN_OPS = {"cosh": "math.cosh", "erf_inv": "hfusion.erfinv", "nextafter": "hfusion.nextafter"}
FUNCTIONS = (*_NAMED, *_OWN_OPS)
_ON_BOOLEANS = {"max": "or", "add": "or", "min": "and", "mul": "and"}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}

# For each function, the op on float scalars, and on integer ones.
_ON_SCALARS = {
    **{name: (f"arith.{name}f", f"arith.{name}i") for name in ("add", "sub", "mul")},
    "div": ("arith.divf", "arith.divsi"),
    "max": ("arith.maximumf", "arith.maxsi"),
    "min": ("arith.minimumf", "arith.minsi"),
}
# NumPy rounds these as the graph would, so on constants they are done at once.
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _aligned(emit: Emitter, inputs: Sequence[Array]) -> list[Array]:
    """Broadcast the inputs to one shape. Each has that shape's rank, or rank 0."""
    shapes = [x.shape for x in inputs if x.shape]
    shape = tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True))
    return [emit.broadcast(x, shape, range(len(x.shape))) for x in inputs]


def _mapped(emit: Emitter, op: str, inputs: Sequence[Array], dtype: DType, **attrs: Any) -> Array:
    """Apply an op along only those axes that some operand has in memory. The others stay broadcast."""
    inputs = _aligned(emit, inputs)
    axes = sorted({axis for x in inputs for axis in x.axes})
    shape = tuple(inputs[0].shape[axis] for axis in axes)
    takes_scalars = op.endswith(("elemwise_binary", "compare")) and not all(x.is_scalar for x in inputs)
    operands = [
        x.base
        if x.is_scalar and takes_scalars
        else emit.tensor(Array(x.base, shape, tuple(map(axes.index, x.axes))))
        for x in inputs
    ]
    outs = [emit.empty(dtype, shape)] if OPS[op].has_outs else []
    return Array(
        emit.add(op, operands, [tensor_type(dtype, shape)], outs, **attrs)[0], inputs[0].shape, tuple(axes)
    )


def _on_scalars(emit: Emitter, op: str, inputs: Sequence[Array], dtype: DType, **attrs: Any) -> Array:
    (value,) = emit.add(op, [x.base for x in inputs], [Type(dtype, is_tensor=False)], **attrs)
    return _spread(emit, value, inputs)


def _spread(emit: Emitter, scalar: Value, inputs: Sequence[Array]) -> Array:
    """Return a scalar, broadcast to the common shape of `inputs`."""
    return Array(scalar, _aligned(emit, inputs)[0].shape, ())


def _are_plain_scalars(inputs: Sequence[Array]) -> bool:
    return all(x.is_scalar and x.dtype.kind in ("float", "int") for x in inputs)


def applied(emit: Emitter, name: str, *operands: Array | float) -> Array:
    """Apply one of FUNCTIONS or COMPARISONS. A Python number takes the type of the other operand."""
    dtype = next(x.dtype for x in operands if isinstance(x, Array))
    inputs = [x if isinstance(x, Array) else emit.number(x, dtype) for x in operands]
    if name in _FOLDS and all(x.base in emit.numbers for x in inputs):
        with np.errstate(all="ignore"):
            number = _FOLDS[name](*(emit.numbers[x.base] for x in inputs))
        return _spread(emit, emit.number(number, BOOL if name in COMPARISONS else dtype).base, inputs)
    if name in COMPARISONS:
        return _compared(emit, name, inputs)
    if name in _ON_SCALARS and _are_plain_scalars(inputs):
        on_floats, on_integers = _ON_SCALARS[name]
        return _on_scalars(emit, on_floats if dtype.is_float else on_integers, inputs, dtype)
    if name in _OWN_OPS:
        return _mapped(emit, _OWN_OPS[name], inputs, dtype)
    if name == "shift_right_arithmetic" and dtype.kind == "uint":
        raise emit.refusal("an arithmetic shift of unsigned integers")
    dialect, function = _NAMED[_ON_BOOLEANS.get(name, name) if dtype == BOOL else name]
    arity = "unary" if len(inputs) == 1 else "binary"
    return _mapped(emit, f"{dialect}.elemwise_{arity}", inputs, dtype, fun=function)


def _compared(emit: Emitter, name: str, inputs: Sequence[Array]) -> Array:
    is_ordering = name not in ("eq", "ne")
    if inputs[0].dtype == BOOL and any(x.is_scalar for x in inputs):
        return _compared_by_logic(emit, name, *inputs)
    if not _are_plain_scalars(inputs):
        prefix = "vu" if is_ordering and inputs[0].dtype == BOOL else "v"
        return _mapped(emit, "hfusion.compare", inputs, BOOL, compare_fn=prefix + name)
    if inputs[0].dtype.is_float:
        return _on_scalars(emit, "arith.cmpf", inputs, BOOL, predicate="une" if name == "ne" else f"o{name}")
    return _on_scalars(emit, "arith.cmpi", inputs, BOOL, predicate=f"s{name}" if is_ordering else name)


def _compared_by_logic(emit: Emitter, name: str, a: Array, b: Array) -> Array:
    """Compare booleans of which one is a scalar, without a comparison op.

    The compiler's comparison would read a true scalar as -1, and a true element as 1.
    """
    if a.base in emit.numbers or not b.is_scalar:
        a, b = b, a
        name = _MIRRORED.get(name, name)

    def against(known: bool) -> Array:
        if_false, if_true = _FOLDS[name]([False, True], known)
        if if_false == if_true:
            return _spread(emit, emit.number(if_true, BOOL).base, [a])
        return a if if_true else applied(emit, "not", a)

    if b.base in emit.numbers:
        return _aligned(emit, [against(bool(emit.numbers[b.base])), b])[0]
    return selected(emit, b, against(True), against(False))


def selected(emit: Emitter, *inputs: Array) -> Array:
    """Choose elements by a mask. The inputs are the mask, the values where it is true, and the others."""
    if inputs[0].base in emit.numbers:
        return _aligned(emit, inputs)[1 if emit.numbers[inputs[0].base] else 2]
    if all(x.is_scalar for x in inputs):
        return _on_scalars(emit, "arith.select", inputs, inputs[1].dtype)
    return _mapped(emit, "hfusion.select", inputs, inputs[1].dtype)


def converted(emit: Emitter, x: Array, dtype: DType) -> Array:
    """Cast `x` as NumPy would, except that a float outside an integer type's range saturates."""
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return applied(emit, "ne", x, 0)
    truncates = x.dtype.is_float and not dtype.is_float
    if x.base in emit.numbers and not truncates:
        with np.errstate(over="ignore"):
            return _spread(emit, emit.number(emit.numbers[x.base], dtype).base, [x])
    if x.is_scalar and x.dtype == BOOL:  # the compiler casts a filled true to -1
        return selected(emit, x, emit.number(1, dtype), emit.number(0, dtype))
    if x.is_scalar and x.dtype.kind == "int" and dtype.is_float:
        return _on_scalars(emit, "arith.sitofp", [x], dtype)
    if truncates:
        return _mapped(emit, "hfusion.cast", [x], dtype, round_mode="trunc", enable_overflow=False)
    wraps = not dtype.is_float and dtype.bits < x.dtype.bits
    return _mapped(emit, "hfusion.cast", [x], dtype, round_mode="truncwithoverflow" if wraps else "rint")


def bitcast(emit: Emitter, x: Array, dtype: DType) -> Array:
    if x.dtype.bits != dtype.bits:
        raise emit.refusal("a bitcast between types of different widths")
    return _mapped(emit, "hfusion.bitcast", [x], dtype)


def integer_power(emit: Emitter, x: Array, exponent: int) -> Array:
    if exponent < 0:
        return applied(emit, "div", 1, integer_power(emit, x, -exponent))
    if exponent < 2:
        return x if exponent else _spread(emit, emit.number(1, x.dtype).base, [x])
    even = integer_power(emit, applied(emit, "mul", x, x), exponent // 2)
    return applied(emit, "mul", x, even) if exponent % 2 else even


def _negated(emit: Emitter, x: Array) -> Array:
    return applied(emit, "neg", x) if x.dtype.is_float else applied(emit, "sub", 0, x)


def _sign(emit: Emitter, x: Array) -> Array:
    """Return 1 or -1 by the sign of `x`. Zeros and NaN stay as they are."""
    x = selected(emit, applied(emit, "gt", x, 0), emit.number(1, x.dtype), x)
    return selected(emit, applied(emit, "lt", x, 0), emit.number(-1, x.dtype), x)


def _logistic(emit: Emitter, x: Array) -> Array:
    return applied(emit, "div", 1, applied(emit, "add", applied(emit, "exp", _negated(emit, x)), 1))


def _power(emit: Emitter, x: Array, exponent: Array) -> Array:
    return applied(emit, "pow" if x.dtype.is_float else "powi", x, converted(emit, exponent, x.dtype))


def rounded(emit: Emitter, x: Array, mode: str) -> Array:
    """Round floats to whole numbers, with a `round_mode` of `hfusion.cast`."""
    return _mapped(emit, "hfusion.cast", [x], x.dtype, round_mode=mode)


# The functions that take several ops, or whose op depends on the element type.
COMPOSED: dict[str, Callable[..., Array]] = {
    "neg": _negated,
    "abs": lambda emit, x: applied(emit, "abs" if x.dtype.is_float else "absi", x),
    "square": lambda emit, x: applied(emit, "mul", x, x),
    "sign": _sign,
    "pow": _power,
    "logistic": _logistic,
    "erfc": lambda emit, x: applied(emit, "sub", 1, applied(emit, "erf", x)),
    "is_finite": lambda emit, x: _mapped(emit, "hfusion.isfinite", [x], BOOL),
    "clamp": lambda emit, low, x, high: applied(emit, "min", applied(emit, "max", x, low), high),
}
