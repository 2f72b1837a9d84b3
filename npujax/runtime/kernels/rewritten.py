"""Runs a PyPTO Pro kernel with some of its statements replaced."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npujax.diagnostics import Diagnostic, Location
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, analyse
from npujax.ops.dtypes import DType
from npujax.pypto.definition import Variant
from npujax.runtime.kernels.call import Call
from npujax.runtime.kernels.function import KernelFunction, run_settings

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

    def load(self, view: ir.View, index: Sequence[ir.Value]) -> ir.Var:
        self.add(ir.Load(self.at, result := ir.Var(view.dtype), view, tuple(index)))
        return result

    @contextlib.contextmanager
    def loop(self, stop: ir.Value) -> Iterator[ir.Var]:
        """What is added inside the block becomes the loop's body."""
        outer, self.statements = self.statements, []
        yield (counter := ir.Var(stop.dtype))
        start, step = ir.Const(0, stop.dtype), ir.Const(1, stop.dtype)
        body, self.statements = tuple(self.statements), outer
        self.add(ir.For(self.at, body, ir.Label(), counter, ir.Var(stop.dtype), start, stop, step))


@dataclass(frozen=True, eq=False)
class _Fixed(Variant):
    analysis: Analysis

    def specialise(self, *_: Any, **__: Any) -> Analysis:
        return self.analysis


def rewritten(
    function: KernelFunction, call: Call, rewrite: Rewrite, more: Sequence[ir.Parameter] = ()
) -> Callable[..., tuple[list[np.ndarray[Any, Any]], list[Diagnostic]]]:
    """Return a function of the parameters in `more`, which gives the kernel's outputs and its fault."""
    program, variant = call.analysis.module, call.variant

    def replaced(statement: ir.Statement) -> ir.Body:
        rewrite(statement, lines := Lines(statement.at))
        return tuple(lines.statements or [statement])

    body, parameters = ir.rewritten(program.body, replaced), (*program.parameters, *more)
    analysis = analyse(dataclasses.replace(program, body=body, parameters=parameters))
    fixed = _Fixed(*(getattr(variant, each.name) for each in dataclasses.fields(Variant)), analysis)  # type: ignore[call-arg]

    def run(*arrays: Any) -> tuple[list[np.ndarray[Any, Any]], list[Diagnostic]]:
        results, faults = function.run_call(
            dataclasses.replace(call, variant=fixed, arrays=[*call.arrays, *arrays])
        )
        return [np.asarray(results[output.name]) for output in call.analysis.outputs], faults.diagnostics

    return run


def scalar_parameter(call: Call, name: str, dtype: DType) -> tuple[ir.Var, ir.Parameter]:
    return (holder := ir.Var(dtype)), ir.Parameter(name, dtype, call.analysis.module.at, holder)


def with_flushing(function: KernelFunction, call: Call, ops: Iterable[str]) -> list[np.ndarray[Any, Any]]:
    """The outputs on a chip that flushes subnormals in these ops."""
    from npujax.runtime.executable import Executable
    from npujax.simt.grid.lower import run_grid

    run = run_settings(call.analysis, function.options)
    chip = dataclasses.replace(run.numerics.chip, flushing_ops=frozenset(ops))
    executable = Executable(
        lambda numerics, arrays: run_grid(dataclasses.replace(run, numerics=numerics), arrays),
        dataclasses.replace(run.numerics, chip=chip),
        try_fast=False,
    )
    return [np.asarray(result) for result in executable(*call.arrays).results]
