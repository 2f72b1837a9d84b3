"""The `vf` operations that convert between types.

No value changes its position: a narrow one lies inside the bytes of its wide lane, where the layout says.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from npujax.diagnostics import Diagnostic, Location, warning
from npujax.kernel import ir
from npujax.kernel.builder import FALSE, TRUE
from npujax.ops.dtypes import BF16, BOOL, F8E4M3FN, F8E5M2, F16, F32, I8, I16, I32, I64, U8, U16, U32, DType
from npujax.ops.modes import Overflow, Rounding
from npujax.pypto import storage, types
from npujax.pypto.builder import Builder
from npujax.pypto.objects import stored_type
from npujax.pypto.operation import FLOATS, FP8
from npujax.pypto.types import FP4E1M2, FP4E2M1, FP8E8M0, HF8, INT4, StorageType
from npujax.pypto.vf import control, masking, rows
from npujax.pypto.vf.enums import CastLayout, SaturateMode, SaturationFlagMode, VFRoundMode
from npujax.pypto.vf.registers import REGISTER_BYTES, Call, Handler, Mask, Register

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
        widths = [each.bits * unit_size // 8 for each in (source, target)]
        ratio = max(widths) // min(widths)
        chosen = call.option(layout, CastLayout.ZERO, "layout")
        if 1 < ratio <= chosen.value:
            raise call.refuse(
                "type", f"takes layout ZERO or ONE from {source} to {target}, not {chosen.name}"
            )
        return _Layout(widths[0], widths[1], chosen.value % ratio, unit_size)

    @property
    def width(self) -> int:
        return max(self.source_width, self.target_width)

    @property
    def first_byte(self) -> int:
        """Where the source lies within a wide unit."""
        return self.position * self.source_width if self.source_width < self.width else 0

    def sources(self, register: Register) -> rows.Row:
        step = self.width // self.source_width
        return rows.every(register.row, self.source_width, step, self.first_byte // self.source_width)

    def placed(self, result: ir.Value) -> rows.Row:
        """Return the bytes of the register that holds these results, with zeros between narrow ones."""
        step = self.width // self.target_width
        row = rows.row_of(result)
        row *= REGISTER_BYTES // step // len(row)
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
    mode = call.option(round_mode, VFRoundMode.CAST_RINT, "round_mode")
    is_exact = target.kind == "float" and target.bits > source.bits
    if is_exact or "float" not in (source.kind, target.kind) or target == FP8E8M0:
        return Rounding.RINT
    names = ["RINT", "ROUND", "FLOOR", "CEIL", "TRUNC"]
    if target == HF8:
        names = ["ROUND", "HYBRID"]
    elif target in FP8:
        names = ["RINT"]
    elif (source, target) == (F32, F16):
        names.append("ODD")
    name = mode.name.removeprefix("CAST_")
    if target == HF8 and name in ("RINT", "HYBRID"):  # the first is the default, which cannot be meant
        if name == "HYBRID":
            call.build.warn("unsupported", "CAST_HYBRID is not published, so vf.astype rounds as CAST_ROUND")
        return Rounding.ROUND
    if name not in names:
        hint = f"it takes {', '.join(f'CAST_{each}' for each in names)}"
        raise call.refuse("type", f"cannot round from {source} to {target} with {mode.name}", hint)
    return Rounding[name]


def _can_overflow(source: Type, target: Type) -> bool:
    """Whether the conversion has a saturating form that differs from its plain one."""
    if target.kind != "float":
        return source.kind == "float" or target.bits < source.bits
    always_clamps = target in (FP4E2M1, FP4E1M2, FP8E8M0)
    narrows = target.bits < source.bits or (source, target) == (BF16, F16)
    return source.kind == "float" and narrows and not always_clamps


def _convert(build: Builder, x: ir.Value, target: Type, rounding: Rounding, saturates: bool) -> ir.Value:
    if isinstance(target, StorageType):
        return storage.encode(build, x, target, rounding, saturates=saturates)
    if not saturates:
        return build.cast(x, target, rounding)
    return build.cast(x, target, rounding, Overflow.FINITE if target.is_float else Overflow.SATURATE)


def _converted(
    call: Call, active: ir.Value, x: ir.Value, target: Type, rounding: Rounding, saturate: SaturateMode | None
) -> ir.Value:
    """Convert the active lanes. Without `saturate`, the control register decides what overflow gives."""
    build = call.build
    convert = partial(masking.computed, build, active, _convert, build, x, target, rounding)
    if not _can_overflow(x.dtype, target):
        return convert((x.dtype, target) == (I16, U32))
    if saturate is SaturateMode.OFF:
        return convert(False)
    saturated = partial(_saturated, build, active, x, target, convert)
    if saturate is SaturateMode.ON:
        return saturated()
    mode = SaturationFlagMode.FLOAT if target.kind == "float" else SaturationFlagMode.CAST
    plain = convert(False)
    if mode is SaturationFlagMode.CAST or target.bits == 8:  # a wider float shows its overflow as an infinity
        with build.when(build.test("eq", control.is_chosen(build, mode), FALSE)):
            masking.computed(build, active, _probe_overflow, call, x, plain, target, rounding)
    return masking.replaced_if(build, control.saturates(build, mode), plain, saturated)


def _saturated(
    build: Builder, active: ir.Value, x: ir.Value, target: Type, convert: Callable[[bool], ir.Value]
) -> ir.Value:
    result = convert(True)
    if target not in FP8:
        return result

    def with_nans() -> ir.Value:
        return build.select(masking.computed(build, active, build.test, "isnan", x), convert(False), result)

    mode = SaturationFlagMode.FLOAT8
    keeps_nan = build.test("ne", control.is_chosen(build, mode), control.saturates(build, mode))
    return masking.replaced_if(build, keeps_nan, result, with_nans)


def _probe_overflow(call: Call, x: ir.Value, plain: ir.Value, target: Type, rounding: Rounding) -> ir.Value:
    """Have a check report a lane whose result depends on whether the chip saturates by default."""
    build = call.build
    clamped = _convert(build, x, target, rounding, saturates=True)
    differs = build.test("ne", plain, clamped)
    if x.dtype.is_float:
        differs = build.apply("and", differs, build.test("eq", x, x))
    size = max(x.shape, default=1)
    masking.warn_where(build, differs, size, partial(_overflow, build.at, target))
    return differs


def _overflow(at: Location, target: Type, lane: int) -> Diagnostic:
    message = (
        f"value {lane} of vf.astype does not fit {target}; it is not clamped here, but may be on a device"
    )
    return warning("cast-overflow", message, at, help="pass saturate=pl.SaturateMode.ON or OFF")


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
        call.option(saturate, SaturateMode.OFF, "saturate")
    places = _Layout.of(call, source, target, layout)
    active = TRUE if preg is None else places.active(call, call.mask(preg))
    has_codes = isinstance(source, StorageType) or isinstance(target, StorageType)
    x = (rows.read if has_codes else rows.operand)(build, places.sources(register), register.dtype)
    if isinstance(source, StorageType):
        codes = storage.unpack(build, x, 0) if source.is_packed else x
        result: ir.Value = storage.decode(build, codes, source, held)
    else:
        result = _converted(call, active, x, target, rounding, saturate)
    result = masking.filled(build, active, result)
    if types.is_packed(target):
        result = storage.pack(build, result, 0)
    return Register(places.placed(result), held, types.storage_of(dtype))


def _muls_cast(
    call: Call, src: Any, scalar: Any, preg: Any, dtype: Any = None, layout: Any = None, mode: Any = None
) -> Register:
    build = call.build
    source = call.source(src, (F32,))
    if dtype is not None and stored_type(build, dtype) != F16:
        raise call.refuse("type", f"gives f16, not {types.storage_of(dtype) or stored_type(build, dtype)}")
    masking.require_zeroing(call, mode)
    places = _Layout.of(call, F32, F16, layout)
    active = places.active(call, call.mask(preg))
    product = masking.computed(
        build, active, build.apply, "mul", source.operand(build), call.scalar(scalar, F32)
    )
    result = _converted(call, active, product, F16, Rounding.ROUND, None)
    return Register(places.placed(masking.filled(build, active, result)), F16)


def _exp_sub(
    call: Call, src0: Any, src1: Any, preg: Any, layout: Any = None, dtype: Any = None, mode: Any = None
) -> Register:
    """The result is f32 whatever `dtype` says, as the chip has no other form."""
    build = call.build
    first = call.source(src0, FLOATS)
    masking.require_zeroing(call, mode)
    places = _Layout.of(call, first.dtype, F32, layout)
    active = places.active(call, call.mask(preg))
    registers = (first, call.register(src1, "its second source"))
    operands = [rows.operand(build, places.sources(each), first.dtype) for each in registers]

    def formula() -> ir.Value:
        return build.apply("exp", build.apply("sub", *(build.cast(each, F32) for each in operands)))

    return Register.of(masking.filled(build, active, masking.computed(build, active, formula)))


HANDLERS: dict[str, Handler] = {"astype": _astype, "muls_cast": _muls_cast, "exp_sub": _exp_sub}
