"""Runs a PyPTO Pro kernel with some of its atomic additions lost."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npujax.golden import numbers
from npujax.golden.explain.hypotheses import MOST_PARTS, Hypothesis, Outputs, hypothesis
from npujax.golden.kernel_ops import described, is_atomic
from npujax.kernel import ir
from npujax.kernel.builder import Builder
from npujax.ops.dtypes import I32, DType
from npujax.runtime.kernels.call import Call
from npujax.runtime.kernels.function import KernelFunction
from npujax.runtime.kernels.rewritten import rewritten, scalar_parameter
from npujax.targets import GM

_SLACK = 64  # a lost update may differ from what a float sum lacks by this many ULP of the sum


@dataclass(frozen=True)
class Losses:
    function: KernelFunction
    call: Call
    base: Outputs
    actuals: Outputs

    def hypotheses(self) -> Iterator[Hypothesis]:
        analysis = self.call.analysis
        sums = [each for each in analysis.statements if isinstance(each, ir.Atomic) and each.op == "add"]
        for number, output in enumerate(analysis.outputs):
            updates = [each for each in analysis.statements if _updates(each, output)]
            if not updates or not numbers.differ(self.base[number], self.actuals[number]).any():
                continue
            place = described(updates[0], analysis)
            yield from self._lost_blocks(updates, place)
            own = [each for each in sums if each in updates]
            if not own:
                continue
            if not output.dtype.is_float and _only_counts(own, sums, analysis.statements):
                text = f"counts of {place} are lost: each wrong cell is short by some of its own updates"
                yield hypothesis("lost-atomic", text, self._lost_counts, number)
            text = f"updates of {place} are lost: one in each wrong cell"
            yield Hypothesis(
                "lost-atomic", text, [functools.partial(self._lost_updates, number, own)], "near"
            )

    def _lost_blocks(self, updates: Sequence[ir.Statement], place: str) -> Iterator[Hypothesis]:
        blocks = self.function.options.blocks
        if blocks < 2 or any(self.call.analysis.used.intersection(each.results()) for each in updates):
            return
        dead, parameter = scalar_parameter(self.call, "<dead>", I32)

        def skip(statement: ir.Statement, build: Builder) -> None:
            if statement in updates:
                block = build.define(ir.Position, I32, ir.Coordinate.BLOCK)
                build.emit(ir.If, build.test("ne", block, dead), (statement,))

        run = rewritten(self.function, self.call, skip, [parameter])

        def without(block: int) -> Outputs:
            return run(np.int32(block))[0]

        for block in range(min(blocks, MOST_PARTS)):
            text = f"every update of {place} from block {block} is lost"
            yield Hypothesis("lost-atomic", text, [functools.partial(without, block)], "near")

    def _lost_updates(self, number: int, atomics: Sequence[ir.Atomic]) -> Outputs:
        """Return a run in which each wrong cell drops its first update that equals what the device lacks."""
        output = self.call.analysis.outputs[number]
        dtype = output.dtype
        arrays = _shortfalls(self.base[number], self.actuals[number], dtype)
        tables = [
            ir.Allocation(f"<{n}>", GM, numbers.dtype_of(x), x.nbytes, output.at, output.shape)
            for n, x in enumerate(arrays)
        ]

        def skip(statement: ir.Statement, build: Builder) -> None:
            if not isinstance(statement, ir.Atomic) or statement not in atomics:
                return
            index = statement.index
            (update,) = statement.inputs
            lacks, slacks, may_drop = (
                dataclasses.replace(statement.view, allocation=each, dtype=each.dtype) for each in tables
            )
            apart = build.apply("sub", update, build.load(lacks, *index))
            if dtype.kind != "uint":
                apart = build.apply("abs", apart)
            fits = build.test("le", apart, build.load(slacks, *index))
            # `may_drop` starts at 1 in a wrong cell. The first update that fits takes it to 0, and is
            # dropped.
            remaining = build.select(fits, ir.Const(0, I32), ir.Const(1, I32))
            before = build.define(ir.Atomic, I32, "min", may_drop, index, (remaining,))
            kept = build.select(build.test("gt", before, remaining), ir.Const(0, dtype), update)
            build.add(dataclasses.replace(statement, inputs=(kept,)))

        more = [ir.Parameter(each.name, each.dtype, each.at, each, each.shape) for each in tables]
        return rewritten(self.function, self.call, skip, more)(*arrays)[0]

    def _lost_counts(self, number: int) -> Outputs:
        """Return the device's counts where they lie between the start and the golden, and else the golden."""
        base = self.base[number]
        actual = self.actuals[number]
        analysis = self.call.analysis
        start = np.asarray(self.call.arrays[analysis.module.parameters.index(analysis.outputs[number])])
        counted = np.where((start <= actual) & (actual <= base), actual, base)
        return [counted if n == number else x for n, x in enumerate(self.base)]


def _updates(statement: ir.Statement, output: ir.Parameter) -> bool:
    views = statement.views_written()
    return is_atomic(statement) and views[0].allocation is output.holds and views[0].dtype == output.dtype


def _shortfalls(base: numbers.Array, actual: numbers.Array, dtype: DType) -> list[numbers.Array]:
    """Return three tables, each with the output's shape, for finding lost updates.

    They hold how much the device's cell lacks, how far a lost update may be from that amount, and 1 if the
    cell is wrong.
    """
    with np.errstate(all="ignore"):
        lacking = np.asarray(base - actual)
        slack = np.zeros_like(lacking)
        if dtype.is_float:
            size = np.maximum(np.abs(numbers.wide(base)), np.abs(numbers.wide(actual)))
            slack = np.minimum(_SLACK * numbers.ulp(size, dtype), np.abs(numbers.wide(lacking)) / 256)
        return [lacking, slack.astype(dtype.numpy), numbers.differ(base, actual).astype(np.int32)]


def _only_counts(
    own: Sequence[ir.Atomic], sums: Sequence[ir.Atomic], statements: Sequence[ir.Statement]
) -> bool:
    """Whether each of the atomics `own` adds 1, or adds a count that other atomics built by adding 1."""
    ones = {each for each in sums if isinstance(each.inputs[0], ir.Const) and each.inputs[0].value == 1}
    counters = {each.view.allocation for each in ones} - {each.view.allocation for each in set(sums) - ones}
    counts = {
        each.result for each in statements if isinstance(each, ir.Load) and each.view.allocation in counters
    }
    return all(each in ones or each.inputs[0] in counts for each in own)
