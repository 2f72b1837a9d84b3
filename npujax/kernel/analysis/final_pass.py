"""Proves that a test ends a `while` loop, and that the final pass through its body does nothing else."""

from __future__ import annotations

from dataclasses import dataclass, field

from npujax.kernel import ir
from npujax.kernel.builder import FALSE, TRUE
from npujax.ops.dtypes import BOOL


class _HasEffect(Exception):
    """The pass may do more than leave the loop."""


@dataclass
class _Path:
    """What is known at one point of the pass. As a value, a variable stands for what it first held."""

    values: dict[ir.Value, ir.Value] = field(default_factory=dict)
    conditions: dict[ir.Value, ir.Value] = field(default_factory=dict)  # from the branches taken

    def value(self, operand: ir.Value) -> ir.Value:
        return self.values.get(operand, operand)

    def truth(self, operand: ir.Value) -> ir.Value:
        """Return the value, as a constant if a branch has decided it."""
        value = self.value(operand)
        return self.conditions.get(value, value)

    def given(self, condition: ir.Value, truth: ir.Const) -> _Path:
        return _Path(dict(self.values), self.conditions | {self.value(condition): truth})

    def joined(self, other: _Path) -> _Path:
        """Return what is known whichever of the two paths was taken."""
        both = _Path(conditions=dict(self.conditions.items() & other.conditions.items()))
        for variable in self.values | other.values:
            if self.value(variable) == other.value(variable):
                both.values[variable] = self.value(variable)
            elif self.truth(variable) == other.truth(variable):
                both.values[variable] = self.truth(variable)
            else:
                both.values[variable] = ir.Var(variable.dtype)
        return both


def final_exit(
    loop: ir.While, test: ir.Apply, result: bool, skipped: ir.Body, shared: set[ir.Var]
) -> ir.Label | None:
    """Return the label that a lane jumps to in a pass in which `test` gives `result`, if that is all it does.

    On its way the lane must not fault, touch memory or change a `shared` variable. The statements in
    `skipped` do not count.
    """
    ways_out = ir.escapes(loop.body)
    ends: set[ir.Label] = set()

    def follow(body: ir.Body, path: _Path) -> _Path | None:
        """Return the path at the end of a body, or None if every lane has left the loop."""
        for statement in body:
            if statement in skipped:
                continue
            after: _Path | None = path
            match statement:
                case ir.Pure():
                    known = ir.Const(result, BOOL) if statement is test else _result(statement, path)
                    path.values[statement.result] = known
                case ir.If():
                    after = branch(statement, path)
                case ir.Scope():
                    after = follow(statement.body, path)
                case ir.Exit() if statement.label in ways_out and all(path.value(x) is x for x in shared):
                    ends.add(statement.label)
                    after = None
                case _:
                    raise _HasEffect
            if after is None:
                return None
            path = after
        return path

    def branch(statement: ir.If, path: _Path) -> _Path | None:
        condition = path.truth(statement.condition)
        if isinstance(condition, ir.Const):
            return follow(statement.then if condition.value else statement.otherwise, path)
        then = follow(statement.then, path.given(statement.condition, TRUE))
        otherwise = follow(statement.otherwise, path.given(statement.condition, FALSE))
        return then.joined(otherwise) if then and otherwise else then or otherwise

    try:
        goes_on = follow(loop.body, _Path())
    except _HasEffect:
        return None
    return None if goes_on or len(ends) > 1 else ends.pop()


def _result(statement: ir.Pure, path: _Path) -> ir.Value:
    """Return the value of a statement's result, which is a new variable if nothing is known about it."""
    if isinstance(statement, ir.Let | ir.Assign):
        return path.value(statement.value)
    if isinstance(statement, ir.Apply) and statement.op == "not":
        operand = path.truth(statement.inputs[0])
        if operand in (TRUE, FALSE):
            return FALSE if operand == TRUE else TRUE
    return ir.Var(statement.result.dtype)
