"""The causes to try on a PyPTO Pro kernel, each as a rewrite of its statements."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npujax.golden import numbers
from npujax.golden.explain import hypotheses
from npujax.golden.explain.causes import is_far
from npujax.golden.explain.hypotheses import Hypothesis, Outputs, Run, hypothesis
from npujax.golden.explain.kernel_edits import add_running_sum
from npujax.golden.explain.kernel_faults import KernelFaults
from npujax.golden.explain.kernel_losses import Losses
from npujax.golden.explain.kernel_magnifiers import Magnifiers
from npujax.golden.explain.kernel_products import ProductFaults
from npujax.golden.kernel_ops import described, float_op, is_atomic, is_tile_sum
from npujax.golden.numbers import Array
from npujax.golden.sensitivity import WHOLE_NUMBER_OPS
from npujax.kernel import ir
from npujax.kernel.builder import Builder
from npujax.ops.modes import Rounding
from npujax.runtime.kernels.call import Call
from npujax.runtime.kernels.function import KernelFunction
from npujax.runtime.kernels.rewritten import Rewrite, rewritten, with_flushing

_SAMPLE = 1 << 18
_STRAY = 0.002  # up to this share of an output's elements may be off without suggesting an accumulator


@dataclass(frozen=True)
class KernelHypotheses:
    function: KernelFunction
    call: Call
    base: Outputs
    actuals: Outputs

    def causes(self, rerun: Callable[..., Outputs]) -> Iterator[Hypothesis]:
        """Yield the hypotheses that could apply to this kernel. `rerun` runs it with other options."""
        analysis = self.call.analysis
        statements = analysis.statements
        options = self.function.options
        ops = set(filter(None, map(float_op, statements)))
        faults = self._faults
        yield from faults.stale_starts()
        yield from ProductFaults(self.function, self.call, self.base).hypotheses()
        yield from faults.nan_casts()
        if "mul" in ops and ops & {"add", "sub"}:
            yield hypotheses.contraction(rerun, options.contract)
        if ops and any(map(_is_near_zero, self._arrays)):
            yield from self._flushes(ops, rerun)
        yield from self._saturations(rerun)
        yield from Losses(self.function, self.call, self.base, self.actuals).hypotheses()
        yield from faults.dropped_casts()
        for site in _rounding_sites(statements)[-hypotheses.MOST_SITES :]:
            yield from self._roundings(site)
        if "div" in ops:
            yield hypothesis("reciprocal", hypotheses.RECIPROCAL, self._run, _by_reciprocal)
        sums = list(filter(is_tile_sum, statements))
        if sums:
            text = f"{described(sums[0], analysis)} adds as a running sum, first to last"
            yield hypothesis("order", text, self._run, add_running_sum)
        if any(map(is_atomic, statements)):
            for seed in range(3):
                text = f"atomics apply in another order (--order-seed {seed})"
                yield hypothesis("order", text, rerun, order_seed=seed)
        if self._is_widely_off:
            yield from faults.narrow_accumulators()

    def gross_causes(self, rerun: Callable[..., Outputs]) -> Iterator[Hypothesis]:
        """Yield the `causes` that are no mere matter of precision. They take few compilations."""
        yield from self._faults.stale_starts()
        yield from ProductFaults(self.function, self.call, self.base).hypotheses()
        yield from self._faults.nan_casts()
        yield from self._saturations(rerun)
        yield from Losses(self.function, self.call, self.base, self.actuals).hypotheses()

    def magnifiers(self) -> Iterator[Hypothesis]:
        return Magnifiers(self.function, self.call, self.base).hypotheses()

    @property
    def _faults(self) -> KernelFaults:
        return KernelFaults(self.function, self.call, self.base, self._run)

    def _saturations(self, rerun: Callable[..., Outputs]) -> Iterator[Hypothesis]:
        is_on = self.function.options.saturate
        if is_on or any(numbers.dtype_of(x).is_float and x.itemsize <= 2 for x in self._arrays):
            yield hypotheses.saturation(rerun, is_on)

    def _flushes(self, ops: set[str], rerun: Callable[..., Outputs]) -> Iterator[Hypothesis]:
        text = f"{hypotheses.FLUSHED} as operands and results"
        yield hypothesis("flush", text, with_flushing, self.function, self.call, ops)
        yield hypothesis("flush", f"{hypotheses.FLUSHED} as results", self._run, _flushing)
        if self.function.options.mode != "compiled":
            text = f"{hypotheses.FLUSHED} as the 950 documents (--mode compiled)"
            yield hypothesis("flush", text, rerun, mode="compiled")

    def _roundings(self, site: ir.Statement) -> Iterator[Hypothesis]:
        """Yield a hypothesis for each other rounding mode of one statement.

        Each takes a compilation. So one is run first, and the rest are skipped if its changes are far too
        small.
        """
        runs: dict[Rounding, Run] = {
            mode: functools.partial(self._run, functools.partial(_swap, site, other))
            for mode, other in _other_roundings(site).items()
        }
        first = Rounding.TRUNC if Rounding.TRUNC in runs else Rounding.CEIL
        if first in runs:
            moved = runs[first]()
            runs[first] = lambda: moved
            if all(map(_is_out_of_reach, moved, self.base, self.actuals)):
                runs = {first: runs[first]}
        for mode, run in runs.items():
            text = f"{described(site, self.call.analysis)} rounds {hypotheses.ROUNDINGS[mode]}"
            yield Hypothesis("rounding", text, [run])

    @property
    def _is_widely_off(self) -> bool:
        """Whether more than a stray element is off. Each way to accumulate takes a compilation to try."""
        for actual, base in zip(self.actuals, self.base, strict=True):
            test = is_far if actual.itemsize >= 4 else numbers.differ
            is_off = numbers.map_chunks(test, actual, base)
            if np.count_nonzero(is_off) > _STRAY * is_off.size:
                return True
        return False

    @property
    def _arrays(self) -> list[Array]:
        return [*map(np.asarray, self.call.arrays), *self.base]

    def _run(self, rewrite: Rewrite) -> Outputs:
        outputs, faults = rewritten(self.function, self.call, rewrite)()
        return self.base if faults else outputs


def _swap(old: ir.Statement, new: ir.Statement, statement: ir.Statement, build: Builder) -> None:
    build.add(new if statement is old else statement)


def _is_out_of_reach(moved: Array, base: Array, actual: Array) -> bool:
    """Whether nearly all of the device's differences from `base` are much larger than any in `moved`."""
    step = max(base.size // _SAMPLE, 1) | 1
    moved, base, actual = (x.reshape(-1)[::step] for x in (moved, base, actual))
    reach = numbers.ulps_apart(moved, base).max(initial=0)
    apart = numbers.ulps_apart(actual, base)
    return bool(reach and apart.any() and np.mean(apart[apart > 0] > 2 * reach) > 0.9)


def _is_near_zero(x: Array) -> bool:
    """Whether the array has a float so small that its square is subnormal."""
    dtype = numbers.dtype_of(x)
    if not dtype.is_float:
        return False
    limit = math.sqrt(numbers.least_normal(dtype))
    return numbers.anywhere(lambda part: (part != 0) & (np.abs(numbers.wide(part)) < limit), x)


def _rounding_sites(statements: Sequence[ir.Statement]) -> list[ir.Statement]:
    """Return the statements that round, less the casts to an integer of what is a whole number already."""
    whole = {each.results()[0] for each in statements if float_op(each) in WHOLE_NUMBER_OPS}

    def is_exact(site: ir.Statement) -> bool:
        return isinstance(site, ir.Cast) and site.value in whole and not site.result.dtype.is_float

    return [each for each in statements if _other_roundings(each) and not is_exact(each)]


def _other_roundings(statement: ir.Statement) -> dict[Rounding, ir.Statement]:
    """Return the statement as it would be in each mode of rounding but its own."""
    if isinstance(statement, ir.Apply) and statement.op in WHOLE_NUMBER_OPS:
        modes = [mode for mode in hypotheses.ROUNDINGS if mode in WHOLE_NUMBER_OPS and mode != statement.op]
        return {mode: dataclasses.replace(statement, op=WHOLE_NUMBER_OPS[mode]) for mode in modes}
    if isinstance(statement, ir.Cast) and numbers.loses_digits(statement.value.dtype, statement.result.dtype):
        modes = [mode for mode in hypotheses.ROUNDINGS if mode != statement.rounding]
        return {mode: dataclasses.replace(statement, rounding=mode) for mode in modes}
    if isinstance(statement, ir.Call) and statement.op == "encode":
        own = statement.attributes
        modes = [mode for mode in hypotheses.ROUNDINGS if mode != own["rounding"]]
        return {mode: dataclasses.replace(statement, attributes=own | {"rounding": mode}) for mode in modes}
    return {}


def _by_reciprocal(statement: ir.Statement, build: Builder) -> None:
    if isinstance(statement, ir.Apply) and float_op(statement) == "div":
        dividend, divisor = statement.inputs
        build.emit(ir.Apply, statement.result, "mul", (dividend, build.apply("reciprocal", divisor)))


def _flushing(statement: ir.Statement, build: Builder) -> None:
    if isinstance(statement, ir.Apply) and statement.result.dtype.is_float:
        dtype = statement.result.dtype
        result = build.apply(statement.op, *statement.inputs, result=dtype)
        is_tiny = build.test("lt", build.apply("abs", result), ir.Const(numbers.least_normal(dtype), dtype))
        zero = build.apply("copysign", ir.Const(0.0, dtype), result)
        build.emit(ir.Select, statement.result, is_tiny, zero, result)  # no branch may stand under a mask
