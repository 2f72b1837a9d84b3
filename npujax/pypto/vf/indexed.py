"""`vf.gather` from a tile and `vf.scatter`: a register gives the place of each element."""

from __future__ import annotations

from typing import Any

from npujax.kernel import ir
from npujax.kernel.builder import TRUE
from npujax.ops.dtypes import BOOL, I8, I16, I64, U16, U32
from npujax.pypto.vf import memory, movements, rows
from npujax.pypto.vf.aligned import BLOCKS, empty_register
from npujax.pypto.vf.calls import MemoryCall
from npujax.pypto.vf.enums import DataCopyMode
from npujax.pypto.vf.pointers import UNSIGNED, TilePointer
from npujax.pypto.vf.registers import BLOCK_BYTES, REGISTER_BYTES, Handler, Mask, Register

_INDEX_WIDTHS = {1: (2,), 2: (2, 4), 4: (4,), 8: (4, 8)}  # in bytes, by the width of the elements


def _distances_and_lane_width(
    call: MemoryCall, pointer: TilePointer, index: Register
) -> tuple[ir.Value, int]:
    """Return the indices as i64, and the bytes that each of them serves in the register of elements."""
    allowed = _INDEX_WIDTHS[pointer.itemsize]
    width = index.dtype.itemsize if index.dtype.itemsize in allowed else allowed[0]  # a label is loose
    lane_width = max(width, pointer.itemsize)
    used = index.row[: REGISTER_BYTES // lane_width * width]
    return call.build.cast(rows.read(call.build, used, UNSIGNED[width]), I64), lane_width


def gather(call: MemoryCall, src: Any, index: Any, preg: Any = None, data_copy_mode: Any = None) -> Register:
    build = call.build
    if isinstance(src, Register):
        return movements.gather(call, src, index)
    indices = call.register(index, "its index")
    pointer = call.pointer(src)
    mask = call.mask(preg)
    label = empty_register(pointer)
    memory.require_aligned(call, pointer, BLOCK_BYTES)
    if call.option(data_copy_mode, DataCopyMode.NORM, "data_copy_mode") is not DataCopyMode.NORM:
        return label.with_row(rows.row_of(_gather_blocks(call, pointer, indices, mask)))
    distances, lane_width = _distances_and_lane_width(call, pointer, indices)
    active = memory.active_lanes(build, mask.row[::lane_width])
    elements = rows.row_of(memory.gather(call, pointer, distances, active))
    row = rows.spread(elements, pointer.itemsize, lane_width // pointer.itemsize)
    if pointer.itemsize == 1 and not label.dtype.is_float and not label.storage:
        return Register(row, I16 if label.dtype == I8 else U16)
    return label.with_row(row)


def _gather_blocks(call: MemoryCall, pointer: TilePointer, index: Register, mask: Mask) -> ir.Value:
    """Each of the first eight indices counts bytes, and fetches a block."""
    build = call.build
    length = BLOCK_BYTES // pointer.itemsize
    each_element = rows.repeated(index.row[: BLOCKS * U32.itemsize], U32.itemsize, length)
    start_bytes = build.cast(rows.read(build, each_element, U32), I64)
    takes_part = rows.repeated(memory.any_in_each(build, mask.row, BLOCK_BYTES), 1, length)
    active = memory.active_lanes(build, takes_part)
    is_aligned = build.test("eq", build.apply("mod", start_bytes, BLOCK_BYTES), 0)
    message = (
        f"vf.gather fetches a block at byte {{}} of {pointer.name}, which is no multiple of {BLOCK_BYTES}"
    )
    with memory.only(build, active):
        build.require([is_aligned], "misaligned", message, (start_bytes,))
    within_block = build.apply("mod", build.iota(I64, start_bytes.shape, axis=0), length)
    distances = build.apply("add", build.apply("floordiv", start_bytes, pointer.itemsize), within_block)
    return memory.gather(call, pointer, distances, active)


def scatter(call: MemoryCall, tile: Any, src: Any, index: Any, preg: Any) -> None:
    build = call.build
    pointer = call.pointer(tile)
    source = call.register(src)
    memory.require_aligned(call, pointer, BLOCK_BYTES)
    distances, lane_width = _distances_and_lane_width(call, pointer, call.register(index, "its index"))
    active = memory.active_lanes(build, call.mask(preg).row[::lane_width])
    data = rows.every(source.row, pointer.itemsize, lane_width // pointer.itemsize)
    memory.scatter(call, pointer, distances, data, active, source)
    taking_part = distances if active == TRUE else build.select(active, distances, ir.Const(-1, I64))
    is_repeated = build.call("repeated_lanes", [taking_part], ir.Var(BOOL, distances.shape))
    message = f"vf.scatter writes element {{}} of {pointer.name} from several lanes, and any one may win"
    build.probe(is_repeated, "duplicate-index", message, (distances,), "mask off all of them but one")


HANDLERS: dict[str, Handler] = {"gather": gather, "scatter": scatter}
