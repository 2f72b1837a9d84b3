"""The guard against underflow, which makes the fast path exact. Only this package may use it.

A CPU may flush float32 subnormals to zero. So the fast path turns each non-zero value below `TINY` into NaN
before it computes with it. NaN spreads through every float op, and a run that ends with none is exact.
"""

import jax
import numpy as np

from npujax.ops import floats
from npujax.ops.dtypes import F32, DType

# From here up, every float32 is a multiple of the least normal number, so sums of them cannot underflow.
TINY = 2.0**-103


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
