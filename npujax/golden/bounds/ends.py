"""Turns the encoded results of a run on intervals into the ends of its outputs."""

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
    """Return the ends in each output's type, to which even the most precise device rounds what it stores."""
    lows = []
    highs = []
    for encoded, dtype in zip(results, dtypes, strict=True):
        if dtype.is_float:
            low, high = (_stored(end, dtype) for end in Interval.of(encoded))
        else:
            low = high = encoded
        lows.append(low)
        highs.append(high)
    return Ends(lows, highs, jnp.int32(choice.runs_needed), jnp.bool_(choice.selects))


def _stored(x: jax.Array, dtype: DType) -> jax.Array:
    return lax.bitcast_convert_type(floats.narrow(x, dtype), dtype.numpy)
