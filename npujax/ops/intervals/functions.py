"""The rows of the op tables, on intervals."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from npujax.ops import accuracy, floats
from npujax.ops.accuracy import CORRECTLY_ROUNDED, UNROUNDED
from npujax.ops.chip import Chip
from npujax.ops.dtypes import F64, DType
from npujax.ops.intervals import special, values
from npujax.ops.intervals.choices import Choice
from npujax.ops.intervals.values import Interval, hull
from npujax.ops.op import Function, Op

# XLA cuts a fusion of thousands of instructions into functions that recompute their operands, which takes
# exponential time. One op on intervals is some fifty instructions.
_MOST_FUSED = 24

# These turn round, or their domain ends, where the first operand is zero.
_SPECIAL_AT_ZERO = frozenset(
    {"abs", "square", "cosh", "copysign", "logb", "pow", "sqrt", "rsqrt", "log", "log2", "log10"}
)
_CURVATURES = {"sin": 1.0, "cos": 1.0, "sinpi": math.pi**2, "cospi": math.pi**2}
_ERF_ERROR = 2.0**-21  # the usual approximation, as in torch's GELU, is accurate only in absolute terms
_BY_SERIES = frozenset({"exp", "log"})  # other series may count on a float32's few bits, which ends exceed
_POLE_OPERANDS = {"div": 1, "floordivf": 1, "reciprocal": 0, "rcbrt": 0}


def apply(op: Op, dtype: DType, chip: Chip, choice: Choice, operands: Sequence[jax.Array]) -> jax.Array:
    """Apply an op to encoded intervals of type `dtype`."""
    intervals = [Interval.of(x) for x in jnp.broadcast_arrays(*operands)]
    assert op.real is not None, f"{op.name} takes no floats"
    if op.result and len(intervals) == 2:
        return op.real(*choice.compared(op.name, *intervals))
    if op.result:
        return op.real(choice.end(intervals[0]))
    result = _float_result(op, dtype, chip, *intervals)
    if op.name in CORRECTLY_ROUNDED:
        result = choice.after_rounding(result, dtype)
    elif op.name not in UNROUNDED:
        result = choice.after_function(result)
    choice.ops_traced += 1
    return _materialised(result.encoded) if choice.ops_traced > _MOST_FUSED else result.encoded


def _materialised(x: jax.Array) -> jax.Array:
    """Pass `x` through a branch that is always taken. XLA fuses nothing across a branch."""
    return lax.cond(lax.optimization_barrier(True), lambda x: x, jnp.zeros_like, x)


def library_function(function: Function, dtype: DType, choice: Choice, encoded: jax.Array) -> jax.Array:
    """Apply a function that is monotonic on each side of zero."""
    x = Interval.of(encoded)
    exact = hull(function(x.low), function(x.high), function(jnp.clip(0.0, x.low, x.high)))
    return choice.after_function(values.after_library_function(exact, dtype)).encoded


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)  # so that each recipe is traced once
def _float_result(op: Op, dtype: DType, chip: Chip, *operands: Interval) -> Interval:
    if op.name == "fma":
        a, b, c = operands
        return _rounded("add", _sum(values.after_arithmetic(_product(a, b), dtype), c), dtype, chip)
    if op.name == "nextafter":
        return _next_after(op, dtype, *operands)
    if op.name in _RULES:
        exact = _RULES[op.name](*operands)
    elif op.name in special.RULES:
        exact = special.RULES[op.name](op.on_float64(F64), *operands)
    else:
        exact = _by_corners(op, operands)
    if op.name in UNROUNDED:
        return exact
    return _rounded(op.name, exact, dtype, chip)


def _rounded(name: str, exact: Interval, dtype: DType, chip: Chip) -> Interval:
    if name in CORRECTLY_ROUNDED:
        result = values.after_arithmetic(exact, dtype)
    else:
        result = values.after_library_function(exact, dtype)
    if name == "erf":
        result = Interval(result.low - _ERF_ERROR, result.high + _ERF_ERROR)
    if name in accuracy.ROUGH:
        low, high = values.grown(result, accuracy.ROUGH_RELATIVE_ERROR)
        result = Interval(low - accuracy.ROUGH_ABSOLUTE_ERROR, high + accuracy.ROUGH_ABSOLUTE_ERROR)
    if dtype not in chip.saturating_arithmetic:
        return result
    largest = floats.largest_finite(dtype)
    return Interval(*(jnp.where(end != end, 0.0, jnp.clip(end, -largest, largest)) for end in result))


def _sum(a: Interval, b: Interval) -> Interval:
    return Interval(a.low + b.low, a.high + b.high)


def _difference(a: Interval, b: Interval) -> Interval:
    return Interval(a.low - b.high, a.high - b.low)


def _product(a: Interval, b: Interval) -> Interval:
    return hull(a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high)


_RULES: dict[str, Callable[..., Interval]] = {"add": _sum, "sub": _difference, "mul": _product}


def _by_corners(op: Op, operands: Sequence[Interval]) -> Interval:
    """Return the exact range of a function, from its values at the ends and what lies between them."""
    function = op.short if op.name in _BY_SERIES else op.exact or op.real
    assert function is not None
    if op.chooses:  # it never falls as an operand grows
        return Interval(function(*(x.low for x in operands)), function(*(x.high for x in operands)))
    first = operands[0]
    probes = [[x.low, x.high] for x in operands]
    if op.name in _SPECIAL_AT_ZERO:
        probes[0].append(jnp.where((first.low < 0) & (first.high > 0), 0.0, first.low))
    corners = [function(*corner) for corner in itertools.product(*probes)]
    result = hull(*corners)
    if op.name in _CURVATURES:
        bulge = 0.5 * _CURVATURES[op.name] * first.radius**2
        return Interval(jnp.maximum(result.low - bulge, -1.0), jnp.minimum(result.high + bulge, 1.0))
    if op.name in _POLE_OPERANDS:
        divisor = operands[_POLE_OPERANDS[op.name]]
        return result.unbounded_where((divisor.low < 0) & (divisor.high > 0))
    if op.name in ("tan", "tanpi"):
        return result.unbounded_where(corners[0] > corners[1])
    if op.name in ("rem", "mod"):
        return _across_a_wrap(result, *operands)
    return result


def _across_a_wrap(corners: Interval, dividend: Interval, divisor: Interval) -> Interval:
    """Widen a remainder's range where it wraps: it then comes nearer to zero and to the divisor."""
    quotients = hull(*(a / b for a in dividend for b in divisor))
    wraps = jnp.floor(quotients.low) != jnp.floor(quotients.high)
    size = jnp.maximum(jnp.abs(divisor.low), jnp.abs(divisor.high))
    low = jnp.where(corners.low < 0, -size, 0.0)
    high = jnp.where(corners.high > 0, size, 0.0)
    return Interval(jnp.where(wraps, low, corners.low), jnp.where(wraps, high, corners.high))


def _next_after(op: Op, dtype: DType, x: Interval, direction: Interval) -> Interval:
    def stepped(value: jax.Array, towards: jax.Array) -> jax.Array:
        assert op.bitwise is not None
        bits = [floats.to_bits(floats.narrow(each, dtype)) for each in (value, towards)]
        return floats.widen(floats.from_bits(op.bitwise(dtype, *bits), dtype), dtype)

    return Interval(stepped(x.low, direction.low), stepped(x.high, direction.high))
