"""The `vf` operations that make a mask from a pattern, a count or bits."""

from __future__ import annotations

from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, BY_NAME, F32, I64, U8, U32
from npujax.pypto import scalars
from npujax.pypto.objects import stored_type
from npujax.pypto.vf import bits, control, rows
from npujax.pypto.vf.calls import Call, Handler
from npujax.pypto.vf.enums import MaskPattern, MaskWidth
from npujax.pypto.vf.registers import REGISTER_BYTES, Mask, lane_count


def _lanes_of(pattern: MaskPattern, size: int) -> range:
    """Return which of so many lanes a pattern sets."""
    if pattern.name.startswith("VL"):
        return range(min(int(pattern.name.removeprefix("VL")), size))
    return {
        MaskPattern.ALL: range(size),
        MaskPattern.ALLF: range(0),
        MaskPattern.H: range(size // 2),
        MaskPattern.Q: range(size // 4),
        MaskPattern.M3: range(0, size, 3),
        MaskPattern.M4: range(0, size, 4),
    }[pattern]


def _constant_mask(lanes: range, width: int) -> Mask:
    flags = tuple(rows.SET if lane in lanes else None for lane in range(REGISTER_BYTES // width))
    return Mask(rows.spread(flags, 1, width), width)


def _create_mask(call: Call, pattern: Any = None, dtype: Any = None) -> Mask:
    element = stored_type(call.build, dtype or F32)
    lanes = _lanes_of(call.option(pattern, MaskPattern.ALL, "pattern"), lane_count(element))
    return _constant_mask(lanes, element.itemsize)


def _update_mask(call: Call, scalar: Any, dtype: Any = None) -> Mask:
    """Return the mask of the first so many lanes. The count is an unsigned 32-bit number."""
    build = call.build
    element = stored_type(build, dtype or F32)
    size = lane_count(element)
    given = scalars.integer(build, scalar, "the count of vf.update_mask")
    if given.dtype.kind == "int":
        is_negative = scalars.binary(build, "lt", given, ir.Const(0, given.dtype))
        message = "vf.update_mask reads the count {} as unsigned, and so sets every lane"
        build.probe(is_negative, "mask-mismatch", message, (given,), "limit the count with pl.max(count, 0)")
    count = scalars.binary(build, "minnum", build.convert(given, U32), ir.Const(size, U32))
    if isinstance(count, ir.Const) and not count.varies:
        return _constant_mask(range(int(count.value)), element.itemsize)
    flags = build.define(ir.CreateMask, BOOL, (build.convert(count, I64),), shape=(size,))
    return Mask.of(flags, element.itemsize)


def _mask_from_register(call: Call, src: Any, offset: Any = None) -> Mask:
    """Return the mask whose lanes are the bits of one part of a register."""
    build = call.build
    source = call.source(src, tuple(each for each in BY_NAME.values() if each.itemsize in (2, 4)))
    size = lane_count(source.dtype)
    parts = rows.split(source.row, size // U8.bits)
    number = 0 if offset is None else scalars.constant(build, offset, f"the offset of vf.{call.name}")
    if number not in range(len(parts)):
        problem = f"takes an offset from 0 to {len(parts) - 1} for {source.dtype}, not {number}"
        raise call.refuse("out-of-bounds", problem)
    width = source.dtype.itemsize
    return Mask(rows.spread(bits.unpacked(build, parts[number]), 1, width), width)


def _get_mask_spr(call: Call, width: Any = None) -> Mask:
    """Return the mask of `pl.set_vec_mask`. Unlike other masks, it has all the bits of an active lane set."""
    words = [call.build.copy(word) for word in control.vector_mask(call.build)]
    if call.option(width, MaskWidth.B32, "width") is MaskWidth.B32:
        words = words[:1]
    flags = bits.unpacked(call.build, rows.join(map(rows.row_of, words)))
    lane_bytes = REGISTER_BYTES // len(flags)
    return Mask(rows.repeated(flags, 1, lane_bytes), lane_bytes)


HANDLERS: dict[str, Handler] = {
    "create_mask": _create_mask,
    "update_mask": _update_mask,
    "mask_gen_with_reg_tensor": _mask_from_register,
    "get_mask_spr": _get_mask_spr,
}
