"""The causes to try on a PyPTO Pro kernel, each as a rewrite of its statements."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from npujax.golden import numbers
from npujax.golden.explain import hypotheses
from npujax.golden.explain.causes import is_far
from npujax.golden.explain.hypotheses import Hypothesis, Outputs, Run, hypothesis
from npujax.golden.explain.kernel_edits import add_running_sum, in_formulas, is_map
from npujax.golden.explain.kernel_faults import KernelFaults
from npujax.golden.explain.kernel_losses import Losses
from npujax.golden.explain.kernel_magnifiers import Magnifiers
from npujax.golden.kernel_labels import described, float_ops, is_atomic, is_tile_sum
from npujax.golden.numbers import Array
from npujax.golden.sensitivity import WHOLE_NUMBER_OPS
from npujax.kernel import ir
from npujax.ops.dtypes import BOOL
from npujax.ops.modes import Rounding
from npujax.runtime.kernels.call import Call
from npujax.runtime.kernels.function import KernelFunction
from npujax.runtime.kernels.rewritten import Lines, Rewrite, rewritten, with_flushing

_SAMPLE = 1 << 18
_STRAY = 0.002  # of an output's elements


@dataclass(frozen=True)
class KernelHypotheses:
    function: KernelFunction
    call: Call
    base: Outputs
    actuals: Outputs

    def causes(self, rerun: Callable[..., Outputs]) -> Iterator[Hypothesis]:
        statements, options = self.call.analysis.statements, self.function.options
        ops = {op for each in statements for op in float_ops(each)}
        faults = KernelFaults(self.function, self.call, self.base, self._run)
        yield from faults.stale_starts()
        yield from faults.nan_casts()
        if "mul" in ops and ops & {"add", "sub"}:
            yield hypotheses.contraction(rerun, options.contract)
        if ops and any(_is_near_zero(x) for x in self._arrays):
            text = f"{hypotheses.FLUSHED} as operands and results"
            yield hypothesis("flush", text, with_flushing, self.function, self.call, ops)
            yield hypothesis("flush", f"{hypotheses.FLUSHED} as results", self._run, _flushing)
            if options.mode != "compiled":
                yield hypothesis(
                    "flush",
                    f"{hypotheses.FLUSHED} as the 950 documents (--mode compiled)",
                    rerun,
                    mode="compiled",
                )
        if options.saturate or any(numbers.dtype_of(x).is_float and x.itemsize <= 2 for x in self._arrays):
            yield hypotheses.saturation(rerun, options.saturate)
        yield from Losses(self.function, self.call, self.base, self.actuals).hypotheses()
        yield from faults.dropped_casts()
        sites = [each for each in statements if any(_other_roundings(each))][-hypotheses.MOST_SITES :]
        for site in sites:
            yield from self._roundings(site)
        if "div" in ops:
            yield hypothesis("reciprocal", hypotheses.RECIPROCAL, self._run, _by_reciprocal)
        if sums := [each for each in statements if is_tile_sum(each)]:
            text = f"{described(sums[0])} adds as a running sum, first to last"
            yield hypothesis("order", text, self._run, add_running_sum)
        for seed in range(3) if any(map(is_atomic, statements)) else ():
            text = f"atomics apply in another order (--order-seed {seed})"
            yield hypothesis("order", text, rerun, order_seed=seed)
        if self._is_widely_off:
            yield from faults.narrow_accumulators()

    def magnifiers(self) -> Iterator[Hypothesis]:
        return Magnifiers(self.function, self.call, self.base).hypotheses()

    def _roundings(self, site: ir.Statement) -> Iterator[Hypothesis]:
        """Each mode takes a compilation. The first shows how far any of them can move a result."""
        others = dict(_other_roundings(site))
        runs: dict[Rounding, Run] = {
            mode: functools.partial(self._run, functools.partial(_swap, site, x))
            for mode, x in others.items()
        }
        first = Rounding.TRUNC if Rounding.TRUNC in runs else Rounding.CEIL
        if first in runs:
            moved = runs[first]()
            runs[first] = lambda: moved
            if all(map(_is_out_of_reach, moved, self.base, self.actuals)):
                runs = {first: runs[first]}
        for mode, run in runs.items():
            yield Hypothesis("rounding", f"{described(site)} rounds {hypotheses.ROUNDINGS[mode]}", [run])

    @property
    def _is_widely_off(self) -> bool:
        """Whether more than a stray element is off. Each way to accumulate takes a compilation to try."""
        for actual, base in zip(self.actuals, self.base, strict=True):
            is_off = numbers.map_chunks(is_far if actual.itemsize >= 4 else numbers.differ, actual, base)
            if np.count_nonzero(is_off) > _STRAY * is_off.size:
                return True
        return False

    @property
    def _arrays(self) -> list[Array]:
        return [*map(np.asarray, self.call.arrays), *self.base]

    def _run(self, rewrite: Rewrite) -> Outputs:
        outputs, faults = rewritten(self.function, self.call, rewrite)()
        return self.base if faults else outputs


def _swap(old: ir.Statement, new: ir.Statement, statement: ir.Statement, lines: Lines) -> None:
    lines.add(new if statement is old else statement)


def _is_out_of_reach(moved: Array, base: Array, actual: Array) -> bool:
    """Whether nearly all of the device's differences are much larger than any that a run makes."""
    step = max(base.size // _SAMPLE, 1) | 1
    moved, base, actual = (x.reshape(-1)[::step] for x in (moved, base, actual))
    reach = numbers.ulps_apart(moved, base).max(initial=0)
    apart = numbers.ulps_apart(actual, base)
    return bool(reach and apart.any() and np.mean(apart[apart > 0] > 2 * reach) > 0.9)


def _is_near_zero(x: Array) -> bool:
    """Whether a product of two such values could be subnormal."""
    if not (dtype := numbers.dtype_of(x)).is_float:
        return False
    limit = math.sqrt(numbers.least_normal(dtype))
    return numbers.anywhere(lambda part: (part != 0) & (np.abs(numbers.wide(part)) < limit), x)


def _other_roundings(statement: ir.Statement) -> Iterator[tuple[Rounding, ir.Statement]]:
    for rounding in hypotheses.ROUNDINGS:

        def rounded(part: Any, rounding: Rounding = rounding) -> Any:
            if isinstance(part, ir.Step | ir.Apply) and part.op in WHOLE_NUMBER_OPS:
                op = WHOLE_NUMBER_OPS.get(rounding, part.op)
                return part if op == part.op else dataclasses.replace(part, op=op)
            is_lossy = isinstance(part, ir.Cast) and numbers.loses_digits(part.value.dtype, part.result.dtype)
            if (is_lossy or isinstance(part, ir.Convert)) and part.rounding != rounding:
                return dataclasses.replace(part, rounding=rounding)
            return part

        if is_map(statement):
            other = in_formulas(statement, rounded)
            if other.settings != statement.settings and _narrows(statement):
                yield rounding, other
        elif (other := rounded(statement)) is not statement:
            yield rounding, other


def _narrows(call: ir.TileApply) -> bool:
    sources = (each.view.dtype for each in call.inputs if isinstance(each, ir.Region))
    return any(numbers.loses_digits(source, call.out.view.dtype) for source in sources)


def _by_reciprocal(statement: ir.Statement, lines: Lines) -> None:
    def multiplied(part: ir.Formula) -> ir.Formula:
        if isinstance(part, ir.Step) and part.op == "div":
            return ir.Step("mul", (part.inputs[0], ir.Step("reciprocal", part.inputs[1:])))
        return part

    if "div" in float_ops(statement) and isinstance(statement, ir.Apply):
        operands = (statement.inputs[0], lines.apply("reciprocal", statement.inputs[1]))
        lines.add(dataclasses.replace(statement, op="mul", inputs=operands))
    elif "div" in float_ops(statement) and is_map(statement):
        lines.add(in_formulas(statement, multiplied))


def _flushing(statement: ir.Statement, lines: Lines) -> None:
    if isinstance(statement, ir.Apply) and (dtype := statement.result.dtype).is_float:
        result = lines.copy(lines.apply(statement.op, *statement.inputs, giving=dtype))
        least = ir.Const(numbers.least_normal(dtype), dtype)
        is_tiny = lines.apply("lt", lines.apply("abs", result), least, giving=BOOL)
        lines.assign_if(is_tiny, result, lines.apply("copysign", ir.Const(0.0, dtype), result))
        lines.add(ir.Let(statement.at, statement.result, result))
