"""Finds for each integer a power of two that it is a multiple of, whatever the inputs."""

from __future__ import annotations

import math

from npujax.kernel import ir

_LARGEST = 2**64  # every power of two divides 0


def alignment_of(number: int) -> int:
    """Return the largest power of two that divides a number."""
    return math.gcd(number, _LARGEST)


class Alignments:
    """The alignments of a body's integers. They survive overflow, since wrapping around sets no low bit."""

    def __init__(self, body: ir.Body) -> None:
        assigned = set(ir.assigned_in(body))
        self._known: dict[ir.Var, int] = {}
        for statement in ir.walk(body):
            if not isinstance(statement, ir.Pure | ir.For):
                continue
            if statement.result not in assigned and not statement.result.dtype.is_float:
                self._known[statement.result] = self._of_result(statement)

    def of(self, value: ir.Value) -> int:
        if isinstance(value, ir.Const):
            return alignment_of(int(value.value))
        return self._known.get(value, 1)

    def _of_result(self, statement: ir.Statement) -> int:
        match statement:
            case ir.For():
                return min(self.of(statement.start), self.of(statement.step))
            case ir.Select():
                return min(self.of(statement.chosen), self.of(statement.otherwise))
            case ir.Let() | ir.Apply(op="add" | "sub" | "minnum" | "maxnum"):
                return min(map(self.of, statement.operands()))
            case ir.Apply(op="mul"):
                return min(math.prod(map(self.of, statement.inputs)), _LARGEST)
        return 1
