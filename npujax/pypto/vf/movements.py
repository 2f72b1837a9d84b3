"""The `vf` operations that fill a register, or move its lanes about."""

from __future__ import annotations

import dataclasses
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import BF16, BOOL, BY_NAME, F32, I32, I64, U8, DType
from npujax.pypto import scalars, types
from npujax.pypto.objects import stored_type
from npujax.pypto.operation import ALL, FP8
from npujax.pypto.vf import masking, rows
from npujax.pypto.vf.calls import Call, Handler
from npujax.pypto.vf.enums import DuplicatePos, IndexOrder, PackPart
from npujax.pypto.vf.registers import REGISTER_BYTES, ZEROS, Mask, Register, lane_count

_HALF = REGISTER_BYTES // 2


def _type_for_scalar(call: Call, scalar: ir.Value, dtype: Any, allowed: tuple[DType, ...]) -> DType:
    """Return the type of a register that is made from a scalar. A plain integer gives i32."""
    if dtype is None:
        return I32 if scalar.dtype in (I64, BOOL) else scalar.dtype
    return call.element_type(dtype, allowed)


def _full(
    call: Call, src: Any, preg: Any = None, dtype: Any = None, mode: Any = None, pos: Any = None
) -> Register:
    is_highest = call.option(pos, DuplicatePos.LOWEST, "pos") is DuplicatePos.HIGHEST
    if isinstance(src, Register):
        source = call.labelled(src, dtype)
        lanes = rows.split(source.row, source.dtype.itemsize)
        result = source.with_row(lanes[-1 if is_highest else 0] * len(lanes))
    elif types.storage_of(dtype) and isinstance(src, ir.Const) and src.value == 0:
        result = Register(ZEROS, U8, dtype)
    else:
        value = scalars.scalar(call.build, src, "the value of vf.full")
        result = Register.of(call.scalar(value, _type_for_scalar(call, value, dtype, (*ALL, *FP8))))
    mask = masking.mask_or_all(call, preg)
    kept = masking.kept_bytes(call, mask, mode, result.dtype.itemsize)
    return masking.chosen(call.build, mask, result, kept)


def _arange(call: Call, start: Any, index_order: Any = None, dtype: Any = None) -> Register:
    """Return consecutive numbers. `start` is the least, so it comes last in the decreasing order."""
    build = call.build
    first = scalars.scalar(build, start, "the start of vf.arange")
    element = _type_for_scalar(call, first, dtype, tuple(each for each in ALL if each != BF16))
    size = lane_count(element)
    steps = build.iota(I32, (size,), 0)
    direction = call.option(index_order, IndexOrder.INCREASE_ORDER, "index_order")
    if direction is IndexOrder.DECREASE_ORDER:
        steps = build.apply("sub", size - 1, steps)
    return Register.of(build.apply("add", build.cast(steps, element), call.scalar(first, element)))


def _bit_cast(call: Call, src: Any, dtype: Any = F32) -> Register:
    return call.labelled(call.register(src), dtype)


def _pair(call: Call, src0: Any, src1: Any, dtype: Any) -> tuple[Register | Mask, rows.Row, int]:
    """Return the first of two registers or masks under its label, the second's row, and a lane's width."""
    if isinstance(src0, Mask):
        width = stored_type(call.build, dtype).itemsize if dtype else src0.made_for
        return dataclasses.replace(src0, made_for=width), call.mask(src1, "its second source").row, width
    first = call.labelled(call.register(src0), dtype)
    return first, call.register(src1, "its second source").row, first.dtype.itemsize


def _interleave(call: Call, src0: Any, src1: Any, dtype: Any = None) -> tuple[Register | Mask, ...]:
    first, second, width = _pair(call, src0, src1, dtype)
    halves = rows.split(rows.interleaved(first.row, second, width), REGISTER_BYTES)
    return tuple(map(first.with_row, halves))


def _de_interleave(call: Call, src0: Any, src1: Any, dtype: Any = None) -> tuple[Register | Mask, ...]:
    first, second, width = _pair(call, src0, src1, dtype)
    return tuple(first.with_row(rows.every(first.row + second, width, 2, start)) for start in (0, 1))


def _is_upper(call: Call, part: Any) -> bool:
    return call.option(part, PackPart.LOWER, "part") is PackPart.UPPER


def _resized(call: Call, source: Register, dtype: Any, bits: int) -> Register:
    """Return the register under the label of the result. By default, an integer type of `bits` bits."""
    keeps_sign = source.dtype.kind == "int" and bits > source.dtype.bits
    name = f"i{bits}" if keeps_sign else f"u{bits}"
    if dtype is None and name not in BY_NAME:
        raise call.refuse("type", f"cannot make lanes of {bits} bits from {source.dtype}")
    return call.labelled(source, dtype or BY_NAME[name])


def _low_halves(row: rows.Row, width: int, is_upper: bool) -> rows.Row:
    """Return every second lane of `width` in one half of a row, and zeros in the other."""
    packed = rows.every(row, width, 2)
    return rows.zeros(_HALF) + packed if is_upper else packed + rows.zeros(_HALF)


def _pack(call: Call, src: Any, dtype: Any = None, part: Any = None) -> Register | Mask:
    is_upper = _is_upper(call, part)
    if isinstance(src, Mask):
        return src.with_row(_low_halves(src.row, 1, is_upper))
    source = call.register(src)
    result = _resized(call, source, dtype, source.dtype.bits // 2)
    if result.dtype.bits > 32:
        raise call.refuse("type", "gives lanes of at most 32 bits", "its dtype is that of the result")
    return result.with_row(_low_halves(source.row, result.dtype.itemsize, is_upper))


def _unpack(call: Call, src: Any, dtype: Any = None, part: Any = None) -> Register | Mask:
    half = slice(_HALF, None) if _is_upper(call, part) else slice(_HALF)
    if isinstance(src, Mask):
        return src.with_row(rows.spread(src.row[half], 1, 2))
    source = call.register(src)
    result = _resized(call, source, dtype, source.dtype.bits * 2)
    if result.dtype.bits < 16:
        raise call.refuse("type", "gives lanes of at least 16 bits", "its dtype is that of the result")
    if result.dtype.kind != "int":
        return result.with_row(rows.spread(source.row[half], result.dtype.itemsize // 2, 2))
    narrow = rows.read(call.build, source.row[half], BY_NAME[f"i{result.dtype.bits // 2}"])
    return Register.of(call.build.cast(narrow, result.dtype))


def permuted(call: Call, source: Register, positions: Register) -> Register:
    """Return the lanes of a register at the positions in another, which count modulo the number of lanes."""
    build = call.build
    element = source.type_to_move
    size = lane_count(element)
    if positions.dtype.itemsize != element.itemsize:
        problem = f"needs an index as wide as its {source.dtype} source, not {positions.dtype}"
        raise call.refuse("type", problem)
    wrapped = build.apply("and", positions.read(build, element.unsigned), size - 1)
    taken = build.call("take_lanes", [source.read(build, element), wrapped], ir.Var(element, (size,)))
    return source.with_row(rows.row_of(taken))


HANDLERS: dict[str, Handler] = {
    "full": _full,
    "arange": _arange,
    "bit_cast": _bit_cast,
    "interleave": _interleave,
    "de_interleave": _de_interleave,
    "pack": _pack,
    "unpack": _unpack,
}
