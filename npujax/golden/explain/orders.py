"""Other orders in which a device or a library may add up a row. Each sums the last axis."""

from collections.abc import Callable, Sequence

import numpy as np

from npujax.golden.numbers import Array

_GROUP_BYTES = 256


def _running(x: Array) -> Array:
    return np.add.accumulate(x, axis=-1, dtype=x.dtype)[..., -1]


def _grouped(x: Array, size: int) -> Array:
    """Split the last axis into groups of `size`, padded with zeros."""
    padding = np.zeros((*x.shape[:-1], -x.shape[-1] % size), x.dtype)
    return np.concatenate([x, padding], -1).reshape(*x.shape[:-1], -1, size)


def _tree(x: Array) -> Array:
    while x.shape[-1] > 1:
        pairs = _grouped(x, 2)
        x = pairs[..., 0] + pairs[..., 1]
    return x[..., 0]


def _along_rows(order: Callable[[Array], Array]) -> Callable[[Array, Sequence[int]], Array]:
    """Return a function that sums any axes in an order that is defined for the last one."""

    def total(x: Array, axes: Sequence[int]) -> Array:
        kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
        return order(np.moveaxis(x, list(axes), range(-len(axes), 0)).reshape(*kept, -1))

    return total


TREES = ("as one tree of neighbouring pairs", "as a tree within each 256 bytes, then left to right")

# For each description, a function of the values and the axes to sum. It may return a wider type.
ORDERS: dict[str, Callable[[Array, Sequence[int]], Array]] = {
    "as a running sum, first to last": _along_rows(_running),
    "in NumPy's pairwise order": lambda x, axes: np.add.reduce(x, tuple(axes)),
    TREES[0]: _along_rows(_tree),
    TREES[1]: _along_rows(lambda x: _running(_tree(_grouped(x, _GROUP_BYTES // x.itemsize)))),
    "as a running sum, last to first": _along_rows(lambda x: _running(x[..., ::-1])),
    "as a running sum in float32": _along_rows(lambda x: _running(x.astype(np.float32))),
    "in higher precision, rounding once": lambda x, axes: x.sum(tuple(axes), dtype=np.float64),
}
