"""Tells whether two variables of a kernel are computed in the same way."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable

from npujax.golden.atomics.dependence import Dependence
from npujax.kernel import ir


class Formulas:
    def __init__(self, dependence: Dependence) -> None:
        self._dependence = dependence
        statements = dependence.analysis.statements
        changed = {statement.result for statement in statements if isinstance(statement, ir.Assign)}
        self._definitions = {v: each for each in statements for v in each.results() if v not in changed}
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[ir.Value, int] = {}

    def number(self, value: ir.Value) -> int:
        """Return a number that is equal for equal formulas. All old values count as the same."""
        if value not in self._known:
            self._known[value] = self._numbers.setdefault(self._formula(value), len(self._numbers))
        return self._known[value]

    def _formula(self, value: ir.Value) -> Hashable:
        match self._definitions.get(value) if isinstance(value, ir.Var) else None:
            case ir.Atomic():
                return "old"
            case ir.Position(of=of):
                return of
            case ir.Let(value=source):
                return self._formula(source)
            case ir.Cast(value=source):
                return value.dtype, self.number(source)
            case ir.Apply(op=op, inputs=operands):
                return op, *map(self.number, operands)
        return value

    def roots(self, values: Iterable[ir.Value]) -> set[ir.Value]:
        """Return the variables through which old values enter the formulas of these values."""
        found: set[ir.Value] = set()
        pending = set(values)
        seen: set[ir.Value] = set()
        while pending:
            value = pending.pop()
            seen.add(value)
            if isinstance(value, ir.Var) and self._dependence.of(value):
                definition = self._definitions.get(value)
                if isinstance(definition, ir.Let | ir.Cast | ir.Apply):
                    pending |= set(definition.uses()) - seen
                else:
                    found.add(value)
        return found

    def tests(self, statement: ir.Statement) -> list[ir.Var]:
        """Return the conditions that depend on old values, and decide whether a lane gets to a statement."""
        conditions = itertools.chain(*self._dependence.clauses[statement])
        return [condition for condition in conditions if self._dependence.of(condition)]
