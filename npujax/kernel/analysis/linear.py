"""Writes 64-bit integers, and arrays of them, as constants plus multiples of scalar variables."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from npujax.kernel import ir
from npujax.kernel.folding import FOLDS
from npujax.memory.arrays import Array
from npujax.ops.dtypes import I64

_LARGEST = 2**31  # no address is larger, and the product of two such numbers does not wrap


@dataclass(frozen=True, eq=False)
class Linear:
    """`constant + sum(factor * variable)` over the `terms`."""

    constant: Array  # it broadcasts to the integer's shape
    terms: Mapping[ir.Var, int]

    def plus(self, other: Linear) -> Linear:
        variables = {**self.terms, **other.terms}
        sums = {each: self.terms.get(each, 0) + other.terms.get(each, 0) for each in variables}
        return Linear(self.constant + other.constant, {each: sums[each] for each in sums if sums[each]})

    def times(self, factor: int) -> Linear:
        terms = {variable: own * factor for variable, own in self.terms.items() if factor}
        return Linear(self.constant * factor, terms)

    @property
    def is_number(self) -> bool:
        return not self.terms and not self.constant.shape

    @property
    def magnitude(self) -> int:
        return max([int(np.abs(self.constant).max()), *map(abs, self.terms.values())])


class LinearForms:
    """The forms of the integers that some statements define. Any other scalar is its own form."""

    def __init__(self, body: ir.Body) -> None:
        self._forms: dict[ir.Var, Linear] = {}
        self._assigned: set[ir.Var] = set()
        self.learn(body)

    def learn(self, body: ir.Body) -> None:
        """Add the integers of further statements."""
        self._assigned.update(ir.assigned_in(body))
        for statement in ir.walk(body):
            if not isinstance(statement, ir.Pure) or statement.result.dtype != I64:
                continue
            # A form would not say when an assigned variable had the value in it.
            if self._assigned.isdisjoint((statement.result, *statement.uses())):
                form = self._of_result(statement)
                if form and form.magnitude < _LARGEST:
                    self._forms[statement.result] = form

    def of(self, value: ir.Value) -> Linear | None:
        """Return a value's form, if it has one. That of an assigned variable holds only where it is read."""
        if value.dtype != I64:
            return None
        if isinstance(value, ir.Const):
            return Linear(np.array(value.value, np.int64), {}) if abs(value.value) < _LARGEST else None
        if value in self._forms or value.shape:
            return self._forms.get(value)
        return Linear(np.array(0, np.int64), {value: 1})

    def of_address(self, access: ir.Load | ir.Store) -> Linear | None:
        """Return where an access to a flat view falls, in elements from the start of its memory."""
        view = access.view
        offset = self.of(view.offset)
        index = self.of(access.index[0])
        if offset is None or index is None or view.strides != (1,):
            return None
        first = min(view.allocation.addresses) // view.dtype.itemsize
        return Linear(np.full(access.index[0].shape, first, np.int64), {}).plus(offset).plus(index)

    def _of_result(self, statement: ir.Pure) -> Linear | None:
        match statement, [self.of(operand) for operand in statement.operands()]:
            case ir.Iota(axis=axis), _:
                return Linear(np.indices(statement.result.shape, np.int64)[axis], {})
            case ir.Let(), [form]:
                return form
            case ir.Apply(op=op), [Linear() as left, Linear() as right]:
                return _applied(op, left, right)
        return None


def _applied(op: str, left: Linear, right: Linear) -> Linear | None:
    if op == "add":
        return left.plus(right)
    if op == "sub":
        return left.plus(right.times(-1))
    if op == "mul" and left.is_number:
        return right.times(int(left.constant))
    if op == "mul" and right.is_number:
        return left.times(int(right.constant))
    if op in ("floordiv", "mod") and not left.terms and right.is_number and right.constant > 0:
        return Linear(FOLDS[op](left.constant, right.constant), {})
    return None
