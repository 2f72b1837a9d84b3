"""Makes inputs for the check of a kernel whose tensors are too large to be worth drawing whole."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npujax.golden.inputs import Recipe, make_input
from npujax.golden.numbers import Array
from npujax.runtime.runnable import Parameter

_DRAWN = 2**20  # how many leading elements are drawn


def make_start(
    parameter: Parameter, shape: Sequence[int], seed: int, number: int, recipe: Recipe | None = None
) -> Array:
    """Return a tensor whose first elements are drawn. The rest are zeros, which take no memory untouched."""
    tensor = np.zeros(shape, parameter.dtype.numpy)
    tensor.reshape(-1)[:_DRAWN] = make_input(parameter, (_DRAWN,), seed, number, recipe)
    return tensor
