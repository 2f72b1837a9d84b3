"""The causes to try on a PyPTO Pro kernel, each as a rewrite of its statements."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

from npujax.golden import numbers, trials
from npujax.golden.kernel_facts import described, float_ops, is_atomic, is_tile_sum
from npujax.golden.kernel_losses import Losses
from npujax.golden.numbers import Array
from npujax.golden.sensitivity import WHOLE_NUMBER_OPS
from npujax.golden.trials import Outputs, Trial, trial
from npujax.ops.dtypes import BOOL
from npujax.ops.modes import Rounding
from npujax.runtime.kernel_call import Call
from npujax.runtime.kernel_function import KernelFunction
from npujax.runtime.rewritten import Lines, Rewrite, rewritten, scalar_parameter, with_flushing
from npujax.simt import ir

_MOST_SITES = 4
_STEPS = frozenset({*WHOLE_NUMBER_OPS, "lt", "le", "gt", "ge", "eq", "ne", "mod", "rem", "floordivf"})


@dataclass(frozen=True)
class KernelTrials:
    function: KernelFunction
    call: Call
    base: Outputs
    actuals: Outputs

    def causes(self, rerun: Callable[..., Outputs]) -> Iterator[Trial]:
        statements, options = self.call.facts.statements, self.function.options
        ops = {op for each in statements for op in float_ops(each)}
        if "mul" in ops and ops & {"add", "sub"}:
            yield trials.contraction(rerun, options.contract)
        if ops and any(_is_near_zero(x) for x in self._arrays):
            text = f"{trials.FLUSHED} as operands and results"
            yield trial("flush", text, with_flushing, self.function, self.call, ops)
            yield trial("flush", f"{trials.FLUSHED} as results", self._run, _flushing)
            if options.mode != "compiled":
                yield trial(
                    "flush",
                    f"{trials.FLUSHED} as the 950 documents (--mode compiled)",
                    rerun,
                    mode="compiled",
                )
        if options.saturate or any(numbers.dtype_of(x).is_float and x.itemsize <= 2 for x in self._arrays):
            yield trials.saturation(rerun, options.saturate)
        yield from Losses(self.function, self.call, self.base, self.actuals).trials()
        sites = [each for each in statements if any(_other_roundings(each))][-_MOST_SITES:]
        for rounding, words in trials.ROUNDINGS.items():
            for site in sites:
                if other := dict(_other_roundings(site)).get(rounding):
                    text = f"{described(site)} rounds {words}"
                    yield trial("rounding", text, self._run, functools.partial(_swap, site, other))
        if "div" in ops:
            yield trial("reciprocal", trials.RECIPROCAL, self._run, _by_reciprocal)
        if sums := [each for each in statements if is_tile_sum(each)]:
            text = f"{described(sums[0])} adds as a running sum, first to last"
            yield trial("order", text, self._run, _running_sum)
        for seed in range(3) if any(map(is_atomic, statements)) else ():
            text = f"atomics apply in another order (--order-seed {seed})"
            yield trial("order", text, rerun, order_seed=seed)

    def magnifiers(self) -> Iterator[Trial]:
        statements = self.call.facts.statements
        rounded = _rounded(statements)
        sites = [
            (each, number)
            for each in statements
            for number, operand in enumerate(_stepped_operands(each))
            if (operand.view.allocation if isinstance(operand, ir.Region) else operand) in rounded
        ]
        for site, number in sorted(sites, key=lambda pair: float_ops(pair[0]) == ["sub"])[: 2 * _MOST_SITES]:
            text = f"{described(site)} magnifies a last-bit difference in its operand"
            yield Trial("magnified", text, functools.partial(self._nudged_runs, site, number), "any")

    @property
    def _arrays(self) -> list[Array]:
        return [*map(np.asarray, self.call.arrays), *self.base]

    def _run(self, rewrite: Rewrite) -> Outputs:
        outputs, faults = rewritten(self.function, self.call, rewrite)()
        return self.base if faults else outputs

    def _nudged_runs(self, site: ir.Statement, number: int) -> Iterator[Outputs]:
        """The operand is scaled by the neighbours of 1."""
        operand = _stepped_operands(site)[number]
        dtype = operand.view.dtype if isinstance(operand, ir.Region) else operand.dtype
        factor, parameter = scalar_parameter(self.call, "<factor>", dtype)

        def nudge(statement: ir.Statement, lines: Lines) -> None:
            if statement is site and isinstance(site, ir.TileApply):
                scaled = ir.Step("mul", (number, len(site.operands)))
                settings = _in_formulas(site, lambda part: scaled if part == number else part).settings
                lines.add(dataclasses.replace(site, operands=(*site.operands, factor), settings=settings))
            elif statement is site and isinstance(site, ir.Cast):
                lines.add(dataclasses.replace(site, value=lines.apply("mul", site.value, factor)))
            elif statement is site and isinstance(site, ir.Apply):
                given = (
                    lines.apply("mul", x, factor) if n == number else x for n, x in enumerate(site.operands)
                )
                lines.add(dataclasses.replace(site, operands=tuple(given)))

        run = rewritten(self.function, self.call, nudge, [parameter])
        runs = (run(numbers.nudged(np.ones((), dtype.numpy), steps)) for steps in trials.NUDGES)
        return (outputs for outputs, faults in runs if not faults)


def _swap(old: ir.Statement, new: ir.Statement, statement: ir.Statement, lines: Lines) -> None:
    lines.add(new if statement is old else statement)


def _is_near_zero(x: Array) -> bool:
    """Whether a product of two such values could be subnormal."""
    if not (dtype := numbers.dtype_of(x)).is_float:
        return False
    size = np.abs(numbers.wide(x))
    return bool(((size > 0) & (size < math.sqrt(numbers.least_normal(dtype)))).any())


def _in_formulas(call: ir.TileApply, change: Callable[[ir.Formula], ir.Formula]) -> ir.TileApply:
    def visit(part: ir.Formula) -> ir.Formula:
        if isinstance(part, ir.Step):
            part = dataclasses.replace(part, operands=tuple(map(visit, part.operands)))
        elif isinstance(part, ir.Convert):
            part = dataclasses.replace(part, operand=visit(part.operand))
        return change(part)

    return dataclasses.replace(call, settings=tuple(map(visit, call.settings)))


def _is_map(statement: ir.Statement) -> TypeGuard[ir.TileApply]:
    return isinstance(statement, ir.TileApply) and statement.rule == "map"


def _other_roundings(statement: ir.Statement) -> Iterator[tuple[Rounding, ir.Statement]]:
    for rounding in trials.ROUNDINGS:

        def rounded(part: Any, rounding: Rounding = rounding) -> Any:
            if isinstance(part, ir.Step | ir.Apply) and part.op in WHOLE_NUMBER_OPS:
                op = WHOLE_NUMBER_OPS.get(rounding, part.op)
                return part if op == part.op else dataclasses.replace(part, op=op)
            is_lossy = isinstance(part, ir.Cast) and numbers.loses_digits(part.value.dtype, part.result.dtype)
            if (is_lossy or isinstance(part, ir.Convert)) and part.rounding != rounding:
                return dataclasses.replace(part, rounding=rounding)
            return part

        if _is_map(statement):
            other = _in_formulas(statement, rounded)
            if other.settings != statement.settings and _narrows(statement):
                yield rounding, other
        elif (other := rounded(statement)) is not statement:
            yield rounding, other


def _narrows(call: ir.TileApply) -> bool:
    sources = (each.view.dtype for each in call.operands if isinstance(each, ir.Region))
    return any(numbers.loses_digits(source, call.out.view.dtype) for source in sources)


def _stepped_operands(statement: ir.Statement) -> Sequence[ir.Value | ir.Region]:
    """The operands of a statement whose result has steps, or may cancel."""
    if isinstance(statement, ir.Cast) and not statement.result.dtype.is_float:
        return [statement.value]
    if _is_map(statement) and (not statement.out.view.dtype.is_float or _STEPS & set(float_ops(statement))):
        return statement.operands[:1]
    return statement.operands if isinstance(statement, ir.Apply) and statement.op in (*_STEPS, "sub") else ()


def _rounded(statements: Sequence[ir.Statement]) -> set[object]:
    """The float variables and tiles in which a device could have other last bits."""
    found: set[object] = set()
    for statement in (*statements, *statements):  # twice, for what a loop carries
        sources = [getattr(statement, "value", None), *(view.allocation for view in ir.views_read(statement))]
        if set(float_ops(statement)) - set(WHOLE_NUMBER_OPS) or found.intersection(sources):
            found.update(each for each in ir.defined(statement) if each.dtype.is_float)
            found.update(view.allocation for view in ir.views_written(statement) if view.dtype.is_float)
    return found


def _by_reciprocal(statement: ir.Statement, lines: Lines) -> None:
    def multiplied(part: ir.Formula) -> ir.Formula:
        if isinstance(part, ir.Step) and part.op == "div":
            return ir.Step("mul", (part.operands[0], ir.Step("reciprocal", part.operands[1:])))
        return part

    if "div" in float_ops(statement) and isinstance(statement, ir.Apply):
        operands = (statement.operands[0], lines.apply("reciprocal", statement.operands[1]))
        lines.add(dataclasses.replace(statement, op="mul", operands=operands))
    elif "div" in float_ops(statement) and _is_map(statement):
        lines.add(_in_formulas(statement, multiplied))


def _running_sum(statement: ir.Statement, lines: Lines) -> None:
    if not is_tile_sum(statement) or not isinstance(source := statement.operands[0], ir.Region):
        return
    order, out = (1 if statement.settings[1] else -1), statement.out.view
    kept, summed = source.valid[::order]
    with lines.loop(kept) as outer:
        total = lines.copy(ir.Const(0.0, out.dtype))
        with lines.loop(summed) as inner:
            element = lines.load(source.view, (outer, inner)[::order])
            lines.add(ir.Assign(statement.at, total, lines.apply("add", total, element)))
        lines.add(ir.Store(statement.at, out, (outer, ir.Const(0, outer.dtype))[::order], total))


def _flushing(statement: ir.Statement, lines: Lines) -> None:
    if isinstance(statement, ir.Apply) and (dtype := statement.result.dtype).is_float:
        result = lines.copy(lines.apply(statement.op, *statement.operands, giving=dtype))
        least = ir.Const(numbers.least_normal(dtype), dtype)
        is_tiny = lines.apply("lt", lines.apply("abs", result), least, giving=BOOL)
        lines.assign_if(is_tiny, result, lines.apply("copysign", ir.Const(0.0, dtype), result))
        lines.add(ir.Let(statement.at, statement.result, result))
