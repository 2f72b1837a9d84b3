"""Emits the conversion of values to another type, with what it gives for those that do not fit.

That is chosen by the call's `saturate=` or, if it has none, by the control register.
"""

from __future__ import annotations

from dataclasses import dataclass

from npujax.kernel import ir
from npujax.kernel.builder import FALSE
from npujax.ops.dtypes import BF16, F16, I16, U32, DType
from npujax.ops.modes import Overflow, Rounding
from npujax.pypto import storage
from npujax.pypto.builder import Builder
from npujax.pypto.operation import FP8
from npujax.pypto.types import FP4E1M2, FP4E2M1, FP8E8M0, StorageType
from npujax.pypto.vf import control, masking
from npujax.pypto.vf.enums import SaturateMode, SaturationFlagMode

_ALWAYS_CLAMPED = (FP4E2M1, FP4E1M2, FP8E8M0)


@dataclass(frozen=True)
class Conversion:
    """The conversion of the active ones among some values. The other results hold anything."""

    build: Builder
    active: ir.Value
    values: ir.Value
    target: DType | StorageType
    rounding: Rounding

    def result(self, saturate: SaturateMode | None) -> ir.Value:
        if (self.values.dtype, self.target) == (I16, U32):  # the chip has only this form
            return self._converted(saturates=True)
        if saturate is SaturateMode.OFF or not self._can_overflow():
            return self._converted(saturates=False)
        if saturate is SaturateMode.ON:
            return self._saturated()
        return self._as_control_register_says()

    def _can_overflow(self) -> bool:
        """Whether the conversion has a saturating form that differs from its plain one."""
        source = self.values.dtype
        narrows = self.target.bits < source.bits
        if self.target.kind != "float":
            return source.is_float or narrows
        if not source.is_float or self.target in _ALWAYS_CLAMPED:
            return False
        return narrows or (source, self.target) == (BF16, F16)

    def _converted(self, *, saturates: bool) -> ir.Value:
        build = self.build
        with masking.only_in(build, self.active):
            if isinstance(self.target, StorageType):
                return storage.encode(build, self.values, self.target, self.rounding, saturates=saturates)
            clamping = Overflow.FINITE if self.target.is_float else Overflow.SATURATE
            overflow = clamping if saturates else Overflow.WRAP
            return build.cast(self.values, self.target, self.rounding, overflow)

    def _saturated(self) -> ir.Value:
        """Return clamped results. NaN gives zero, unless the kernel has turned that off for 8-bit floats."""
        build = self.build
        clamped = self._converted(saturates=True)
        if self.target not in FP8:
            return clamped
        result = build.copy(clamped)
        mode = SaturationFlagMode.FLOAT8
        is_turned_off = build.test("ne", control.is_chosen(build, mode), control.saturates(build, mode))
        with build.when(is_turned_off):
            with masking.only_in(build, self.active):
                is_nan = build.test("isnan", self.values)
            build.emit(ir.Assign, result, build.select(is_nan, self._converted(saturates=False), clamped))
        return result

    def _as_control_register_says(self) -> ir.Value:
        build = self.build
        mode = SaturationFlagMode.FLOAT if self.target.kind == "float" else SaturationFlagMode.CAST
        plain = self._converted(saturates=False)
        # A wider float shows its overflow as an infinity, and a probe would make a check compute its values.
        if mode is SaturationFlagMode.CAST or self.target.bits == 8:
            with build.when(build.test("eq", control.is_chosen(build, mode), FALSE)):
                self._warn_of_overflow(plain)
        result = build.copy(plain)
        with build.when(control.saturates(build, mode)):
            build.emit(ir.Assign, result, self._saturated())
        return result

    def _warn_of_overflow(self, plain: ir.Value) -> None:
        """Have a check report a value whose result depends on whether the chip saturates by default."""
        build = self.build
        clamped = self._converted(saturates=True)
        message = (
            f"value {{}} of vf.astype does not fit {self.target}; "
            "it is not clamped here, but may be on a device"
        )
        hint = "pass saturate=pl.SaturateMode.ON or OFF"
        with masking.only_in(build, self.active):
            differs = build.test("ne", plain, clamped)
            if self.values.dtype.is_float:
                is_number = build.test("eq", self.values, self.values)
                differs = build.apply("and", differs, is_number)
            size = max(self.values.shape, default=1)
            masking.warn_in_lanes(build, differs, size, "cast-overflow", message, hint)
