"""The `vf` operations that compute each lane from the same lane of their sources."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import BF16, F16, F32, I8, I16, I32, I64, U64, DType, nearest_float
from npujax.ops.modes import Overflow
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.operation import ALL, FLOATS, FROM_16_BITS, INTEGERS, DTypes
from npujax.pypto.vf import control, masking
from npujax.pypto.vf.calls import Call, Handler
from npujax.pypto.vf.enums import SaturationFlagMode
from npujax.pypto.vf.registers import Register, lane_count

Formula = Callable[..., ir.Value]  # takes the builder, and then the operands

PRODUCTS = (*FROM_16_BITS, *FLOATS)
_SIGNED = (I8, I16, I32, I64, *FLOATS)


@dataclass(frozen=True)
class Lanewise:
    """One operation. All its operands and its result have one type."""

    dtypes: DTypes
    formula: Formula
    saturable: bool = False  # an integer result may overflow, and so obeys the control register
    subtracts: bool = False  # so its exact result may be negative, even for unsigned operands
    chooses: bool = False  # it gives one of its operands, so the chip never saturates it


def _named(name: str) -> Formula:
    """Return the formula that is one row of the op tables."""
    return lambda build, *operands: build.apply(name, *operands)


def _quotient(build: Builder, dividend: ir.Value, divisor: ir.Value) -> ir.Value:
    if not divisor.dtype.is_float:
        is_zero = build.test("eq", divisor, 0)
        message = "vf.div divides by zero in lane {}; the result is undefined, and has all bits set here"
        hint = "leave such lanes out of the mask"
        masking.warn_in_lanes(build, is_zero, lane_count(divisor.dtype), "divide-by-zero", message, hint)
    return build.apply("div", dividend, divisor)


def _logarithm(base: float, build: Builder, x: ir.Value) -> ir.Value:
    factor = float(nearest_float(1 / math.log(base), x.dtype))
    return build.apply("mul", build.apply("log", x), ir.Const(factor, x.dtype))


def _distance(build: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    return build.apply("abs", build.apply("sub", a, b))


def _leaky(build: Builder, x: ir.Value, slope: ir.Value) -> ir.Value:
    # A Select, even for scalars: a branch cannot stand under a mask.
    product = build.apply("mul", x, slope)
    return build.define(ir.Select, x.dtype, build.test("ge", x, 0), x, product, shape=product.shape)


def _multiply_add(build: Builder, a: ir.Value, b: ir.Value, addend: ir.Value) -> ir.Value:
    if a.dtype.is_float:
        return build.apply("fma", a, b, addend)
    return build.apply("add", build.apply("mul", a, b), addend)


_ADD = Lanewise(ALL, _named("add"), saturable=True)
_SUBTRACT = Lanewise(ALL, _named("sub"), saturable=True, subtracts=True)
_LARGER = Lanewise(ALL, _named("maximum"), chooses=True)
_SMALLER = Lanewise(ALL, _named("minimum"), chooses=True)
_LEAKY = Lanewise(FLOATS, _leaky)

_UNARY = {
    "abs": Lanewise(_SIGNED, _named("abs"), saturable=True),
    "neg": Lanewise(_SIGNED, _named("neg"), saturable=True),
    "relu": Lanewise((I32, I64, *FLOATS), _named("relu")),
    "truncate": Lanewise((*FLOATS, BF16), _named("trunc")),
    "exp": Lanewise(FLOATS, _named("exp")),
    "sqrt": Lanewise(FLOATS, _named("sqrt")),
    "ln": Lanewise(FLOATS, _named("log")),
    "log": Lanewise(FLOATS, _named("log")),
    "log2": Lanewise(FLOATS, partial(_logarithm, 2)),
    "log10": Lanewise(FLOATS, partial(_logarithm, 10)),
}
_BINARY = {
    "add": _ADD,
    "sub": _SUBTRACT,
    "mul": Lanewise((*PRODUCTS, BF16), _named("mul"), saturable=True),
    "div": Lanewise(PRODUCTS, _quotient),
    "max": _LARGER,
    "min": _SMALLER,
    "abs_sub": Lanewise((I64, *FLOATS), _distance),
}
_WITH_SCALAR = {
    "adds": _ADD,
    "subs": _SUBTRACT,
    "muls": Lanewise(PRODUCTS, _named("mul"), saturable=True),
    "maxs": _LARGER,
    "mins": _SMALLER,
    "leaky_relu": _LEAKY,
}
_SHIFTS = {
    "shift_left": Lanewise(INTEGERS, _named("shl")),
    "shift_right": Lanewise(INTEGERS, _named("shr")),
}
_AXPY = Lanewise((I64, U64, *FLOATS), _multiply_add)
_MUL_ADD_DST = Lanewise((*PRODUCTS, BF16), _multiply_add, saturable=True)
_MUL_DST_ADD = Lanewise((*FLOATS, BF16), _multiply_add)


def _apply(call: Call, op: Lanewise, dtype: DType, operands: list[Any], preg: Any, mode: Any) -> Register:
    """Return the result of an operation on registers and converted scalars."""
    build = call.build
    mask = call.mask(preg)
    kept = masking.kept_bytes(call, mask, mode, dtype.itemsize)
    values = [each.operand(build, dtype) if isinstance(each, Register) else each for each in operands]
    active = mask.active(build, dtype.itemsize)
    with masking.only_in(build, active):
        result = op.formula(build, *values)
    result = _saturated_if_asked(build, op, active, values, result)
    if any(kept):
        return masking.chosen(build, mask, Register.of(result), kept)
    return Register.of(masking.filled(build, active, result))


def _saturated_if_asked(
    build: Builder, op: Lanewise, active: ir.Value, operands: list[ir.Value], plain: ir.Value
) -> ir.Value:
    """Return the plain result, or a clamped one if the control register says so. Folding drops the other."""
    dtype = plain.dtype
    if dtype == F16 and not op.chooses:
        mode = SaturationFlagMode.FLOAT
    elif op.saturable and not dtype.is_float and dtype.bits < 64:
        mode = SaturationFlagMode.INT
    else:
        return plain
    result = build.copy(plain)
    with build.when(control.saturates(build, mode)):
        with masking.only_in(build, active):
            clamped = _finite(build, plain) if dtype == F16 else _clamped(build, op, operands)
        build.emit(ir.Assign, result, clamped)
    return result


def _finite(build: Builder, x: ir.Value) -> ir.Value:
    return build.cast(build.cast(x, F32), x.dtype, overflow=Overflow.FINITE)


def _clamped(build: Builder, op: Lanewise, operands: list[ir.Value]) -> ir.Value:
    """Compute in 64 bits, where nothing overflows, and clamp the result."""
    dtype = operands[0].dtype
    wide = U64 if dtype.kind == "uint" and not op.subtracts else I64
    exact = op.formula(build, *(build.convert(operand, wide) for operand in operands))
    return build.cast(exact, dtype, overflow=Overflow.SATURATE)


# Functions always round only once here, so `precision` changes nothing.


def _unary(
    op: Lanewise, call: Call, src: Any, preg: Any, mode: Any = None, precision: Any = None
) -> Register:
    source = call.source(src, op.dtypes)
    return _apply(call, op, source.dtype, [source], preg, mode)


def _binary(
    op: Lanewise, call: Call, src0: Any, src1: Any, preg: Any, mode: Any = None, precision: Any = None
) -> Register:
    first = call.source(src0, op.dtypes)
    return _apply(call, op, first.dtype, [first, call.register(src1, "its second source")], preg, mode)


def _with_scalar(op: Lanewise, call: Call, src: Any, scalar: Any, preg: Any, mode: Any = None) -> Register:
    source = call.source(src, op.dtypes)
    return _apply(call, op, source.dtype, [source, call.scalar(scalar, source.dtype)], preg, mode)


def _prelu(call: Call, src: Any, slope: Any, preg: Any, mode: Any = None) -> Register:
    return _binary(_LEAKY, call, src, slope, preg, mode)


def _axpy(call: Call, src: Any, scalar: Any, preg: Any, mode: Any = None) -> Register:
    source = call.source(src, _AXPY.dtypes)
    operands = [source, call.scalar(scalar, source.dtype), masking.accumulator(call)]
    return _apply(call, _AXPY, source.dtype, operands, preg, mode)


def _mul_add_dst(call: Call, src0: Any, src1: Any, preg: Any, mode: Any = None) -> Register:
    first = call.source(src0, _MUL_ADD_DST.dtypes)
    operands = [first, call.register(src1, "its second source"), masking.accumulator(call)]
    return _apply(call, _MUL_ADD_DST, first.dtype, operands, preg, mode)


def _mul_dst_add(call: Call, src0: Any, src1: Any, preg: Any, mode: Any = None) -> Register:
    first = call.source(src0, _MUL_DST_ADD.dtypes)
    operands = [masking.accumulator(call), first, call.register(src1, "its second source")]
    return _apply(call, _MUL_DST_ADD, first.dtype, operands, preg, mode)


def _axpy_acc(call: Call, dst: Any, src: Any, scalar: Any, preg: Any, mode: Any = None) -> Register:
    return _axpy(call.into(dst), src, scalar, preg, mode)


def _accumulating(
    handler: Handler, call: Call, dst: Any, src0: Any, src1: Any, preg: Any, mode: Any = None
) -> Register:
    """Do as `handler`, in the newer spelling that has the old value as its first argument."""
    return handler(call.into(dst), src0, src1, preg, mode)


def _shift(
    op: Lanewise, call: Call, src: Any, shift: Any, preg: Any, mode: Any = None, dtype: Any = None
) -> Register:
    build = call.build
    source = call.source(call.labelled(call.register(src), dtype), op.dtypes)
    if not isinstance(shift, Register):
        count = build.convert(scalars.integer(build, shift, f"the count of vf.{call.name}"), I64)
        # Converted as it is, a count of 256 would be 0 in eight bits.
        limited = scalars.binary(build, "minnum", count, ir.Const(source.dtype.bits, I64))
        shift = build.convert(limited, source.dtype)
    return _apply(call, op, source.dtype, [source, shift], preg, mode)


HANDLERS: dict[str, Handler] = {
    **{name: partial(_unary, op) for name, op in _UNARY.items()},
    **{name: partial(_binary, op) for name, op in _BINARY.items()},
    **{name: partial(_with_scalar, op) for name, op in _WITH_SCALAR.items()},
    **{name: partial(_shift, op) for name, op in _SHIFTS.items()},
    "prelu": _prelu,
    "axpy": _axpy,
    "mul_add_dst": _mul_add_dst,
    "mul_dst_add": _mul_dst_add,
    "axpy_acc": _axpy_acc,
    "mul_add_dst_acc": partial(_accumulating, _mul_add_dst),
    "mul_dst_add_acc": partial(_accumulating, _mul_dst_add),
}
