"""Finds the statements of a PyPTO Pro kernel whose result jumps when an operand moves by its last bit."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from npujax.diagnostics import Error
from npujax.golden import numbers
from npujax.golden.explain import hypotheses
from npujax.golden.explain.hypotheses import Hypothesis, Outputs, Run
from npujax.golden.kernel_ops import described, float_op, is_atomic, is_tile_sum
from npujax.golden.sensitivity import EXACT_OPS, WHOLE_NUMBER_OPS
from npujax.kernel import ir
from npujax.kernel.builder import Builder
from npujax.runtime.kernels.call import Call
from npujax.runtime.kernels.function import KernelFunction
from npujax.runtime.kernels.rewritten import rewritten, scalar_parameter

_STEPS = frozenset({*WHOLE_NUMBER_OPS, "lt", "le", "gt", "ge", "eq", "ne", "mod", "rem", "floordivf"})


class _Doubt(IntEnum):
    """Why a device could have other last bits in a value."""

    NONE = 0
    ROUNDED = 1  # it could keep more digits of a correctly rounded op
    SUMMED = 2  # it could add in another order
    APPROXIMATE = 3


@dataclass(frozen=True)
class Magnifiers:
    function: KernelFunction
    call: Call
    base: Outputs

    def hypotheses(self) -> Iterator[Hypothesis]:
        statements = self.call.analysis.statements
        doubts = _doubts(statements)
        sites = [
            (each, number, doubts[operand])
            for each in statements
            for number, operand in enumerate(_stepped_operands(each))
            if doubts.get(operand)
        ]
        sites.sort(key=lambda site: float_op(site[0]) == "sub")
        for site, number, doubt in sites[: 2 * hypotheses.MOST_SITES]:
            runs = self._nudged_runs(site, number)
            if doubt is _Doubt.ROUNDED or (doubt is _Doubt.SUMMED and self._has_whole_inputs):
                runs = [functools.partial(self._where_inexact, run) for run in runs]
            text = f"{described(site, self.call.analysis)} magnifies a last-bit difference in its operand"
            yield Hypothesis("magnified", text, runs)

    @functools.cached_property
    def _has_whole_inputs(self) -> bool:
        """Whole numbers have one sum in any order."""
        floats = [x for x in map(np.asarray, self.call.arrays) if numbers.dtype_of(x).is_float]
        return not any(numbers.anywhere(lambda part: numbers.wide(part) % 1 > 0, x) for x in floats)

    @functools.cached_property
    def _inexact(self) -> list[numbers.Array] | None:
        """For each output, where float64 arithmetic gives another result. None if it cannot be run."""
        try:
            wide = self.function.with_options(mode="float64").with_faults(*self.call.arrays)[0].values()
        except Error:
            return None
        pairs = zip(wide, self.base, strict=True)
        return [
            numbers.differ(numbers.narrowed(np.asarray(x), numbers.dtype_of(own)), own) for x, own in pairs
        ]

    def _where_inexact(self, run: Run) -> Outputs:
        """An operand that correctly rounded ops made can differ only if more digits would change it."""
        if self._inexact is None:
            return run()
        if not any(mask.any() for mask in self._inexact):
            return self.base
        return [np.where(*parts) for parts in zip(self._inexact, run(), self.base, strict=True)]

    def _nudged_runs(self, site: ir.Statement, number: int) -> list[Run]:
        """The operand is scaled by the neighbours of 1."""
        dtype = _stepped_operands(site)[number].dtype
        factor, parameter = scalar_parameter(self.call, "<factor>", dtype)

        def nudge(statement: ir.Statement, build: Builder) -> None:
            if statement is site and isinstance(site, ir.Cast):
                build.add(dataclasses.replace(site, value=build.apply("mul", site.value, factor)))
            elif statement is site and isinstance(site, ir.Apply):
                given = list(site.inputs)
                given[number] = build.apply("mul", given[number], factor)
                build.add(dataclasses.replace(site, inputs=tuple(given)))

        run = rewritten(self.function, self.call, nudge, [parameter])

        def nudged(steps: int) -> Outputs:
            outputs, faults = run(numbers.nudged(np.ones((), dtype.numpy), steps))
            return self.base if faults else outputs

        return [functools.partial(nudged, steps) for steps in hypotheses.NUDGES]


def _stepped_operands(statement: ir.Statement) -> Sequence[ir.Value]:
    """Return the operands of a statement whose result has steps, or may cancel."""
    if isinstance(statement, ir.Cast) and not statement.result.dtype.is_float:
        return [statement.value]
    return statement.inputs if isinstance(statement, ir.Apply) and statement.op in (*_STEPS, "sub") else ()


def _doubts(statements: Sequence[ir.Statement]) -> dict[object, _Doubt]:
    """Return the doubt about each float variable and tile."""
    found: dict[object, _Doubt] = {}
    for statement in (*statements, *statements):  # twice, for what a loop carries
        sources = [*statement.uses(), *(view.allocation for view in statement.views_read())]
        doubt = max([_own_doubt(statement), *(found.get(each, _Doubt.NONE) for each in sources)])
        if float_op(statement) in WHOLE_NUMBER_OPS:
            continue  # a whole number has no last bit to doubt
        holders: list[object] = [each for each in statement.results() if each.dtype.is_float]
        holders += [view.allocation for view in statement.views_written() if view.dtype.is_float]
        for holder in holders:
            found[holder] = max(doubt, found.get(holder, _Doubt.NONE))
    return found


def _own_doubt(statement: ir.Statement) -> _Doubt:
    op = float_op(statement)
    if op and op not in EXACT_OPS:
        return _Doubt.APPROXIMATE
    if is_tile_sum(statement) or is_atomic(statement) or isinstance(statement, ir.WarpReduce):
        return _Doubt.SUMMED
    return _Doubt.ROUNDED if op else _Doubt.NONE
