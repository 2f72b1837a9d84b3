"""Formulas: what an elementwise op computes for one element, as a tree of scalar operations.

The scalar operations are those of `npujax.ops`. Each graph op states its meaning once, as a formula, and type
checking, constant folding and execution all read it from there.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from npujax.diagnostics import error
from npujax.graph.ir import Node
from npujax.ops.dtypes import BOOL, F64, I8, DType
from npujax.ops.modes import Overflow, Rounding


@dataclass(frozen=True)
class Operand:
    number: int  # in Node.operands
    dtype: DType
    args: tuple[()] = ()


@dataclass(frozen=True)
class Constant:
    value: Any
    dtype: DType
    args: tuple[()] = ()


@dataclass(frozen=True)
class Apply:
    name: str
    dtype: DType  # of the result
    args: tuple[Expr, ...]


@dataclass(frozen=True)
class Cast:
    dtype: DType
    args: tuple[Expr]
    rounding: Rounding = Rounding.RINT
    overflow: Overflow = Overflow.WRAP


@dataclass(frozen=True)
class Bitcast:
    dtype: DType
    args: tuple[Expr]


@dataclass(frozen=True)
class Select:
    dtype: DType
    args: tuple[Expr, Expr, Expr]


Expr: TypeAlias = Operand | Constant | Apply | Cast | Bitcast | Select


def operands_of(node: Node) -> list[Expr]:
    return [Operand(number, value.type.dtype) for number, value in enumerate(node.operands)]


def walk(expr: Expr) -> Iterator[Expr]:
    yield expr
    for arg in expr.args:
        yield from walk(arg)


def read_as(x: Expr, *, unsigned: bool) -> Expr:
    """Give one of MLIR's signless integers a sign. Read as signed, an i1 is 0 or -1."""
    if x.dtype.kind == "int" and unsigned:
        return Bitcast(x.dtype.unsigned, (x,))
    if x.dtype == BOOL and not unsigned:
        return Apply("neg", I8, (Cast(I8, (x,)),))
    return x


def low_bits(x: Expr, dtype: DType) -> Expr:
    """Wrap an integer into `dtype`."""
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        x = Apply("and", x.dtype, (x, Constant(1, x.dtype)))
    return Cast(dtype, (x,))


def convert(x: Expr, dtype: DType, *, unsigned: bool = False) -> Expr:
    """Convert as MLIR does: to nearest into a float, towards zero and wrapping into an integer."""
    if x.dtype == dtype:
        return x
    if dtype.is_float:
        return Cast(dtype, (read_as(x, unsigned=unsigned),))
    if x.dtype.is_float:
        reading = dtype.unsigned if unsigned or dtype.kind == "uint" else dtype.signed
        return low_bits(Cast(reading, (x,), Rounding.TRUNC), dtype)
    return low_bits(read_as(x, unsigned=unsigned), dtype)


@dataclass(frozen=True)
class Function:
    """A scalar operation with the operand types that an MLIR op allows. Calling it gives a formula."""

    name: str
    floats: bool = True
    integers: bool = True
    unsigned: bool = False
    gives_bool: bool = False

    def __call__(self, node: Node, spelling: str, args: Sequence[Expr]) -> Expr:
        dtype = args[0].dtype
        if any(arg.dtype != dtype for arg in args):
            found = " and ".join(arg.dtype.name for arg in args)
            raise error("type", f"{spelling} needs operands of one type, but has {found}", node.at)
        if not (self.floats if dtype.is_float else self.integers):
            wanted = "integers" if dtype.is_float else "floats"
            raise error("type", f"{spelling} takes {wanted}, not {dtype}", node.at)
        if dtype == F64 and node.results[0].type.is_tensor:
            hint = 'declare the kernel in f32 and use mode="float64"'
            raise error(
                "unsupported", f"{spelling} on f64 tensors: no vector unit has f64", node.at, help=hint
            )
        read = tuple(read_as(arg, unsigned=self.unsigned) for arg in args)
        if self.gives_bool:
            return Apply(self.name, BOOL, read)
        return low_bits(Apply(self.name, read[0].dtype, read), dtype)


def on_floats(name: str, *, gives_bool: bool = False) -> Function:
    return Function(name, integers=False, gives_bool=gives_bool)


def on_integers(name: str, *, unsigned: bool = False, gives_bool: bool = False) -> Function:
    return Function(name, floats=False, unsigned=unsigned, gives_bool=gives_bool)
