"""The guard against underflow, which makes the fast path exact. Only this package may use it.

A CPU may flush float32 subnormals to zero. So the fast path turns each non-zero value below `TINY` into NaN
before it computes with it. NaN spreads through every float op, and a run that ends with none is exact.

Sums are not guarded. So an operand may still be below `TINY`, but it is then a multiple of the least normal
number. An op may hand such an operand on. Any other result below `TINY` must become NaN.
"""

import jax
import jax.numpy as jnp
import numpy as np

from npujax.ops import floats
from npujax.ops.dtypes import F32, DType

# From here up, every float32 is a multiple of the least normal number, so sums of them cannot underflow.
TINY = 2.0**-103
_TINY_BITS = np.float32(TINY).view(np.int32)
_SHIFT = 5  # shifted right by this, the bits of TINY are less than those of any normal number


def can_underflow(dtype: DType) -> bool:
    """Whether a type reaches below float32's normal numbers, as float32 and bfloat16 do."""
    return dtype.is_float and dtype.bias == F32.bias


def is_tiny(raw: jax.Array, dtype: DType) -> jax.Array:
    """Return where a float is below `TINY`, and not zero."""
    tiny_bits = int(np.array(TINY, dtype.numpy).view(dtype.unsigned.numpy))
    # Zero wraps around to the largest integer, so one comparison leaves it out.
    return floats.magnitude_bits(raw, dtype) - 1 < tiny_bits - 1


def guarded(raw: jax.Array, dtype: DType, payload: int = 0) -> jax.Array:
    """Return the values with a NaN, which has this payload, in place of each tiny one."""
    if not can_underflow(dtype):
        return raw
    return floats.nan_where(is_tiny(raw, dtype), raw, dtype, payload)


# Each test below is one comparison. LLVM joins several by packing their masks, which takes twice the time.


def product_underflows(a: jax.Array, b: jax.Array, product: jax.Array) -> jax.Array:
    """Return where the float32 product of two guarded, non-zero factors is below `TINY`.

    The factor of a square need not be guarded: if it is subnormal, the square is zero, which is found too.
    """
    smaller = jnp.minimum(floats.signed_magnitude(a), floats.signed_magnitude(b))
    limit = jnp.minimum(smaller, _TINY_BITS >> _SHIFT)  # zero if a factor is, and else TINY's shifted bits
    return floats.signed_magnitude(product) >> _SHIFT < limit


def quotient_underflows(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return where `a / b` may be below `TINY` and not zero, for guarded float32 operands."""
    limit = floats.to_bits(jnp.abs(b) * (2 * TINY))
    return floats.magnitude_bits(a, F32) - 1 < limit  # zero wraps around
