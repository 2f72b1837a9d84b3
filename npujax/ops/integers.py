"""Ops on integers alone. A zero divisor gives some number here; the caller reports the fault."""

import jax
import jax.numpy as jnp
from jax import lax

from npujax.ops.op import Op


def _by_signs(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return masks of all ones: where only `a` is negative, and where `b` is negative and `a` positive.

    With `/` truncating, `a // b` is `~(~a / b)` under the first mask, `(a - 1) / b - 1` under the second, and
    `a / b` elsewhere. So one division is enough, and its result is read once, as XLA needs in order to fuse
    it. For a constant divisor one mask folds away.
    """
    if not jnp.issubdtype(a.dtype, jnp.signedinteger):
        return jnp.zeros_like(a), jnp.zeros_like(a)
    # More comparisons would become branches. With none, LLVM would not divide a widened int32 in 32 bits.
    is_negative = -(a < 0).astype(a.dtype)
    sign_place = 8 * a.dtype.itemsize - 1
    return is_negative & ~(b >> sign_place), (-a & ~a & b) >> sign_place


def _floor_divide(a: jax.Array, b: jax.Array) -> jax.Array:
    inverts, steps = _by_signs(a, b)
    return (lax.div((a ^ inverts) + steps, b) ^ inverts) + steps


def floor_remainder(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return the remainder that has the divisor's sign."""
    inverts, steps = _by_signs(a, b)
    return (lax.rem((a ^ inverts) + steps, b) ^ inverts) - steps + (b & (inverts | steps))


def _ceiling_divide(a: jax.Array, b: jax.Array) -> jax.Array:
    rounded_down = (lax.rem(a, b) != 0) & ((a < 0) == (b < 0))
    return lax.div(a, b) + rounded_down.astype(a.dtype)


def _shift_right(a: jax.Array, count: jax.Array) -> jax.Array:
    signed = jnp.issubdtype(a.dtype, jnp.signedinteger)
    return lax.shift_right_arithmetic(a, count) if signed else lax.shift_right_logical(a, count)


def _power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    def square_and_multiply(_: int, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        result, factor, bits = state
        return jnp.where(bits & 1, result * factor, result), factor * factor, bits >> 1

    steps = 8 * base.dtype.itemsize
    result = lax.fori_loop(0, steps, square_and_multiply, (jnp.ones_like(base), base, exponent))[0]
    # One over a power truncates to zero, unless the base is 1 or -1.
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), jnp.zeros_like(base), result)


def _multiply_high(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return the product's upper half, by long multiplication: no type is twice as wide as the widest."""
    half = 4 * a.dtype.itemsize
    mask = (1 << half) - 1
    a_high = a >> half
    a_low = a & mask
    b_high = b >> half
    b_low = b & mask
    carry = lax.shift_right_logical(a_low * b_low, jnp.full_like(a, half))
    middle = a_high * b_low + carry
    other_middle = a_low * b_high + (middle & mask)
    return a_high * b_high + (middle >> half) + (other_middle >> half)


OPS = (
    Op("and", "Bitwise and.", integer=jnp.bitwise_and),
    Op("or", "Bitwise or.", integer=jnp.bitwise_or),
    Op("xor", "Bitwise exclusive or.", integer=jnp.bitwise_xor),
    Op("not", "Bitwise not.", integer=jnp.bitwise_not),
    Op("shl", "Shift left; a count outside the width shifts every bit out.", integer=lax.shift_left),
    Op("shr", "Shift right, arithmetic for signed types; counts as for shl.", integer=_shift_right),
    Op("floordiv", "Quotient, rounded down.", integer=_floor_divide, divides=True),
    Op("mul_hi", "Upper half of the full product.", integer=_multiply_high),
    Op("popcount", "Number of bits set.", integer=lax.population_count),
    Op("ceildiv", "Quotient, rounded up.", integer=_ceiling_divide, divides=True),
    Op("powi", "Power, wrapping; a negative exponent truncates the reciprocal.", integer=_power),
)
