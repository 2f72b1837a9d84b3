"""The least and the greatest value that each integer of a program can take, whatever its inputs."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from npujax.kernel import ir
from npujax.ops.dtypes import DType

_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "minnum": min,
    "maxnum": max,
}


class Range(NamedTuple):
    low: int
    high: int

    def fits(self, dtype: DType) -> bool:
        return dtype.limits[0] <= self.low and self.high <= dtype.limits[1]


def is_integer(value: ir.Value) -> bool:
    return value.dtype.kind in ("int", "uint")


class Ranges:
    """A variable that is assigned again, loaded or passed in may take any value of its type."""

    def __init__(self, program: ir.Module, blocks: int) -> None:
        statements = list(ir.walk(program.body))
        assigned = {s.result for s in statements if isinstance(s, ir.Assign)}
        self._known: dict[ir.Var, Range] = {}
        self._positions = {"block": Range(0, blocks - 1), "block_count": Range(blocks, blocks)}
        for statement in statements:
            if isinstance(statement, ir.Launch):
                self._positions["thread"] = Range(0, statement.threads - 1)
            for result in statement.results()[:1]:
                found = self.unwrapped(statement) if is_integer(result) and result not in assigned else None
                if found and found.fits(result.dtype):
                    self._known[result] = found

    def of(self, value: ir.Value) -> Range:
        if isinstance(value, ir.Const):
            return Range(int(value.value), int(value.value))
        return self._known.get(value) or Range(*value.dtype.limits)

    def unwrapped(self, statement: ir.Statement) -> Range | None:
        """The range of an integer result before it wraps to its type, or None if that is not known."""
        match statement:
            case ir.Position():
                return self._positions.get(statement.of)
            case ir.For():
                start = self.of(statement.start)
                return Range(start.low, max(start.low, self.of(statement.stop).high - 1))
            case ir.Let() | ir.Cast() if not statement.value.dtype.is_float:
                return self.of(statement.value)
            case ir.Apply(inputs=(left, right)) if is_integer(left):
                return _applied(statement.op, self.of(left), self.of(right))
        return None


def _applied(op: str, left: Range, right: Range) -> Range | None:
    if op == "mod" and right.low >= 0:
        return Range(0, max(right.high - 1, 0))
    if op == "and" and max(left.low, right.low) >= 0:
        return Range(0, min(each.high for each in (left, right) if each.low >= 0))
    if op in _MONOTONIC:
        function = _MONOTONIC[op]
    elif op == "floordiv" and right.low > 0:
        function = operator.floordiv
    elif op in ("shl", "shr") and right.low >= 0 and right.high < 64:
        function = operator.lshift if op == "shl" else operator.rshift
    else:
        return None
    corners = [function(a, b) for a in left for b in right]
    return Range(min(corners), max(corners))
