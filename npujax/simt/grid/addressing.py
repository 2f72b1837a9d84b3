"""Works out where a lane's elements lie in their buffer, and in which order the lanes' writes land."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax.kernel import ir
from npujax.kernel.folding import wrapped
from npujax.ops.dtypes import I32, I64, DType
from npujax.simt.common.memory import Access
from npujax.simt.grid.lane import Lane
from npujax.targets import Owner

Size = Any  # a Python integer where it is constant, and otherwise an array

_SMALL = 4096  # up to this many elements, a constant array compiles faster than code that computes it


def access_to(lane: Lane, view: ir.View, statement: ir.Statement) -> Access:
    buffer = lane.run.analysis.layout[view.allocation]
    return Access(lane.run.numerics.for_memory, buffer, view.dtype, statement.at)


def address_type(lane: Lane, view: ir.View) -> DType:
    analysis = lane.run.analysis
    return I64 if analysis.layout[view.allocation] in analysis.oversized else I32


def address(lane: Lane, view: ir.View, index: Sequence[ir.Value] = ()) -> jax.Array:
    """Return where an element lies in its buffer. Axes that `index` leaves out are at 0."""
    buffer = lane.run.analysis.layout[view.allocation]
    itemsize = view.dtype.itemsize
    dtype = address_type(lane, view)
    constant = (min(view.allocation.addresses) - buffer.start) // itemsize
    terms: list[Any] = []
    if buffer.is_on_chip:
        copy = lane.core if buffer.owner is Owner.CORE else lane.block
        if view.core is not None:
            copy = lane.block * lane.run.cores_per_block + view.core
        terms.append(copy * (buffer.bytes // itemsize))
    for part, stride in zip((view.offset, *index), (1, *view.strides), strict=False):
        if isinstance(part, ir.Const):
            constant += int(part.value) * stride
        else:
            position = lane.integer(part).astype(dtype.numpy)
            terms.append(position if stride == 1 else position * stride)
    if constant or not terms:
        terms.append(dtype.numpy.type(wrapped(constant, dtype)))  # if it wraps, a check has failed
    return jnp.asarray(functools.reduce(operator.add, terms))


def size(lane: Lane, value: ir.Value, dtype: DType = I32) -> Size:
    if isinstance(value, ir.Const):
        return wrapped(int(value.value), dtype)  # if it wraps, a check has failed
    return lane.integer(value).astype(dtype.numpy)


def offsets(shape: ir.Shape, strides: Sequence[Size], dtype: Any = np.int32) -> jax.Array:
    """Return each element's distance from the first."""
    lines = _positions(shape, strides, dtype)
    return functools.reduce(
        operator.add, (line * stride for line, stride in zip(lines, strides, strict=True))
    )


def strip_offsets(lane: Lane, shape: ir.Shape, strips: ir.Strips, dtype: DType = I32) -> jax.Array:
    """Return each element's distance from the first, in a fractal layout."""
    pitch = size(lane, strips.pitch, dtype)
    positions = _positions(shape, [pitch], dtype.numpy)
    across = positions[strips.axis]
    line = across // strips.width * pitch + positions[1 - strips.axis]
    return jnp.asarray(line * strips.width + across % strips.width)


def leading(lane: Lane, shape: ir.Shape, counts: Sequence[ir.Value]) -> jax.Array:
    """Return the mask of the first `counts[axis]` elements along every axis."""
    sizes = [size(lane, count) for count in counts]
    lines = _positions(shape, sizes, np.int32)
    # XLA would test an index against a constant that it never reaches, so such an axis is left out.
    masks: list[Any] = [
        np.ones(line.shape, bool) if isinstance(count, int) and count >= line.size else line < count
        for line, count in zip(lines, sizes, strict=True)
    ]
    mask: jax.Array = functools.reduce(operator.and_, masks)
    return mask


def _positions(shape: ir.Shape, sizes: Sequence[Size], dtype: Any) -> Sequence[Any]:
    """Return the indices along each axis, ready to broadcast. They will be combined with `sizes`."""
    is_constant = math.prod(shape) <= _SMALL and all(isinstance(each, int) for each in sizes)
    library = np if is_constant else jnp
    lines = [library.arange(length, dtype=dtype) for length in shape]
    return [line.reshape(-1, *[1] * (len(shape) - 1 - axis)) for axis, line in enumerate(lines)]


def landing_order(lane: Lane, statement: ir.Statement, each: int = 1) -> Any:
    """Return an index that sorts the writes of all lanes into the order in which they take effect.

    Each lane makes `each` writes. Without an `order_seed`, the index is a slice that keeps the order of the
    lanes.
    """
    run = lane.run
    if run.order_seed is None:
        return slice(None)
    generator = np.random.default_rng([run.order_seed % 2**64, run.analysis.issue_numbers[statement]])
    lanes = generator.permutation(len(lane.cores) * lane.threads)
    return (lanes[:, None] * each + np.arange(each)).ravel().astype(np.int32)
