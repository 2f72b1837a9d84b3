"""Bessel functions of whole orders, on float64.

Orders 0 and 1 come from Miller's recurrence and Neumann's series or, for a large argument, from Hankel's
expansion. Higher orders follow by recurrence, each in the direction in which it is stable.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops.op import Function, Op, in_float64
from npujax.ops.sizes import MAX_BESSEL_ORDER

_LARGE = 25.0  # from here on, Hankel's expansion is as accurate as float64
_HANKEL_TERMS = 20
_MILLER_START = 64  # an order whose function is negligible below `_LARGE`

Pair = tuple[jax.Array, jax.Array]


def _miller_weights() -> np.ndarray:
    """Return for each order the order itself, and its weight in the series of 1, of Y0 and of Y1."""
    rows = []
    for order in range(_MILLER_START, 0, -1):
        k, is_odd = divmod(order, 2)
        if is_odd:
            rows.append((order, 0, 0, (-1) ** k * order / (k * (k + 1)) if k else 1))
        else:
            rows.append((order, 2, 2 * (-1) ** k / k, 0))
    return np.array(rows, np.float64)


def _by_miller(x: jax.Array) -> tuple[Pair, Pair]:
    """Return (J0, J1) and (Y0, Y1). It works on the ratios of neighbouring orders, which cannot overflow."""

    def step(state: tuple[jax.Array, ...], row: jax.Array) -> tuple[tuple[jax.Array, ...], None]:
        ratio, *sums = state
        ratio = x / (2 * row[0] - x * ratio)
        return (ratio, *(ratio * (weight + total) for weight, total in zip(row[1:], sums, strict=True))), None

    zeros: tuple[jax.Array, ...] = tuple(jnp.zeros((4, *x.shape), x.dtype))
    (ratio, for_one, for_y0, for_y1), _ = lax.scan(step, zeros, jnp.asarray(_miller_weights()))
    j0 = 1 / (1 + for_one)
    logarithm = jnp.log(x / 2) + np.euler_gamma
    y0 = 2 / math.pi * j0 * (logarithm - for_y0)
    y1 = 2 / math.pi * j0 * (logarithm * ratio - for_y1 - 1 / x)
    return (j0, j0 * ratio), (y0, jnp.where(x == 0, -jnp.inf, y1))


def _hankel_series(order: int, x: jax.Array) -> Pair:
    """Return the two slowly varying factors, which are called P and Q."""
    terms = np.cumprod([1, *((4 * order**2 - (2 * k - 1) ** 2) / (8 * k) for k in range(1, _HANKEL_TERMS))])
    variable = -1 / (x * x)
    return jnp.polyval(terms[-2::-2], variable), jnp.polyval(terms[::-2], variable) / x


def _by_hankel(x: jax.Array) -> tuple[Pair, Pair]:
    # Subtracting an eighth of a turn from a large angle would round it.
    cosine = jnp.sin(x) + jnp.cos(x)
    sine = jnp.sin(x) - jnp.cos(x)
    scale = 1 / jnp.sqrt(math.pi * x)
    p0, q0 = _hankel_series(0, x)
    p1, q1 = _hankel_series(1, x)
    first = (scale * (p0 * cosine - q0 * sine), scale * (p1 * sine + q1 * cosine))
    second = (scale * (p0 * sine + q0 * cosine), scale * (q1 * sine - p1 * cosine))
    return first, second


def _low_orders(x: jax.Array) -> tuple[Pair, Pair]:
    """Return (J0, J1) and (Y0, Y1) of the magnitude of `x`."""
    size = jnp.abs(x)

    def chosen(near: jax.Array, far: jax.Array) -> jax.Array:
        return jnp.where(size < _LARGE, near, jnp.where(size == jnp.inf, 0.0, far))

    return jax.tree.map(chosen, _by_miller(size), _by_hankel(size))


def _upwards(order: jax.Array, x: jax.Array, low: Pair) -> jax.Array:
    """Return the function of an order, given those of orders 0 and 1. An overflow stays infinite."""

    def step(k: jax.Array, pair: Pair) -> Pair:
        this, above = pair
        further = jnp.where(jnp.isinf(above), above, 2 * k / x * above - this)
        return jnp.where(k <= order, above, this), further

    return lax.fori_loop(1, order.max(initial=0) + 1, step, low)[0]


def _downwards(order: jax.Array, x: jax.Array, low: Pair) -> jax.Array:
    """Return J of an order that is at least `x`, as J0 or J1 times the ratios of neighbouring orders."""
    start = order + 20 + (10 * jnp.cbrt(order.astype(x.dtype))).astype(order.dtype)
    highest = start.max(initial=0)

    def step(done: jax.Array, state: Pair) -> Pair:
        ratio, product = state
        k = highest - done
        ratio = jnp.where(k <= start, x / (2 * k - x * ratio), 0.0)
        return ratio, jnp.where(k <= order, product * ratio, product)

    ratio, over_j1 = lax.fori_loop(0, highest - 1, step, (jnp.zeros_like(x), jnp.ones_like(x)))
    j0, j1 = low
    # Near a zero of J1, its relative error would pass to the result.
    return over_j1 * jnp.where(jnp.abs(j0) > jnp.abs(j1), j0 * x / (2 - x * ratio), j1)


def _whole(order: jax.Array, highest: int) -> tuple[jax.Array, jax.Array]:
    """Return where an order is in range, and the order as an integer, which is 0 elsewhere."""
    is_valid = (order >= 0) & (order <= highest)
    return is_valid, jnp.where(is_valid, order, 0).astype(jnp.int32)


def _jn(order: jax.Array, x: jax.Array, highest: int = MAX_BESSEL_ORDER) -> jax.Array:
    is_valid, n = _whole(order, highest)
    size = jnp.abs(x)
    low, _ = _low_orders(x)
    result = jnp.where((size > n) | (n < 2), _upwards(n, size, low), _downwards(n, size, low))
    result = jnp.where(size == jnp.inf, 0.0, result)
    return jnp.where(is_valid, jnp.where((n % 2 == 1) & jnp.signbit(x), -result, result), jnp.nan)


def _yn(order: jax.Array, x: jax.Array, highest: int = MAX_BESSEL_ORDER) -> jax.Array:
    is_valid, n = _whole(order, highest)
    result = jnp.where(x == jnp.inf, 0.0, _upwards(n, jnp.abs(x), _low_orders(x)[1]))
    return jnp.where(is_valid & (x >= 0), result, jnp.nan)


def _j0(x: jax.Array) -> jax.Array:
    return _low_orders(x)[0][0]


def _j1(x: jax.Array) -> jax.Array:
    of_magnitude = _low_orders(x)[0][1]
    return jnp.where(jnp.signbit(x), -of_magnitude, of_magnitude)


def _y0(x: jax.Array) -> jax.Array:
    return jnp.where(x < 0, jnp.nan, _low_orders(x)[1][0])


def _y1(x: jax.Array) -> jax.Array:
    return jnp.where(x < 0, jnp.nan, _low_orders(x)[1][1])


def _slope(function: Callable[..., jax.Array]) -> Function:
    """Return the derivative of `_jn` or `_yn`, which is half the difference of the neighbouring orders."""

    def slope(order: jax.Array, x: jax.Array) -> jax.Array:
        below = function(jnp.abs(order - 1), x)
        above = function(order + 1, x, MAX_BESSEL_ORDER + 1)
        return (jnp.where(order == 0, -below, below) - above) / 2

    return slope


def _with_slope(function: Function, slope: Function) -> Function:
    """Return the function with this derivative in its last operand. JAX need not differentiate its loops."""
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda operands, tangents: (wrapped(*operands), slope(*operands) * tangents[-1]))
    return in_float64(wrapped)


def _modified(scaled: Function, x: jax.Array) -> jax.Array:
    """Return I0 or I1, given that function over exp(abs(x))."""
    size = jnp.abs(x)
    return jnp.where(size == jnp.inf, scaled(jnp.sign(x)) * size, scaled(x) * jnp.exp(size))


def _i0(x: jax.Array) -> jax.Array:
    return _modified(lax.bessel_i0e, x)


def _i1(x: jax.Array) -> jax.Array:
    return jnp.copysign(_modified(lax.bessel_i1e, x), x)


def _over(numerator: jax.Array, x: jax.Array) -> jax.Array:
    """Return J1 or I1 over `x`, which tends to a half at zero."""
    return jnp.where(x == 0, 0.5, numerator / x)


OPS = (
    Op("j0", "Bessel function of the first kind, of order 0.", real=_with_slope(_j0, lambda x: -_j1(x))),
    Op(
        "j1",
        "Bessel function of the first kind, of order 1.",
        real=_with_slope(_j1, lambda x: _j0(x) - _over(_j1(x), x)),
    ),
    Op("y0", "Bessel function of the second kind, of order 0.", real=_with_slope(_y0, lambda x: -_y1(x))),
    Op(
        "y1",
        "Bessel function of the second kind, of order 1.",
        real=_with_slope(_y1, lambda x: _y0(x) - _y1(x) / x),
    ),
    Op(
        "jn",
        "Bessel function of the first kind, of order a; NaN if that is negative.",
        real=_with_slope(lambda order, x: _jn(order, x), _slope(_jn)),
    ),
    Op(
        "yn",
        "Bessel function of the second kind, of order a; NaN if that is negative.",
        real=_with_slope(lambda order, x: _yn(order, x), _slope(_yn)),
    ),
    Op("cyl_bessel_i0", "Modified Bessel function of order 0.", real=_with_slope(_i0, _i1)),
    Op(
        "cyl_bessel_i1",
        "Modified Bessel function of order 1.",
        real=_with_slope(_i1, lambda x: _i0(x) - _over(_i1(x), x)),
    ),
)
