"""Folds integer constants, and removes the code that nothing uses.

The front end treats valid shapes, cursors, strides and DYNAMIC sizes as run-time values, as PyPTO does. Yet
most are constants, and each check that goes away here is one that XLA need not compile.
"""

from __future__ import annotations

import dataclasses

from npujax.kernel import ir
from npujax.kernel.analysis.dependences import reached
from npujax.kernel.builder import TRUE
from npujax.kernel.folding import FOLDS, wrapped
from npujax.ops.dtypes import BOOL
from npujax.ops.modes import Overflow

Constants = dict[ir.Var, ir.Const]

_FOLDED_OPS = frozenset(FOLDS) - {"div", "powi", "shl", "shr"}  # Python's differ from the chip's


def fold_constants(module: ir.Module) -> ir.Module:
    body = _without_unused(folded_body(module.body))
    statements = list(ir.walk(body))
    defined = {parameter.holds for parameter in module.parameters}
    defined.update(variable for statement in statements for variable in statement.results())
    # Code that no lane reaches any more may read what a dropped arm defined.
    used = dict.fromkeys(variable for statement in statements for variable in statement.uses())
    zeros = (ir.Let(module.at, each, ir.Const(0, each.dtype)) for each in used if each not in defined)
    return dataclasses.replace(module, body=(*zeros, *body))


def folded_body(body: ir.Body) -> ir.Body:
    """Return a part of a module with its constants folded. Unused code stays."""
    return _folded(body, {})


def _folded(body: ir.Body, constants: Constants) -> ir.Body:
    """Return the folded body.

    `constants` has the known values of variables as the body starts. It is updated in place to those known at
    its end.
    """
    result: list[ir.Statement] = []
    for original in body:
        statement = original.replacing(constants)
        if isinstance(statement, ir.Require) and statement.condition == TRUE:
            continue
        if isinstance(statement, ir.If) and isinstance(statement.condition, ir.Const):
            result += _folded(statement.then if statement.condition.value else statement.otherwise, constants)
        elif statement.bodies():
            result.append(_folded_compound(statement, constants))
        else:
            result.append(_folded_leaf(statement, constants))
    return tuple(result)


def _folded_compound(statement: ir.Statement, constants: Constants) -> ir.Statement:
    if isinstance(statement, ir.Scope) and statement.label not in ir.escapes(statement.body):
        return statement.map_bodies(lambda body: _folded(body, constants))
    on_entry = dict(constants)
    for inner in ir.walk((statement,)):
        for variable in inner.results():
            constants.pop(variable, None)
    # A later iteration sees what the loop itself has changed.
    inside = constants if isinstance(statement, ir.While | ir.For) else on_entry
    return statement.map_bodies(lambda body: _folded(body, dict(inside)))


def _folded_leaf(statement: ir.Statement, constants: Constants) -> ir.Statement:
    for variable in statement.results():
        constants.pop(variable, None)
    if not isinstance(statement, ir.Let | ir.Assign | ir.Apply | ir.Cast):
        return statement
    constant = _constant_result(statement)
    if constant is None:
        return statement
    constants[statement.result] = constant
    return statement if isinstance(statement, ir.Assign) else ir.Let(statement.at, statement.result, constant)


def _constant_result(statement: ir.Let | ir.Assign | ir.Apply | ir.Cast) -> ir.Const | None:
    """Return the result of a scalar statement on integer constants, if it is an integer too."""
    operands = statement.operands()
    numbers = [int(x.value) for x in operands if isinstance(x, ir.Const) and not x.dtype.is_float]
    dtype = statement.result.dtype
    if len(numbers) < len(operands) or dtype.is_float or statement.result.shape:
        return None
    if isinstance(statement, ir.Cast) and statement.overflow is not Overflow.WRAP:
        return None
    number = numbers[0]
    if isinstance(statement, ir.Apply):
        divides_by_zero = statement.op in ("floordiv", "mod") and numbers[1] == 0
        if statement.op not in _FOLDED_OPS or divides_by_zero:
            return None
        number = int(FOLDS[statement.op](*numbers))
    return ir.derived(ir.Const(bool(number) if dtype == BOOL else wrapped(number, dtype), dtype), *operands)


def _without_unused(body: ir.Body) -> ir.Body:
    sources: dict[ir.Var, list[ir.Var]] = {}
    roots: list[ir.Var] = []
    for statement in ir.walk(body):
        if _only_computes(statement):
            for result in (variable for inner in ir.walk((statement,)) for variable in inner.results()):
                sources.setdefault(result, []).extend(statement.uses())
        else:
            roots += statement.uses()
    needed = reached(roots, sources)

    def kept(statement: ir.Statement) -> ir.Body:
        is_empty = isinstance(statement, ir.If | ir.Where) and not any(statement.bodies())
        is_unused = isinstance(statement, ir.Pure | ir.Call) and needed.isdisjoint(statement.results())
        return () if is_empty or is_unused else (statement,)

    return ir.rewritten(body, kept)


def _only_computes(statement: ir.Statement) -> bool:
    if isinstance(statement, ir.Where):
        return all(map(_only_computes, statement.body))
    return isinstance(statement, ir.Pure | ir.Call)
