"""Cells of memory that is seen as several types, on the interval path.

Such a cell must hold bits, since any type may read them. But kernels mostly just reuse the space, and read a
float back as the type that they wrote. So the cell also holds that type, and the float's whole interval.

Each part of the complex number is a whole number of 53 bits: one end as a float32, the type, and 16 of the
cell's own bits. A cell of zeros holds the bits 0, and no float.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops import floats
from npujax.ops.dtypes import DTYPES, F32, DType
from npujax.ops.intervals.values import Interval
from npujax.ops.modes import Rounding

_HALF = 16  # bits of the cell in each part
_TYPE_BITS = 5
_END_SHIFT = _HALF + _TYPE_BITS


def of_bits(bits: jax.Array) -> jax.Array:
    """Return cells that hold these unsigned integers of at most 32 bits, and no float."""
    words = bits.astype(np.uint64)
    return lax.complex((words % (1 << _HALF)).astype(np.float64), (words >> _HALF).astype(np.float64))


def with_interval(cells: jax.Array, x: Interval, dtype: DType, *, is_sample: bool) -> jax.Array:
    """Return cells from `of_bits` that hold a float of `dtype` too. `x` broadcasts against them."""

    def part(end: jax.Array, outwards: Rounding) -> jax.Array:
        single = floats.narrow(end, F32, Rounding.RINT if is_sample else outwards)  # a sample stays a point
        word = floats.to_bits(single).astype(np.uint64) << _END_SHIFT | np.uint64(_number_of(dtype) << _HALF)
        return word.astype(np.float64)

    return cells + lax.complex(part(x.low, Rounding.FLOOR), part(x.high, Rounding.CEIL))


def bits_in(cells: jax.Array, cell: DType) -> jax.Array:
    low, high = (word % (1 << _HALF) for word in _words(cells))
    return (low | high << _HALF).astype(cell.numpy)


def holds(cells: jax.Array, dtype: DType) -> jax.Array:
    """Return which cells were last written as a float of `dtype`."""
    return (_words(cells)[0] >> _HALF) % (1 << _TYPE_BITS) == _number_of(dtype)


def interval_in(cells: jax.Array) -> Interval:
    ends = (floats.from_bits((word >> _END_SHIFT).astype(np.uint32), F32) for word in _words(cells))
    return Interval(*(floats.widen(end, F32) for end in ends))


def _words(cells: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.real(cells).astype(np.uint64), jnp.imag(cells).astype(np.uint64)


def _number_of(dtype: DType) -> int:
    return DTYPES.index(dtype) + 1
