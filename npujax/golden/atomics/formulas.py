"""Compares the formulas by which a kernel's variables are computed from the old values of atomics.

The proofs in `slots` and `symmetry` use this to see that two stores have the same address, or stand under the
same test, such as `slot < capacity`.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable

from npujax.golden.atomics.dependence import Dependence
from npujax.kernel import ir
from npujax.kernel.analysis.dependences import reached
from npujax.kernel.analysis.numbering import ValueNumbers


class Formulas(ValueNumbers):
    """Value numbers in which a copy is its source, and all old values count as the same."""

    def __init__(self, dependence: Dependence) -> None:
        super().__init__(dependence.analysis)
        self._dependence = dependence

    def _number_of_result(self, statement: ir.Statement, result: ir.Var) -> Hashable:
        if isinstance(statement, ir.Atomic):
            return "old"
        if isinstance(statement, ir.Let):
            return self.number(statement.value)
        return super()._number_of_result(statement, result)

    def roots(self, values: Iterable[ir.Value]) -> set[ir.Value]:
        """Return the variables through which old values enter the formulas of these values."""
        inputs = {
            result: definition.operands()
            for result, definition in self.definitions.items()
            if isinstance(definition, ir.Let | ir.Cast | ir.Apply)
        }
        return {
            value for value in reached(values, inputs) if value not in inputs and self._dependence.of(value)
        }

    def tests(self, statement: ir.Statement) -> list[ir.Var]:
        """Return the conditions that depend on old values, and decide whether a lane gets to a statement."""
        conditions = itertools.chain(*self._dependence.clauses[statement])
        return [condition for condition in conditions if self._dependence.of(condition)]
