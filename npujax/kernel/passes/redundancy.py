"""Removes the scalar integer work that a module repeats: copies, equal formulas, and checks already made.

Each tile operation reads its operands' valid shapes anew and compares them, so most of a tile kernel is such
work, and the grid engine would trace and compile all of it. The checker's heuristics and the orders of
`order_seed` depend on the statements as they were read, so they must not see the result.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable

from npujax.kernel import ir
from npujax.kernel.builder import FALSE, TRUE
from npujax.kernel.passes.constants import fold_constants
from npujax.kernel.passes.range_folding import fold_ranges
from npujax.kernel.passes.selects import fold_selects, with_selects
from npujax.memory.events import SyncKind
from npujax.ops.dtypes import BOOL

# For a variable or a formula, a value that every lane which gets here may use in its place.
# A formula is a tuple such as `("add", x, y)`.
Known = dict[Hashable, ir.Value]

_ON_EQUAL_OPERANDS = {"eq": TRUE, "le": TRUE, "ge": TRUE, "ne": FALSE, "lt": FALSE, "gt": FALSE}
_NEUTRAL = {"add": 0, "mul": 1}
_ACROSS_CORES = (SyncKind.CROSS_CORE_SET, SyncKind.CROSS_CORE_WAIT)
_ROUNDS = 3  # each pass removes branches and copies, past which the others can then see


def remove_redundancy(module: ir.Module, blocks: int) -> ir.Module:
    """Return a module with the same results and first fault on so many blocks, and its constants folded."""
    module = with_selects(module)
    for _ in range(_ROUNDS):
        module = simplify_once(module, blocks)
    return fold_constants(_numbered(module))


def simplify_once(module: ir.Module, blocks: int) -> ir.Module:
    """Return the module after one round of `remove_redundancy`, which is enough after a small change."""
    module = _numbered(fold_constants(module))
    return fold_ranges(fold_selects(module, blocks), blocks)


def without_checker_statements(module: ir.Module) -> ir.Module:
    """Return the module without the statements that change no value, and that no other core waits for."""

    def kept(statement: ir.Statement) -> ir.Body:
        is_within_core = isinstance(statement, ir.Sync) and statement.kind not in _ACROSS_CORES
        return () if is_within_core or isinstance(statement, ir.Invalidate) else (statement,)

    return dataclasses.replace(module, body=ir.rewritten(module.body, kept))


def _numbered(module: ir.Module) -> ir.Module:
    return dataclasses.replace(module, body=_Numbering(module).body(module.body, {}))


def _is_scalar_integer(value: ir.Value) -> bool:
    return not value.shape and not value.dtype.is_float


class _Numbering:
    """Value numbering along the branches and loops of one module."""

    def __init__(self, module: ir.Module) -> None:
        statements = list(ir.walk(module.body))
        definitions = Counter(variable for statement in statements for variable in statement.results())
        self._mutable = {variable for variable, count in definitions.items() if count > 1}
        self._mutable.update(ir.assigned_in(module.body))
        self._conjuncts: dict[ir.Value, tuple[ir.Value, ...]] = {}

    def body(self, body: ir.Body, known: Known) -> ir.Body:
        """Return the simplified body, and update `known` in place to what holds at its end."""
        result: list[ir.Statement] = []
        for original in body:
            statement = original.replacing({x: _resolved(x, known) for x in original.uses() if x in known})
            if statement.bodies():
                result.append(self._compound(statement, known))
            else:
                result.append(self._leaf(statement, known))
        return tuple(result)

    def _compound(self, statement: ir.Statement, known: Known) -> ir.Statement:
        if isinstance(statement, ir.Scope) and statement.label not in ir.escapes(statement.body):
            return statement.map_bodies(lambda body: self.body(body, known))
        on_entry = dict(known)
        for inner in ir.walk((statement,)):
            for variable in inner.results():
                known.pop(variable, None)
        if isinstance(statement, ir.If):
            when_true = dict(on_entry)
            self._assume(statement.condition, when_true)
            then = self.body(statement.then, when_true)
            otherwise = self.body(statement.otherwise, on_entry)
            return dataclasses.replace(statement, then=then, otherwise=otherwise)
        # A later iteration sees what the loop itself has changed.
        inside = known if isinstance(statement, ir.While | ir.For) else on_entry
        return statement.map_bodies(lambda body: self.body(body, dict(inside)))

    def _leaf(self, statement: ir.Statement, known: Known) -> ir.Statement:
        for variable in statement.results():
            known.pop(variable, None)
        if isinstance(statement, ir.Require):  # if it fails, no later check is reported
            self._assume(statement.condition, known)
        if not isinstance(statement, ir.Pure) or not _is_scalar_integer(statement.result):
            return statement
        result = statement.result
        if isinstance(statement, ir.Let | ir.Assign):
            if statement.value not in self._mutable:
                known[result] = statement.value
            elif result not in self._mutable:  # the copy serves until the next assignment
                known[statement.value] = result
            return statement
        equal = self._equal_value(statement, known)
        if equal is result:
            return statement
        known[result] = equal
        return ir.Let(statement.at, result, equal)

    def _equal_value(self, statement: ir.Pure, known: Known) -> ir.Value:
        """Return an earlier value that equals the statement's result, or else that result."""
        result = statement.result
        operands = statement.operands()
        if not self._mutable.isdisjoint((result, *operands)) or not all(map(_is_scalar_integer, operands)):
            return result
        if isinstance(statement, ir.Position):
            return known.setdefault((statement.of, result.dtype), result)
        if isinstance(statement, ir.Select):
            return known.setdefault(("select", *operands), result)
        if not isinstance(statement, ir.Apply):
            return result
        if statement.op == "and" and result.dtype == BOOL:
            self._conjuncts[result] = operands
        if statement.op == "minnum":  # a valid size is such a minimum, and is then checked against its limit
            known.update({("le", result, operand): TRUE for operand in operands})
        trivial = _trivial_result(statement.op, *operands) if len(operands) == 2 else None
        if trivial is not None:
            return trivial
        first_result = known.setdefault((statement.op, *operands), result)
        return _resolved(first_result, known)

    def _assume(self, condition: ir.Value, known: Known) -> None:
        """Note that a condition holds, and with it both sides of an `and`."""
        if isinstance(condition, ir.Var) and not condition.shape and condition not in self._mutable:
            known[condition] = TRUE
            for conjunct in self._conjuncts.get(condition, ()):
                self._assume(conjunct, known)


def _resolved(value: ir.Value, known: Known) -> ir.Value:
    while value in known:
        value = known[value]
    return value


def _trivial_result(op: str, left: ir.Value, right: ir.Value) -> ir.Value | None:
    """Return the result of an op on integers or booleans, if that is a constant or one of its operands."""
    if left == right:
        return left if op in ("and", "or", "minnum", "maxnum") else _ON_EQUAL_OPERANDS.get(op)
    for one, other in ((left, right), (right, left)):
        if op in ("and", "or") and one in (TRUE, FALSE):
            is_neutral = (one == TRUE) == (op == "and")
            return other if is_neutral else one
        if op in _NEUTRAL and one == ir.Const(_NEUTRAL[op], one.dtype):
            return other
    return left if op in ("sub", "shr") and right == ir.Const(0, right.dtype) else None
