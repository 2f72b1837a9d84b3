"""Finds a kernel's *magnifiers*: statements whose result jumps when an operand moves by its last bit.

If a device gets 2.9999998 where the emulator gets 3.0, a `floor` turns that legal difference into 2 for 3.
"""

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
from npujax.golden.kernel_ops import described, float_op, is_atomic, is_product, is_register_sum, is_tile_sum
from npujax.kernel import ir
from npujax.kernel.builder import Builder
from npujax.ops.accuracy import REPRODUCIBLE, TO_WHOLE_NUMBER
from npujax.runtime.kernels.call import Call
from npujax.runtime.kernels.function import KernelFunction
from npujax.runtime.kernels.rewritten import rewritten, scalar_parameter

_STEPS = frozenset({*TO_WHOLE_NUMBER, "lt", "le", "gt", "ge", "eq", "ne", "mod", "rem", "floordivf"})


class _Variation(IntEnum):
    """Why a device could have other last bits in a value."""

    NONE = 0
    ROUNDED = 1  # it could keep more digits of a correctly rounded op
    SUMMED = 2  # it could add in another order
    APPROXIMATE = 3  # it could approximate a function, such as exp, in another way


@dataclass(frozen=True)
class Magnifiers:
    function: KernelFunction
    call: Call
    base: Outputs

    def hypotheses(self) -> Iterator[Hypothesis]:
        statements = self.call.analysis.statements
        variations = _variations(statements)
        # A subtraction comes last, since it seldom cancels.
        ordered = sorted(statements, key=lambda statement: float_op(statement) == "sub")
        sites = [
            (each, number, variations[operand])
            for each in ordered
            for number, operand in enumerate(_stepped_operands(each))
            if variations.get(operand)
        ]
        for site, number, variation in sites[: 2 * hypotheses.MOST_SITES]:
            runs = self._nudged_runs(site, number)
            if variation is _Variation.ROUNDED or (variation is _Variation.SUMMED and self._has_whole_inputs):
                runs = [functools.partial(self._where_inexact, run) for run in runs]
            text = f"{described(site, self.call.analysis)} magnifies a last-bit difference in its operand"
            yield Hypothesis("magnified", text, runs)

    @functools.cached_property
    def _has_whole_inputs(self) -> bool:
        """Whether all floats are whole numbers, which have one sum in any order."""
        floats = [x for x in map(np.asarray, self.call.arrays) if numbers.dtype_of(x).is_float]
        return not any(numbers.anywhere(_has_fraction, x) for x in floats)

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
        """Return a run's outputs only where more digits would change them, and elsewhere the golden."""
        if self._inexact is None:
            return run()
        if not any(mask.any() for mask in self._inexact):
            return self.base
        return list(map(np.where, self._inexact, run(), self.base))

    def _nudged_runs(self, site: ir.Statement, number: int) -> list[Run]:
        """Return runs in which one operand of the site is scaled by each neighbour of 1."""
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


def _has_fraction(x: numbers.Array) -> numbers.Array:
    values = numbers.wide(x)
    return np.asarray(np.floor(values) < values)


def _stepped_operands(statement: ir.Statement) -> Sequence[ir.Value]:
    """Return the operands of a step function, such as `floor` or `<`, or of a subtraction; else nothing."""
    if isinstance(statement, ir.Cast) and not statement.result.dtype.is_float:
        return [statement.value]
    return statement.inputs if isinstance(statement, ir.Apply) and statement.op in (*_STEPS, "sub") else ()


def _variations(statements: Sequence[ir.Statement]) -> dict[object, _Variation]:
    """Return why each float variable and tile could have other last bits on a device."""
    found: dict[object, _Variation] = {}
    for statement in (*statements, *statements):  # twice, for what a loop carries
        sources = [*statement.uses(), *(view.allocation for view in statement.views_read())]
        variation = max([_own_variation(statement), *(found.get(each, _Variation.NONE) for each in sources)])
        if float_op(statement) in TO_WHOLE_NUMBER:
            continue  # a whole number has no last bit that could differ
        holders: list[object] = [each for each in statement.results() if each.dtype.is_float]
        holders += [view.allocation for view in statement.views_written() if view.dtype.is_float]
        for holder in holders:
            found[holder] = max(variation, found.get(holder, _Variation.NONE))
    return found


def _own_variation(statement: ir.Statement) -> _Variation:
    op = float_op(statement)
    if op and op not in REPRODUCIBLE:
        return _Variation.APPROXIMATE
    is_sum = is_tile_sum(statement) or is_register_sum(statement) or is_product(statement)
    if is_sum or is_atomic(statement) or isinstance(statement, ir.WarpReduce):
        return _Variation.SUMMED
    return _Variation.ROUNDED if op else _Variation.NONE
