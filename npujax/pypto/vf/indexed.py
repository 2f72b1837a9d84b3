"""`vf.gather` from a tile and `vf.scatter`: a register gives the place of each element."""

from __future__ import annotations

from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, I8, I16, I64, U8, U16, U32
from npujax.pypto.vf import masking, memory, movements, rows
from npujax.pypto.vf.calls import Call, Handler
from npujax.pypto.vf.enums import DataCopyMode
from npujax.pypto.vf.pointers import UNSIGNED, TilePointer
from npujax.pypto.vf.registers import BLOCK_BYTES, BLOCKS, REGISTER_BYTES, Mask, Register

_INDEX_WIDTHS = {1: (2,), 2: (2, 4), 4: (4,), 8: (4, 8)}  # in bytes, by the width of the elements
_WIDENED = {I8: I16, U8: U16}


def _distances_and_lane_width(call: Call, pointer: TilePointer, index: Register) -> tuple[ir.Value, int]:
    """Return the indices as i64, and the bytes that each of them serves in the register of elements."""
    allowed = _INDEX_WIDTHS[pointer.itemsize]
    width = index.dtype.itemsize if index.dtype.itemsize in allowed else allowed[0]  # a label is loose
    lane_width = max(width, pointer.itemsize)
    used = index.row[: REGISTER_BYTES // lane_width * width]
    return call.build.cast(rows.read(call.build, used, UNSIGNED[width]), I64), lane_width


def _gather(
    call: Call, src: Any, index: Any, preg: Any = None, data_copy_mode: Any = None, dtype: Any = None
) -> Register:
    indices = call.register(index, "its index")
    if isinstance(src, Register):
        return movements.permuted(call, call.labelled(src, dtype), indices)
    pointer = call.pointer(src)
    mask = call.mask(preg)
    if call.option(data_copy_mode, DataCopyMode.NORM, "data_copy_mode") is DataCopyMode.NORM:
        return call.labelled(_gather_elements(call, pointer, indices, mask), dtype)
    return call.labelled(_gather_blocks(call, pointer, indices, mask), dtype)


def _gather_elements(call: Call, pointer: TilePointer, index: Register, mask: Mask) -> Register:
    """Return each element in the low bytes of its index's lane. Integers of 8 bits become those of 16."""
    memory.warn_unless_aligned(call, pointer)
    distances, lane_width = _distances_and_lane_width(call, pointer, index)
    active = rows.read_flags(call.build, mask.row[::lane_width])
    elements = rows.row_of(memory.gather(call, pointer, distances, active))
    result = pointer.register_of(rows.spread(elements, pointer.itemsize, lane_width // pointer.itemsize))
    if result.dtype in _WIDENED and not result.storage:
        return Register(result.row, _WIDENED[result.dtype])
    return result


def _gather_blocks(call: Call, pointer: TilePointer, index: Register, mask: Mask) -> Register:
    """Return the block at each of the first eight indices, which count bytes."""
    build = call.build
    memory.require_aligned(call, pointer, BLOCK_BYTES)
    length = BLOCK_BYTES // pointer.itemsize
    each_element = rows.repeated(index.row[: BLOCKS * U32.itemsize], U32.itemsize, length)
    start_bytes = build.cast(rows.read(build, each_element, U32), I64)
    active = memory.active_blocks(build, mask, pointer)
    is_aligned = build.test("eq", build.apply("mod", start_bytes, BLOCK_BYTES), 0)
    message = (
        f"vf.gather fetches a block at byte {{}} of {pointer.name}, which is no multiple of {BLOCK_BYTES}"
    )
    with masking.only_in(build, active):
        build.require([is_aligned], "misaligned", message, (start_bytes,))
    within_block = build.apply("mod", build.iota(I64, start_bytes.shape, axis=0), length)
    distances = build.apply("add", build.apply("floordiv", start_bytes, pointer.itemsize), within_block)
    return pointer.register_of(rows.row_of(memory.gather(call, pointer, distances, active)))


def _scatter(call: Call, tile: Any, src: Any, index: Any, preg: Any) -> None:
    build = call.build
    pointer = call.pointer(tile)
    source = call.register(src)
    memory.warn_unless_aligned(call, pointer)
    distances, lane_width = _distances_and_lane_width(call, pointer, call.register(index, "its index"))
    active = rows.read_flags(build, call.mask(preg).row[::lane_width])
    data = rows.every(source.row, pointer.itemsize, lane_width // pointer.itemsize)
    memory.scatter(call, pointer, distances, data, active, source)
    taking_part = masking.filled(build, active, distances, -1)
    is_repeated = build.call("repeated_lanes", [taking_part], ir.Var(BOOL, distances.shape))
    message = f"vf.scatter writes element {{}} of {pointer.name} from several lanes, and any one may win"
    build.probe(is_repeated, "duplicate-index", message, (distances,), "mask off all of them but one")


HANDLERS: dict[str, Handler] = {"gather": _gather, "scatter": _scatter}
