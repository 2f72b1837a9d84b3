"""Faults of a PyPTO Pro kernel on a device: in its casts, its accumulators and its starting values."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npujax.golden import numbers
from npujax.golden.explain import hypotheses, uncleared
from npujax.golden.explain import kernel_edits as edits
from npujax.golden.explain.accumulators import NARROW_TYPES
from npujax.golden.explain.hypotheses import MOST_SITES, Hypothesis, Outputs
from npujax.golden.kernel_labels import described, is_atomic, is_tile_sum
from npujax.golden.reaching import Writers, last_writers
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.ops.dtypes import BOOL, F32, DType
from npujax.ops.prefill import unwritten
from npujax.runtime.kernels.call import Call
from npujax.runtime.kernels.function import KernelFunction
from npujax.runtime.kernels.rewritten import Lines, Rewrite, rewritten, scalar_parameter


def summed_outputs(analysis: Analysis) -> set[int]:
    """Return the numbers of the outputs that atomics add into."""
    adders = [each for each in analysis.statements if is_atomic(each) and getattr(each, "op", "add") == "add"]
    summed = {each.views_written()[0].allocation for each in adders}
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
        sites = [each for each in self.call.analysis.statements if any(map(_makes_integer, _casts_in(each)))]
        stand_ins = {
            site: scalar_parameter(self.call, f"<nan {n}>", F32) for n, site in enumerate(sites[-MOST_SITES:])
        }

        def replace_nans(statement: ir.Statement, lines: Lines) -> None:
            if statement in stand_ins:
                _add_without_nans(statement, stand_ins[statement][0], lines)

        if not stand_ins:
            return
        run = rewritten(self.function, self.call, replace_nans, [pair[1] for pair in stand_ins.values()])

        def changing(site: ir.Statement) -> Outputs:
            outputs, faults = run(
                *(np.float32(hypotheses.NAN_STAND_IN * (each is site)) for each in stand_ins)
            )
            return self.base if faults else outputs

        for site in stand_ins:
            text = hypotheses.NAN_CAST.format(described(site))
            yield Hypothesis("nan-cast", text, [functools.partial(changing, site)], "places")

    def dropped_casts(self) -> Iterator[Hypothesis]:
        analysis = self.call.analysis
        writers = last_writers(analysis)
        casts = [each for each in analysis.statements if _can_be_dropped(each, analysis, writers)]
        groups = [[each] for each in casts[-MOST_SITES:]]
        if len(casts) > 1:
            groups.append(casts)
        for group in groups:
            text = hypotheses.DROPPED.format(described(group[0]), _casts_in(group[0])[0][1].numpy.name)
            text = text if len(group) == 1 else "every narrowing cast whose result is used further is dropped"
            rewrite = _Dropping(group, writers)
            yield Hypothesis("dropped-cast", text, [functools.partial(self.run, rewrite)], "rough")

    def narrow_accumulators(self) -> Iterator[Hypothesis]:
        analysis = self.call.analysis
        sums = _sums(analysis)
        groups = [sums] if sums else []
        if len(sums) > 1:
            groups += [[each] for each in sums[-MOST_SITES:]]
        used = {dtype for each in analysis.statements for pair in _casts_in(each) for dtype in pair}
        for dtype in [each for each in NARROW_TYPES if each in used] or NARROW_TYPES:
            for group in groups:
                who = described(group[0]) if len(group) == 1 else "each sum"
                for words, rewrite in _narrowings(group, dtype):
                    text = f"{who} accumulates in {dtype.numpy.name}{words}"
                    yield Hypothesis("accumulator", text, [functools.partial(self.run, rewrite)], "rough")


def _casts_in(statement: ir.Statement) -> list[tuple[DType, DType]]:
    """Return the source and the target type of each of a statement's casts, the outermost first."""
    if isinstance(statement, ir.Cast):
        return [(statement.value.dtype, statement.result.dtype)]
    return list(edits.conversions(statement)) if edits.is_map(statement) else []


def _makes_integer(types: tuple[DType, DType]) -> bool:
    source, target = types
    return source.is_float and not target.is_float and target != BOOL


def _add_without_nans(statement: ir.Statement, stand_in: ir.Var, lines: Lines) -> None:
    """minnum(maxnum(x, s), x) is s where x is NaN, and else x."""
    if isinstance(statement, ir.Cast):
        x = statement.value
        larger = lines.apply("maxnum", x, edits.cast(lines, stand_in, x.dtype))
        lines.add(dataclasses.replace(statement, value=lines.apply("minnum", larger, x)))
        return
    assert isinstance(statement, ir.TileApply)
    call = dataclasses.replace(statement, inputs=(*statement.inputs, stand_in))

    def replaced(part: ir.Formula) -> ir.Formula:
        if not isinstance(part, ir.Convert):
            return part
        source = edits.formula_dtype(call, part.operand)
        if not _makes_integer((source, part.dtype)):
            return part
        larger = ir.Step("maxnum", (part.operand, edits.converted(len(call.inputs) - 1, source)))
        return dataclasses.replace(part, operand=ir.Step("minnum", (larger, part.operand)))

    lines.add(edits.in_formulas(call, replaced))


def _can_be_dropped(statement: ir.Statement, analysis: Analysis, writers: Writers) -> bool:
    """Whether the statement narrows a float32, and something computes with the result."""
    source, target = next(iter(_casts_in(statement)), (BOOL, BOOL))
    if source != F32 or not target.is_float or target.bits >= 32:
        return False
    if isinstance(statement, ir.Cast):
        users = (each for each in analysis.statements if not isinstance(each, ir.Store))
        return any(statement.result in each.uses() for each in users)
    assert isinstance(statement, ir.TileApply)
    readers = [reader for (reader, _), writer in writers.items() if writer is statement]
    return isinstance(statement.settings[-1], ir.Convert) and any(map(edits.is_map, readers))


class _Dropping:
    """A rewrite that keeps a float32 twin of each narrow value. A dropped cast leaves it unrounded."""

    def __init__(self, casts: Collection[ir.Statement], writers: Writers) -> None:
        self._casts = casts
        self._writers = writers
        self._types = {each.result.dtype for each in casts if isinstance(each, ir.Cast)}
        self._variables: dict[ir.Value, ir.Var] = {}
        self._tiles = edits.Twins()

    def __call__(self, statement: ir.Statement, lines: Lines) -> None:
        if edits.is_map(statement):
            self._add_map(statement, lines)
        elif not statement.bodies():
            self._add_scalar(statement, lines)

    def _wide(self, value: ir.Value, lines: Lines) -> ir.Value:
        return self._variables.get(value) or edits.cast(lines, value, F32)

    def _add_scalar(self, statement: ir.Statement, lines: Lines) -> None:
        twin: ir.Value | None = None
        if statement in self._casts and isinstance(statement, ir.Cast):
            twin = statement.value
            lines.add(statement)
        elif isinstance(statement, ir.Let | ir.Assign) and statement.result.dtype in self._types:
            twin = self._wide(statement.value, lines)
            lines.add(statement)
        elif isinstance(statement, ir.Cast) and statement.value in self._variables:
            if statement.result.dtype == F32:
                lines.add(ir.Let(statement.at, statement.result, self._variables[statement.value]))
            else:
                lines.add(dataclasses.replace(statement, value=self._variables[statement.value]))
        elif isinstance(statement, ir.Apply) and self._is_narrow_arithmetic(statement):
            wide = lines.apply(statement.op, *(self._wide(each, lines) for each in statement.inputs))
            lines.add(ir.Let(statement.at, statement.result, edits.cast(lines, wide, statement.result.dtype)))
        else:
            lines.add(statement)
        for variable in statement.results():
            if variable.dtype in self._types:
                twin = twin or edits.cast(lines, variable, F32)
                if variable in self._variables:
                    lines.add(ir.Assign(statement.at, self._variables[variable], twin))
                else:
                    self._variables[variable] = lines.copy(twin)

    def _is_narrow_arithmetic(self, statement: ir.Apply) -> bool:
        dtype = statement.result.dtype
        return dtype in self._types and all(each.dtype == dtype for each in statement.inputs)

    def _add_map(self, call: ir.TileApply, lines: Lines) -> None:
        is_dropped = call in self._casts
        numbers_of_unrounded = {
            number
            for number, operand in enumerate(call.inputs)
            if isinstance(operand, ir.Region) and self._writers.get((call, operand.view)) in self._casts
        }
        if numbers_of_unrounded:
            call = self._on_twins(call, numbers_of_unrounded)
        if is_dropped:
            last = call.settings[-1]
            unrounded = last.operand if isinstance(last, ir.Convert) else last
            lines.add(dataclasses.replace(call, outs=(self._tiles.of(call.out, F32),), settings=(unrounded,)))
        lines.add(call)

    def _on_twins(self, call: ir.TileApply, chosen: Collection[int]) -> ir.TileApply:
        """Return the map in float32, reading the twins of the chosen operands."""
        operands = [
            self._tiles.of(each, F32) if number in chosen and isinstance(each, ir.Region) else each
            for number, each in enumerate(call.inputs)
        ]
        call = dataclasses.replace(call, inputs=tuple(operands))

        def as_type(part: ir.Formula, dtype: DType) -> ir.Formula:
            return part if edits.formula_dtype(call, part) == dtype else edits.converted(part, dtype)

        def widened(part: ir.Formula) -> ir.Formula:
            if isinstance(part, ir.Convert) and edits.formula_dtype(call, part.operand) == part.dtype:
                return part.operand
            if isinstance(part, ir.Step) and F32 in (edits.formula_dtype(call, x) for x in part.inputs):
                return ir.Step(part.op, tuple(as_type(each, F32) for each in part.inputs))
            return part

        pairs = zip(edits.in_formulas(call, widened).settings, call.outs, strict=True)
        return dataclasses.replace(call, settings=tuple(as_type(part, out.view.dtype) for part, out in pairs))


def _sums(analysis: Analysis) -> list[ir.Statement]:
    """Return the float32 sums of tiles, and the additions onto a variable or a tile that a loop carries."""
    writers = last_writers(analysis)
    copied = {each.result: each.value for each in analysis.statements if isinstance(each, ir.Let)}
    makers = {each.result: each for each in analysis.statements if isinstance(each, ir.Apply)}

    def sources(value: ir.Value) -> list[ir.Value]:
        return [value, *sources(copied[value])] if value in copied else [value]

    found: list[ir.Statement] = []
    for each in analysis.statements:
        if isinstance(each, ir.Assign) and each.result.dtype == F32:
            maker = next((makers[x] for x in sources(each.value) if x in makers), None)
            if maker and maker.op in ("add", "fma") and any(each.result in sources(x) for x in maker.inputs):
                found.append(maker)
        elif is_tile_sum(each) and each.out.view.dtype == F32:
            found.append(each)
        elif edits.is_map(each) and each.op in ("add", "fma") and each.out.view.dtype == F32:
            own = [view for view in each.views_read() if view.allocation is each.out.view.allocation]
            if own and (each, own[0]) not in writers:
                found.append(each)
    return found


def _narrowings(sums: Sequence[ir.Statement], dtype: DType) -> Iterator[tuple[str, Rewrite]]:
    has_tile_sum = any(map(is_tile_sum, sums))
    in_turn = ", term by term" if has_tile_sum else ""
    if has_tile_sum:
        yield "", functools.partial(_add_narrowed, sums, dtype, dtype, edits.Twins())
    yield in_turn, functools.partial(_add_narrowed, sums, dtype, dtype, None)
    yield in_turn, functools.partial(_add_narrowed, sums, dtype, None, None)


def _add_narrowed(
    sums: Collection[ir.Statement],
    dtype: DType,
    terms_in: DType | None,
    twins: edits.Twins | None,
    statement: ir.Statement,
    lines: Lines,
) -> None:
    """With `twins`, a tile's sum keeps its order and runs on narrow tiles. Without, it adds term by term."""
    if statement not in sums:
        return
    if isinstance(statement, ir.Apply):
        operands = [edits.rounded(lines, each, terms_in) for each in statement.inputs]
        total = edits.rounded(lines, lines.apply(statement.op, *operands), dtype)
        lines.add(ir.Let(statement.at, statement.result, total))
    elif edits.is_map(statement):

        def rounded(part: ir.Formula, narrow: DType | None) -> ir.Formula:
            return edits.converted(edits.converted(part, narrow), F32) if narrow else part

        step = statement.settings[-1]
        added = ir.Step(step.op, tuple(rounded(each, terms_in) for each in step.inputs))
        lines.add(dataclasses.replace(statement, settings=(*statement.settings[:-1], rounded(added, dtype))))
    elif twins is None:
        edits.add_running_sum(statement, lines, dtype, terms_in)
    else:
        assert isinstance(statement, ir.TileApply)
        source, out = statement.inputs[0], statement.out
        assert isinstance(source, ir.Region)
        terms, totals = twins.of(source, dtype), twins.of(out, dtype)
        lines.add(
            ir.TileApply(statement.at, "cast", "map", (terms,), (source,), (edits.converted(0, dtype),))
        )
        lines.add(dataclasses.replace(statement, outs=(totals,), inputs=(terms,), scratch=()))
        lines.add(ir.TileApply(statement.at, "cast", "map", (out,), (totals,), (edits.converted(0, F32),)))
