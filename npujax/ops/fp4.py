"""The four-bit float E2M1. It has a sign and eight magnitudes, and neither an infinity nor a NaN."""

import jax
import jax.numpy as jnp
import numpy as np

from npujax.ops import floats
from npujax.ops.modes import Rounding

_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
VALUES = np.array([sign * float(size) for sign in (1, -1) for size in _MAGNITUDES])  # by code


def encode(x: jax.Array, rounding: Rounding) -> jax.Array:
    """Return the codes of float64 numbers. What is too large saturates, and NaN gives zero."""
    is_number = x == x
    negative = jnp.signbit(x) & is_number
    size = jnp.where(is_number, jnp.minimum(jnp.abs(x), _MAGNITUDES[-1]), 0)
    binade = (size >= 2).astype(np.int32) + (size >= 4).astype(np.int32)
    steps = floats.round_magnitude(size * floats.power_of_two(1 - binade), negative, rounding)
    magnitude_code = (steps.astype(np.int32) + 2 * binade).astype(np.uint8)
    return jnp.where(negative, magnitude_code + len(_MAGNITUDES), magnitude_code)
