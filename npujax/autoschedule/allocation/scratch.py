"""The scratch memory that the compiler's pass `hivm-alloc-extra-buffer` adds for its vector library.

The scheduler counts this memory only roughly, which is one reason why its tilings can overflow UB. Each
function returns elements of the op's type. A `capacity` is the number of elements that a buffer holds.
"""

from npujax.autoschedule.alignment import BLOCK_BITS
from npujax.autoschedule.allocation.tiles import Size, TileShape, is_static
from npujax.graph.dims import align_up
from npujax.ops.dtypes import DType

REPEAT_BITS = 8 * BLOCK_BITS  # what one vector instruction takes in at a time
_ROWS = 8  # a last-axis broadcast spreads this many values at a time, each over a block


def for_reduce(source: TileShape, axis: int, dtype: DType, combiner: str, capacity: int) -> int:
    """Return the scratch of a reduce. `source` is its input tile, flattened as far as it can be."""
    block = BLOCK_BITS // max(dtype.bits, 8)
    repeat = REPEAT_BITS // max(dtype.bits, 8)
    extra = 1 if combiner == "arith.xori" else 0  # xor takes one more temporary
    if axis != len(source) - 1:
        return capacity + block * extra
    if not is_static(source):
        return capacity if dtype.is_float else capacity * (2 + extra)
    length = source[axis].bound or 0
    rows = (source[axis - 1].bound or 0) if axis else 1
    if not dtype.is_float or combiner == "arith.mulf":
        return rows * (repeat * (1 + extra) + block) if length > repeat else capacity * (2 + extra)
    if length < block:
        return capacity // 2 if length % 2 == 0 else 0
    if length <= repeat:
        return 0
    if len(source) == 1 and combiner != "arith.addf":
        return repeat
    return rows * repeat if length <= 2 * repeat else capacity // 2


def for_broadcast(
    result: TileShape, axis: int, dtype: DType, source_capacity: int, capacity: int, is_aligned: bool
) -> int:
    """Return the scratch of a broadcast along one axis. `is_aligned` says that its rows are aligned."""
    block = BLOCK_BITS // dtype.bits
    if len(result) == 1 or 0 < axis < len(result) - 1 or (axis == 0 and is_aligned):
        return 0
    if is_aligned and dtype.bits == 64:
        return 0
    if not is_static(result):
        if axis == 0:
            return capacity
        if is_aligned:
            return max(2 * capacity, _ROWS * block)
        return int(align_up(source_capacity, _ROWS) * align_up(capacity // max(source_capacity, 1), block))
    rows = result[-2].bound or 0
    length = result[-1].bound or 0
    if axis == 0:
        return capacity
    if is_aligned:
        return 0 if (rows % _ROWS, length) == (0, block) else align_up(rows, _ROWS) * block
    return int(align_up(rows, _ROWS) * align_up(length, block))


def for_inline_broadcast(rows: Size | None, dtype: DType, capacity: int) -> int:
    """Return the scratch for an operand that an elementwise op itself broadcasts along the last axis."""
    block = BLOCK_BITS // dtype.bits
    if rows is None or rows.is_one:
        return block
    return block * align_up(rows.bound, _ROWS) if rows.is_static else capacity


def for_select(dtype: DType, scalars: int, capacity: int) -> int:
    if dtype.bits == 64:  # its mask is widened twice
        return 0 if scalars else capacity // 2 + capacity // 4
    return BLOCK_BITS // dtype.bits * (1 + scalars)


def for_interleave(length: Size, dtype: DType) -> int:
    """Return the scratch of an interleave. For a dynamic length the compiler's formula gives 8 blocks."""
    block = BLOCK_BITS // dtype.bits
    if not length.is_static or length.bound is None:
        return _ROWS * block
    return int(align_up(length.bound, _ROWS) * block + align_up(2 * length.bound, block))
