"""The order in which a reduction combines its values."""

import itertools
from typing import NamedTuple

import numpy as np

from tests.model.graph.numbers import low_bits
from tests.model.graph.pointwise import scalar_function

VECTOR_BYTES = 256


class Split(NamedTuple):
    """How a schedule cuts one reduce: {axis of its input: tile}, and the cores that share the tiles."""

    tiles: dict
    cores: int = 1


def splits_of(plan):
    """The splits that a `plan.to_dict()` reports, by line."""
    return {
        reduction["line"]: Split(
            {int(axis): tile for axis, tile in reduction["tiles"].items()}, reduction["cores"]
        )
        for kernel in plan["kernels"]
        for reduction in kernel["reductions"]
    }


_FLOAT_IDENTITIES = {
    **{"addf": 0, "mulf": 1, "maxnumf": np.nan, "minnumf": np.nan},
    **{"maximumf": -np.inf, "maxf": -np.inf, "minimumf": np.inf, "minf": np.inf},
}
_INTEGER_IDENTITIES = {"addi": 0, "muli": 1, "ori": 0, "xori": 0, "andi": -1, "maxui": 0, "minui": -1}
COMBINERS = {*_FLOAT_IDENTITIES, *_INTEGER_IDENTITIES, "maxsi", "minsi"}


def identity(combiner, shape, dtype):
    if combiner in _FLOAT_IDENTITIES:
        return np.full(shape, _FLOAT_IDENTITIES[combiner], dtype)
    lowest = -1 if dtype == np.dtype(bool) else -(1 << (8 * dtype.itemsize - 1))
    value = {**_INTEGER_IDENTITIES, "maxsi": lowest, "minsi": ~lowest}[combiner]
    return np.full(shape, low_bits(np.int64(value), dtype))


def _fold_axis(combiner, x, axis):
    """The vendor's reduction library on one axis, which stays with size 1."""
    vector = VECTOR_BYTES // x.itemsize if axis == x.ndim - 1 else 1
    x = np.moveaxis(x, axis, 0)
    half = max(2 ** (len(x).bit_length() - 1) // 2, vector)
    lanes = x[:half].copy()
    for start in range(half, len(x), half):
        piece = x[start : start + half]
        lanes[: len(piece)] = scalar_function(combiner, lanes[: len(piece)], piece)
    while len(lanes) > vector:
        lanes = scalar_function(combiner, *np.split(lanes, 2))
    while len(lanes) > 1:
        paired = len(lanes) // 2 * 2
        lanes = np.concatenate(
            [scalar_function(combiner, lanes[:paired:2], lanes[1:paired:2]), lanes[paired:]]
        )
    return np.moveaxis(lanes, 0, axis)


def _fold_tile(combiner, x, axes):
    for axis in sorted(axes):
        x = _fold_axis(combiner, x, axis)
    return x.squeeze(tuple(axes))


def _accumulate(combiner, x, tiles, corners):
    """Combine the tiles that start at `corners`, lane by lane."""
    lanes = identity(combiner, [tiles.get(axis, size) for axis, size in enumerate(x.shape)], x.dtype)
    for corner in corners:
        window = [slice(None)] * x.ndim
        for axis, start in zip(sorted(tiles), corner, strict=True):
            window[axis] = slice(start, start + tiles[axis])
        piece = x[tuple(window)]
        leading = tuple(slice(size) for size in piece.shape)
        lanes[leading] = scalar_function(combiner, lanes[leading], piece)
    return lanes


def reduce(combiner, x, axes, init, split=None):
    if x.size == 0:
        return init
    if not split or not split.tiles:
        return scalar_function(combiner, init, _fold_tile(combiner, x, axes))
    outermost, *others = (range(0, x.shape[axis], split.tiles[axis]) for axis in sorted(split.tiles))
    for core in range(split.cores):
        # The compiler deals out only the outermost reduction loop; each core runs the inner ones in full.
        corners = itertools.product(outermost[core :: split.cores], *others)
        lanes = _accumulate(combiner, x, split.tiles, corners)
        init = scalar_function(combiner, init, _fold_tile(combiner, lanes, axes))
    return init
