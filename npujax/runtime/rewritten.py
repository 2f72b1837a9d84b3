"""Runs a PyPTO Pro kernel with some of its statements replaced."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npujax.diagnostics import Diagnostic, Location
from npujax.ops.dtypes import DType
from npujax.runtime.kernel_function import Call, KernelFunction
from npujax.simt import ir
from npujax.simt.definition import Variant
from npujax.simt.facts import Facts, analyse
from npujax.simt.frontend.kernel import Argument

# Adds what is to stand for a statement to the `Lines`. If it adds nothing, the statement stays.
Rewrite = Callable[[ir.Statement, "Lines"], None]


@dataclass
class Lines:
    at: Location
    statements: list[ir.Statement] = field(default_factory=list)

    def add(self, *statements: ir.Statement) -> None:
        self.statements += statements

    def apply(self, op: str, *operands: ir.Value, giving: DType | None = None) -> ir.Var:
        result = ir.Var(giving or operands[0].dtype)
        self.add(ir.Apply(self.at, result, op, operands))
        return result

    def copy(self, value: ir.Value) -> ir.Var:
        self.add(ir.Let(self.at, result := ir.Var(value.dtype), value))
        return result

    def assign_if(self, condition: ir.Value, target: ir.Var, value: ir.Value) -> None:
        self.add(ir.If(self.at, condition, (ir.Assign(self.at, target, value),)))


@dataclass(frozen=True, eq=False)
class _Fixed(Variant):
    facts: Facts

    def specialise(self, arguments: tuple[Argument, ...]) -> Facts:
        return self.facts


def rewritten(
    function: KernelFunction, call: Call, rewrite: Rewrite, more: Sequence[ir.Parameter] = ()
) -> Callable[..., tuple[list[np.ndarray[Any, Any]], list[Diagnostic]]]:
    """Return a function of the parameters in `more`, which gives the kernel's outputs and its fault."""
    program, variant = call.facts.program, call.variant
    body, parameters = _body(program.body, rewrite), (*program.parameters, *more)
    facts = analyse(dataclasses.replace(program, body=body, parameters=parameters))
    fixed = _Fixed(*(getattr(variant, each.name) for each in dataclasses.fields(Variant)), facts)  # type: ignore[call-arg]

    def run(*arrays: Any) -> tuple[list[np.ndarray[Any, Any]], list[Diagnostic]]:
        results, faults = function._run(
            dataclasses.replace(call, variant=fixed, arrays=[*call.arrays, *arrays])
        )
        return [np.asarray(results[output.name]) for output in call.facts.outputs], faults.diagnostics

    return run


def _body(body: ir.Body, rewrite: Rewrite) -> ir.Body:
    statements: list[ir.Statement] = []
    for statement in body:
        if inner := ir.bodies(statement):
            parts: dict[str, Any] = {name: _body(part, rewrite) for name, part in inner.items()}
            statements.append(dataclasses.replace(statement, **parts))
        else:
            rewrite(statement, lines := Lines(statement.at))
            statements += lines.statements or [statement]
    return tuple(statements)
