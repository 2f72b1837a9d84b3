"""A pass that settles integer constants and drops what nothing uses.

The front end treats valid shapes, cursors, strides and DYNAMIC sizes as run-time values, as PyPTO does. Most
are constants all the same, and each check that goes away here is one that XLA need not compile.
"""

from __future__ import annotations

import dataclasses

from npujax.kernel import ir
from npujax.kernel.builder import TRUE
from npujax.kernel.folding import FOLDS, wrapped
from npujax.ops.dtypes import BOOL
from npujax.ops.modes import Overflow

Known = dict[ir.Value, ir.Const]

_PURE = ir.Let | ir.Assign | ir.Apply | ir.Cast | ir.Position
_PLAIN = frozenset(FOLDS) - {"div", "powi", "shl", "shr"}


def fold_constants(program: ir.Module) -> ir.Module:
    body = _without_unused(_folded(program.body, {}))
    statements = list(ir.walk(body))
    defined = {p.holds for p in program.parameters} | {v for s in statements for v in s.results()}
    # Code that no lane reaches any more may read what a dropped arm defined.
    orphans = dict.fromkeys(v for s in statements for v in s.uses() if v not in defined)
    blanks = (ir.Let(program.at, variable, ir.Const(0, variable.dtype)) for variable in orphans)
    return dataclasses.replace(program, body=(*blanks, *body))


def _folded(body: ir.Body, known: Known) -> ir.Body:
    """`known` holds what is true of the lanes that get here, and is brought up to date."""
    result: list[ir.Statement] = []
    for original in body:
        statement = original.map_operands(lambda value: known.get(value, value))
        match statement:
            case ir.Require(condition=condition) if condition == TRUE:
                continue
            case ir.If(condition=ir.Const(value)):
                result += _folded(statement.then if value else statement.otherwise, known)
                continue
            case ir.Scope() if statement.label not in ir.escapes(statement.body):
                statement = dataclasses.replace(statement, body=_folded(statement.body, known))
            case ir.If() | ir.Scope() | ir.While() | ir.For() | ir.Launch():
                statement = _compound(statement, known)
            case ir.Let() | ir.Assign() | ir.Apply() | ir.Cast():
                known.pop(statement.result, None)
                if (constant := _constant(statement)) is not None:
                    known[statement.result] = constant
                    if not isinstance(statement, ir.Assign):
                        statement = ir.Let(statement.at, statement.result, constant)
        result.append(statement)
    return tuple(result)


def _compound(statement: ir.Statement, known: Known) -> ir.Statement:
    on_entry = dict(known)
    for inner in ir.walk((statement,)):
        for variable in inner.results():
            known.pop(variable, None)
    start = known if isinstance(statement, ir.While | ir.For) else on_entry
    return statement.map_bodies(lambda body: _folded(body, dict(start)))


def _constant(statement: ir.Let | ir.Assign | ir.Apply | ir.Cast) -> ir.Const | None:
    operands = statement.inputs if isinstance(statement, ir.Apply) else (statement.value,)
    numbers = [int(x.value) for x in operands if isinstance(x, ir.Const) and not x.dtype.is_float]
    dtype = statement.result.dtype
    if len(numbers) < len(operands) or dtype.is_float:
        return None
    if isinstance(statement, ir.Apply):
        if statement.op not in _PLAIN or (statement.op in ("floordiv", "mod") and not numbers[1]):
            return None
        numbers = [int(FOLDS[statement.op](*numbers))]
    elif isinstance(statement, ir.Cast) and statement.overflow is not Overflow.WRAP:
        return None
    return ir.Const(bool(numbers[0]) if dtype == BOOL else wrapped(numbers[0], dtype), dtype)


def _without_unused(body: ir.Body) -> ir.Body:
    sources: dict[ir.Var, list[ir.Var]] = {}
    pending: list[ir.Var] = []
    for statement in ir.walk(body):
        readers = sources.setdefault(statement.result, []) if isinstance(statement, _PURE) else pending
        readers += statement.uses()
    needed: set[ir.Var] = set()
    while pending:
        needed.add(variable := pending.pop())
        pending += sources.pop(variable, ())

    def kept(statement: ir.Statement) -> ir.Body:
        is_idle = isinstance(statement, ir.If) and not statement.then + statement.otherwise
        is_unused = isinstance(statement, _PURE) and statement.result not in needed
        return () if is_idle or is_unused else (statement,)

    return ir.rewritten(body, kept)
