"""Decides whether an access moves as a strided slice. Any other needs a gather or a scatter."""

from __future__ import annotations

import math

from npujax.kernel.analysis.buffers import Buffer
from npujax.simt.dense import nodes
from npujax.simt.dense.conditions import Condition
from npujax.simt.dense.proofs import highest, lowest
from npujax.simt.dense.slices import StridedSlice, slice_of


def read_slice(access: nodes.MemoryAccess, cells: int) -> StridedSlice | None:
    """Return the slice that holds an access's cells, in a buffer of so many."""
    if access.address.static is None:
        return None
    return slice_of(access.address.static, cells, access.active.bounds)


def write_slice(write: nodes.Write, cells: int) -> StridedSlice | None:
    strided = read_slice(write, cells)
    if strided is None or not strided.is_one_to_one or write.axes != write.address.axes:
        return None
    return strided if strided.is_inside(cells) or not strided.varies_by_step else None


def carried_shape(body: nodes.Body, buffer: Buffer, cells: int) -> tuple[int, ...]:
    """Return the shape in which a loop holds a buffer that it writes.

    XLA updates a box in place only if the array is not reshaped before the next step. Otherwise each step
    copies it. So this is the shape of the loop's largest strided store.
    """
    writes = (
        each for each in nodes.accesses(body) if isinstance(each, nodes.Write) and each.buffer is buffer
    )
    slices = filter(None, (write_slice(write, cells) for write in writes))
    inside = [strided for strided in slices if strided.is_inside(cells)]
    return max(inside, key=lambda strided: math.prod(strided.sizes)).shape if inside else (cells,)


def span_of(write: nodes.Write, cells: int) -> range | None:
    """Return a range of cells such that a lane is active exactly when its address is in it, or None.

    A store then needs no mask. None may also mean that this could not be proved.
    """
    address = write.address.static
    if address is None:
        return None
    low = max(address.low, 0)
    high = min(address.high, cells - 1)
    if not any(axis.is_serial for axis in address.axes):
        low = max(low, lowest(address, write.active.bounds))
        high = min(high, highest(address, write.active.bounds))
    is_in_range = Condition((-address + low, address - high))
    if low <= high and is_in_range.implies(write.active):
        return range(low, high + 1)
    return None
