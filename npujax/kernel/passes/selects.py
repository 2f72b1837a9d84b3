"""Turns small branches into selects, and drops a select whose value is the same in every case.

Each tile of a group has a valid shape of its own, so the front end sets and reads one by a branch for each
slot. Kernels mostly read what they have just set, and then all those branches can go.
"""

from __future__ import annotations

import dataclasses

from npujax.kernel import ir
from npujax.kernel.analysis.ranges import Ranges, is_integer

_MAX_CASES = 16


def with_selects(module: ir.Module) -> ir.Module:
    """Return the module with a `Select` for each branch that only assigns one scalar integer."""
    # A variable that only the arms of a branch assign has no old value to select.
    copies = {each.result for each in ir.walk(module.body) if isinstance(each, ir.Let)}
    numbers = set(filter(_is_number, copies))

    def converted(statement: ir.Statement) -> ir.Body:
        match statement:
            case ir.If(then=(ir.Assign(result=target) as assign,), otherwise=()) if target in numbers:
                old = ir.Var(target.dtype)
                new = ir.Var(target.dtype)
                select = ir.Select(assign.at, new, statement.condition, assign.value, old)
                return (ir.Let(assign.at, old, target), select, dataclasses.replace(assign, value=new))
        return (statement,)

    return dataclasses.replace(module, body=ir.rewritten(module.body, converted))


def _is_number(variable: ir.Var) -> bool:
    return is_integer(variable) and not variable.shape


def fold_selects(module: ir.Module, blocks: int) -> ir.Module:
    """Return the module with a copy for each scalar select whose result does not depend on its condition."""
    cases = _Cases(module, blocks)

    def folded(statement: ir.Statement) -> ir.Body:
        if isinstance(statement, ir.Select) and _is_number(statement.result):
            value = cases.only_value(statement)
            if value is not None:
                return (ir.Let(statement.at, statement.result, value),)
        return (statement,)

    return dataclasses.replace(module, body=ir.rewritten(module.body, folded))


class _Cases:
    """Follows chains of selects whose conditions compare one *selector* with constants."""

    def __init__(self, module: ir.Module, blocks: int) -> None:
        self._ranges = Ranges(module, blocks)
        assigned = set(ir.assigned_in(module.body))
        # What an assigned variable held at an earlier statement is not known at a later one.
        fixed = (
            each for each in ir.walk(module.body) if assigned.isdisjoint((*each.results(), *each.uses()))
        )
        self._definitions: dict[ir.Value, ir.Pure] = {
            each.result: each for each in fixed if isinstance(each, ir.Pure)
        }

    def only_value(self, select: ir.Select) -> ir.Value | None:
        """Return the value that a select gives whatever its condition, if there is one."""
        if isinstance(select.condition, ir.Const):
            return select.chosen if select.condition.value else select.otherwise
        if select.chosen == select.otherwise:
            return select.chosen
        test = self._test(select.condition)
        if test is None or select.result not in self._definitions:
            return None
        selector, _ = test
        low, high = self._ranges.of(selector)
        if high - low >= _MAX_CASES:
            return None
        values = {self._value_where(select.result, selector, number) for number in range(low, high + 1)}
        return values.pop() if len(values) == 1 else None

    def _test(self, condition: ir.Value) -> tuple[ir.Value, int] | None:
        """Return the selector and the constant of a condition that tests whether the two are equal."""
        match self._definitions.get(condition):
            case ir.Apply(op="eq", inputs=(selector, ir.Const() as constant)) if is_integer(constant):
                return selector, int(constant.value)
        return None

    def _value_where(self, value: ir.Value, selector: ir.Value, number: int) -> ir.Value:
        """Return the earliest value that this one equals in the lanes where the selector is `number`."""
        while True:
            select = self._definitions.get(value)
            if not isinstance(select, ir.Select):
                return value
            test = self._test(select.condition)
            if test is None or test[0] is not selector:
                return value
            value = select.chosen if test[1] == number else select.otherwise
