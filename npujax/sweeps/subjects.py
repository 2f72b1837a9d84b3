"""What a sweep asks of a graph or a PyPTO kernel: one way to place, check and run either."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from npujax.diagnostics import Diagnostic, Error, error
from npujax.golden.bounds.bound import Bound, Ends, spanning
from npujax.golden.numbers import Array, dtype_of, wide
from npujax.golden.subject import subject_of as golden_subject
from npujax.graph import dims
from npujax.graph.bodies import nodes_within
from npujax.kernel.analysis.resources import require_addressable
from npujax.ops.chip import chip_of
from npujax.ops.dtypes import DType
from npujax.runtime.graphs.buckets import Bucket, Buckets, tolerates_padding
from npujax.runtime.graphs.program import Program, Signature
from npujax.runtime.graphs.sized import SizedGraph
from npujax.runtime.kernels.function import KernelFunction
from npujax.runtime.parameters import Parameter

if TYPE_CHECKING:
    from npujax.sweeps.batches import Batched, Ran

Sizes = tuple[Any, ...]  # for each parameter a shape, a scalar's value, or None for one that is drawn

_COMPILATIONS_KEPT = 24
_ON_INTERVALS = ("bounds", "samples")  # kinds of run
_TRIAL_SIZES = (64, 1, 8, 256, 768, 4096)


@dataclass(frozen=True)
class Checked:
    """A case at its sizes, before it runs."""

    parameters: Sequence[Parameter]
    outputs: Sequence[str]
    keys: tuple[int, ...]
    findings: Sequence[Diagnostic]
    plan: SizedGraph | None = None


Job = tuple[Checked, Sequence[Array]]


class GraphSubject:
    def __init__(self, program: Program) -> None:
        self.program, self.buckets = program, Buckets(program)
        self.parameters = program._parameters()
        self.golden = golden_subject(self.program)
        self._batched = _kept(self._compile)

    def warnings(self) -> list[Diagnostic]:
        """Those that hold at every size."""
        return [found for found in self.program._of_any_size if found.severity == "warning"]

    def _signature(self, sizes: Sizes) -> Signature:
        pairs = zip(self.parameters, sizes, strict=True)
        return tuple(
            size if each.shape is not None else int(size) if each.size else None for each, size in pairs
        )

    def place(self, sizes: Sizes) -> Bucket:
        return self.buckets.tightest(self._signature(sizes))

    def merged(self, counts: Mapping[Bucket, int]) -> dict[Bucket, Bucket]:
        return self.buckets.merged(counts)

    def widened(self, bucket: Bucket, other: Bucket) -> Bucket:
        return self.buckets.widened(bucket, other)

    def plan(self, sizes: Sizes) -> SizedGraph:
        return self.buckets.plan(self._signature(sizes))

    def check(self, sizes: Sizes) -> Checked:
        plan = self.plan(sizes)
        keys = tuple(kernel.tiling.key for kernel in plan.scheduled.values())
        names = [value.name.removeprefix("%") for value in self.program._module.entry.results]
        return Checked(self.parameters, names, keys, plan.faults, plan)

    def output_types(self, sizes: Sizes) -> list[tuple[tuple[int, ...], DType]]:
        plan = self.plan(sizes)
        return [(plan.shape(value), value.type.dtype) for value in plan.fused.graph.results]

    def watched(self, job: Job) -> Sequence[Diagnostic]:
        """What only a run under the checker shows. A graph has no threads that could race."""
        return ()

    def run(self, bucket: Bucket, jobs: Sequence[Job]) -> list[Ran]:
        return self._run("scheduled", bucket, jobs)

    def float64(self, bucket: Bucket, jobs: Sequence[Job]) -> list[Ran]:
        """The graph as written, on whole tensors: it shares no schedule with what it judges."""
        return self._as_written._run_whole("whole", bucket, jobs)

    def bounds(self, bucket: Bucket, job: Job) -> Sequence[Bound] | None:
        """As the golden's, but the cases of one bucket share a compilation."""
        own = self._own_bounds(bucket, job)
        if self._as_written is self or own is None:
            return own
        written = self._as_written._own_bounds(bucket, job)
        return own if written is None else list(map(spanning, own, written))

    def _own_bounds(self, bucket: Bucket, job: Job) -> list[Bound] | None:
        from npujax.golden.bounds.graphs import are_quantised
        from npujax.golden.bounds.runs import bounds_of

        graph = self.program._planner.graph
        count = len(graph.results)

        def run(number: int, is_sample: bool) -> Ends:
            kind = "samples" if is_sample else "bounds"
            (ran,) = self._run_whole(kind, dataclasses.replace(bucket, members=1), [job], number)
            return Ends(ran.results[:count], ran.results[count:-2], *ran.results[-2:])

        return bounds_of(run, job[1], lambda: are_quantised(graph, graph.results))

    @cached_property
    def _as_written(self) -> GraphSubject:
        if self.program._options.mode != "compiled":
            return self
        return GraphSubject(self.program._as_written())

    @cached_property
    def _whole_can_pad(self) -> bool:
        planner = self.program._planner
        return tolerates_padding(planner.graph, planner.shapes, set(planner.graph.nodes))

    def _run_whole(self, kind: str, bucket: Bucket, jobs: Sequence[Job], choice: int = 0) -> list[Ran]:
        """`bucket` and the jobs' plans may be those of the compiled graph, which has the same arguments."""
        theirs = jobs[0][0].plan
        are_alike = theirs is not None and set(theirs.sizes or ()) == set(self.buckets.symbols)
        plans = [
            checked.plan
            if checked.plan and checked.plan.fused is self.program._planner
            else self.plan(_sizes_of(self.parameters, arrays))
            for checked, arrays in jobs
        ]
        jobs = [
            (dataclasses.replace(job[0], plan=plan), job[1]) for job, plan in zip(jobs, plans, strict=True)
        ]
        if not bucket.rooms:
            return self._run(kind, dataclasses.replace(bucket, keys=()), jobs, choice)
        if self._whole_can_pad and are_alike:
            rooms = bucket.rooms[: len(self.buckets.symbols)]
            return self._run(kind, dataclasses.replace(bucket, keys=(), rooms=rooms), jobs, choice)
        signatures = (self._signature(_sizes_of(self.parameters, arrays)) for _, arrays in jobs)
        alone = (Bucket((), (), signature, example=signature) for signature in signatures)
        return [self._run(kind, own, [job], choice)[0] for own, job in zip(alone, jobs, strict=True)]

    def _run(self, kind: str, bucket: Bucket, jobs: Sequence[Job], choice: int = 0) -> list[Ran]:
        """For a run on intervals, `choice` is its number."""
        from npujax.sweeps.batches import Member

        members, results = [], self.program._planner.graph.results
        for checked, arrays in jobs:
            plan = checked.plan
            assert plan is not None
            sizes = plan.sizes or {}
            numbers = (
                self.buckets.numbers(plan) if kind == "scheduled" else map(sizes.get, self.buckets.symbols)
            )
            shapes, is_empty = list(map(plan.shape, results)), self.buckets.has_nothing(sizes)
            extents: list[Any] = list(numbers)[: len(bucket.rooms)]
            if kind in _ON_INTERVALS:
                members.append(Member(arrays, [*extents, choice], [*shapes, *shapes, (), ()], is_empty))
            else:
                members.append(Member(arrays, extents, shapes, is_empty))
        return list(self._batched(kind, bucket)(members))

    def _compile(self, kind: str, bucket: Bucket) -> Batched:
        from npujax.golden.bounds.graphs import graph_ends
        from npujax.lowering.frame import Frame, Sites
        from npujax.lowering.program import Lowered
        from npujax.ops.faults import Outcome
        from npujax.ops.intervals.choices import Choice
        from npujax.ops.numerics import Numerics
        from npujax.sweeps.batches import Batched

        planner = self.program._planner
        graph, shapes, options = planner.graph, planner.shapes, planner.options
        rooms = self.buckets.sizes(bucket.rooms) or self.buckets.plan(bucket.example).sizes or {}
        padded = [tuple(dims.evaluate(size, rooms) for size in shapes.shape(arg)) for arg in graph.args]
        chip = chip_of(options.chip, options)
        if kind == "scheduled":
            numerics = Numerics(float64=options.mode == "float64", chip=chip)
            return Batched(functools.partial(self.buckets.run, bucket), numerics, padded, bucket.members)
        sites = Sites(tuple(nodes_within(graph)))

        def on_whole_tensors(numerics: Numerics, arrays: Sequence[Any], numbers: Sequence[Any]) -> Outcome:
            true = self.buckets.sizes(numbers) or rooms
            lowered = Lowered(graph, shapes, graph.nodes, rooms, options, sites)
            return Outcome(lowered(numerics, arrays, {None: true}).results, None)

        def on_intervals(numerics: Numerics, arrays: Sequence[Any], numbers: Sequence[Any]) -> Outcome:
            *extents, choice = numbers
            numerics = Numerics.on_intervals(chip, Choice(choice, is_sample=kind == "samples"))
            frame = Frame(numerics, shapes, rooms, self.buckets.sizes(extents) or rooms, sites)
            ends = graph_ends(frame, graph, arrays)
            return Outcome((*ends.lows, *ends.highs, ends.runs_needed, ends.selects), None)

        computation = on_intervals if kind in _ON_INTERVALS else on_whole_tensors
        return Batched(computation, Numerics(float64=True), padded, bucket.members)


class KernelSubject:
    """A kernel is specialised for its shapes, so only cases of one shape share a compilation."""

    def __init__(self, function: KernelFunction) -> None:
        self.program = function
        self.parameters = function._parameters()
        # How a tensor is used shows only once the kernel is specialised, so try some sizes.
        for size in _TRIAL_SIZES:
            shapes = tuple(
                each.shape and tuple(n if isinstance(n, int) else size for n in each.shape)
                for each in self.parameters
            )
            with contextlib.suppress(Error):
                self.parameters = function._parameters(*self._shapes(shapes))
                break
        self.golden = golden_subject(self.program)
        self._batched = _kept(self._compile)

    def warnings(self) -> list[Diagnostic]:
        return []

    def _shapes(self, sizes: Sizes) -> tuple[Any, ...]:
        return tuple(size if isinstance(size, tuple) else 0 for size in sizes)

    def place(self, sizes: Sizes) -> Bucket:
        shapes = self._shapes(sizes)
        elements = max((math.prod(shape) for shape in shapes if isinstance(shape, tuple)), default=1)
        return Bucket((), (), shapes, 1, elements, shapes)

    def merged(self, counts: Mapping[Bucket, int]) -> dict[Bucket, Bucket]:
        return {bucket: bucket.batched(min(count, 16)) for bucket, count in counts.items()}

    def widened(self, bucket: Bucket, other: Bucket) -> Bucket:
        return bucket

    def facts(self, sizes: Sizes) -> Any:
        return self.program.describe(self._shapes(sizes)).analysis

    def check(self, sizes: Sizes) -> Checked:
        facts = self.facts(sizes)
        require_addressable(facts)
        parameters = self.program._parameters(*self._shapes(sizes))
        return Checked(parameters, [each.name for each in facts.outputs], (), self.program.findings(facts))

    def output_types(self, sizes: Sizes) -> list[tuple[tuple[int, ...], DType]]:
        types = {each.name: (size, each.dtype) for each, size in zip(self.parameters, sizes, strict=True)}
        return [types[each.name] for each in self.facts(sizes).outputs]

    def watched(self, job: Job) -> Sequence[Diagnostic]:
        return [found for found in self.golden.findings(job[1]) if found not in job[0].findings]

    def run(self, bucket: Bucket, jobs: Sequence[Job]) -> list[Ran]:
        return self._run(self.program.options.mode, bucket, [arrays for _, arrays in jobs])

    def float64(self, bucket: Bucket, jobs: Sequence[Job]) -> list[Ran]:
        return self._run("float64", bucket, [_widened(arrays) for _, arrays in jobs])

    def bounds(self, bucket: Bucket, job: Job) -> Sequence[Bound] | None:
        return self.golden.bounds(job[1])

    def _run(self, mode: str, bucket: Bucket, cases: Sequence[Sequence[Array]]) -> list[Ran]:
        from npujax.sweeps.batches import Member, Ran

        if bucket.members == 1:  # an eager call compiles the careful path only if it needs it
            function = self.program.with_options(mode=mode)
            outcomes = (function._run(function.bind(arrays, {})) for arrays in cases)
            return [
                Ran(tuple(map(np.asarray, results.values())), next(iter(faults.diagnostics), None))
                for results, faults in outcomes
            ]
        return list(self._batched(mode, bucket)([Member(arrays) for arrays in cases]))

    def _compile(self, mode: str, bucket: Bucket) -> Batched:
        from npujax.ops.faults import Outcome
        from npujax.ops.numerics import Numerics
        from npujax.sweeps.batches import Batched

        function = self.program.with_options(mode=mode)

        def computation(numerics: Numerics, arrays: Sequence[Any], numbers: Sequence[Any]) -> Outcome:
            results, faults = function._run(function.bind(arrays, {}))
            return Outcome(tuple(results.values()), faults)

        shapes = [shape if isinstance(shape, tuple) else () for shape in bucket.example]
        # The kernel's function chooses its own path, so one trace serves.
        return Batched(computation, Numerics(float64=True), shapes, bucket.members)


Subject = GraphSubject | KernelSubject


def subject_of(program: Any, options: Mapping[str, Any]) -> Subject:
    chosen = golden_subject(program, **options).program
    return GraphSubject(chosen) if isinstance(chosen, Program) else KernelSubject(chosen)


def _kept(make: Callable[[str, Bucket], Batched]) -> Callable[[str, Bucket], Batched]:
    """Threads that ask for one bucket together get one compilation."""
    lock, cached = threading.Lock(), functools.lru_cache(_COMPILATIONS_KEPT)(make)

    def get(kind: str, bucket: Bucket) -> Batched:
        with lock:
            return cached(kind, bucket)

    return get


def _sizes_of(parameters: Sequence[Parameter], arrays: Sequence[Array]) -> Sizes:
    return tuple(x if each.shape is None else x.shape for each, x in zip(parameters, arrays, strict=True))


def _widened(arrays: Sequence[Array]) -> list[Array]:
    return [wide(x) if dtype_of(x).is_float else x for x in arrays]


def refusal_of(problem: Exception) -> list[Diagnostic]:
    return problem.diagnostics if isinstance(problem, Error) else error("internal", repr(problem)).diagnostics
