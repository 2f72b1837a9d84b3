"""Range analysis: bounds on each integer that hold whatever the inputs. They need not be tight."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from npujax.kernel import ir
from npujax.kernel.analysis.alignment import Alignments
from npujax.ops.dtypes import DType
from npujax.ops.sizes import ceil_div

# With either operand fixed these are monotonic in the other, so their extremes lie at the corners.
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
    """The ranges of a program's integers. An assigned, loaded or passed one has the range of its type."""

    def __init__(self, program: ir.Module, blocks: int) -> None:
        assigned = set(ir.assigned_in(program.body))
        self._ranges: dict[ir.Var, Range] = {}
        self._alignments = Alignments(program.body)
        self._positions = {
            ir.Coordinate.SUBBLOCK: Range(0, max(map(program.cores.count, program.cores)) - 1),
            ir.Coordinate.BLOCK: Range(0, blocks - 1),
            ir.Coordinate.BLOCK_COUNT: Range(blocks, blocks),
        }
        for statement in ir.walk(program.body):
            if isinstance(statement, ir.Launch):
                self._positions[ir.Coordinate.THREAD] = Range(0, statement.threads - 1)
            if isinstance(statement, ir.For):
                last = min(self.most_trips(statement) - 1, statement.count.dtype.limits[1])
                self._ranges[statement.count] = Range(0, max(0, last))
            results = statement.results()
            if results and is_integer(results[0]) and results[0] not in assigned:
                found = self.unwrapped(statement)
                if found and found.fits(results[0].dtype):
                    self._ranges[results[0]] = found

    def of(self, value: ir.Value) -> Range:
        if isinstance(value, ir.Const):
            return Range(int(value.value), int(value.value))
        return self._ranges.get(value) or Range(*value.dtype.limits)

    def unwrapped(self, statement: ir.Statement) -> Range | None:
        """Return the range of the first result before it wraps to its type, or None if it is unknown."""
        match statement:
            case ir.Position():
                return self._positions.get(statement.of)
            case ir.For():
                start = self.of(statement.start)
                last = self.of(statement.stop).high - 1
                last -= last % self._alignments.of(statement.result)
                return Range(start.low, max(start.low, last))
            case ir.Iota():
                return Range(0, statement.result.shape[statement.axis] - 1)
            case ir.Select():
                ends = (*self.of(statement.chosen), *self.of(statement.otherwise))
                return Range(min(ends), max(ends))
            case ir.Apply(op="mod", inputs=(left, ir.Const() as right)) if self._is_multiple(left, right):
                return Range(0, 0)
            case ir.Apply(op="and", inputs=(left, ir.Const() as bits)) if self._lacks(left, bits):
                return Range(0, 0)
            case ir.Let() | ir.Cast() if not statement.value.dtype.is_float:
                return self.of(statement.value)
            case ir.Apply(inputs=(left, right)) if is_integer(left):
                return _applied(statement.op, self.of(left), self.of(right))
        return None

    def most_trips(self, loop: ir.For) -> int:
        """Return a bound on the number of a loop's iterations."""
        distance = self.of(loop.stop).high - self.of(loop.start).low
        return max(0, ceil_div(distance, max(1, self.of(loop.step).low)))

    def _is_multiple(self, value: ir.Value, divisor: ir.Const) -> bool:
        return is_integer(value) and divisor.value > 0 and self._alignments.of(value) % divisor.value == 0

    def _lacks(self, value: ir.Value, bits: ir.Const) -> bool:
        """Whether a value has none of these bits, because they all lie below its alignment."""
        return 0 <= bits.value < self._alignments.of(value)


def _applied(op: str, left: Range, right: Range) -> Range | None:
    """Return the range of a binary op's result, or None if there is no rule for it."""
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
