"""PyPTO's scalar rules: the types of literals, promotion, operators and constant folding."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from npujax.kernel import ir
from npujax.kernel.folding import FOLDS, fits, wrapped
from npujax.ops.dtypes import BOOL, F32, I16, I32, I64, U64, DType, nearest_float
from npujax.pypto.builder import Builder
from npujax.pypto.unsupported import check_is_supported

# The row of the op tables for each operator.
OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "powi",
    ast.LShift: "shl",
    ast.RShift: "shr",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
_BITWISE = frozenset({"shl", "shr", "and", "or", "xor"})
_ON_FLOATS = {"floordiv": "floordivf", "powi": "pow"}


def literal(build: Builder, value: Any) -> Any:
    """Return a Python value as the front end has it: numbers become constants, and lists become tuples."""
    if isinstance(value, bool | np.bool_):
        return ir.Const(bool(value), BOOL)
    if isinstance(value, numbers.Integral):
        number = int(value)
        if not I64.limits[0] <= number <= U64.limits[1]:
            raise build.refuse("type", "this constant does not fit in 64 bits")
        return ir.Const(number, I64 if fits(number, I64) else U64, is_literal=True)
    if isinstance(value, numbers.Real):
        return _float_constant(float(value), F32, is_literal=True)
    if isinstance(value, list | tuple):
        return tuple_like(value, [literal(build, item) for item in value])
    check_is_supported(value, build.at)
    return value


def constants(numbers: Iterable[int]) -> tuple[ir.Value, ...]:
    return tuple(ir.Const(number, I64) for number in numbers)


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Return a tuple as it is, and any other value as a tuple of one."""
    return value if isinstance(value, tuple) else (value,)


def tuple_like(model: Any, items: list[Any]) -> tuple[Any, ...]:
    """Return the items as a tuple, with the field names of `model` if that is a named tuple."""
    return type(model)(*items) if hasattr(model, "_fields") else tuple(items)


def _float_constant(number: float, dtype: DType, is_literal: bool) -> ir.Const:
    return ir.Const(float(nearest_float(number, dtype)), dtype, is_literal, unrounded=number)


def exact_value(constant: ir.Const) -> int | float:
    """Return a constant's value, as a double if it is a float that has not yet been rounded to its type."""
    return constant.value if constant.unrounded is None else constant.unrounded


def scalar(build: Builder, value: Any, role: str = "this operand") -> ir.Value:
    """Return `value`, or refuse it if it is no scalar. A `role` is what the message calls the argument."""
    if not isinstance(value, ir.Value):
        raise build.refuse("type", f"{role} must be a scalar, not {kind_of(value)}")
    return value


def is_integer_type(dtype: DType) -> bool:
    return dtype.kind in ("int", "uint")


def integer(build: Builder, value: Any, role: str) -> ir.Value:
    """Return `value`, in i32 if it was computed in that, or refuse it if it is no integer."""
    if not is_integer_type(scalar(build, value, role).dtype):
        raise build.refuse("type", f"{role} must be an integer, not {kind_of(value)}")
    return build.wide_results.get(value, value)


def constant(build: Builder, value: Any, role: str) -> int:
    """Return `value` as a Python integer, or refuse it if it is not a constant one."""
    if not isinstance(integer(build, value, role), ir.Const):
        raise build.refuse("type", f"{role} must be a compile-time constant")
    return int(value.value)


def kind_of(value: Any) -> str:
    """Return what a message calls the type of this value, such as "f32" or "a tile"."""
    if isinstance(value, ir.Value):
        return "bool" if value.dtype == BOOL else value.dtype.name
    return "None" if value is None else inspect.getattr_static(value, "KIND", f"a {type(value).__name__}")


def truth(build: Builder, value: Any) -> ir.Value:
    """Return the value as a boolean, as an `if` would test it."""
    if value is None or isinstance(value, str):
        return ir.Const(bool(value), BOOL)
    condition = scalar(build, value, "a condition")
    if isinstance(condition, ir.Const) or condition.dtype == BOOL:
        return build.convert(condition, BOOL)
    return build.test("ne", build.wide_results.get(condition, condition), 0)


def promoted(left: DType, right: DType) -> DType:
    """Return the type in which a binary operator works on these two."""
    if left.is_float != right.is_float:
        return F32
    if left == BOOL:
        left = I64
    if right == BOOL:
        right = I64
    return right if right.bits > left.bits else left


def covering(left: DType, right: DType) -> DType | None:
    """Return the narrowest type that holds every value of both, or None. A name has it after an `if`."""
    if left == right:
        return left
    if not is_integer_type(left) or not is_integer_type(right):
        return None
    for candidate in (left, right, I16, I32, I64):
        if all(fits(limit, candidate) for limit in left.limits + right.limits):
            return candidate
    return None


def adopt(build: Builder, value: Any, dtype: DType, role: str) -> ir.Value:
    """Return an operand that must have exactly `dtype`. Only a literal is converted, if it fits."""
    operand = scalar(build, value, role)
    if operand.dtype == dtype:
        return operand
    if is_literal(operand):
        if dtype.is_float or (not operand.dtype.is_float and fits(value.value, dtype)):
            return build.convert(operand, dtype)
        raise build.refuse("type", f"{role} is {value.value}, which {dtype} cannot hold")
    hint = "convert it with pl.simt.cast; literals are i64 or f32, so `x + 1` is i64"
    raise build.refuse("type", f"{role} must be {dtype}, but is {kind_of(operand)}", help=hint)


def typed(build: Builder, value: ir.Value, dtype: DType) -> ir.Value:
    """Convert as an explicit cast does. The result is no longer a literal, and is wrapped or rounded."""
    converted = build.convert(value, dtype)
    if isinstance(converted, ir.Const):
        return ir.derived(ir.Const(converted.value, dtype), value)
    return as_stored(build, converted)


def typed_constant(build: Builder, value: ir.Const, dtype: DType) -> ir.Value:
    """Convert as `typed` does, but let a float stay a double inside constant expressions."""
    constant = typed(build, value, dtype)
    if isinstance(constant, ir.Const) and dtype.is_float:
        return dataclasses.replace(constant, unrounded=float(exact_value(value)))
    return constant


def as_stored(build: Builder, value: ir.Value) -> ir.Value:
    """Return the value as a variable of its type would hold it: wrapped around, or rounded."""
    if isinstance(value, ir.Const):
        return dataclasses.replace(value, unrounded=None)
    return build.copy(value) if value in build.wide_results else value


def _is_narrow(dtype: DType) -> bool:
    return is_integer_type(dtype) and dtype.bits < 32


def in_i32(build: Builder, operate: Callable[..., ir.Value], dtype: DType, *operands: ir.Value) -> ir.Value:
    """Compute on integers of 8 or 16 bits as C++ does, in i32.

    To PyPTO the result still has `dtype`. So it wraps where it meets that type, and nowhere else.
    """
    wide = operate(*(build.convert(operand, I32) for operand in operands))
    if wide.dtype == BOOL:
        return wide
    result = build.convert(wide, dtype)
    if isinstance(result, ir.Const):
        if fits(wide.value, dtype):  # type: ignore[union-attr]
            return result
        result = build.copy(result)
    build.wide_results[result] = wide
    return result


def is_literal(value: ir.Value) -> bool:
    return isinstance(value, ir.Const) and value.is_literal


def binary(build: Builder, op: str, left: Any, right: Any) -> ir.Value:
    """Apply a binary operator, named by its row of the op tables. Constants are folded."""
    dtype = promoted(scalar(build, left).dtype, scalar(build, right).dtype)
    if op in _BITWISE and dtype.is_float:
        raise build.refuse("type", f"bitwise operators take integers, not {left.dtype} and {right.dtype}")
    if op in ("div", "floordiv", "mod"):
        if isinstance(right, ir.Const) and exact_value(right) == 0:
            raise build.refuse("divide-by-zero", "division by the constant zero")
        if op == "div" and not dtype.is_float:
            dtype = F32
    if _is_narrow(dtype):
        return in_i32(build, partial(binary, build, op), dtype, left, right)
    if op == "powi" and not dtype.is_float and isinstance(right, ir.Const) and right.value < 0:
        raise build.refuse("type", "an integer to a negative power is no integer", help="write a float base")
    if isinstance(left, ir.Const) and isinstance(right, ir.Const):
        folded = _fold(build, op, left, right, dtype)
        if folded is not None:
            return ir.derived(folded, left, right)
    left = build.convert(left, dtype)
    right = build.convert(right, dtype)
    if dtype.is_float:
        op = _ON_FLOATS.get(op, op)
    elif op in ("floordiv", "mod") and isinstance(right, ir.Var):
        build.require([build.test("ne", right, 0)], "divide-by-zero", "division of {} by zero", (left,))
    return build.apply(op, left, right, result=BOOL if op in _COMPARISONS else None)


def _fold(build: Builder, op: str, left: ir.Const, right: ir.Const, dtype: DType) -> ir.Const | None:
    """Return the result of an operator on constants, or None to leave it to the op tables."""
    if dtype.is_float and all(x.unrounded is not None or not x.dtype.is_float for x in (left, right)):
        return _fold_doubles(op, left, right, dtype)
    a = build.convert(left, dtype)
    b = build.convert(right, dtype)
    if not isinstance(a, ir.Const) or not isinstance(b, ir.Const):
        return None
    if op in _COMPARISONS:
        return ir.Const(FOLDS[op](a.value, b.value), BOOL)
    are_literals = left.is_literal and right.is_literal
    if dtype.is_float:
        if op not in ("add", "sub", "mul", "div") or (op == "div" and not b.value):
            return None
        number = FOLDS[op](float(a.value), float(b.value))
        return ir.Const(float(nearest_float(number, dtype)), dtype, is_literal=are_literals)
    if op in ("shl", "shr", "powi") and not 0 <= b.value <= 1024:
        return None
    if are_literals:  # it keeps its type, unless it is too large or too small for that
        number = FOLDS[op](left.value, right.value)
        return ir.Const(number, dtype, is_literal=True) if fits(number, dtype) else literal(build, number)
    return ir.Const(wrapped(int(FOLDS[op](a.value, b.value)), dtype), dtype)


def _fold_doubles(op: str, left: ir.Const, right: ir.Const, dtype: DType) -> ir.Const | None:
    """Fold a float operator in double. The result is rounded once, where run-time code uses it."""
    a = float(exact_value(left))
    b = float(exact_value(right))
    if op in _COMPARISONS:
        return ir.Const(FOLDS[op](a, b), BOOL)
    if op in ("minnum", "maxnum") and (a == b == 0 or math.isnan(a) or math.isnan(b)):
        return None  # Python's answer would depend on the order of the operands
    try:
        number = math.pow(a, b) if op == "powi" else FOLDS[op](a, b)
    except (OverflowError, ValueError):  # the op tables give the infinity or the NaN
        return None
    return _float_constant(number, dtype, left.is_literal and right.is_literal)


def unary(build: Builder, op: ast.unaryop, value: Any) -> ir.Value:
    """Apply `not`, `+`, `-` or `~`. Constants are folded."""
    if isinstance(op, ast.Not):
        condition = truth(build, value)
        if isinstance(condition, ir.Const):
            return ir.derived(ir.Const(not condition.value, BOOL), condition)
        return build.apply("not", condition)
    operand = scalar(build, value)
    if isinstance(op, ast.UAdd):
        return operand
    if isinstance(op, ast.Invert) and operand.dtype.is_float:
        raise build.refuse("type", f"~ takes an integer, not {operand.dtype}")
    if operand.dtype == BOOL:
        operand = build.convert(operand, I64)
    if _is_narrow(operand.dtype):
        return in_i32(build, partial(unary, build, op), operand.dtype, operand)
    if isinstance(operand, ir.Var):
        return build.apply("neg" if isinstance(op, ast.USub) else "not", operand)
    return ir.derived(_negated_or_inverted(build, op, operand), operand)


def _negated_or_inverted(build: Builder, op: ast.unaryop, operand: ir.Const) -> ir.Const:
    if operand.dtype.is_float:
        unrounded = None if operand.unrounded is None else -operand.unrounded
        return dataclasses.replace(operand, value=-operand.value, unrounded=unrounded)
    if isinstance(op, ast.Invert):
        return ir.Const(wrapped(~int(operand.value), operand.dtype), operand.dtype, operand.is_literal)
    negated = -int(operand.value)
    if is_literal(operand):
        return literal(build, negated)
    return ir.Const(wrapped(negated, operand.dtype), operand.dtype)
