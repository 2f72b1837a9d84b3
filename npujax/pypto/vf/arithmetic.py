"""The `vf` operations that compute each lane from the same lane of their sources."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from npujax.diagnostics import Diagnostic, Location, warning
from npujax.kernel import ir
from npujax.ops.dtypes import BF16, F16, F32, I8, I16, I32, I64, U32, U64, DType, nearest_float
from npujax.ops.modes import Overflow
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.operation import ALL, FLOATS, FROM_16_BITS, INTEGERS, DTypes
from npujax.pypto.vf import control, masking
from npujax.pypto.vf.enums import SaturationFlagMode
from npujax.pypto.vf.registers import Call, Handler, Mask, Register, lane_count

Formula = Callable[..., ir.Value]  # takes the builder, and then the operands

PRODUCTS = (*FROM_16_BITS, *FLOATS)
_SIGNED = (I8, I16, I32, I64, *FLOATS)
_WORDS = (I32, U32)


@dataclass(frozen=True)
class Lanewise:
    """One operation. All its operands and its result have one type."""

    dtypes: DTypes
    formula: Formula
    saturable: bool = False  # an integer result may overflow, and so obeys the control register
    subtracts: bool = False
    chooses: bool = False  # it gives one of its operands, so the chip never saturates it


def _op(name: str) -> Formula:
    return lambda build, *operands: build.apply(name, *operands)


def _quotient(build: Builder, dividend: ir.Value, divisor: ir.Value) -> ir.Value:
    if not divisor.dtype.is_float:
        describe = partial(_division_by_zero, build.at)
        masking.warn_where(build, build.test("eq", divisor, 0), lane_count(divisor.dtype), describe)
    return build.apply("div", dividend, divisor)


def _division_by_zero(at: Location, lane: int) -> Diagnostic:
    message = f"vf.div divides by zero in lane {lane}; the result is undefined, and has all bits set here"
    return warning("divide-by-zero", message, at, help="leave such lanes out of the mask")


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


_ADD = Lanewise(ALL, _op("add"), saturable=True)
_SUBTRACT = Lanewise(ALL, _op("sub"), saturable=True, subtracts=True)
_LARGER = Lanewise(ALL, _op("maximum"), chooses=True)
_SMALLER = Lanewise(ALL, _op("minimum"), chooses=True)
_LEAKY = Lanewise(FLOATS, _leaky)

UNARY = {
    "abs": Lanewise(_SIGNED, _op("abs"), saturable=True),
    "neg": Lanewise(_SIGNED, _op("neg"), saturable=True),
    "relu": Lanewise((I32, I64, *FLOATS), _op("relu")),
    "truncate": Lanewise((*FLOATS, BF16), _op("trunc")),
    "exp": Lanewise(FLOATS, _op("exp")),
    "sqrt": Lanewise(FLOATS, _op("sqrt")),
    "ln": Lanewise(FLOATS, _op("log")),
    "log": Lanewise(FLOATS, _op("log")),
    "log2": Lanewise(FLOATS, partial(_logarithm, 2)),
    "log10": Lanewise(FLOATS, partial(_logarithm, 10)),
}
BINARY = {
    "add": _ADD,
    "sub": _SUBTRACT,
    "mul": Lanewise((*PRODUCTS, BF16), _op("mul"), saturable=True),
    "div": Lanewise(PRODUCTS, _quotient),
    "max": _LARGER,
    "min": _SMALLER,
    "abs_sub": Lanewise((I64, *FLOATS), _distance),
}
WITH_SCALAR = {
    "adds": _ADD,
    "subs": _SUBTRACT,
    "muls": Lanewise(PRODUCTS, _op("mul"), saturable=True),
    "maxs": _LARGER,
    "mins": _SMALLER,
    "leaky_relu": _LEAKY,
}
_AXPY = Lanewise((I64, U64, *FLOATS), _multiply_add)
_MUL_ADD_DST = Lanewise((*PRODUCTS, BF16), _multiply_add, saturable=True)
_MUL_DST_ADD = Lanewise((*FLOATS, BF16), _multiply_add)


def _apply(call: Call, row: Lanewise, dtype: DType, operands: list[Any], preg: Any, mode: Any) -> Register:
    """Return the result of an operation on registers and converted scalars."""
    build = call.build
    mask = call.mask(preg)
    kept = masking.kept_bytes(call, mask, mode, dtype.itemsize)
    values = [each.operand(build, dtype) if isinstance(each, Register) else each for each in operands]
    active = mask.active(build, dtype.itemsize)

    def computed(formula: Callable[..., ir.Value], *inputs: Any) -> ir.Value:
        return masking.computed(build, active, formula, build, *inputs)

    result = computed(row.formula, *values)
    if dtype == F16 and not row.chooses:
        is_on = control.saturates(build, SaturationFlagMode.FLOAT)
        result = masking.replaced_if(build, is_on, result, partial(computed, _finite, result))
    elif row.saturable and not dtype.is_float and dtype.bits < 64:
        is_on = control.saturates(build, SaturationFlagMode.INT)
        result = masking.replaced_if(build, is_on, result, partial(computed, _clamped, row, *values))
    if any(kept):
        return masking.chosen(build, mask, Register.of(result), kept)
    return Register.of(masking.filled(build, active, result))


def _finite(build: Builder, x: ir.Value) -> ir.Value:
    return build.cast(build.cast(x, F32), x.dtype, overflow=Overflow.FINITE)


def _clamped(build: Builder, row: Lanewise, *operands: ir.Value) -> ir.Value:
    """Compute in 64 bits, where nothing overflows, and clamp the result."""
    dtype = operands[0].dtype
    wide = U64 if dtype.kind == "uint" and not row.subtracts else I64
    exact = row.formula(build, *(build.convert(operand, wide) for operand in operands))
    return build.cast(exact, dtype, overflow=Overflow.SATURATE)


def _unary(
    row: Lanewise, call: Call, src: Any, preg: Any, mode: Any = None, precision: Any = None, dtype: Any = None
) -> Register:
    source = call.source(src, row.dtypes, dtype)
    return _apply(call, row, source.dtype, [source], preg, mode)


def _binary(
    row: Lanewise,
    call: Call,
    src0: Any,
    src1: Any,
    preg: Any,
    mode: Any = None,
    precision: Any = None,
    dtype: Any = None,
) -> Register:
    first = call.source(src0, row.dtypes, dtype)
    return _apply(call, row, first.dtype, [first, call.register(src1, "its second source")], preg, mode)


def _with_scalar(
    row: Lanewise, call: Call, src: Any, scalar: Any, preg: Any, mode: Any = None, dtype: Any = None
) -> Register:
    source = call.source(src, row.dtypes, dtype)
    return _apply(call, row, source.dtype, [source, call.scalar(scalar, source.dtype)], preg, mode)


def _muls(
    call: Call,
    src: Any = None,
    scalar: Any = None,
    preg: Any = None,
    mode: Any = None,
    dtype: Any = None,
    *,
    src0: Any = None,
    scaler: Any = None,
) -> Register:
    """Its page spells the first two parameters in a way of its own."""
    return _with_scalar(WITH_SCALAR["muls"], call, src or src0, scalar or scaler, preg, mode, dtype)


def _prelu(call: Call, src: Any, slope: Any, preg: Any, mode: Any = None, dtype: Any = None) -> Register:
    return _binary(_LEAKY, call, src, slope, preg, mode, dtype=dtype)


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
    return handler(call.into(dst), src0, src1, preg, mode)


def _shift(
    row: Lanewise, call: Call, src: Any, shift: Any, preg: Any, mode: Any = None, dtype: Any = None
) -> Register:
    build = call.build
    source = call.source(src, row.dtypes, dtype)
    if not isinstance(shift, Register):
        count = build.convert(scalars.integer(build, shift, f"the count of vf.{call.name}"), I64)
        # Converted as it is, a count of 256 would be 0 in eight bits.
        limited = scalars.binary(build, "minnum", count, ir.Const(source.dtype.bits, I64))
        shift = build.convert(limited, source.dtype)
    return _apply(call, row, source.dtype, [source, shift], preg, mode)


_SHIFTS = {"shift_left": Lanewise(INTEGERS, _op("shl")), "shift_right": Lanewise(INTEGERS, _op("shr"))}


def _mull(call: Call, src0: Any, src1: Any, preg: Any, mode: Any = None) -> tuple[Register, Register]:
    low, high = (_binary(Lanewise(_WORDS, _op(op)), call, src0, src1, preg, mode) for op in ("mul", "mul_hi"))
    return low, high


def _addc(
    call: Call, src0: Any, src1: Any, carry_src: Any, preg: Any, mode: Any = None
) -> tuple[Mask, Register]:
    build = call.build
    first = call.source(src0, _WORDS)
    masking.require_zeroing(call, mode)
    active = call.mask(preg).active(build, U32.itemsize)
    a, b = (each.read(build, U32) for each in (first, call.register(src1, "its second source")))
    carry = call.mask(carry_src, "its carry").read(build, U32.itemsize)
    total = build.apply("add", build.cast(a, U64), build.cast(b, U64))
    total = build.apply("add", total, build.cast(carry, U64))
    carries = masking.both(build, active, build.test("gt", total, U32.limits[1]))
    words = masking.filled(build, active, build.cast(total, first.dtype))
    return Mask.of(carries, U32.itemsize), Register.of(words)


def _subc(
    call: Call, src0: Any, src1: Any, borrow_src: Any, preg: Any, mode: Any = None
) -> tuple[Mask, Register]:
    """It adds the complement, so a set flag means that nothing is borrowed."""
    subtrahend = call.register(src1, "its second source").operand(call.build, U32)
    return _addc(call, src0, Register.of(call.build.apply("not", subtrahend)), borrow_src, preg, mode)


def _compare(op: str, call: Call, a: Any, b: Any, preg: Any, cmp_dtype: Any = None) -> Mask:
    build = call.build
    first = _compared_as(call, call.register(a), cmp_dtype)
    dtype = call.source(first, ALL).dtype
    second = b.operand(build, dtype) if isinstance(b, Register) else call.scalar(b, dtype)
    active = call.mask(preg).active(build, dtype.itemsize)
    flags = masking.computed(build, active, build.test, op, first.operand(build), second)
    return Mask.of(masking.both(build, active, flags), dtype.itemsize)


def _compared_as(call: Call, register: Register, cmp_dtype: Any) -> Register:
    """Return the register under a label as wide as `cmp_dtype`, which does not choose the signedness."""
    labelled = call.labelled(register, cmp_dtype)
    if register.dtype not in ALL or register.storage:
        return labelled
    if labelled.dtype.itemsize == register.dtype.itemsize:
        return register
    if labelled.dtype.is_float or register.dtype.is_float:
        return labelled
    dtype = labelled.dtype.signed if register.dtype.kind == "int" else labelled.dtype.unsigned
    return dataclasses.replace(labelled, dtype=dtype)


HANDLERS: dict[str, Handler] = {
    **{name: partial(_unary, row) for name, row in UNARY.items()},
    **{name: partial(_binary, row) for name, row in BINARY.items()},
    **{name: partial(_with_scalar, row) for name, row in WITH_SCALAR.items()},
    **{name: partial(_shift, row) for name, row in _SHIFTS.items()},
    **{op: partial(_compare, op) for op in ("eq", "ne", "lt", "le", "gt", "ge")},
    "muls": _muls,
    "prelu": _prelu,
    "axpy": _axpy,
    "mul_add_dst": _mul_add_dst,
    "mul_dst_add": _mul_dst_add,
    "axpy_acc": _axpy_acc,
    "mul_add_dst_acc": partial(_accumulating, _mul_add_dst),
    "mul_dst_add_acc": partial(_accumulating, _mul_dst_add),
    "mull": _mull,
    "addc": _addc,
    "subc": _subc,
}
