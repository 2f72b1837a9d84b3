"""Correctly rounded arithmetic, extrema, signs and whole numbers."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from npujax.ops import floats, guard, subnormals
from npujax.ops.dtypes import DType
from npujax.ops.modes import Rounding
from npujax.ops.op import Function, Op


def _nan_if(condition: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(condition, jnp.nan, x)


def _fast_multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    # The select also keeps the product from being fused into a following add.
    product = a * b
    return _nan_if(guard.product_underflows(a, b, product), product)


def _through_float64_off_cpu(function: Function, *operands: jax.Array) -> jax.Array:
    """Apply a function, on a GPU in float64: its float32 division and square root are approximations."""

    def wide(*operands: jax.Array) -> jax.Array:
        result = function(*(x.astype(jnp.float64) for x in operands))
        return _nan_if(result != result, result).astype(jnp.float32)  # or LLVM may narrow the op again

    return lax.platform_dependent(*operands, cpu=function, default=wide)


def _divide(a: jax.Array, b: jax.Array) -> jax.Array:
    quotient = _through_float64_off_cpu(jnp.divide, a, _nan_if(a != a, b))
    return _nan_if(a != a, quotient)  # `_exact_divide` says why there are two selects


def _fast_divide(a: jax.Array, b: jax.Array) -> jax.Array:
    # Underflow is judged from the operands, because XLA will not fuse a division whose result is read twice.
    underflows = guard.quotient_underflows(a, b)
    # Both selects matter: XLA multiplies by the reciprocal of a broadcast divisor, and regroups a / b / c.
    return _nan_if(underflows, _through_float64_off_cpu(jnp.divide, a, _nan_if(underflows, b)))


def _exact_divide(a: jax.Array, b: jax.Array) -> jax.Array:
    # XLA would multiply by the reciprocal of a broadcast divisor, and store a quotient that has two readers.
    return _nan_if(a != a, a / _nan_if(a != a, b))


def _sqrt(x: jax.Array) -> jax.Array:
    return _nan_if(x < 0, _through_float64_off_cpu(jnp.sqrt, x))  # the select hides it from 1 / sqrt(x)


def _maximum(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where((a > b) | (a != a) | ((a == b) & jnp.signbit(b)), a, b)


def _minimum(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where((a < b) | (a != a) | ((a == b) & jnp.signbit(a)), a, b)


def _ignoring_nan(choose: Function, a: jax.Array, b: jax.Array) -> jax.Array:
    return choose(jnp.where(a != a, b, a), jnp.where(b != b, a, b))


def _relu(x: jax.Array) -> jax.Array:
    return jnp.where(x <= 0, jnp.zeros_like(x), x)


def _integer_magnitude(x: jax.Array) -> jax.Array:
    """Return `abs(x)` by bit ops. A GPU assumes that `abs` is never negative, but the least integer's is."""
    if not jnp.issubdtype(x.dtype, jnp.signedinteger):
        return x
    sign = x >> lax.optimization_barrier(jnp.asarray(8 * x.dtype.itemsize - 1, x.dtype))
    return (x ^ sign) - sign


def _copy_sign(dtype: DType, magnitude: jax.Array, sign: jax.Array) -> jax.Array:
    return magnitude & ~floats.sign_bit(dtype) | sign & floats.sign_bit(dtype)


def _whole_number(name: str, rounding: Rounding, doc: str) -> Op:
    function = partial(floats.round_to_integer, rounding=rounding)

    def unflushed(x: jax.Array) -> jax.Array:
        return function(floats.without_subnormals(x, rounding))

    return Op(name, doc, real=function, single=function, unflushed=unflushed)


def _sum(name: str, function: Function, doc: str) -> Op:
    unflushed = partial(subnormals.sum_of, function)
    return Op(name, doc, real=function, single=function, unflushed=unflushed, integer=function)


OPS = (
    _sum("add", jnp.add, "Sum; integers wrap."),
    _sum("sub", jnp.subtract, "Difference; integers wrap."),
    Op(
        "mul",
        "Product; integers wrap.",
        real=jnp.multiply,
        single=jnp.multiply,
        fast=_fast_multiply,
        integer=jnp.multiply,
    ),
    Op(
        "div",
        "Quotient; integers truncate.",
        real=jnp.divide,
        exact=_exact_divide,
        single=_divide,
        fast=_fast_divide,
        integer=lax.div,
        divides=True,
    ),
    Op(
        "reciprocal",
        "One over the operand.",
        real=jnp.reciprocal,
        single=lambda x: _divide(jnp.ones_like(x), x),
        fast=lambda x: _fast_divide(jnp.ones_like(x), x),
        integer=lambda x: lax.div(jnp.ones_like(x), x),
        divides=True,
    ),
    Op("rem", "Remainder with the dividend's sign.", real=lax.rem, integer=lax.rem, divides=True),
    Op(
        "square",
        "The operand times itself.",
        real=jnp.square,
        single=jnp.square,
        fast=lambda x: _fast_multiply(x, x),
        integer=jnp.square,
    ),
    Op("sqrt", "Square root.", real=jnp.sqrt, single=_sqrt),
    Op(
        "fma",
        "a * b + c, rounded once.",
        real=lambda a, b, c: a * b + c,
        exact=lambda a, b, c: floats.add_rounding_to_odd(a * b, c),  # the product is exact in float64
    ),
    Op(
        "neg",
        "Negation.",
        real=jnp.negative,
        bitwise=lambda dtype, bits: bits ^ floats.sign_bit(dtype),
        integer=jnp.negative,
        keeps_magnitude=True,
    ),
    Op(
        "abs",
        "Magnitude; the most negative integer stays as it is.",
        real=jnp.abs,
        bitwise=lambda dtype, bits: bits & ~floats.sign_bit(dtype),
        integer=_integer_magnitude,
        keeps_magnitude=True,
    ),
    Op(
        "copysign",
        "a's magnitude with b's sign.",
        real=jnp.copysign,
        bitwise=_copy_sign,
        absorbs_nan=True,
        keeps_magnitude=True,
    ),
    Op(
        "maximum",
        "The larger; NaN wins; +0 > -0.",
        real=jnp.maximum,
        integer=jnp.maximum,
        exact=_maximum,
        single=_maximum,
        unflushed=partial(subnormals.extremum, jnp.maximum),
        chooses=True,
    ),
    Op(
        "minimum",
        "The smaller; NaN wins; -0 < +0.",
        real=jnp.minimum,
        integer=jnp.minimum,
        exact=_minimum,
        single=_minimum,
        unflushed=partial(subnormals.extremum, jnp.minimum),
        chooses=True,
    ),
    Op(
        "maxnum",
        "The larger; a number wins over NaN.",
        real=partial(_ignoring_nan, jnp.maximum),
        exact=partial(_ignoring_nan, _maximum),
        single=partial(_ignoring_nan, _maximum),
        unflushed=partial(_ignoring_nan, partial(subnormals.extremum, jnp.maximum)),
        fast=_maximum,
        integer=jnp.maximum,
        chooses=True,
    ),
    Op(
        "minnum",
        "The smaller; a number wins over NaN.",
        real=partial(_ignoring_nan, jnp.minimum),
        exact=partial(_ignoring_nan, _minimum),
        single=partial(_ignoring_nan, _minimum),
        unflushed=partial(_ignoring_nan, partial(subnormals.extremum, jnp.minimum)),
        fast=_minimum,
        integer=jnp.minimum,
        chooses=True,
    ),
    Op(
        "relu",
        "The larger of the operand and +0; NaN stays.",
        real=_relu,
        single=_relu,
        unflushed=lambda x: subnormals.extremum(jnp.maximum, x, jnp.zeros_like(x)),
        integer=_relu,
        chooses=True,
    ),
    _whole_number("rint", Rounding.RINT, "Nearest whole number, ties to even."),
    _whole_number("round", Rounding.ROUND, "Nearest whole number, ties away from zero."),
    _whole_number("floor", Rounding.FLOOR, "Whole number below."),
    _whole_number("ceil", Rounding.CEIL, "Whole number above."),
    _whole_number("trunc", Rounding.TRUNC, "Whole number towards zero."),
    _whole_number("round_odd", Rounding.ODD, "The operand if it is whole, else its odd neighbour."),
)
