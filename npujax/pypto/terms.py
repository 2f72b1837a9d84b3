"""Arithmetic on offsets and sizes, written with Python's operators. Constants fold; the rest is emitted."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, I64
from npujax.pypto import scalars
from npujax.pypto.builder import Builder

# The right operand with which an op gives its left operand.
_IDENTITIES = {
    "add": ir.Const(0, I64),
    "sub": ir.Const(0, I64),
    "mul": ir.Const(1, I64),
    "floordiv": ir.Const(1, I64),
}


def _unchanged(build: Builder, op: str, left: ir.Value, identity: ir.Const) -> ir.Value:
    """Return `left`. If the identity is one only for this shape, emit the op as for any other shape."""
    if isinstance(left, ir.Const):
        return ir.derived(left, identity)
    if not identity.varies:
        return left
    result = ir.Var(left.dtype)
    build.add(ir.Apply(build.at, result, op, (left, identity), is_identity=True))
    return result


def _operator(op: str) -> Callable[[Term, Term | ir.Value | int], Term]:
    def apply(self: Term, other: Term | ir.Value | int) -> Term:
        build = self.build
        left = self.value
        right = Term(build, other).value
        if isinstance(right, ir.Const) and right == _IDENTITIES.get(op):
            return Term(build, _unchanged(build, op, left, right))
        if left.dtype != BOOL:
            return Term(build, scalars.binary(build, op, left, right))
        if isinstance(left, ir.Var) or isinstance(right, ir.Var):
            return Term(build, build.apply(op, left, right))
        folded = scalars.binary(build, op, left, right)  # an i64, by PyPTO's rule for `&` and `|`
        return Term(build, build.convert(folded, BOOL))

    return apply


class Term:
    """An i64 or a boolean value, whose operators emit statements into `build`."""

    def __init__(self, build: Builder, value: Term | ir.Value | int) -> None:
        if isinstance(value, Term):
            value = value.value
        elif isinstance(value, int):
            value = ir.Const(value, I64)
        self.build = build
        self.value: ir.Value = value if value.dtype == BOOL else build.convert(value, I64)

    __add__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __floordiv__ = _operator("floordiv")
    __mod__ = _operator("mod")
    __lt__ = _operator("lt")
    __le__ = _operator("le")
    __gt__ = _operator("gt")
    __ge__ = _operator("ge")
    __and__ = _operator("and")
    __or__ = _operator("or")
    equals = _operator("eq")
    at_most = _operator("minnum")
    at_least = _operator("maxnum")

    def rounded_up(self, unit: ir.Value | int) -> Term:
        return (self + (Term(self.build, unit) - 1)) // unit * unit


def dot(build: Builder, left: Sequence[Term | ir.Value | int], right: Sequence[ir.Value | int]) -> Term:
    """Return the sum of the products of the pairs, such as the offset of an index with these strides."""
    total = Term(build, 0)
    for a, b in zip(left, right, strict=True):
        total = Term(build, a) * b + total
    return total


def values(*terms: Term) -> list[ir.Value]:
    return [term.value for term in terms]
