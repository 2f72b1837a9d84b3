"""Makes the hypotheses that a kernel on a device has a faulty cast, accumulator or starting value."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from npujax.golden import numbers
from npujax.golden.explain import hypotheses, uncleared
from npujax.golden.explain import kernel_edits as edits
from npujax.golden.explain.accumulators import NARROW_TYPES
from npujax.golden.explain.hypotheses import MOST_SITES, Hypothesis, Outputs
from npujax.golden.explain.kernel_dropping import Dropping, droppable_casts
from npujax.golden.kernel_ops import described, is_atomic, is_register_sum, is_tile_sum
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, tile_ops
from npujax.kernel.analysis.reaching import Writers, last_writers
from npujax.kernel.builder import Builder
from npujax.ops.dtypes import BOOL, F32, DType
from npujax.ops.prefill import unwritten
from npujax.runtime.kernels.call import Call
from npujax.runtime.kernels.function import KernelFunction
from npujax.runtime.kernels.rewritten import Rewrite, rewritten, scalar_parameter


def summed_outputs(analysis: Analysis) -> set[int]:
    """Return the numbers of the outputs that atomics add into."""
    summed = set()
    for statement in filter(is_atomic, analysis.statements):
        if isinstance(statement, ir.Transfer) or (isinstance(statement, ir.Atomic) and statement.op == "add"):
            summed.add(statement.views_written()[0].allocation)
    return {number for number, output in enumerate(analysis.outputs) if output.holds in summed}


@dataclass(frozen=True)
class KernelFaults:
    function: KernelFunction
    call: Call
    base: Outputs
    run: Callable[[Rewrite], Outputs]

    def stale_starts(self) -> Iterator[Hypothesis]:
        """Yield hypotheses in which the tensors that atomics update start from something else."""
        analysis = self.call.analysis
        updated = {each.views_written()[0].allocation for each in analysis.statements if is_atomic(each)}
        chosen = {number: output for number, output in enumerate(analysis.outputs) if output.holds in updated}
        if not chosen:
            return
        names = ", ".join(output.name for output in chosen.values())
        prefills = {x: np.full_like(self.base[n], unwritten(x.dtype)) for n, x in chosen.items()}
        results = {x: self.base[n] for n, x in chosen.items()}
        for words, starts in (("the results of an earlier run", results), ("the prefill", prefills)):
            text = f"{uncleared.OPENING}: the atomics on {names} started from {words}"
            yield Hypothesis(uncleared.CODE, text, [functools.partial(self._started_from, starts)], "rough")

    def _started_from(self, starts: dict[ir.Parameter, numbers.Array]) -> Outputs:
        pairs = zip(self.call.analysis.module.parameters, self.call.arrays, strict=True)
        arrays = [starts.get(parameter, array) for parameter, array in pairs]
        results, faults = self.function.run_call(dataclasses.replace(self.call, arrays=arrays))
        return self.base if faults.diagnostics else [np.asarray(x) for x in results.values()]

    def nan_casts(self) -> Iterator[Hypothesis]:
        """Yield a hypothesis for each cast to an integer. One that meets no NaN predicts nothing."""
        analysis = self.call.analysis
        sites = [each for each in analysis.statements if isinstance(each, ir.Cast) and _makes_integer(each)]
        stand_ins: dict[ir.Statement, ir.Var] = {}
        parameters = []
        for number, site in enumerate(sites[-MOST_SITES:]):
            stand_ins[site], parameter = scalar_parameter(self.call, f"<nan {number}>", F32)
            parameters.append(parameter)
        if not stand_ins:
            return

        def replace_nans(statement: ir.Statement, build: Builder) -> None:
            """Use that minnum(maxnum(x, s), x) is s where x is NaN, and else x."""
            if isinstance(statement, ir.Cast) and statement in stand_ins:
                x = statement.value
                larger = build.apply("maxnum", x, edits.cast(build, stand_ins[statement], x.dtype))
                build.add(dataclasses.replace(statement, value=build.apply("minnum", larger, x)))

        run = rewritten(self.function, self.call, replace_nans, parameters)

        def changing(site: ir.Statement) -> Outputs:
            values = [hypotheses.NAN_STAND_IN if each is site else 0 for each in stand_ins]
            outputs, faults = run(*map(np.float32, values))
            return self.base if faults else outputs

        for changed in stand_ins:
            text = hypotheses.NAN_CAST.format(described(changed, analysis))
            yield Hypothesis("nan-cast", text, [functools.partial(changing, changed)], "places")

    def dropped_casts(self) -> Iterator[Hypothesis]:
        analysis = self.call.analysis
        casts = droppable_casts(analysis)
        for cast in casts[-MOST_SITES:]:
            text = hypotheses.DROPPED.format(described(cast, analysis), cast.result.dtype.numpy.name)
            yield self._rough("dropped-cast", text, Dropping(analysis, [cast]))
        if len(casts) > 1:
            text = "every narrowing cast whose result is used further is dropped"
            yield self._rough("dropped-cast", text, Dropping(analysis, casts))

    def narrow_accumulators(self) -> Iterator[Hypothesis]:
        analysis = self.call.analysis
        sums = _sums(analysis)
        groups = [sums] if sums else []
        if len(sums) > 1:
            groups += [[each] for each in sums[-MOST_SITES:]]
        casts = (each for each in analysis.statements if isinstance(each, ir.Cast))
        used = {value.dtype for cast in casts for value in (cast.value, cast.result)}
        for dtype in [each for each in NARROW_TYPES if each in used] or NARROW_TYPES:
            for group in groups:
                which = described(group[0], analysis) if len(group) == 1 else "each sum"
                for words, rewrite in _narrowings(group, dtype):
                    text = f"{which} accumulates in {dtype.numpy.name}{words}"
                    yield self._rough("accumulator", text, rewrite)

    def _rough(self, code: str, text: str, rewrite: Rewrite) -> Hypothesis:
        return Hypothesis(code, text, [functools.partial(self.run, rewrite)], "rough")


def _makes_integer(cast: ir.Cast) -> bool:
    target = cast.result.dtype
    return cast.value.dtype.is_float and not target.is_float and target != BOOL


def _is_reduced_sum(statement: ir.Statement) -> TypeGuard[ir.Call]:
    return is_tile_sum(statement) or is_register_sum(statement)


def _sums(analysis: Analysis) -> list[ir.Statement]:
    """Return the float32 sums of tiles and registers, and the additions onto what a loop carries."""
    writers = last_writers(analysis)
    copied: dict[ir.Value, ir.Value] = {}
    additions: dict[ir.Value, ir.Apply] = {}
    for statement in analysis.statements:
        if isinstance(statement, ir.Let):
            copied[statement.result] = statement.value
        elif (
            isinstance(statement, ir.Apply)
            and statement.op in ("add", "fma")
            and statement.result.dtype == F32
        ):
            additions[statement.result] = statement

    def sources(value: ir.Value) -> list[ir.Value]:
        return [value, *sources(copied[value])] if value in copied else [value]

    found: list[ir.Statement] = []
    for statement in analysis.statements:
        if isinstance(statement, ir.Assign):
            addition = additions.get(sources(statement.value)[-1])
            if addition and any(statement.result in sources(term) for term in addition.inputs):
                found.append(addition)
        elif _is_reduced_sum(statement) and statement.outputs[0].dtype == F32:
            found.append(statement)
        elif isinstance(statement, ir.WriteRegion):
            addition = additions.get(statement.value)
            if addition and _updates_carried_tile(analysis.instructions[statement], statement, writers):
                found.append(addition)
    return found


def _updates_carried_tile(instruction: ir.Instruction, write: ir.WriteRegion, writers: Writers) -> bool:
    """Whether the write is the instruction's only one, to a tile that may come from an earlier iteration."""
    if len(tile_ops.views_written(instruction)) > 1:
        return False
    for part in instruction.body:
        if isinstance(part, ir.ReadRegion) and part.region.view.allocation is write.region.view.allocation:
            return part not in writers
    return False


def _narrowings(sums: Sequence[ir.Statement], dtype: DType) -> Iterator[tuple[str, Rewrite]]:
    """Yield each way to accumulate in a narrow type, with the words that tell it from the others."""
    if any(map(_is_reduced_sum, sums)):
        yield "", functools.partial(_add_in_same_order, sums, dtype)
    if all(map(is_register_sum, sums)):  # the chip has only a tree for those
        return
    in_turn = ", term by term" if any(map(is_tile_sum, sums)) else ""
    yield in_turn, functools.partial(_add_in_turn, sums, dtype, dtype)
    yield in_turn, functools.partial(_add_in_turn, sums, dtype, None)


def _add_in_same_order(
    sums: Collection[ir.Statement], dtype: DType, statement: ir.Statement, build: Builder
) -> None:
    if isinstance(statement, ir.Apply):
        _add_in_turn(sums, dtype, dtype, statement, build)
    elif _is_reduced_sum(statement) and statement in sums:
        terms, *sizes = statement.inputs
        (result,) = statement.outputs
        totals = ir.Var(dtype, result.shape)
        inputs = (edits.cast(build, terms, dtype), *sizes)
        build.add(dataclasses.replace(statement, outputs=(totals,), inputs=inputs))
        build.emit(ir.Let, result, edits.cast(build, totals, F32))


def _add_in_turn(
    sums: Collection[ir.Statement],
    total_in: DType,
    terms_in: DType | None,
    statement: ir.Statement,
    build: Builder,
) -> None:
    if isinstance(statement, ir.Apply) and statement in sums:
        terms = [edits.rounded(build, each, terms_in) for each in statement.inputs]
        total = edits.rounded(build, build.apply(statement.op, *terms), total_in)
        build.emit(ir.Let, statement.result, total)
    elif edits.tile_sum_in(statement) in sums:
        edits.add_running_sum(statement, build, total_in, terms_in)
