"""The `vf` operations that convert between types.

No value changes its position: a narrow one lies inside the bytes of its wide lane, where the layout says.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from npujax.diagnostics import warning
from npujax.kernel import ir
from npujax.kernel.builder import TRUE
from npujax.ops.dtypes import BF16, BOOL, F8E4M3FN, F8E5M2, F16, F32, I8, I16, I32, I64, U8, U16, U32, DType
from npujax.ops.modes import Rounding
from npujax.pypto import storage, types
from npujax.pypto.objects import stored_type
from npujax.pypto.operation import FLOATS, FP8
from npujax.pypto.types import FP4E1M2, FP4E2M1, FP8E8M0, HF8, INT4, StorageType
from npujax.pypto.vf import masking, rows
from npujax.pypto.vf.calls import Call, Handler
from npujax.pypto.vf.enums import CastLayout, SaturateMode, VFRoundMode
from npujax.pypto.vf.overflow import Conversion
from npujax.pypto.vf.registers import REGISTER_BYTES, Mask, Register

Type = DType | StorageType

TARGETS: dict[Type, tuple[Type, ...]] = {
    INT4: (I16, F16, BF16),
    I8: (I16, I32, F16),
    U8: (U16, U32, F16),
    I16: (INT4, U8, I32, U32, F16, F32),
    U16: (U8, U32),
    I32: (U8, I16, U16, I64, F32),
    U32: (U8, I16, U16),
    I64: (I32, F32),
    FP4E2M1: (BF16,),
    FP4E1M2: (BF16,),
    FP8E8M0: (BF16,),
    HF8: (F16, F32),
    F8E4M3FN: (F32,),
    F8E5M2: (F32,),
    F16: (INT4, I8, U8, I16, I32, HF8, BF16, F32),
    BF16: (I32, FP4E2M1, FP4E1M2, FP8E8M0, F16, F32),
    F32: (I16, I32, I64, HF8, F8E4M3FN, F8E5M2, F16, BF16),
}


@dataclass(frozen=True)
class _Layout:
    """Where the values of one cast lie. Two 4-bit values share a byte, and go together as one *unit*."""

    source_width: int  # the bytes of a unit
    target_width: int
    position: int  # which part of a wide unit the narrow one is
    unit_size: int  # the values in a unit

    @staticmethod
    def of(call: Call, source: Type, target: Type, layout: Any) -> _Layout:
        unit_size = 2 if types.is_packed(source) or types.is_packed(target) else 1
        source_width = source.bits * unit_size // 8
        target_width = target.bits * unit_size // 8
        ratio = max(source_width, target_width) // min(source_width, target_width)
        chosen = call.option(layout, CastLayout.ZERO, "layout")
        if 1 < ratio <= chosen.value:
            raise call.refuse(
                "type", f"takes layout ZERO or ONE from {source} to {target}, not {chosen.name}"
            )
        return _Layout(source_width, target_width, chosen.value % ratio, unit_size)

    @property
    def width(self) -> int:
        return max(self.source_width, self.target_width)

    @property
    def first_byte(self) -> int:
        """Where the source lies within a wide unit."""
        return self.position * self.source_width if self.source_width < self.width else 0

    def sources(self, register: Register) -> rows.Row:
        """Return the bytes of the values that are converted."""
        step = self.width // self.source_width
        return rows.every(register.row, self.source_width, step, self.first_byte // self.source_width)

    def placed(self, result: ir.Value) -> rows.Row:
        """Return the bytes of the register that holds these results, with zeros between narrow ones."""
        step = self.width // self.target_width
        row = rows.row_of(result)
        row *= REGISTER_BYTES // step // len(row)  # a single result serves for every lane
        return rows.spread(row, self.target_width, step, self.position if step > 1 else 0)

    def active(self, call: Call, mask: Mask) -> ir.Value:
        """Return the flag of each value. The mask is read where the source lies."""
        flags = mask.row[self.first_byte :: self.width]
        if not any(flags) and any(mask.row) and mask.made_for > self.source_width:
            cause = f"its mask is for {8 * mask.made_for}-bit lanes, and has no bit where this layout reads"
            hint = f"make the mask for {8 * self.source_width}-bit lanes, as the source has"
            message = f"vf.{call.name} gives only zeros: {cause}"
            call.build.warnings.append(warning("mask-mismatch", message, call.build.at, help=hint))
        active = mask.active(call.build, self.width, self.first_byte)
        if self.unit_size == 1 or isinstance(active, ir.Const):
            return active
        return rows.read(call.build, rows.repeated(flags, 1, self.unit_size), BOOL)


def _rounding(call: Call, round_mode: Any, source: Type, target: Type) -> Rounding:
    """Return how a cast rounds. One that has no choice ignores the mode."""
    mode = call.option(round_mode, VFRoundMode.CAST_RINT, "round_mode")
    is_exact = target.kind == "float" and target.bits > source.bits
    is_between_integers = "float" not in (source.kind, target.kind)
    if is_exact or is_between_integers or target == FP8E8M0:
        return Rounding.RINT
    if target == HF8 and mode is VFRoundMode.CAST_HYBRID:
        call.build.warn("unsupported", "CAST_HYBRID is not published, so vf.astype rounds as CAST_ROUND")
        return Rounding.ROUND
    if target == HF8 and mode is VFRoundMode.CAST_RINT:  # the default, which HF8 does not have
        return Rounding.ROUND
    allowed = _rounding_modes(source, target)
    if mode.name not in allowed:
        problem = f"cannot round from {source} to {target} with {mode.name}"
        raise call.refuse("type", problem, f"it takes {', '.join(allowed)}")
    return Rounding[mode.name.removeprefix("CAST_")]


def _rounding_modes(source: Type, target: Type) -> list[str]:
    if target == HF8:
        return ["CAST_ROUND", "CAST_HYBRID"]
    if target in FP8:
        return ["CAST_RINT"]
    usual = ["CAST_RINT", "CAST_ROUND", "CAST_FLOOR", "CAST_CEIL", "CAST_TRUNC"]
    return [*usual, "CAST_ODD"] if (source, target) == (F32, F16) else usual


def _astype(
    call: Call,
    src: Any,
    preg: Any = None,
    dtype: Any = None,
    layout: Any = None,
    round_mode: Any = None,
    saturate: Any = None,
    mode: Any = None,
) -> Register:
    build = call.build
    register = call.register(src)
    source = register.storage or register.dtype
    held = stored_type(build, dtype)
    target = types.storage_of(dtype) or held
    if target not in TARGETS.get(source, ()):
        hint = f"from {source} it gives {', '.join(map(str, TARGETS.get(source, ['nothing'])))}"
        raise call.refuse("type", f"does not convert {source} to {target}", hint)
    masking.require_zeroing(call, mode)
    rounding = _rounding(call, round_mode, source, target)
    if saturate is not None:
        saturate = call.option(saturate, SaturateMode.OFF, "saturate")
    places = _Layout.of(call, source, target, layout)
    active = TRUE if preg is None else places.active(call, call.mask(preg))
    if isinstance(source, StorageType) or isinstance(target, StorageType):
        x = rows.read(build, places.sources(register), register.dtype)  # codes come in whole arrays
    else:
        x = rows.operand(build, places.sources(register), register.dtype)
    if isinstance(source, StorageType):
        codes = storage.unpack(build, x, 0) if source.is_packed else x
        result: ir.Value = storage.decode(build, codes, source, held)
    else:
        result = Conversion(build, active, x, target, rounding).result(saturate)
    result = masking.filled(build, active, result)
    if types.is_packed(target):
        result = storage.pack(build, result, 0)
    return Register(places.placed(result), held, types.storage_of(dtype))


def _muls_cast(
    call: Call, src: Any, scalar: Any, preg: Any, dtype: Any = None, layout: Any = None, mode: Any = None
) -> Register:
    build = call.build
    source = call.source(src, (F32,))
    call.element_type(dtype or F16, (F16,))
    masking.require_zeroing(call, mode)
    places = _Layout.of(call, F32, F16, layout)
    active = places.active(call, call.mask(preg))
    factors = (source.operand(build), call.scalar(scalar, F32))
    with masking.only_in(build, active):
        product = build.apply("mul", *factors)
    result = Conversion(build, active, product, F16, Rounding.ROUND).result(saturate=None)
    return Register(places.placed(masking.filled(build, active, result)), F16)


def _exp_sub(
    call: Call, src0: Any, src1: Any, preg: Any, layout: Any = None, dtype: Any = None, mode: Any = None
) -> Register:
    """Return exp(a - b) in f32, whatever `dtype` says, as the chip has no other form."""
    build = call.build
    first = call.source(src0, FLOATS)
    masking.require_zeroing(call, mode)
    places = _Layout.of(call, first.dtype, F32, layout)
    active = places.active(call, call.mask(preg))
    registers = (first, call.register(src1, "its second source"))
    operands = [rows.operand(build, places.sources(each), first.dtype) for each in registers]
    with masking.only_in(build, active):
        difference = build.apply("sub", *(build.cast(each, F32) for each in operands))
        result = build.apply("exp", difference)
    return Register.of(masking.filled(build, active, result))


HANDLERS: dict[str, Handler] = {"astype": _astype, "muls_cast": _muls_cast, "exp_sub": _exp_sub}
