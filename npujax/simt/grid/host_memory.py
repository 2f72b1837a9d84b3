"""Lets a traced run read and write a tensor that stays on the host, because it is too large for the grid."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

from npujax.ops.dtypes import BOOL
from npujax.simt.common.memory import Access
from npujax.simt.grid.lane import Lane
from npujax.simt.recording import read_tensor, write_tensor

_NUMBER = jax.ShapeDtypeStruct((), np.int32)


def as_words(numbers: jax.Array) -> jax.Array:
    """Return the numbers as 32-bit words, since a callback's thread would narrow those of 64 bits."""
    return lax.bitcast_convert_type(numbers, np.int32).ravel()


def read(lane: Lane, access: Access, addresses: jax.Array) -> jax.Array:
    """Return the elements at the flat addresses of all lanes. One outside the tensor gives any value."""
    dtype = access.dtype
    shape = jax.ShapeDtypeStruct((addresses.size, dtype.itemsize), np.uint8)
    callback = functools.partial(read_tensor, access.buffer, dtype.itemsize)
    number, raw = io_callback(callback, (_NUMBER, shape), lane.status.recording, as_words(addresses))
    lane.update(recording=number)
    elements = raw != 0 if dtype == BOOL else lax.bitcast_convert_type(raw, dtype.numpy)
    return access.numerics.encode(elements.ravel(), dtype)


def write(lane: Lane, access: Access, addresses: jax.Array, values: jax.Array) -> None:
    """Store the values of all lanes, leaving out those at negative addresses."""
    dtype = access.dtype
    elements = access.numerics.decode(values, dtype).astype(np.uint8 if dtype == BOOL else dtype.numpy)
    raw = jnp.ravel(lax.bitcast_convert_type(elements, np.uint8))
    callback = functools.partial(write_tensor, access.buffer, dtype.itemsize)
    lane.update(recording=io_callback(callback, _NUMBER, lane.status.recording, as_words(addresses), raw))
