"""Arithmetic on offsets and sizes, written with operators. Constants fold; the rest is emitted."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, I64
from npujax.pypto import scalars
from npujax.pypto.builder import Builder


def _operator(op: str) -> Callable[[Term, Term | ir.Value | int], Term]:
    def apply(self: Term, other: Term | ir.Value | int) -> Term:
        build, left, right = self.build, self.value, Term(self.build, other).value
        if left.dtype == BOOL and ir.Var in (type(left), type(right)):  # PyPTO's own `&` would give an i64
            return Term(build, build.apply(op, left, right))
        if right == ir.Const(int(op in ("mul", "floordiv")), I64) and op in ("add", "sub", "mul", "floordiv"):
            return self
        result = scalars.binary(build, op, left, right)
        return Term(build, build.convert(result, BOOL) if left.dtype == BOOL else result)

    return apply


class Term:
    """An i64 or a condition."""

    def __init__(self, build: Builder, value: Term | ir.Value | int) -> None:
        given = value.value if isinstance(value, Term) else value
        given = ir.Const(given, I64) if isinstance(given, int) else given
        self.build = build
        self.value: ir.Value = given if given.dtype == BOOL else build.convert(given, I64)

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __floordiv__, __mod__ = _operator("floordiv"), _operator("mod")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __and__, __or__ = _operator("and"), _operator("or")
    equals, at_most, at_least = _operator("eq"), _operator("minnum"), _operator("maxnum")


def dot(build: Builder, left: Sequence[Term | ir.Value | int], right: Sequence[ir.Value | int]) -> Term:
    total = Term(build, 0)
    for a, b in zip(left, right, strict=True):
        total = Term(build, a) * b + total
    return total


def values(*terms: Term) -> list[ir.Value]:
    return [term.value for term in terms]
