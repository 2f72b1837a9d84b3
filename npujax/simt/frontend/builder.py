"""Collects typed statements, and knows which line is being read."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from npujax.diagnostics import Diagnostic, Error, Location, error, warning
from npujax.ops.dtypes import BOOL, DType, nearest_float
from npujax.ops.modes import Overflow, Rounding
from npujax.options import Options, past_limit, too_deep
from npujax.simt import ir
from npujax.simt.source import Source

TRUE, FALSE = ir.Const(True, BOOL), ir.Const(False, BOOL)


def wrapped(number: int, dtype: DType) -> int:
    low, high = dtype.limits
    return (number - low) % (high - low + 1) + low


def fits(number: float, dtype: DType) -> bool:
    return dtype.limits[0] <= number <= dtype.limits[1]


class Builder:
    def __init__(self, at: Location, auto_mutex: bool = False, limits: Options | None = None) -> None:
        self.at, self.auto_mutex = at, auto_mutex
        self._limits, self._ops, self._depth = limits or Options(), 0, 0
        self.source_of = functools.cache(Source)  # finding a function's source takes a walk of its file
        self.prologue: list[ir.Statement] = []
        self.read_only: set[str] = set()  # the lists of a tiling struct
        self.auto_ranges: list[tuple[int, int]] = []
        self.statements: list[ir.Statement] = []
        self.tiles: list[ir.Allocation] = []
        self.warnings: list[Diagnostic] = []
        self.threads: tuple[int, ...] | None = None  # the block's extents, inside SIMT code
        # Arithmetic on 8- and 16-bit integers is done in i32. This has that i32 for each such result.
        self.unwrapped: dict[ir.Value, ir.Value] = {}
        self.in_vector_section = False
        self.target_name = "tile"  # what the statement being read assigns to

    def refuse(self, code: str, message: str, **details: Any) -> Error:
        return error(code, message, self.at, **details)

    def warn(self, code: str, message: str) -> None:
        self.warnings.append(warning(code, message, self.at))

    def count(self, ops: int) -> None:
        """Those of a loop's earlier readings stay counted, as they multiply in a nest of loops."""
        self._ops += ops
        if self._ops > self._limits.max_ops:
            what = "with its calls inlined, the kernel has more ops"
            raise past_limit("max_ops", self._limits, what, self.at)

    def emit(self, kind: type[ir.Statement], *fields: Any) -> None:
        self.count(1)
        self.statements.append(kind(self.at, *fields))

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """Around the body of a function, a branch or a loop."""
        self._depth += 1
        if self._depth > self._limits.max_nesting:
            raise too_deep("calls, branches and loops", self._limits, self.at)
        yield
        self._depth -= 1

    def define(self, kind: type[ir.Statement], dtype: DType, *fields: Any) -> ir.Var:
        result = ir.Var(dtype)
        self.emit(kind, result, *fields)
        return result

    @contextlib.contextmanager
    def into(self, statements: list[ir.Statement]) -> Iterator[list[ir.Statement]]:
        outer, self.statements = self.statements, statements
        yield statements
        self.statements = outer

    @contextlib.contextmanager
    def located(self, at: Location) -> Iterator[None]:
        outer, self.at = self.at, at
        yield
        self.at = outer

    def copy(self, value: ir.Value) -> ir.Var:
        return self.define(ir.Let, value.dtype, value)

    def state(self, value: ir.Value) -> ir.Var:
        """A variable that outlives the loops around this statement, as its tile or struct may."""
        result = ir.Var(value.dtype)
        self.prologue.append(ir.Let(self.at, result, ir.Const(0, value.dtype)))
        self.emit(ir.Assign, result, value)
        return result

    @contextlib.contextmanager
    def holding(self, pipe: str, ids: tuple[ir.Value, ...]) -> Iterator[None]:
        """Auto Mutex, around one operation."""
        is_guarded = bool(ids) and self.auto_mutex
        if is_guarded:
            self.emit(ir.Sync, "auto_lock", (pipe,), ids)
        yield
        if is_guarded:
            self.emit(ir.Sync, "auto_unlock", (pipe,), ids)

    def apply(self, op: str, *operands: ir.Value | int, result: DType | None = None) -> ir.Var:
        """Emit an op on operands of one type, which a bare integer takes on."""
        dtype = next(operand.dtype for operand in operands if not isinstance(operand, int))
        values = tuple(ir.Const(x, dtype) if isinstance(x, int) else x for x in operands)
        return self.define(ir.Apply, result or dtype, op, values)

    def test(self, op: str, *operands: ir.Value | int) -> ir.Var:
        return self.apply(op, *operands, result=BOOL)

    def select(self, condition: ir.Value, chosen: ir.Value, otherwise: ir.Value) -> ir.Var:
        result = self.copy(otherwise)
        self.emit(ir.If, condition, (ir.Assign(self.at, result, chosen),))
        return result

    def convert(self, value: ir.Value, dtype: DType) -> ir.Value:
        """Convert as C does: integers wrap, and floats round to nearest or, to an integer, truncate."""
        if value.dtype == dtype:
            return value
        if value in self.unwrapped:
            return self.convert(self.unwrapped[value], dtype)
        to_integer = value.dtype.is_float and not dtype.is_float
        if isinstance(value, ir.Const):
            if dtype == BOOL:
                return ir.Const(value.value != 0, BOOL)
            if dtype.is_float and (value.dtype.is_float or abs(value.value) <= 2**53):
                return ir.Const(float(nearest_float(float(value.value), dtype)), dtype)
            if not dtype.is_float and not to_integer:
                return ir.Const(wrapped(int(value.value), dtype), dtype)
        how = (Rounding.TRUNC, Overflow.SATURATE) if to_integer else (Rounding.RINT, Overflow.WRAP)
        return self.define(ir.Cast, dtype, value, *how)

    def require(
        self,
        conditions: list[ir.Value],
        code: str,
        message: str,
        values: tuple[ir.Value, ...] = (),
        help: str | None = None,
        index_rank: int = 0,
    ) -> None:
        """Fault unless all conditions hold: now if constants settle it, otherwise when the kernel runs."""
        if FALSE in conditions:
            known = [value.value if isinstance(value, ir.Const) else "_" for value in values]
            index = tuple(known[:index_rank]) if index_rank and "_" not in known else None
            raise self.refuse(code, message.format(*known), help=help, index=index)
        if unsettled := [condition for condition in conditions if condition != TRUE]:
            combined = unsettled[0]
            for condition in unsettled[1:]:
                combined = self.apply("and", combined, condition)
            self.emit(ir.Require, combined, code, message, values, help, index_rank)

    def check_only_if(self, condition: ir.Value, first: int) -> None:
        """Move the run-time checks among the statements from number `first` on under a condition."""
        recent = self.statements[first:]
        checks = tuple(statement for statement in recent if isinstance(statement, ir.Require))
        self.statements[first:] = [statement for statement in recent if statement not in checks]
        if checks:
            self.emit(ir.If, condition, checks)

    def within(self, value: ir.Value, low: int, high: int) -> list[ir.Value]:
        """The conditions for an integer to lie in low..high."""
        if isinstance(value, ir.Const):
            return [ir.Const(low <= value.value <= high, BOOL)]
        least, greatest = value.dtype.limits
        if low > high:
            return [FALSE]
        limits = [("ge", low)] * (low > least) + [("le", high)] * (high < greatest)
        return [self.test(op, value, limit) for op, limit in limits]
