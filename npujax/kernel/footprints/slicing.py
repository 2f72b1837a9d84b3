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
    users: dict[ir.Value, list[ir.Value]] = defaultdict(list)
    sources: dict[ir.Value, list[ir.Value]] = defaultdict(list)
    opaque: set[ir.Var] = set()
    for statement in statements:
        if isinstance(statement, ir.For):
            continue
        for result in statement.results():
            for variable in statement.uses():
                users[variable].append(result)
            if can_evaluate(statement):
                sources[result] += statement.uses()
            else:
                opaque.add(result)
    loaded = reached((each.result for each in statements if isinstance(each, ir.Load)), users)
    exact = reached((value for each in statements for value in _deciding(each)), sources)
    helpful = reached((value for each in statements for value in _gates(each, loaded)), sources)
    needed = exact | helpful
    observed = opaque & (exact | (helpful - loaded))
    local = {result for each in statements if not isinstance(each, ir.Assign) for result in each.results()}
    used = dict.fromkeys(variable for each in statements for variable in (*each.uses(), *each.results()))
    return Slice(
        body=ir.rewritten(call.body, functools.partial(_kept, needed | loaded)),
        inputs=tuple(each for each in used if each in needed and each not in local and not each.shape),
        observed=frozenset(observed),
        evaluated=frozenset(
            each for each in statements if needed.intersection(each.results()) and can_evaluate(each)
        ),
        loaded=frozenset(loaded),
    )


def _deciding(statement: ir.Statement) -> Sequence[ir.Value]:
    """Return the operands that decide where an access goes, or whether it happens."""
    match statement:
        case ir.Load() | ir.Store():
            return (statement.view.offset, *statement.index)
        case ir.For():
            return statement.operands()
        case ir.If() | ir.Where() if _contains(statement, _ACCESSES | ir.Sync | ir.Exit):
            return statement.operands()
        case ir.If() if _contains(statement, ir.Assign) or not _contains(statement, ir.Require | ir.Probe):
            return statement.operands()
        case ir.Call(op="take_lanes"):
            return statement.inputs[1:]
    return ()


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
