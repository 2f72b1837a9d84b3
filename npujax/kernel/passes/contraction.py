"""Implements the option `contract`: fuses a scalar product into the add or subtract that uses it."""

from __future__ import annotations

import dataclasses

from npujax.kernel import ir
from npujax.kernel.builder import Builder


def contract_products(module: ir.Module) -> ir.Module:
    """Turn `a * b + c` into `fma`, which rounds once. If both operands are products, the first is fused.

    Tile operations stay as they are, since each stores its rounded result in UB.
    """
    applies = {each for each in ir.walk_outside_instructions(module.body) if isinstance(each, ir.Apply)}
    factors: dict[ir.Value, tuple[ir.Value, ...]] = {
        each.result: each.inputs for each in applies if each.op == "mul" and each.result.dtype.is_float
    }
    sums = {each for each in applies if each.op in ("add", "sub")}

    def contracted(statement: ir.Statement) -> ir.Body:
        if not isinstance(statement, ir.Apply) or statement not in sums:
            return (statement,)
        build = Builder(statement.at)
        left, right = statement.inputs
        subtracts = statement.op == "sub"
        if left in factors:
            a, b = factors[left]
            addend = build.apply("neg", right) if subtracts else right
        elif right in factors:
            a, b = factors[right]
            a = build.apply("neg", a) if subtracts else a
            addend = left
        else:
            return (statement,)
        build.emit(ir.Apply, statement.result, "fma", (a, b, addend))
        return tuple(build.statements)

    return dataclasses.replace(module, body=ir.rewritten(module.body, contracted))
