"""NumPy functions that the scripts share. They know nothing of npujax."""

from collections.abc import Callable

import numpy as np

TILE_GROUP = 64  # the float32 elements that a tile's sum adds as one tree


def rounded_once(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """Evaluate a library function in float64, and round it to the type of `x`."""
    return function(x.astype(np.float64)).astype(x.dtype)


def rsqrt(x: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(x)


def widened(x: np.ndarray) -> np.ndarray:
    """Return `x` in float32 at least."""
    return x.astype(np.promote_types(x.dtype, np.float32))


def sum_in_order(x: np.ndarray, axis: int) -> np.ndarray:
    """Add from first to last, starting from zero."""
    return sum(np.moveaxis(x, axis, 0))


def sum_of_neighbours(x: np.ndarray) -> np.ndarray:
    """Add along the last axis, neighbour to neighbour, level by level."""
    while x.shape[-1] > 1:
        x = x[..., ::2] + x[..., 1::2]
    return x[..., 0]


def sum_of_halves(x: np.ndarray) -> np.ndarray:
    """Add along the last axis by folding its upper half onto its lower half, again and again."""
    while x.shape[-1] > 1:
        x = np.add(*np.split(x, 2, axis=-1))
    return x[..., 0]


def tile_row_sums(x: np.ndarray) -> np.ndarray:
    """Return a column of the rows' sums, in the order of `pl.sum`."""
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % TILE_GROUP)])
    groups = sum_of_neighbours(padded.reshape(len(x), -1, TILE_GROUP))
    return sum_in_order(groups, axis=1)[:, None]


def sums_by_place(places: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Add each value to its place, in order."""
    out = np.zeros((size, *values.shape[1:]), values.dtype)
    np.add.at(out, places, values)
    return out
