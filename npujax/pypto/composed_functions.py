"""The scalar functions of `pl.simt` that take operands of several types, or need more than one op."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import F32, I32, I64, U32, U64, DType
from npujax.ops.modes import Overflow, Rounding
from npujax.ops.sizes import MAX_BESSEL_ORDER
from npujax.pypto.builder import Builder
from npujax.pypto.functions import FLOATS, HALVES, operands_of
from npujax.pypto.objects import element_type
from npujax.pypto.scalars import adopt, is_literal, scalar


def _to_whole_number(name: str, build: Builder, value: Any, dtype: Any = None) -> ir.Value:
    (operand,) = operands_of(build, name, FLOATS, value)
    target = operand.dtype if dtype is None else element_type(build, dtype)
    if target == operand.dtype:
        return build.apply(name, operand)
    if (operand.dtype, target) != (F32, I64):
        message = f"pl.simt.{name} converts only f32 to i64, not {operand.dtype} to {target}"
        raise build.refuse("type", message, help="use pl.simt.cast")
    return build.cast(operand, I64, Rounding[name.upper()], Overflow.SATURATE)


def _of_words(build: Builder, name: str, *given: Any) -> list[ir.Value]:
    """Return operands that are all i32 or all u32. Literals alone count as i32."""
    if all(is_literal(scalar(build, value)) for value in given):
        return [adopt(build, value, I32, f"each operand of pl.simt.{name}") for value in given]
    return operands_of(build, name, (I32, U32), *given)


def sad(build: Builder, lhs: Any, rhs: Any, addend: Any) -> ir.Value:
    distance = build.convert(build.apply("absdiff", *_of_words(build, "sad", lhs, rhs)), U32)
    return build.apply("add", distance, adopt(build, addend, U32, "the addend of pl.simt.sad"))


def mul_i32_to_i64(build: Builder, lhs: Any, rhs: Any) -> ir.Value:
    operands = _of_words(build, "mul_i32_to_i64", lhs, rhs)
    wide = I64 if operands[0].dtype == I32 else U64
    return build.apply("mul", *(build.convert(operand, wide) for operand in operands))


def saturate(build: Builder, value: Any) -> ir.Value:
    (operand,) = operands_of(build, "saturate", (F32,), value)
    return build.apply("minnum", build.apply("maxnum", operand, ir.Const(0.0, F32)), ir.Const(1.0, F32))


def equ(build: Builder, lhs: Any, rhs: Any) -> ir.Value:
    operands = operands_of(build, "equ", HALVES, lhs, rhs)
    return build.apply("not", build.apply("or", build.test("lt", *operands), build.test("gt", *operands)))


def _scaled(
    name: str, exponent_types: tuple[DType, ...], build: Builder, value: Any, exponent: Any
) -> ir.Value:
    (operand,) = operands_of(build, name, (F32,), value)
    if is_literal(scalar(build, exponent)):
        power = adopt(build, exponent, exponent_types[-1], f"the exponent of pl.simt.{name}")
    else:
        (power,) = operands_of(build, f"{name}'s exponent", exponent_types, exponent)
    return build.apply("ldexp", operand, build.convert(power, F32))


def _bessel(name: str, build: Builder, order: Any, value: Any) -> ir.Value:
    (operand,) = operands_of(build, name, (F32,), value)
    whole = adopt(build, order, I32, f"the order of pl.simt.{name}")
    message = f"the order of pl.simt.{name} is {{}}; npujax computes orders up to {MAX_BESSEL_ORDER:,}"
    build.require(build.within(whole, I32.limits[0], MAX_BESSEL_ORDER), "limit", message, (whole,))
    return build.apply(name, build.convert(whole, F32), operand)


HANDLERS: dict[str, Callable[..., Any]] = {
    "rint": partial(_to_whole_number, "rint"),
    "round": partial(_to_whole_number, "round"),
    "sad": sad,
    "mul_i32_to_i64": mul_i32_to_i64,
    "saturate": saturate,
    "equ": equ,
    "ldexp": partial(_scaled, "ldexp", (I32,)),
    "scalbn": partial(_scaled, "scalbn", (I32, I64)),
    "jn": partial(_bessel, "jn"),
    "yn": partial(_bessel, "yn"),
}
