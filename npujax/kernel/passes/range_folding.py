"""Folds what the ranges of integers decide: comparisons, extremes, full masks, and checks that cannot fail.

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
        match statement:
            case ir.Require() if decided.get(statement.condition):
                return ()
            case ir.Where() if decided.get(statement.mask):
                return statement.body
            case ir.Select(result=result, chosen=chosen) if decided.get(statement.condition):
                if chosen.shape == result.shape:
                    return (ir.Let(statement.at, result, chosen),)
            case ir.Apply(result=result) | ir.Position(result=result) if not result.shape:
                value = _value(statement, ranges, decided)
                if value is None:
                    return (_by_bits(statement),)
                return (ir.Let(statement.at, result, value),)
        return (statement,)

    return dataclasses.replace(module, body=ir.rewritten(module.body, folded))


def _decided(module: ir.Module, ranges: Ranges) -> dict[ir.Value, bool]:
    """Return the booleans that have one value in every lane and element."""
    assigned = set(ir.assigned_in(module.body))
    decided: dict[ir.Value, bool] = {}
    for statement in ir.walk(module.body):
        if isinstance(statement, ir.Pure) and statement.result not in assigned:
            outcome = _outcome(statement, ranges, decided)
            if outcome is not None:
                decided[statement.result] = outcome
    return decided


def _outcome(statement: ir.Pure, ranges: Ranges, decided: dict[ir.Value, bool]) -> bool | None:
    match statement:
        case ir.CreateMask():
            sizes = zip(statement.sizes, statement.result.shape, strict=True)
            return True if all(ranges.of(size).low >= length for size, length in sizes) else None
        case ir.Apply(op="and") if all(map(decided.get, statement.inputs)):
            return True
        case ir.Apply(inputs=(left, right)) if is_integer(left):
            return _compared(statement.op, ranges.of(left), ranges.of(right))
    return None


def _compared(op: str, left: Range, right: Range) -> bool | None:
    """Return the result of a comparison, or None unless it is the same for all numbers in the ranges."""
    can_be_less = left.low < right.high
    can_be_greater = left.high > right.low
    can_be_equal = left.low <= right.high and right.low <= left.high
    can_hold, can_fail = {
        "lt": (can_be_less, can_be_equal or can_be_greater),
        "le": (can_be_less or can_be_equal, can_be_greater),
        "gt": (can_be_greater, can_be_equal or can_be_less),
        "ge": (can_be_greater or can_be_equal, can_be_less),
        "eq": (can_be_equal, can_be_less or can_be_greater),
        "ne": (can_be_less or can_be_greater, can_be_equal),
    }.get(op, (True, True))
    return None if can_hold and can_fail else can_hold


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
                low_bits = ir.Const(size - 1, divisor.dtype)
                places = ir.Const(size.bit_length() - 1, divisor.dtype)
                if statement.op == "mod":
                    return dataclasses.replace(statement, op="and", inputs=(dividend, low_bits))
                return dataclasses.replace(statement, op="shr", inputs=(dividend, places))
    return statement
