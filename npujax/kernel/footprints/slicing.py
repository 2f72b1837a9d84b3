"""Cuts a call of register code down to the statements that decide its footprint."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import UnionType

from npujax.kernel import ir
from npujax.kernel.analysis.dependences import reached
from npujax.kernel.footprints.evaluation import can_evaluate
from npujax.ops.dtypes import BOOL

_ACCESSES = ir.Load | ir.Store


@dataclass(frozen=True, eq=False)
class Slice:
    """What the host replays of one call, and what the real run must tell it."""

    body: ir.Body
    inputs: tuple[ir.Var, ...]  # the integers from outside that it needs
    observed: frozenset[ir.Var]  # those that it needs and cannot compute, such as loaded indices
    evaluated: frozenset[ir.Statement]  # the statements that it computes, as far as their operands are known
    loaded: frozenset[ir.Value]  # the variables that stem from a load


@functools.lru_cache(maxsize=4096)
def slice_of(call: ir.Instruction) -> Slice:
    """Return the slice of an instruction that is register code.

    Addresses, and the masks of loads and stores, are always known exactly. A mask that only selects between
    registers stays unknown if it stems from loaded data, which spares a check from computing that data.
    """
    statements = list(ir.walk(call.body))
    flow = _DataFlow(statements)
    loaded = reached((each.result for each in statements if isinstance(each, ir.Load)), flow.users)
    required = reached((value for each in statements for value in _deciding(each)), flow.sources)
    helpful = reached((value for each in statements for value in _gates(each, loaded)), flow.sources)
    needed = required | helpful
    evaluated = (each for each in statements if can_evaluate(each) and needed.intersection(each.results()))
    return Slice(
        body=ir.rewritten(call.body, functools.partial(_kept, needed | loaded)),
        inputs=tuple(each for each in _from_outside(statements) if each in needed and not each.shape),
        observed=frozenset(flow.opaque & (required | (helpful - loaded))),
        evaluated=frozenset(evaluated),
        loaded=frozenset(loaded),
    )


class _DataFlow:
    """Which variables of a call are computed from which."""

    def __init__(self, statements: Sequence[ir.Statement]) -> None:
        self.users: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        self.sources: dict[ir.Value, list[ir.Value]] = defaultdict(list)  # only where the host can compute
        self.opaque: set[ir.Var] = set()  # those that the host cannot compute from their sources
        for statement in statements:
            if not isinstance(statement, ir.For):  # the replay of a loop sets its counters
                self._add(statement)

    def _add(self, statement: ir.Statement) -> None:
        for result in statement.results():
            for variable in statement.uses():
                self.users[variable].append(result)
            if can_evaluate(statement):
                self.sources[result] += statement.uses()
            else:
                self.opaque.add(result)


def _from_outside(statements: Sequence[ir.Statement]) -> list[ir.Var]:
    """Return the variables that the statements read or assign, and do not define."""
    defined = {result for each in statements if not isinstance(each, ir.Assign) for result in each.results()}
    named = dict.fromkeys(variable for each in statements for variable in (*each.uses(), *each.results()))
    return [variable for variable in named if variable not in defined]


def _deciding(statement: ir.Statement) -> Sequence[ir.Value]:
    """Return the operands that decide where an access goes, or whether it happens."""
    match statement:
        case ir.Load() | ir.Store():
            return (statement.view.offset, *statement.index)
        case ir.For():
            return statement.operands()
        case ir.If() | ir.Where() if _contains(statement, _ACCESSES | ir.Sync | ir.Exit):
            return statement.operands()
        case ir.If() if not _only_checks(statement):
            return statement.operands()
        case ir.Call(op="take_lanes"):
            return statement.inputs[1:]
    return ()


def _only_checks(branch: ir.If) -> bool:
    return _contains(branch, ir.Require | ir.Probe) and not _contains(branch, ir.Assign)


def _gates(statement: ir.Statement, loaded: set[ir.Value]) -> Iterable[ir.Value]:
    """Return the masks that may keep some lanes of a loaded operand from a statement's result."""
    if isinstance(statement, ir.Where):
        return statement.operands() if _contains(statement, ir.Assign) else ()
    if not isinstance(statement, ir.Select | ir.Apply | ir.Call) or loaded.isdisjoint(statement.operands()):
        return ()
    return (operand for operand in statement.operands() if operand.dtype == BOOL)


def _kept(needed: set[ir.Value], statement: ir.Statement) -> ir.Body:
    """Return what the slice has in place of a statement whose bodies are cut down already."""
    match statement:
        case ir.Where() if not _contains(statement, _ACCESSES | ir.Assign):
            return statement.body  # a `Select` follows, which drops the other lanes
        case ir.If() if not _deciding(statement):
            return ()  # it only checks something
        case ir.Load() | ir.Store() | ir.Sync() | ir.Exit():
            return (statement,)
    is_needed = any(statement.bodies()) or not needed.isdisjoint(statement.results())
    return (statement,) if is_needed else ()


def _contains(statement: ir.Statement, kinds: type | UnionType) -> bool:
    return any(isinstance(inner, kinds) for inner in ir.walk((statement,)))
