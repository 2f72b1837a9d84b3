"""Decides which engine runs a launch, and says why. Both give the same bits. It imports no JAX."""

from __future__ import annotations

import math

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.dependences import reached, split_operands
from npujax.simt.declined import Declined
from npujax.simt.dense.program import DenseProgram, dense_program
from npujax.simt.dense.state import LaunchConfig

LARGE = 2**16  # elements in all tensors; below that, a launch is quick on the grid


def choose(analysis: Analysis, config: LaunchConfig) -> DenseProgram | Declined:
    """Return the program for the dense engine, or the reason why the grid engine runs the launch."""
    return declined_for_any_scalars(analysis) or dense_program(analysis, config)


def declined_for_any_scalars(analysis: Analysis) -> Declined | None:
    """Return a reason for the grid that takes no look at the kernel's statements or its scalar arguments."""
    if sum(math.prod(parameter.shape) for parameter in analysis.module.parameters) < LARGE:
        return Declined(f"its tensors have fewer than {LARGE:,} elements, so the grid is quick")
    return None


def specialisation_constants(analysis: Analysis) -> dict[int, ir.Var]:
    """Return, by position, the integer arguments that an address, a branch, a check or a loop depends on.

    The dense engine compiles the kernel for their values.
    """
    sources: dict[ir.Value, list[ir.Value]] = {}
    roots: list[ir.Value] = []
    for statement in analysis.statements:
        data, deciding = split_operands(statement)
        roots += deciding
        if isinstance(statement, ir.Call):  # its scalars are sizes
            roots += (operand for operand in data if not operand.shape)
        elif isinstance(statement, ir.Shuffle):
            roots.append(statement.source)
        for result in statement.results():
            if not result.dtype.is_float:
                sources.setdefault(result, []).extend(data)
    needed = reached(roots, sources)
    scalars = enumerate(parameter.holds for parameter in analysis.module.parameters)
    return {
        number: variable
        for number, variable in scalars
        if isinstance(variable, ir.Var) and variable in needed and variable.dtype.kind in ("int", "uint")
    }
