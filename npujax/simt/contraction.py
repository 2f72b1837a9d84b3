"""The option `contract`: an add or subtract takes the product that feeds it unrounded."""

from __future__ import annotations

import dataclasses

from npujax.simt import ir

# The product of `mul_add_dst` is known to be rounded, and separate tile operations meet in UB.
_CONTRACTING = frozenset({"axpy", "fused_mul_add", "fused_mul_add_relu"})


def contract_products(program: ir.Program) -> ir.Program:
    """Where both operands are products, the first is fused."""
    products: dict[ir.Value, tuple[ir.Value, ...]] = {
        s.result: s.operands
        for s in ir.walk(program.body)
        if isinstance(s, ir.Apply) and s.op == "mul" and s.result.dtype.is_float
    }

    def contracted(statement: ir.Statement) -> ir.Body:
        if isinstance(statement, ir.TileApply) and statement.name in _CONTRACTING:
            return (dataclasses.replace(statement, settings=tuple(map(_fused, statement.settings))),)
        if not isinstance(statement, ir.Apply) or statement.op not in ("add", "sub"):
            return (statement,)
        side = next((side for side, operand in enumerate(statement.operands) if operand in products), None)
        if side is None:
            return (statement,)
        terms = [*products[statement.operands[side]], statement.operands[1 - side]]
        before: ir.Body = ()
        if statement.op == "sub":
            place, negated = 0 if side else 2, ir.Var(statement.result.dtype)
            before, terms[place] = (ir.Apply(statement.at, negated, "neg", (terms[place],)),), negated
        return (*before, ir.Apply(statement.at, statement.result, "fma", tuple(terms)))

    return dataclasses.replace(program, body=ir.rewritten(program.body, contracted))


def _fused(formula: ir.Formula) -> ir.Formula:
    match formula:
        case ir.Step("add", (ir.Step("mul", factors), addend)):
            return ir.Step("fma", (*factors, addend))
        case ir.Step(op, operands):
            return ir.Step(op, tuple(map(_fused, operands)))
    return formula
