"""Runs a PyPTO Pro kernel with some of its statements replaced."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npujax.diagnostics import Diagnostic
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, analyse
from npujax.kernel.builder import Builder
from npujax.ops.dtypes import DType
from npujax.pypto.definition import Variant
from npujax.runtime.kernels.call import Call
from npujax.runtime.kernels.function import KernelFunction, run_settings

# Emits what is to stand for a statement. If it emits nothing, the statement stays. It sees inner statements
# first, and a statement that has bodies only as a copy.
Rewrite = Callable[[ir.Statement, Builder], None]


@dataclass(frozen=True, eq=False)
class _Fixed(Variant):
    """A variant that has one module, whatever the arguments."""

    analysis: Analysis

    def specialise(self, *_: Any, **__: Any) -> Analysis:
        return self.analysis


def rewritten(
    function: KernelFunction, call: Call, rewrite: Rewrite, more: Sequence[ir.Parameter] = ()
) -> Callable[..., tuple[list[np.ndarray[Any, Any]], list[Diagnostic]]]:
    """Return a function of the parameters in `more`, which gives the kernel's outputs and its fault."""
    module = call.analysis.module

    def replaced(statement: ir.Statement) -> ir.Body:
        build = Builder(statement.at)
        rewrite(statement, build)
        return tuple(build.statements or [statement])

    body = ir.rewritten(module.body, replaced)
    analysis = analyse(dataclasses.replace(module, body=body, parameters=(*module.parameters, *more)))
    fields = {each.name: getattr(call.variant, each.name) for each in dataclasses.fields(Variant)}
    fixed = _Fixed(**fields, analysis=analysis)

    def run(*arrays: Any) -> tuple[list[np.ndarray[Any, Any]], list[Diagnostic]]:
        results, faults = function.run_call(
            dataclasses.replace(call, variant=fixed, arrays=[*call.arrays, *arrays])
        )
        return [np.asarray(results[output.name]) for output in call.analysis.outputs], faults.diagnostics

    return run


def scalar_parameter(call: Call, name: str, dtype: DType) -> tuple[ir.Var, ir.Parameter]:
    """Return a variable, and the new parameter that sets it."""
    holder = ir.Var(dtype)
    return holder, ir.Parameter(name, dtype, call.analysis.module.at, holder)


def with_flushing(function: KernelFunction, call: Call, ops: Iterable[str]) -> list[np.ndarray[Any, Any]]:
    """Return the outputs on a chip that flushes subnormals in these ops."""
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
