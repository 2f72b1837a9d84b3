"""The option `contract`: an add or subtract takes the product that feeds it unrounded."""

from __future__ import annotations

import dataclasses

from npujax.kernel import ir


def contract_products(program: ir.Module) -> ir.Module:
    """Fuse scalar products; of two operands that are products, the first. Tile operations meet in UB."""
    products: dict[ir.Value, tuple[ir.Value, ...]] = {
        s.result: s.inputs
        for s in ir.walk(program.body)
        if isinstance(s, ir.Apply) and s.op == "mul" and s.result.dtype.is_float
    }

    def contracted(statement: ir.Statement) -> ir.Body:
        if not isinstance(statement, ir.Apply) or statement.op not in ("add", "sub"):
            return (statement,)
        side = next((side for side, operand in enumerate(statement.inputs) if operand in products), None)
        if side is None:
            return (statement,)
        terms = [*products[statement.inputs[side]], statement.inputs[1 - side]]
        before: ir.Body = ()
        if statement.op == "sub":
            place, negated = 0 if side else 2, ir.Var(statement.result.dtype)
            before, terms[place] = (ir.Apply(statement.at, negated, "neg", (terms[place],)),), negated
        return (*before, ir.Apply(statement.at, statement.result, "fma", tuple(terms)))

    return dataclasses.replace(program, body=ir.rewritten(program.body, contracted))
