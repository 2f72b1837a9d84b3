"""Turns the held results of a run on intervals into the ends of its outputs."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from npujax.golden.bounds.bound import Ends
from npujax.ops import floats
from npujax.ops.dtypes import DType
from npujax.ops.intervals.choices import Choice
from npujax.ops.intervals.values import Interval


def ends_of(results: Sequence[jax.Array], dtypes: Sequence[DType], choice: Choice) -> Ends:
    """However precisely a device computes, it rounds what it stores to the output's type."""
    lows, highs = [], []
    for held, dtype in zip(results, dtypes, strict=True):
        if dtype.is_float:
            low, high = (_stored(end, dtype) for end in Interval.of(held))
        else:
            low = high = held
        lows.append(low)
        highs.append(high)
    return Ends(lows, highs, jnp.int32(choice.runs_needed), jnp.bool_(choice.selects))


def _stored(x: jax.Array, dtype: DType) -> jax.Array:
    return lax.bitcast_convert_type(floats.narrow(x, dtype), dtype.numpy)
