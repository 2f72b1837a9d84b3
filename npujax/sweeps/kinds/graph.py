"""The `Batcher` of a graph. Its cases are padded, so that one compilation serves many shapes."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import sympy

from npujax.diagnostics import Diagnostic, error
from npujax.golden.bounds.bound import Bound, Ends, spanning
from npujax.golden.graph_indices import indexes_an_empty_axis
from npujax.golden.numbers import Array
from npujax.graph import dims
from npujax.graph.bodies import nodes_within
from npujax.graph.dims import Dim
from npujax.graph.ir import Value
from npujax.ops.chip import chip_of
from npujax.runtime.graphs.program import Program
from npujax.runtime.graphs.signature import Signature
from npujax.runtime.graphs.sized import SizedGraph
from npujax.sweeps.batcher import Batcher, Checked, FindBounds, Job, Sizes, kept_compilations
from npujax.sweeps.buckets import Bucket
from npujax.sweeps.edges import tiling_edges
from npujax.sweeps.fingerprints import digest
from npujax.sweeps.kinds.padding import Padding, tolerates_padding
from npujax.sweeps.space import Point, Space

if TYPE_CHECKING:
    from npujax.sweeps.batches import Batched, CaseOutcome


class _Form(enum.Enum):
    """How a graph is run."""

    SCHEDULED = enum.auto()  # tiled, as on the device; every other form runs on whole tensors
    FLOAT64 = enum.auto()
    INTERVALS = enum.auto()  # in interval arithmetic, which gives the rounding bounds
    SAMPLES = enum.auto()  # on intervals, with one rounding chosen for each op


_SizedCase = tuple[SizedGraph, Sequence[Array]]


class GraphBatcher(Batcher):
    runnable: Program

    checks = "the tiling fits UB, no op faults, and the tiled result agrees with the same graph in float64"
    allows_empty_tensors = True
    declares_sizes = True
    judges_with_labels = False

    def __init__(self, program: Program) -> None:
        self.runnable = program
        self.parameters = program.parameters()
        self._fused = program.fused
        self._padding = Padding(program)
        self.can_pad = self._padding.is_possible
        self._batched = kept_compilations(self._compile)

    def patterns(self) -> list[Any]:
        shapes = self._fused.shapes

        def pattern(arg: Value) -> Any:
            if arg.type.is_tensor:
                return tuple(map(self._resolved, shapes.shape(arg)))
            return self._resolved(shapes.size_arguments[arg]) if arg in shapes.size_arguments else None

        return [pattern(arg) for arg in self._fused.graph.args]

    def _resolved(self, size: Dim, seen: frozenset[Dim] = frozenset()) -> Dim:
        """Return a size in terms of the symbols that nothing else determines."""
        same = size if isinstance(size, int) else self._fused.shapes.canonical(size)
        if isinstance(same, int) or same.is_Symbol:
            return same
        seen |= {size}
        if same.free_symbols & seen or not same.free_symbols <= set(self._padding.symbols):
            return size
        parts = {name: sympy.S(self._resolved(name, seen)) for name in same.free_symbols}
        return dims.plain(same.xreplace(parts))

    def _signature(self, sizes: Sizes) -> Signature:
        signature = []
        for each, size in zip(self.parameters, sizes, strict=True):
            if each.shape is not None:
                signature.append(size)
            else:
                signature.append(int(size) if each.size else None)
        return tuple(signature)

    def _signature_of(self, arrays: Sequence[Array]) -> Signature:
        pairs = zip(self.parameters, arrays, strict=True)
        return self._signature(tuple(x if each.shape is None else x.shape for each, x in pairs))

    def _sized(self, sizes: Sizes) -> SizedGraph:
        return self.runnable.at(self._signature(sizes))

    def elements(self, sizes: Sizes) -> int:
        return self._padding.elements(self._sized(sizes).sizes or {})

    def edges(self, space: Space) -> Iterator[tuple[str, Point]]:
        return tiling_edges(space, self._sized, has_several_kernels=len(self._fused.kernels) > 1)

    def check(self, sizes: Sizes) -> Checked:
        sized = self._sized(sizes)
        names = [value.name.removeprefix("%") for value in self.runnable.module.entry.results]
        return Checked(self.parameters, names, sized.tiling_keys, sized.faults, sized)

    def require_valid_data(self, checked: Checked, sizes: Sizes) -> None:
        if indexes_an_empty_axis(checked.prepared):
            raise error("shape", "no index is valid for an empty axis")

    def warnings(self) -> list[Diagnostic]:
        return [found for found in self.runnable.findings_at_any_size if found.severity == "warning"]

    def place(self, sizes: Sizes) -> Bucket:
        return self._padding.tightest(self._signature(sizes))

    def merged(self, counts: Mapping[Bucket, int]) -> dict[Bucket, Bucket]:
        return self._padding.merged(counts)

    def widened(self, bucket: Bucket, other: Bucket) -> Bucket:
        return self._padding.widened(bucket, other)

    def run_findings(self, bucket: Bucket, job: Job) -> Sequence[Diagnostic]:
        return ()  # a graph has no threads that could race

    def run(self, bucket: Bucket, jobs: Sequence[Job]) -> list[CaseOutcome]:
        return self._run(_Form.SCHEDULED, bucket, [(job.checked.prepared, job.arrays) for job in jobs])

    def run_in_float64(self, bucket: Bucket, jobs: Sequence[Job]) -> list[CaseOutcome]:
        """Run the graph as written, on whole tensors, so that it shares no schedule with what it judges."""
        return self._as_written._run_whole(_Form.FLOAT64, bucket, jobs)

    def bounds(self, bucket: Bucket, job: Job, of_golden: FindBounds) -> Sequence[Bound] | None:
        """Compute each output's rounding bound, in a compilation that the cases of one bucket share.

        In compiled mode, the bound spans both the rewritten graph and the graph as written.
        """
        own = self._own_bounds(bucket, job)
        if self._as_written is self or own is None:
            return own
        as_written = self._as_written._own_bounds(bucket, job)
        return own if as_written is None else list(map(spanning, own, as_written))

    def code(self) -> Sequence[Any]:
        program = self.runnable
        return [digest(program.to_mlir(), program.module.text), program.options.scheduler]

    def _own_bounds(self, bucket: Bucket, job: Job) -> list[Bound] | None:
        from npujax.golden.bounds.graphs import are_quantised
        from npujax.golden.bounds.runs import bounds_of

        graph = self._fused.graph
        count = len(graph.results)

        def run(number: int, is_sample: bool) -> Ends:
            form = _Form.SAMPLES if is_sample else _Form.INTERVALS
            (outcome,) = self._run_whole(form, dataclasses.replace(bucket, members=1), [job], number)
            *ends, runs_needed, selects = outcome.results
            return Ends(ends[:count], ends[count:], runs_needed, selects)

        return bounds_of(run, job.arrays, lambda: are_quantised(graph, graph.results))

    @cached_property
    def _as_written(self) -> GraphBatcher:
        """The batcher of the graph without the compiler's rewrites, which only compiled mode applies."""
        if self.runnable.options.mode != "compiled":
            return self
        return GraphBatcher(self.runnable.as_written())

    @cached_property
    def _can_pad_whole(self) -> bool:
        graph = self._fused.graph
        return tolerates_padding(graph, self._fused.shapes, set(graph.nodes))

    def _run_whole(
        self, form: _Form, bucket: Bucket, jobs: Sequence[Job], choice: int = 0
    ) -> list[CaseOutcome]:
        """Run on whole tensors, without a schedule, and share a padded compilation where that is possible.

        The bucket and the jobs may come from the batcher of the rewritten graph, whose size symbols can
        differ.
        """
        cases = []
        for job in jobs:
            sized = job.checked.prepared
            if sized.fused is not self._fused:
                sized = self.runnable.at(self._signature_of(job.arrays))
            cases.append((sized, job.arrays))
        if not bucket.padded:
            return self._run(form, dataclasses.replace(bucket, keys=()), cases, choice)
        symbols = self._padding.symbols
        if self._can_pad_whole and set(jobs[0].checked.prepared.sizes) == set(symbols):
            shared = dataclasses.replace(bucket, keys=(), padded=bucket.padded[: len(symbols)])
            return self._run(form, shared, cases, choice)
        outcomes = []
        for sized, arrays in cases:
            outcomes += self._run(form, Bucket.for_one(self._signature_of(arrays)), [(sized, arrays)], choice)
        return outcomes

    def _run(
        self, form: _Form, bucket: Bucket, cases: Sequence[_SizedCase], choice: int = 0
    ) -> list[CaseOutcome]:
        """Run a batch. A bound may take several runs on intervals, and `choice` says which this is."""
        from npujax.sweeps.batches import Member

        members = []
        for sized, arrays in cases:
            sizes = sized.sizes or {}
            if form is _Form.SCHEDULED:
                extents = self._padding.extents(sized)
            else:
                extents = [sizes[symbol] for symbol in self._padding.symbols]
            extents = extents[: len(bucket.padded)]
            shapes = [sized.shape(value) for value in self._fused.graph.results]
            if form in (_Form.INTERVALS, _Form.SAMPLES):
                extents = [*extents, choice]
                shapes = [*shapes, *shapes, (), ()]  # the fields of `Ends`
            members.append(Member(arrays, extents, shapes, self._padding.has_empty_tensor(sizes)))
        return list(self._batched(form, bucket)(members))

    def _compile(self, form: _Form, bucket: Bucket) -> Batched:
        from npujax.golden.bounds.graphs import graph_ends
        from npujax.lowering.frame import Frame, Sites
        from npujax.lowering.program import Lowered
        from npujax.ops.evaluate import Evaluator
        from npujax.ops.faults import Outcome
        from npujax.ops.intervals.choices import Choice
        from npujax.ops.numerics import Numerics
        from npujax.sweeps.batches import Batched

        graph = self._fused.graph
        shapes = self._fused.shapes
        options = self._fused.options
        padded = self._padding.sizes(bucket.padded) or self.runnable.at(bucket.example).sizes or {}
        argument_shapes = [
            tuple(dims.evaluate(size, padded) for size in shapes.shape(arg)) for arg in graph.args
        ]
        chip = chip_of(options.chip, options)
        if form is _Form.SCHEDULED:
            numerics = Numerics(float64=options.mode == "float64", chip=chip)
            scheduled = functools.partial(self._padding.run, bucket)
            return Batched(scheduled, numerics, argument_shapes, bucket.members)
        sites = Sites(tuple(nodes_within(graph)))

        def on_whole_tensors(numerics: Numerics, arrays: Sequence[Any], extents: Sequence[Any]) -> Outcome:
            true_sizes = self._padding.sizes(extents) or padded
            lowered = Lowered(graph, shapes, graph.nodes, padded, options, sites)
            return Outcome(lowered(numerics, arrays, {None: true_sizes}).results, None)

        def on_intervals(numerics: Numerics, arrays: Sequence[Any], numbers: Sequence[Any]) -> Outcome:
            *extents, choice = numbers
            numerics = Numerics.on_intervals(chip, Choice(choice, is_sample=form is _Form.SAMPLES))
            true_sizes = self._padding.sizes(extents) or padded
            frame = Frame(Evaluator(numerics), shapes, padded, true_sizes, sites)
            ends = graph_ends(frame, graph, arrays)
            return Outcome((*ends.lows, *ends.highs, ends.runs_needed, ends.selects), None)

        computation = on_whole_tensors if form is _Form.FLOAT64 else on_intervals
        return Batched(computation, Numerics(float64=True), argument_shapes, bucket.members)
