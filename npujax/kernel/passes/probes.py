"""Adds probes to a program: run-time tests that only the checker makes, and that do not stop the run.

They report an overflow that reaches an index, and a division whose result depends on the PyPTO release.
Range analysis leaves out the probes that provably cannot fire, so most kernels get none.
"""

from __future__ import annotations

import dataclasses
import functools

from npujax.diagnostics import Diagnostic, warning
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, analyse
from npujax.kernel.analysis.ranges import Ranges
from npujax.kernel.builder import Builder
from npujax.kernel.passes.constants import fold_constants
from npujax.kernel.passes.overflow import probe_overflows


def with_probes(analysis: Analysis, blocks: int) -> Analysis:
    """Return the analysis of the program that a check runs."""
    # A DYNAMIC size is a constant here, but the device computes with it at run time.
    program = analysis.unfolded
    ranges = Ranges(program, blocks)
    build = Builder(program.at)
    body = probe_overflows(program, ranges, build)
    body = ir.rewritten(body, functools.partial(_probe_division, ranges, build))
    if not any(isinstance(statement, ir.Probe) for statement in ir.walk(body)):
        return analysis
    probed = dataclasses.replace(program, body=body)
    return analyse(fold_constants(probed), unfolded=probed)


def without_probes(module: ir.Module) -> ir.Module:
    """Return the program that a plain run needs: without the probes that a front end has emitted."""

    def kept(statement: ir.Statement) -> ir.Body:
        is_empty = isinstance(statement, ir.If | ir.Where) and not any(statement.bodies())
        return () if is_empty or isinstance(statement, ir.Probe) else (statement,)

    if not any(isinstance(statement, ir.Probe) for statement in ir.walk(module.body)):
        return module
    return dataclasses.replace(module, body=ir.rewritten(module.body, kept))


def _probe_division(ranges: Ranges, build: Builder, statement: ir.Statement) -> ir.Body:
    """Return the statement, with a probe after it if it is a `//` or `%` that may have a negative operand.

    Flooring and truncation differ where the signs differ and something remains.
    """
    if not isinstance(statement, ir.Apply) or not statement.is_operator:
        return (statement,)
    dividend, divisor = statement.inputs
    if min(ranges.of(dividend).low, ranges.of(divisor).low) >= 0:
        return (statement,)
    probe = ir.Probe(statement.at, (dividend, divisor), functools.partial(_negative_division, statement))
    with build.into([statement]) as body, build.located(statement.at):
        signs_differ = build.test("lt", build.apply("xor", dividend, divisor), 0)
        is_inexact = build.test("ne", build.apply("mod", dividend, divisor), 0)
        build.emit(ir.If, build.apply("and", signs_differ, is_inexact), (probe,))
    return tuple(body)


def _negative_division(statement: ir.Apply, dividend: int, divisor: int) -> Diagnostic:
    quotient, remainder = divmod(dividend, divisor)
    if statement.op == "floordiv":
        written = f"{dividend} // {divisor}"
        floored = quotient
        truncated = quotient + 1
    else:
        written = f"{dividend} % {divisor}"
        floored = remainder
        truncated = remainder - divisor
    message = f"{written} is {floored} here and in newer PyPTO releases, but {truncated} in older ones"
    hint = "keep both operands from being negative, as in (i + n - 1) % n for (i - 1) % n"
    return warning("negative-division", message, statement.at, help=hint)
