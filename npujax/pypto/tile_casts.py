"""The tile operations that convert from one type to another, with PyPTO's rules of rounding and overflow."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import BF16, F8E4M3FN, F8E5M2, F16, F32, I8, I16, I32, I64, U8, U16, U32, DType
from npujax.ops.modes import Overflow, Rounding
from npujax.ops.sizes import ceil_div
from npujax.pypto import storage
from npujax.pypto.builder import Builder
from npujax.pypto.objects import member, stored_type
from npujax.pypto.operation import FLOATS, DTypes, Operation, bounded
from npujax.pypto.terms import Term
from npujax.pypto.tile_arithmetic import PRODUCTS, Line, elementwise
from npujax.pypto.types import (
    FP4E1M2,
    FP4E2M1,
    HF8,
    ElementType,
    QuantMode,
    RoundMode,
    StorageType,
    storage_of,
)

Conversion = Callable[[ir.Value], ir.Value]

_TARGETS: dict[ElementType, tuple[ElementType, ...]] = {
    F32: (F32, F16, BF16, I16, I32, I64, F8E4M3FN, F8E5M2, HF8),
    F16: (F32, I8, U8, I16, I32, HF8),
    BF16: (F32, F16, I32, FP4E2M1, FP4E1M2),
    U8: (F16, U16),
    I8: (F16, I16, I32),
    I16: (F16, F32, I32, U32, U8),
    I32: (F32, I64, I16, U16, U8),
    U32: (U8, U16, I16),
    I64: (F32, I32),
    F8E4M3FN: (F32,),
    F8E5M2: (F32,),
    HF8: (F32,),
    FP4E2M1: (BF16,),
    FP4E1M2: (BF16,),
}
_WRAPPING = {(F16, I8), (F16, U8), (F16, I16), (F32, I16), (I32, I16), (I64, I32)}


def _rounding(build: Builder, mode: Any, source: ElementType, target: ElementType) -> Rounding:
    name = member(build, mode, RoundMode, "mode").name.removeprefix("CAST_")
    if name == "NONE" or (name == "ODD" and (source, target) != (F32, F16)):
        return Rounding.TRUNC if source.is_float and not target.is_float else Rounding.RINT
    return Rounding[name]


def _overflow(source: DType, target: DType) -> Overflow:
    """Return what the chip does beyond the target's range. Each pair of types sets that for itself."""
    if (source, target) in _WRAPPING:
        return Overflow.WRAP
    if source.is_float and target.is_float and target != F32:
        return Overflow.FINITE
    return Overflow.SATURATE


def _conversion(call: Operation, source: ElementType, target: ElementType, mode: Any) -> Conversion:
    """Return a function that emits the conversion. From a type to itself, it rounds to a whole number."""
    if target not in _TARGETS.get(source, ()):
        hint = f"from {source} it gives {', '.join(map(str, _TARGETS.get(source, ['nothing'])))}"
        raise call.build.refuse("type", f"pl.{call.name} does not convert {source} to {target}", help=hint)
    rounding = _rounding(call.build, mode, source, target)
    if isinstance(target, StorageType):
        rounding = Rounding.ROUND if target == HF8 else rounding
        return partial(storage.encode, call.build, storage=target, rounding=rounding, saturates=True)
    if isinstance(source, StorageType):
        return partial(storage.decode, call.build, storage=source, dtype=target)
    if source == target:
        return partial(call.build.apply, rounding.value)
    if target in (F8E4M3FN, F8E5M2):
        rounding = Rounding.RINT
    return partial(call.build.cast, dtype=target, rounding=rounding, overflow=_overflow(source, target))


def _cast(call: Operation, out: Any, src: Any, *, mode: Any = RoundMode.CAST_ROUND) -> None:
    target = call.tile(out, packed=True)
    source = call.tile(src, packed=True)
    types = (src.storage or source.view.dtype, out.storage or target.view.dtype)
    convert = _conversion(call, *types, mode)
    if out.is_packed or src.is_packed:
        _cast_pairs(call, target, source, out.is_packed, convert)
    else:
        elementwise(call, [target], [source], lambda x: [convert(x)], in_place=types == (F32, F16))


def _cast_pairs(
    call: Operation, target: ir.Region, source: ir.Region, packs: bool, convert: Conversion
) -> None:
    """Convert to or from a 4-bit type, whose region counts bytes."""
    source = call.valid_part(source, *target.valid)
    pairs, wide = (target, source) if packs else (source, target)
    rows = min(pairs.view.shape[0], wide.view.shape[0])
    count = min(pairs.view.shape[1], ceil_div(wide.view.shape[1], 2))
    valid_bytes = (Term(call.build, pairs.valid[1]) + 1) // 2
    pairs = bounded(dataclasses.replace(pairs, valid=(pairs.valid[0], valid_bytes.value)), (rows, count))
    wide = bounded(wide, (rows, 2 * count))
    with call.instruction():
        if packs:
            call.write(pairs, storage.pack(call.build, convert(call.read_padded(wide)), axis=1))
        else:
            call.write(wide, convert(storage.unpack(call.build, call.read(pairs), axis=1)))


def _then_cast(
    op: str,
    then_relu: bool,
    dtypes: DTypes,
    call: Operation,
    out: Any,
    lhs: Any,
    rhs: Any,
    *,
    target_type: Any,
    mode: Any = RoundMode.CAST_ROUND,
) -> None:
    """The chip leaves the unconverted result in `lhs`."""
    result_type = storage_of(target_type) or stored_type(call.build, target_type)
    target = call.tile(out, result_type)
    first = call.tile(lhs, *dtypes)
    convert = _conversion(call, first.view.dtype, result_type, mode)

    def formula(a: ir.Value, b: ir.Value) -> list[ir.Value]:
        result = call.build.apply(op, a, b)
        if then_relu:
            result = call.build.apply("relu", result)
        return [result, convert(result)]

    elementwise(call, [first, target], [first, call.like(rhs, first)], formula)


def _column(call: Operation, given: Any, target: ir.Region) -> Line:
    """Return an operand that has one float32 for each row of the target."""
    region = call.tile(given, F32)
    call.require_line(region, target, flat_axis=1)
    return Line(region, flat_axis=1)


def _quant(
    call: Operation, out: Any, src: Any, scale: Any, *, mode: Any = QuantMode.SYM, offset: Any = None
) -> None:
    build = call.build
    is_asymmetric = member(build, mode, QuantMode, "mode") is QuantMode.ASYM
    if is_asymmetric != (offset is not None):
        raise build.refuse("type", "pl.quant takes an offset with QuantMode.ASYM, and only then")
    target = call.tile(out, U8 if is_asymmetric else I8)
    columns = [_column(call, scale, target)]
    if is_asymmetric:
        columns.append(_column(call, offset, target))

    def formula(x: ir.Value, factor: ir.Value, shift: ir.Value | None = None) -> list[ir.Value]:
        scaled = build.apply("mul", x, factor)
        if shift is not None:
            scaled = build.apply("add", scaled, shift)
        return [build.cast(build.apply("rint", scaled), target.view.dtype, overflow=Overflow.SATURATE)]

    elementwise(call, [target], [call.tile(src, F32), *columns], formula, in_place=False)


def _dequant(call: Operation, out: Any, src: Any, scale: Any, offset: Any) -> None:
    build = call.build

    def formula(x: ir.Value, factor: ir.Value, shift: ir.Value) -> list[ir.Value]:
        return [build.apply("mul", build.apply("sub", build.cast(x, F32), shift), factor)]

    target = call.tile(out, F32)
    columns = [_column(call, scale, target), _column(call, offset, target)]
    elementwise(call, [target], [call.tile(src, I8, I16), *columns], formula, in_place=False)


OPERATIONS: dict[str, Callable[..., None]] = {
    "cast": _cast,
    "add_relu_cast": partial(_then_cast, "add", True, FLOATS),
    "sub_relu_cast": partial(_then_cast, "sub", True, FLOATS),
    "mul_cast": partial(_then_cast, "mul", False, PRODUCTS),
    "quant": _quant,
    "dequant": _dequant,
}
