"""The registers that the outer kernel sets for register functions: the vector mask, and the control register.

Each is a variable of the whole program, since a call in a loop sees what a later line set an iteration ago.
In a kernel that sets none, folding leaves no trace of them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npujax.kernel import ir
from npujax.kernel.builder import FALSE
from npujax.ops.dtypes import BOOL, I64, U64
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.objects import member
from npujax.pypto.vf.enums import SaturationFlagMode

_ALL_ONES = U64.limits[1]
_GLOBAL_BIT = 60  # while it is set, the bits of FLOAT and CAST govern
_DEFAULT = 1 << _GLOBAL_BIT
_BITS = {
    SaturationFlagMode.FLOAT: 48,
    SaturationFlagMode.FLOAT8: 50,
    SaturationFlagMode.INT: 53,
    SaturationFlagMode.CAST: 59,
}


def vector_mask(build: Builder) -> tuple[ir.Var, ir.Var]:
    """Return the low and the high 64 bits of the vector mask."""
    low, high = (build.special_register(name, ir.Const(_ALL_ONES, U64)) for name in ("mask0", "mask1"))
    return low, high


def saturates(build: Builder, mode: SaturationFlagMode) -> ir.Var:
    """Return whether the kernel has turned this kind of saturation on."""
    return build.special_register(f"{mode.name.lower()}_saturates", FALSE)


def is_chosen(build: Builder, mode: SaturationFlagMode) -> ir.Var:
    """Return whether the kernel has turned this kind of saturation either on or off."""
    return build.special_register(f"{mode.name.lower()}_is_chosen", FALSE)


def _control(build: Builder) -> ir.Var:
    return build.special_register("ctrl", ir.Const(_DEFAULT, U64))


def _written(build: Builder) -> ir.Var:
    """Return the bits of the control register that the kernel has set, and not reset."""
    return build.special_register("ctrl_written", ir.Const(0, U64))


def _set_vec_mask(build: Builder, mask_high: Any, mask_low: Any) -> None:
    for register, half in zip(vector_mask(build), (mask_low, mask_high), strict=True):
        bits = scalars.integer(build, half, "each half of pl.set_vec_mask")
        build.emit(ir.Assign, register, build.convert(bits, U64))


def _reset_mask(build: Builder) -> None:
    _set_vec_mask(build, ir.Const(-1, I64), ir.Const(-1, I64))


def _set_mask_mode(build: Builder) -> None:
    """Do nothing: each tile operation sets its own mode, and `vf.get_mask_spr` reads the bits in either."""


def _field(build: Builder, first_bit: Any, last_bit: Any) -> tuple[int, int]:
    """Return the lowest bit of a field of the control register as a number, and the mask of all its bits."""
    first = scalars.constant(build, first_bit, "the first bit")
    last = scalars.constant(build, last_bit, "the last bit")
    if not 0 <= first <= last < U64.bits:
        message = f"bits {first} to {last} are no field of the control register"
        raise build.refuse("out-of-bounds", message, help="it has bits 0 to 63; give the lower bit first")
    lowest = 1 << first
    return lowest, (1 << (last + 1)) - lowest


def _write(build: Builder, field: int, bits: ir.Value, *, is_reset: bool = False) -> None:
    """Replace a field of the control register, and work out what operations must now do."""
    control = _control(build)
    written = _written(build)
    others = _ALL_ONES ^ field
    kept = build.apply("and", control, others)
    build.emit(ir.Assign, control, build.apply("or", kept, build.apply("and", bits, field)))
    marked = build.apply("and", written, others) if is_reset else build.apply("or", written, field)
    build.emit(ir.Assign, written, marked)
    for mode in _BITS:
        _update_saturation(build, mode)


def _update_saturation(build: Builder, mode: SaturationFlagMode) -> None:
    """Set what `is_chosen` and `saturates` return for a mode, after a write to the control register."""
    governing_bits = 1 << _BITS[mode]
    is_on = _is_enabled(build, mode)
    if mode in (SaturationFlagMode.FLOAT, SaturationFlagMode.CAST):
        governing_bits |= 1 << _GLOBAL_BIT
        is_on = build.apply("and", is_on, _any_set(build, _control(build), 1 << _GLOBAL_BIT))
    chosen = _any_set(build, _written(build), governing_bits)
    build.emit(ir.Assign, is_chosen(build, mode), chosen)
    build.emit(ir.Assign, saturates(build, mode), build.apply("and", chosen, is_on))


def _any_set(build: Builder, word: ir.Value, bits: int) -> ir.Value:
    return build.test("ne", build.apply("and", word, bits), 0)


def _enabling_comparison(mode: SaturationFlagMode) -> str:
    """Return how the bit of a mode compares with zero while it saturates. Only that of INT is set then."""
    return "ne" if mode is SaturationFlagMode.INT else "eq"


def _is_enabled(build: Builder, mode: SaturationFlagMode) -> ir.Value:
    return build.test(_enabling_comparison(mode), build.apply("and", _control(build), 1 << _BITS[mode]), 0)


def _set_ctrl_spr(build: Builder, first_bit: Any, last_bit: Any, value: Any) -> None:
    unit, field = _field(build, first_bit, last_bit)
    number = build.convert(scalars.scalar(build, value, "the value of pl.set_ctrl_spr"), U64)
    _write(build, field, build.apply("mul", number, unit))


def _get_ctrl_spr(build: Builder, first_bit: Any, last_bit: Any) -> ir.Value:
    unit, field = _field(build, first_bit, last_bit)
    return build.convert(build.apply("floordiv", build.apply("and", _control(build), field), unit), I64)


def _reset_ctrl_spr(build: Builder, first_bit: Any, last_bit: Any) -> None:
    _, field = _field(build, first_bit, last_bit)
    _write(build, field, ir.Const(_DEFAULT, U64), is_reset=True)


def _set_saturation_flag(build: Builder, mode: Any, enable: Any) -> None:
    bit = 1 << _BITS[member(build, mode, SaturationFlagMode, "mode")]
    is_set = build.test(_enabling_comparison(mode), scalars.truth(build, enable), ir.Const(False, BOOL))
    _write(build, bit, build.apply("mul", build.convert(is_set, U64), bit))


def _get_saturation_flag(build: Builder, mode: Any) -> ir.Value:
    return _is_enabled(build, member(build, mode, SaturationFlagMode, "mode"))


HANDLERS: dict[str, Callable[..., Any]] = {
    "set_vec_mask": _set_vec_mask,
    "reset_mask": _reset_mask,
    "set_mask_count": _set_mask_mode,
    "set_mask_norm": _set_mask_mode,
    "set_ctrl_spr": _set_ctrl_spr,
    "get_ctrl_spr": _get_ctrl_spr,
    "reset_ctrl_spr": _reset_ctrl_spr,
    "set_saturation_flag": _set_saturation_flag,
    "get_saturation_flag": _get_saturation_flag,
}
