"""The scratch memory that the compiler's vector library asks for, in elements of the op's type."""

from npujax.autoschedule.alignment import BLOCK_BITS
from npujax.autoschedule.allocation.tiles import Size, Tile, is_static
from npujax.graph.dims import align_up
from npujax.ops.dtypes import DType

REPEAT_BITS = 8 * BLOCK_BITS  # what one vector instruction takes in at a time
_ROWS = 8  # a last-axis broadcast spreads this many values at a time, each over a block


def for_reduce(source: Tile, axis: int, dtype: DType, combiner: str, held: int) -> int:
    """`source` is flattened as far as it goes, and lies in a buffer of `held` elements."""
    block, repeat = BLOCK_BITS // max(dtype.bits, 8), REPEAT_BITS // max(dtype.bits, 8)
    is_xor, is_last = combiner == "arith.xori", axis == len(source) - 1
    if not is_last:
        return held + block * is_xor
    if not is_static(source):
        return held if dtype.is_float else held * (2 + is_xor)
    length, rows = source[axis].bound or 0, (source[axis - 1].bound or 0) if axis else 1
    if not dtype.is_float or combiner == "arith.mulf":
        return rows * (repeat * (1 + is_xor) + block) if length > repeat else held * (2 + is_xor)
    if length < block:
        return held // 2 * (length % 2 == 0)
    if length <= repeat:
        return 0
    if len(source) == 1 and combiner != "arith.addf":
        return repeat
    return rows * repeat if length <= 2 * repeat else held // 2


def for_broadcast(
    result: Tile, axis: int, dtype: DType, source_held: int, held: int, is_aligned: bool
) -> int:
    block = BLOCK_BITS // dtype.bits
    if len(result) == 1 or 0 < axis < len(result) - 1 or (axis == 0 and is_aligned):
        return 0
    if is_aligned and dtype.bits == 64:
        return 0
    if not is_static(result):
        if axis == 0:
            return held
        if is_aligned:
            return max(2 * held, _ROWS * block)
        return int(align_up(source_held, _ROWS) * align_up(held // max(source_held, 1), block))
    rows, length = result[-2].bound or 0, result[-1].bound or 0
    if axis == 0:
        return held
    if is_aligned:
        return 0 if (rows % _ROWS, length) == (0, block) else align_up(rows, _ROWS) * block
    return int(align_up(rows, _ROWS) * align_up(length, block))


def for_inline_broadcast(rows: Size | None, dtype: DType, held: int) -> int:
    """For an operand that an elementwise op spreads along the last axis by itself."""
    block = BLOCK_BITS // dtype.bits
    if rows is None or rows.is_one:
        return block
    return block * align_up(rows.bound, _ROWS) if rows.is_static else held


def for_select(dtype: DType, scalars: int, held: int) -> int:
    if dtype.bits == 64:  # its mask is widened twice
        return 0 if scalars else held // 2 + held // 4
    return BLOCK_BITS // dtype.bits * (1 + scalars)


def for_interleave(length: Size, dtype: DType) -> int:
    """The compiler puts a run-time length through the formula as if it were a number, and gets 8 blocks."""
    block = BLOCK_BITS // dtype.bits
    if not length.is_static or length.bound is None:
        return _ROWS * block
    return int(align_up(length.bound, _ROWS) * block + align_up(2 * length.bound, block))
