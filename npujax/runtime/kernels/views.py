"""Finds a kernel that takes a view for a dense tensor piece by piece, as with a pointer to each row.

No single access shows that mistake, so the front end cannot refuse it. All the accesses of a run together do.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from npujax.kernel.placement import Placement
from npujax.memory.arrays import Array


def taken_for_dense(is_touched: Array, views: Sequence[Placement]) -> list[Placement]:
    """Return the views with gaps, if the run touched exactly the bytes that it would if all were dense.

    `is_touched` has a flag for each byte of the storage in which `views` lie.
    """
    as_dense = np.zeros_like(is_touched)
    as_given = np.zeros_like(is_touched)
    for view in views:
        as_dense[view.offset : view.offset + math.prod(view.shape) * view.itemsize] = True
        bytes_of(view, as_given)[...] = True
    if not np.array_equal(is_touched, as_dense) or not (is_touched & ~as_given).any():
        return []
    return [view for view in views if not view.is_contiguous]


def bytes_of(view: Placement, flags: Array) -> Array:
    """Return the flags of a view's own bytes, with a last axis for the bytes of each element."""
    return np.ndarray((*view.shape, view.itemsize), bool, flags, view.offset, (*view.strides, 1))
