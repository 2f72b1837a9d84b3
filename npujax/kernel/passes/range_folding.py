"""Folds what the ranges of integers decide: comparisons, extremes, remainders, and checks that cannot fail.

Where a tensor is a whole number of tiles, this makes every valid shape a constant.
"""

from __future__ import annotations

import dataclasses

from npujax.kernel import ir
from npujax.kernel.analysis.ranges import Range, Ranges, is_integer
from npujax.ops.dtypes import BOOL


def fold_ranges(module: ir.Module, blocks: int) -> ir.Module:
    """Return a module that does the same on so many blocks. Its constants are yet to be folded."""
    ranges = Ranges(module, blocks)
    decided = _decided(module, ranges)

    def folded(statement: ir.Statement) -> ir.Body:
        if isinstance(statement, ir.Require) and decided.get(statement.condition):
            return ()
        if not isinstance(statement, ir.Apply | ir.Position) or statement.result.shape:
            return (statement,)
        value = _value(statement, ranges, decided)
        return (_by_bits(statement) if value is None else ir.Let(statement.at, statement.result, value),)

    return dataclasses.replace(module, body=ir.rewritten(module.body, folded))


def _decided(module: ir.Module, ranges: Ranges) -> dict[ir.Value, bool]:
    """Return the booleans that have one value in every lane and element."""
    assigned = set(ir.assigned_in(module.body))
    decided: dict[ir.Value, bool] = {}
    applications = (each for each in ir.walk(module.body) if isinstance(each, ir.Apply))
    for statement in applications:
        if statement.result.dtype != BOOL or statement.result in assigned:
            continue
        outcome = None
        if statement.op == "and" and all(map(decided.get, statement.inputs)):
            outcome = True
        elif len(statement.inputs) == 2 and is_integer(statement.inputs[0]):
            outcome = _compared(statement.op, *map(ranges.of, statement.inputs))
        if outcome is not None:
            decided[statement.result] = outcome
    return decided


def _compared(op: str, left: Range, right: Range) -> bool | None:
    """Return the result of a comparison, or None unless it is the same for all numbers in the ranges."""
    can_be_less = left.low < right.high
    can_be_greater = left.high > right.low
    can_be_equal = left.low <= right.high and right.low <= left.high
    if_true, if_false = {
        "lt": (can_be_less, can_be_equal or can_be_greater),
        "le": (can_be_less or can_be_equal, can_be_greater),
        "gt": (can_be_greater, can_be_equal or can_be_less),
        "ge": (can_be_greater or can_be_equal, can_be_less),
        "eq": (can_be_equal, can_be_less or can_be_greater),
        "ne": (can_be_less or can_be_greater, can_be_equal),
    }.get(op, (True, True))
    return None if if_true and if_false else if_true


def _value(
    statement: ir.Apply | ir.Position, ranges: Ranges, decided: dict[ir.Value, bool]
) -> ir.Value | None:
    """Return a constant or an operand that a scalar result always equals, if there is one."""
    result = statement.result
    if result in decided:
        return ir.Const(decided[result], BOOL)
    if not is_integer(result):
        return None
    low, high = ranges.of(result)
    if low == high:
        return ir.Const(low, result.dtype)
    if isinstance(statement, ir.Apply) and statement.op in ("minnum", "maxnum"):
        for smaller, larger in (statement.inputs, statement.inputs[::-1]):
            if ranges.of(smaller).high <= ranges.of(larger).low:
                return smaller if statement.op == "minnum" else larger
    return None


def _by_bits(statement: ir.Apply | ir.Position) -> ir.Statement:
    """Return a division by a power of two as a shift or a mask, which is far less for XLA to compile."""
    match statement:
        case ir.Apply(op="floordiv" | "mod", inputs=(dividend, ir.Const() as divisor)) if is_integer(divisor):
            size = int(divisor.value)
            if size > 0 and size.bit_count() == 1:
                op, number = ("and", size - 1) if statement.op == "mod" else ("shr", size.bit_length() - 1)
                inputs = (dividend, ir.Const(number, divisor.dtype))
                return dataclasses.replace(statement, op=op, inputs=inputs)
    return statement
