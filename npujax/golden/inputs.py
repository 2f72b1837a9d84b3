"""Makes the inputs that the user does not bring."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npujax.ops.dtypes import BOOL
from npujax.ops.prefill import unwritten
from npujax.runtime.parameters import Parameter

Array = np.ndarray[Any, Any]

FLOAT_RANGE = (-5.0, 5.0)  # as in the vendor's precision standard
INTEGER_RANGE = (1, 100)  # without zero, so that divisions are defined


def make_input(parameter: Parameter, shape: Sequence[int], seed: int, number: int) -> Array:
    """Argument `number` has a stream of its own, so bringing one input leaves the others as they were."""
    dtype, rng = parameter.dtype, np.random.default_rng([seed, number])
    if parameter.use != "read":
        return np.full(shape, unwritten(dtype) if parameter.use == "written" else 0, dtype.numpy)
    if dtype.is_float:
        low, high = FLOAT_RANGE
        return np.asarray(rng.random(shape, np.float32) * (high - low) + low).astype(dtype.numpy)
    low, high = (0, 1) if dtype == BOOL else INTEGER_RANGE
    return rng.integers(low, high, shape, dtype.numpy, endpoint=True)
