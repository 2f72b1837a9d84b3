"""Value numbering over a whole module: which variables are computed in the same way.

It ignores when a variable is read, so it compares formulas and not the values that they have at run time.
"""

from __future__ import annotations

from collections.abc import Hashable

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis


class ValueNumbers:
    """Gives equal numbers to variables that have the same formula.

    A constant, or a variable that is assigned again, is its own number. Subclasses equate more variables.
    """

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        # The statement that defines each variable, for those that are not assigned again.
        self.definitions: dict[ir.Value, ir.Statement] = {}
        self._numbers: dict[ir.Value, Hashable] = {}
        self._by_formula: dict[Hashable, ir.Var] = {}
        assigned = set(ir.assigned_in(analysis.module.body))
        for statement in analysis.statements:
            for result in statement.results():
                if result not in assigned:
                    self.definitions[result] = statement
                    self._numbers[result] = self._number_of_result(statement, result)

    def number(self, value: ir.Value) -> Hashable:
        return self._numbers.get(value, value)

    def _number_of_result(self, statement: ir.Statement, result: ir.Var) -> Hashable:
        if isinstance(statement, ir.Apply):
            return self._of_formula(statement.op, statement, result)
        if isinstance(statement, ir.Cast):
            return self._of_formula((statement.rounding, statement.overflow), statement, result)
        return statement.of if isinstance(statement, ir.Position) else result

    def _of_formula(self, op: Hashable, statement: ir.Statement, result: ir.Var) -> Hashable:
        formula = (op, result.dtype, *map(self.number, statement.operands()))
        return self._by_formula.setdefault(formula, result)
