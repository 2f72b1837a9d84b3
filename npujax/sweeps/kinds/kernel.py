"""The `Batcher` of a PyPTO Pro kernel.

A kernel is read for each shape. Its cases share compilations as its launches do, which
`runtime.kernels.templates` explains. A bucket says to which length each tensor is padded.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from npujax.diagnostics import Error
from npujax.golden.numbers import Array
from npujax.graph import dims
from npujax.graph.dims import Dim
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.resources import require_addressable
from npujax.runtime.kernels.call import require_to_fit
from npujax.runtime.kernels.function import KernelFunction
from npujax.runtime.kernels.sharing import Sharing, capacity_for
from npujax.sweeps.batcher import Batcher, Checked, Job, Sizes, kept_compilations
from npujax.sweeps.buckets import Bucket
from npujax.sweeps.edges import launch_edges
from npujax.sweeps.fingerprints import program_digest
from npujax.sweeps.space import Point, Space
from npujax.targets import CoreKind

if TYPE_CHECKING:
    from npujax.sweeps.batches import Batched, CaseOutcome

_SAMPLE_SIZES = (64, 1, 8, 256, 768, 4096)
_MOST_MEMBERS = 16
_MOST_PADDING = 2**27  # elements, over all cases of a bucket; moving them takes about as long as compiling


class KernelBatcher(Batcher):
    runnable: KernelFunction

    checks = "UB capacity, bounds, alignment, races, and agreement with the same kernel in float64"

    def __init__(self, function: KernelFunction) -> None:
        self.runnable = function
        sample = _sample_shapes(function)
        self.parameters = function.parameters(*sample)
        self.uses_cube = bool(sample) and CoreKind.CUBE in self.analysis(sample).module.cores
        self._batched = kept_compilations(self._compile)
        self._digest = functools.cache(self._digest_at)

    def patterns(self) -> list[Any]:
        """Return each parameter's pattern, guessing which dynamic axes are equal.

        A kernel does not say so. The guess is that axes are equal if they are equally far from the last axis,
        as in broadcasting. On the Cube the last two are equal as well, since only square matrices fit any
        product.
        """
        symbols: dict[int, Dim] = {}
        last = -2 if self.uses_cube else -1

        def symbol(place: int, name: str) -> Dim:
            return symbols.setdefault(min(place, last), dims.symbol(name))

        def pattern(shape: Sequence[int | str]) -> tuple[Dim, ...]:
            places = range(-len(shape), 0)
            return tuple(
                size if isinstance(size, int) else symbol(place, size)
                for place, size in zip(places, shape, strict=True)
            )

        return [None if each.shape is None else pattern(each.shape) for each in self.parameters]

    def elements(self, sizes: Sizes) -> int:
        return max((math.prod(shape) for shape in sizes if isinstance(shape, tuple)), default=1)

    def edges(self, space: Space) -> Iterator[tuple[str, Point]]:
        return launch_edges(space, self.analysis, self.runnable.options.blocks)

    def analysis(self, sizes: Sizes) -> Analysis:
        return self.runnable.describe(_shapes(sizes)).analysis

    def check(self, sizes: Sizes) -> Checked:
        for parameter, size in zip(self.parameters, sizes, strict=True):
            require_to_fit(parameter.name, size, parameter.dtype)
        analysis = self.analysis(sizes)
        require_addressable(analysis)
        parameters = self.runnable.parameters(*_shapes(sizes))
        names = [each.name for each in analysis.outputs]
        return Checked(parameters, names, (), self.runnable.findings(analysis))

    def require_valid_data(self, checked: Checked, sizes: Sizes) -> None:
        """Raise nothing: what a kernel needs of its data shows only when it runs."""

    def place(self, sizes: Sizes) -> Bucket:
        shapes = _shapes(sizes)
        capacities = self._capacities(shapes)
        if capacities is None:
            return Bucket.for_one(shapes, elements=self.elements(shapes))
        return Bucket((), capacities, only=None, elements=max(capacities), example=shapes)

    def _capacities(self, shapes: Sizes) -> tuple[int, ...] | None:
        """Return the padded length of each parameter, 0 for a fixed one; or None if no code can be shared."""
        capacities = []
        for declaration, shape in zip(self.runnable.variant.declarations, shapes, strict=True):
            capacity = capacity_for(math.prod(shape)) if declaration.is_resizable else 0
            if capacity is None:
                return None
            capacities.append(capacity)
        return tuple(capacities) if any(capacities) and self.runnable.options.order_seed is None else None

    def merged(self, counts: Mapping[Bucket, int]) -> dict[Bucket, Bucket]:
        """Move each padded bucket into a larger one, if its cases' padding costs less than a compilation."""
        merged: dict[Bucket, Bucket] = {}
        for bucket in sorted(counts, key=lambda each: -sum(each.padded)):
            if not bucket.padded:
                merged[bucket] = bucket.batched(min(counts[bucket], _MOST_MEMBERS))
                continue
            larger = (each for each in merged.values() if each.padded and self.widened(each, bucket) == each)
            least = min(larger, key=lambda each: sum(each.padded), default=bucket)
            merged[bucket] = least if counts[bucket] * sum(least.padded) <= _MOST_PADDING else bucket
        return merged

    def widened(self, bucket: Bucket, other: Bucket) -> Bucket:
        padded = tuple(map(max, bucket.padded, other.padded))
        return dataclasses.replace(bucket, padded=padded, elements=max(padded))

    def runnable_for(self, bucket: Bucket) -> KernelFunction:
        return dataclasses.replace(self.runnable, sharing=Sharing(bucket.padded) if bucket.padded else None)

    def run(self, bucket: Bucket, jobs: Sequence[Job]) -> list[CaseOutcome]:
        return self._run(self.runnable.options.mode, bucket, [job.arrays for job in jobs])

    def run_in_float64(self, bucket: Bucket, jobs: Sequence[Job]) -> list[CaseOutcome]:
        # The arrays keep their types, since an untyped pointer reads their bytes.
        return self._run("float64", bucket, [job.arrays for job in jobs])

    def _run(self, mode: str, bucket: Bucket, cases: Sequence[Sequence[Array]]) -> list[CaseOutcome]:
        from npujax.sweeps.batches import CaseOutcome, Member

        if bucket.members > 1:
            return list(self._batched(mode, bucket)([Member(arrays) for arrays in cases]))
        # An eager call compiles the exact path only if it needs it.
        function = self.runnable_for(bucket).with_options(mode=mode)
        outcomes = []
        for arrays in cases:
            outcome = function.run(*arrays)
            faults = outcome.faults.diagnostics if outcome.faults else []
            outcomes.append(
                CaseOutcome(tuple(map(np.asarray, outcome.results)), faults[0] if faults else None)
            )
        return outcomes

    def _compile(self, mode: str, bucket: Bucket) -> Batched:
        from npujax.ops.numerics import Numerics
        from npujax.sweeps.batches import Batched

        function = self.runnable.with_options(mode=mode)
        shapes = [shape if isinstance(shape, tuple) else () for shape in bucket.example]
        # The function chooses its own path, so one trace serves: float64 numerics have no fast path.
        numerics = Numerics(float64=True)
        return Batched(lambda _, arrays, extents: function.run(*arrays), numerics, shapes, bucket.members)

    def constants(self) -> Mapping[str, Any]:
        variant = self.runnable.variant
        return variant.constants | variant.launch_extents(self.runnable.options.blocks)

    def code(self) -> Sequence[Any]:
        return [self.runnable.variant.definition.source]

    def code_digest_at(self, sizes: Sizes) -> str:
        return self._digest(_shapes(sizes))

    def _digest_at(self, shapes: Sizes) -> str:
        try:
            return program_digest(self.analysis(shapes).module)
        except Error as refusal:
            return refusal.diagnostics[0].code


def _sample_shapes(function: KernelFunction) -> Sizes:
    """Return shapes that the kernel accepts, or none if it accepts none of a few.

    What a kernel does with its parameters shows only once it is specialised for some shapes.
    """
    declared = function.parameters()

    def sample(shape: Sequence[int | str] | None, size: int) -> Any:
        return 0 if shape is None else tuple(n if isinstance(n, int) else size for n in shape)

    for size in _SAMPLE_SIZES:
        shapes = tuple(sample(each.shape, size) for each in declared)
        with contextlib.suppress(Error):
            function.parameters(*shapes)
            return shapes
    return ()


def _shapes(sizes: Sizes) -> Sizes:
    """Return the sizes with a zero for each scalar, since no specialisation depends on its value."""
    return tuple(size if isinstance(size, tuple) else 0 for size in sizes)
