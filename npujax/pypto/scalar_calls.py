"""The `pl` functions on scalars, other than those of `pl.simt`: ranges, conversions and arithmetic."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import partial
from typing import Any

from npujax.kernel import ir
from npujax.kernel.folding import fits
from npujax.ops.dtypes import I64
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ONE, ZERO, Range, element_type
from npujax.pypto.terms import Term

_NEWER = "newer PyPTO releases"


def _range(build: Builder, *bounds: Any) -> Range:
    if not 1 <= len(bounds) <= 3:
        raise build.refuse("type", "pl.range takes one to three integers")
    given = [_bound(build, bound) for bound in bounds]
    if len(given) == 1:
        given.insert(0, ZERO)
    if len(given) == 2:
        given.append(ONE)
    start, stop, step = given
    if isinstance(step, ir.Const) and step.value < 0:
        build.warn("limit", f"the step of pl.range is {step.value}; {_NEWER} take only positive ones")
        start, stop, step = ((Term(build, bound) * -1).value for bound in given)
        return Range(start, stop, step, is_negated=True)
    message = "the step of pl.range is {}, but must be positive, or a negative constant"
    code = "type" if isinstance(step, ir.Const) else "no-progress"
    build.require(build.within(step, 1, I64.limits[1]), code, message, (step,))
    return Range(start, stop, step)


def _bound(build: Builder, given: Any) -> ir.Value:
    """Return a bound of a range as an i64. An outer kernel may give a whole float, such as `512 / 128`."""
    if isinstance(given, ir.Const) and given.dtype.is_float and not build.in_simt:
        number = float(scalars.exact_value(given))
        if number.is_integer():
            build.warn("limit", f"a bound of pl.range is the float {number}; {_NEWER} take only integers")
            given = ir.derived(scalars.literal(build, int(number)), given)
    return build.convert(scalars.integer(build, given, "a bound of pl.range"), I64)


def _const(build: Builder, value: Any, dtype: Any) -> ir.Value:
    target = element_type(build, dtype)
    if not isinstance(value, ir.Const):
        raise build.refuse("type", "pl.const takes a constant; pl.astype converts a run-time value")
    if not target.is_float and (value.dtype.is_float or not fits(value.value, target)):
        raise build.refuse("type", f"{target} cannot hold {value.value}")
    return scalars.typed_constant(build, value, target)


def _astype(build: Builder, value: Any, dtype: Any) -> ir.Value:
    return scalars.typed(build, scalars.scalar(build, value), element_type(build, dtype))


def _min_or_max(op: str, build: Builder, lhs: Any, rhs: Any) -> ir.Value:
    return scalars.binary(build, op, lhs, rhs)


def _ceildiv(build: Builder, lhs: Any, rhs: Any) -> ir.Value:
    dividend, divisor = (scalars.integer(build, x, "each operand of pl.ceildiv") for x in (lhs, rhs))
    quotient = scalars.binary(build, "floordiv", dividend, divisor)
    is_inexact = scalars.truth(build, scalars.binary(build, "mod", dividend, divisor))
    return scalars.binary(build, "add", quotient, build.convert(is_inexact, quotient.dtype))


def _round(op: str, build: Builder, value: Any) -> ir.Value:
    return build.apply(op, value) if scalars.scalar(build, value).dtype.is_float else value


def absolute(build: Builder, operand: Any) -> ir.Value:
    value = scalars.scalar(build, operand)
    if isinstance(value, ir.Const) and value.value:
        return scalars.unary(build, ast.USub(), value) if value.value < 0 else value
    if value in build.wide_results:
        return scalars.in_i32(build, partial(absolute, build), value.dtype, value)
    return build.apply("abs", value)


def _constexpr(build: Builder, value: Any) -> Any:
    if isinstance(value, ir.Var):
        raise build.refuse("type", "pl.constexpr takes a compile-time constant")
    return value


ANYWHERE_HANDLERS: dict[str, Callable[..., Any]] = {
    "range": _range,
    "const": _const,
    "astype": _astype,
    "constexpr": _constexpr,
}
OUTER_HANDLERS: dict[str, Callable[..., Any]] = {
    "ceil": partial(_round, "ceil"),
    "floor": partial(_round, "floor"),
    "ceildiv": _ceildiv,
    "min": partial(_min_or_max, "minnum"),
    "max": partial(_min_or_max, "maxnum"),
}
