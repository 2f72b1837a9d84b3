"""The causes to try on a PyPTO Pro kernel, each as a rewrite of its statements."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npujax.golden import numbers, trials
from npujax.golden.numbers import Array
from npujax.golden.sensitivity import WHOLE_NUMBER_OPS, named
from npujax.golden.trials import Outputs, Trial, trial
from npujax.ops.dtypes import BF16, BOOL, F16, I32, DType
from npujax.runtime.kernel_function import Call, KernelFunction
from npujax.runtime.rewritten import Lines, Rewrite, rewritten
from npujax.simt import ir

_MOST_SITES = 4
_SLACK = 64  # ULP of a float sum by which a lost update may differ from what the sum lacks
_STEPS = frozenset({*WHOLE_NUMBER_OPS, "lt", "le", "gt", "ge", "eq", "ne", "mod", "rem", "floordivf"})


@dataclass(frozen=True)
class KernelTrials:
    function: KernelFunction
    call: Call
    base: Outputs
    actuals: Outputs

    def causes(self, rerun: Callable[..., Outputs]) -> Iterator[Trial]:
        statements = self.call.facts.statements
        arithmetic = [
            each for each in statements if isinstance(each, ir.Apply) and each.result.dtype.is_float
        ]
        if fuse := _fusing(statements):
            yield trial("contract", trials.FUSED, self._run, fuse)
        if arithmetic and any(_is_near_zero(x) for x in (*self.call.arrays, *self.base)):
            yield trial(
                "flush", f"{trials.FLUSHED} as operands and results", self._run, _flushing(inputs=True)
            )
            yield trial("flush", f"{trials.FLUSHED} as results", self._run, _flushing(inputs=False))
        if not all(np.isfinite(numbers.wide(x)).all() for x in self.base):
            yield trial("saturate", "16-bit floats saturate in place of overflowing", self._run, _saturate)
        yield from self._losses()
        casts = [each for each in statements if _rounds(each)][-_MOST_SITES:]
        for rounding, words in trials.ROUNDINGS.items():
            for cast in casts:
                if isinstance(cast, ir.Cast) and cast.rounding != rounding:
                    other: ir.Statement = dataclasses.replace(cast, rounding=rounding)
                elif isinstance(cast, ir.Apply) and cast.op != WHOLE_NUMBER_OPS.get(rounding, cast.op):
                    other = dataclasses.replace(cast, op=WHOLE_NUMBER_OPS[rounding])
                else:
                    continue
                text = f"{_described(cast)} rounds {words}"
                yield trial("rounding", text, self._run, functools.partial(_swap, cast, other))
        if any(isinstance(each, ir.Atomic) for each in statements):
            for seed in range(3):
                yield trial(
                    "order", f"atomics apply in another order (--order-seed {seed})", rerun, order_seed=seed
                )

    def magnifiers(self) -> Iterator[Trial]:
        statements = self.call.facts.statements
        rounded = _rounded_variables(statements)
        sites = [
            (each, number)
            for each in statements
            for number, operand in enumerate(_stepped_operands(each))
            if operand in rounded
        ]
        for site, number in sites[-_MOST_SITES:]:
            text = f"{_described(site)} magnifies a last-bit difference in its operand"
            yield Trial("magnified", text, functools.partial(self._nudged_runs, site, number), "any")

    def _run(self, rewrite: Rewrite) -> Outputs:
        outputs, faults = rewritten(self.function, self.call, rewrite)()
        return self.base if faults else outputs

    def _scalar(self, name: str, dtype: DType) -> tuple[ir.Var, ir.Parameter]:
        return (holder := ir.Var(dtype)), ir.Parameter(name, dtype, self.call.facts.program.at, holder)

    def _nudged_runs(self, site: ir.Statement, number: int) -> Iterator[Outputs]:
        operands = list(_stepped_operands(site))
        dtype = operands[number].dtype
        offset, parameter = self._scalar("<offset>", dtype.unsigned)

        def nudge(statement: ir.Statement, lines: Lines) -> None:
            if statement is site:
                moved, bits = lines.copy(operands[number]), ir.Var(dtype.unsigned)
                lines.add(ir.Bitcast(site.at, bits, moved))
                lines.add(ir.Bitcast(site.at, other := ir.Var(dtype), lines.apply("add", bits, offset)))
                lines.assign_if(lines.apply("ne", moved, ir.Const(0.0, dtype), giving=BOOL), moved, other)
                given = tuple(moved if n == number else each for n, each in enumerate(operands))
                if isinstance(site, ir.Cast):
                    lines.add(dataclasses.replace(site, value=moved))
                elif isinstance(site, ir.Apply):
                    lines.add(dataclasses.replace(site, operands=given))

        run = rewritten(self.function, self.call, nudge, [parameter])
        runs = (run(np.asarray(steps).astype(dtype.unsigned.numpy)) for steps in trials.NUDGES)
        return (outputs for outputs, faults in runs if not faults)

    def _losses(self) -> Iterator[Trial]:
        facts = self.call.facts
        sums = [each for each in facts.statements if isinstance(each, ir.Atomic) and each.op == "add"]
        for number, output in enumerate(facts.outputs):
            own = [
                each
                for each in sums
                if each.view.allocation is output.holds and each.view.dtype == output.dtype
            ]
            if not own or not numbers.differ(self.base[number], self.actuals[number]).any():
                continue
            place = named("atomic_add", own[0].at)
            yield from self._lost_blocks(own, place)
            text = f"updates of {place} are lost: one in each wrong cell"
            yield Trial("lost-atomic", text, functools.partial(self._lost_updates, number, own), "near")
            if not output.dtype.is_float and _only_counts(own, sums, facts.statements):
                text = f"counts of {place} are lost: each wrong cell is short by some of its own updates"
                yield trial("lost-atomic", text, self._lost_counts, number)

    def _lost_blocks(self, atomics: Sequence[ir.Atomic], place: str) -> Iterator[Trial]:
        dead, parameter = self._scalar("<dead>", I32)

        def skip(statement: ir.Statement, lines: Lines) -> None:
            if isinstance(statement, ir.Atomic) and statement in atomics:
                lines.add(ir.Position(statement.at, block := ir.Var(I32), "block"))
                _add_nothing_if(lines, statement, lines.apply("eq", block, dead, giving=BOOL))

        run, blocks = rewritten(self.function, self.call, skip, [parameter]), self.function.options.blocks
        for block in range(min(blocks, trials.MOST_PIECES) if blocks > 1 else 0):
            text = f"every update of {place} from block {block} is lost"
            yield Trial("lost-atomic", text, lambda n=block: [run(np.int32(n))[0]], "near")  # type: ignore[misc]

    def _lost_updates(self, number: int, atomics: Sequence[ir.Atomic]) -> list[Outputs]:
        """Each wrong cell drops the first of its updates that equals what the device's value lacks."""
        output, base, actual = self.call.facts.outputs[number], self.base[number], self.actuals[number]
        dtype, wrong = output.dtype, numbers.differ(base, actual)
        with np.errstate(all="ignore"):
            lacking = np.asarray(base - actual)
            size = np.maximum(np.abs(numbers.wide(base)), np.abs(numbers.wide(actual)))
            slack = np.minimum(_SLACK * numbers.ulp(size, dtype), np.abs(numbers.wide(lacking)) / 256)
            arrays = (lacking, (slack * dtype.is_float).astype(dtype.numpy), wrong.astype(np.int32))
        tables = [
            ir.Allocation(f"<{n}>", "GM", numbers.dtype_of(x), x.nbytes, output.at, output.shape)
            for n, x in enumerate(arrays)
        ]

        def skip(statement: ir.Statement, lines: Lines) -> None:
            if not isinstance(statement, ir.Atomic) or statement not in atomics:
                return
            at, index = statement.at, statement.index
            views = [
                dataclasses.replace(statement.view, allocation=each, dtype=each.dtype) for each in tables
            ]
            wanted, most, was_open, keep = ir.Var(dtype), ir.Var(dtype), ir.Var(I32), ir.Const(1, I32)
            lines.add(ir.Load(at, wanted, views[0], index), ir.Load(at, most, views[1], index))
            apart = lines.apply("sub", statement.operands[0], wanted)
            fits = lines.apply(
                "le", lines.apply("abs", apart) if dtype.kind != "uint" else apart, most, giving=BOOL
            )
            lines.assign_if(fits, mask := lines.copy(keep), ir.Const(0, I32))
            lines.add(ir.Atomic(at, was_open, "min", views[2], index, (mask,)))
            _add_nothing_if(lines, statement, lines.apply("gt", was_open, mask, giving=BOOL))

        more = [ir.Parameter(each.name, each.dtype, each.at, each, each.shape) for each in tables]
        return [rewritten(self.function, self.call, skip, more)(*arrays)[0]]

    def _lost_counts(self, number: int) -> Outputs:
        """Where every update is 1, any shortfall down to the starting value is that many lost updates."""
        base, actual = self.base[number], self.actuals[number]
        facts = self.call.facts
        start = np.asarray(self.call.arrays[facts.program.parameters.index(facts.outputs[number])])
        counted = np.where((start <= actual) & (actual <= base), actual, base)
        return [counted if n == number else x for n, x in enumerate(self.base)]


def _described(statement: ir.Statement) -> str:
    return named(statement.op if isinstance(statement, ir.Apply) else "the cast", statement.at)


def _swap(old: ir.Statement, new: ir.Statement, statement: ir.Statement, lines: Lines) -> None:
    lines.add(new if statement is old else statement)


def _add_nothing_if(lines: Lines, atomic: ir.Atomic, condition: ir.Value) -> None:
    update = lines.copy(atomic.operands[0])
    lines.assign_if(condition, update, ir.Const(0, update.dtype))
    lines.add(dataclasses.replace(atomic, operands=(update,)))


def _only_counts(
    own: Sequence[ir.Atomic], sums: Sequence[ir.Atomic], statements: Sequence[ir.Statement]
) -> bool:
    """Whether each update is 1, or a count that was gathered so in UB."""
    ones = {each for each in sums if isinstance(each.operands[0], ir.Const) and each.operands[0].value == 1}
    counters = {each.view.allocation for each in ones} - {each.view.allocation for each in set(sums) - ones}
    counts = {
        each.result for each in statements if isinstance(each, ir.Load) and each.view.allocation in counters
    }
    return all(each in ones or each.operands[0] in counts for each in own)


def _is_near_zero(x: Array) -> bool:
    """Whether a product of two such values could be subnormal."""
    x = np.asarray(x)
    if not (dtype := numbers.dtype_of(x)).is_float:
        return False
    size = np.abs(numbers.wide(x))
    return bool(((size > 0) & (size < math.sqrt(numbers.least_normal(dtype)))).any())


def _rounds(statement: ir.Statement) -> bool:
    if isinstance(statement, ir.Cast):
        return numbers.loses_digits(statement.value.dtype, statement.result.dtype)
    return isinstance(statement, ir.Apply) and statement.op in WHOLE_NUMBER_OPS


def _stepped_operands(statement: ir.Statement) -> Sequence[ir.Value]:
    """The operands of a statement whose result has steps, or may cancel."""
    if isinstance(statement, ir.Cast) and not statement.result.dtype.is_float:
        return [statement.value]
    return statement.operands if isinstance(statement, ir.Apply) and statement.op in (*_STEPS, "sub") else ()


def _rounded_variables(statements: Sequence[ir.Statement]) -> set[ir.Value]:
    """The floats in which a device could have other last bits."""
    found: set[ir.Value] = set()
    for statement in (*statements, *statements):  # twice, for what a loop carries
        computes = isinstance(statement, ir.Apply | ir.WarpReduce) and statement.op not in WHOLE_NUMBER_OPS
        reads_ub = isinstance(statement, ir.Load) and statement.view.allocation.space == "UB"
        if computes or reads_ub or getattr(statement, "value", None) in found:
            found.update(each for each in ir.defined(statement) if each.dtype.is_float)
    return found


def _fusing(statements: Sequence[ir.Statement]) -> Rewrite | None:
    assigned = {each.result for each in statements if isinstance(each, ir.Assign)}
    factors: dict[ir.Value, tuple[ir.Var, ...]] = {}  # copies, since the originals may change before the add
    sums = {}
    for each in statements:
        if isinstance(each, ir.Let) and each.value in factors and each.result not in assigned:
            factors[each.result] = factors[each.value]
        elif isinstance(each, ir.Apply) and each.result.dtype.is_float:
            if each.op == "mul" and each.result not in assigned:
                factors[each.result] = tuple(ir.Var(each.result.dtype) for _ in each.operands)
            elif each.op in ("add", "sub") and any(operand in factors for operand in each.operands):
                sums[each] = int(each.operands[0] not in factors)

    def fuse(statement: ir.Statement, lines: Lines) -> None:
        if not isinstance(statement, ir.Apply):
            return
        if statement.op == "mul" and statement.result in factors:
            pairs = zip(factors[statement.result], statement.operands, strict=True)
            lines.add(*(ir.Let(statement.at, *pair) for pair in pairs), statement)
        elif statement in sums:
            side = sums[statement]
            terms = [*factors[statement.operands[side]], statement.operands[1 - side]]
            if statement.op == "sub":
                terms[0 if side else 2] = lines.apply("neg", terms[0 if side else 2])
            lines.add(dataclasses.replace(statement, op="fma", operands=tuple(terms)))

    return fuse if sums else None


def _flushing(*, inputs: bool) -> Rewrite:
    def flushed(lines: Lines, value: ir.Value) -> ir.Value:
        if not (dtype := value.dtype).is_float:
            return value
        result, least = lines.copy(value), ir.Const(numbers.least_normal(dtype), dtype)
        is_tiny = lines.apply("lt", lines.apply("abs", value), least, giving=BOOL)
        lines.assign_if(is_tiny, result, lines.apply("copysign", ir.Const(0.0, dtype), value))
        return result

    def flush(statement: ir.Statement, lines: Lines) -> None:
        if isinstance(statement, ir.Apply) and statement.result.dtype.is_float:
            operands = [flushed(lines, each) if inputs else each for each in statement.operands]
            result = lines.apply(statement.op, *operands, giving=statement.result.dtype)
            lines.add(ir.Let(statement.at, statement.result, flushed(lines, result)))

    return flush


def _saturate(statement: ir.Statement, lines: Lines) -> None:
    if isinstance(statement, ir.Apply | ir.Cast) and (dtype := statement.result.dtype) in (F16, BF16):
        lines.add(dataclasses.replace(statement, result=(raw := ir.Var(dtype))))
        lines.assign_if(
            lines.apply("isnan", raw, giving=BOOL), number := lines.copy(raw), ir.Const(0.0, dtype)
        )
        high, low = (ir.Const(sign * numbers.largest(dtype), dtype) for sign in (1, -1))
        lines.add(
            ir.Let(
                statement.at,
                statement.result,
                lines.apply("maximum", lines.apply("minimum", number, high), low),
            )
        )
