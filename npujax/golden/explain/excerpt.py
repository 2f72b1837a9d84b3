"""Searches for the causes of a large graph's differences on a few of its rows: an *excerpt*.

Each hypothesis is a run that keeps every value of the graph, which is slow and takes much memory. So the
hypotheses are first tried on some rows that differ. Only those that fit there are run on all the rows.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npujax.diagnostics import Error
from npujax.golden import numbers
from npujax.golden.explain import graph_hypotheses, graph_magnifiers, rows
from npujax.golden.explain.causes import Inquiry, run_causes, run_magnifiers
from npujax.golden.explain.hypotheses import Hypothesis, Outputs, Run
from npujax.golden.numbers import Array
from npujax.runtime.graphs.probe import Probe
from npujax.runtime.graphs.program import Program
from npujax.runtime.runnable import results_of

_ELEMENTS = 1 << 17  # an excerpt should hold about this many elements of the graph's largest value
_LEAST_ROWS = 16  # a faulty row sum gives only one wrong value in each row, so several rows are needed
_LEAST_SAVING = 4  # an excerpt pays only if the whole has this many times as many rows


@dataclass
class Excerpt:
    """Some rows of a graph's case, chosen along an axis whose rows do not affect each other."""

    program: Program  # the graph with fewer rows
    arrays: Sequence[Array]  # the whole arguments
    base: Outputs  # the whole results, with no cause applied
    argument_axes: Sequence[int | None]  # each argument's axis of rows; None if it stays whole
    result_axes: Sequence[int]  # each result's axis of rows
    chosen: Array  # the numbers of the rows

    def __post_init__(self) -> None:
        self.probe = Probe(self.program, self._arguments(self.chosen))
        self._variants: dict[tuple[Any, ...], Program] = {}

    @property
    def is_faithful(self) -> bool:
        """Whether the excerpt gives the same bits as its rows do in the whole. Its tiling may differ."""
        triples = zip(self.probe.results(), self.base, self.result_axes, strict=True)
        return not any(numbers.differ(own, x.take(self.chosen, axis)).any() for own, x, axis in triples)

    def search(self, inquiries: dict[int, Inquiry]) -> None:
        """Try every hypothesis on the chosen rows, and then those that fit them on all the rows."""
        parts = {number: self._part_of(number, inquiry) for number, inquiry in inquiries.items()}
        causes = run_causes(graph_hypotheses.causes(self.probe, self._rerun), parts)
        magnifiers = run_magnifiers(graph_magnifiers.magnifiers(self.probe), parts)
        for number, part in parts.items():
            inquiries[number].tried += part.tried
        run_causes(map(self._on_all_rows, causes), inquiries)
        run_magnifiers(map(self._on_all_rows, magnifiers), inquiries)

    def _arguments(self, chosen: Array) -> list[Array]:
        pairs = zip(self.arrays, self.argument_axes, strict=True)
        return [x if axis is None else x.take(chosen, axis) for x, axis in pairs]

    def _rerun(self, **options: Any) -> Outputs:
        key = tuple(options.items())
        if key not in self._variants:
            self._variants[key] = self.program.with_options(**options)
        return results_of(self._variants[key], self.probe.arguments)

    def _part_of(self, number: int, inquiry: Inquiry) -> Inquiry:
        """Return the inquiry about one output, cut down to the chosen rows."""

        def cut(x: Array) -> Array:
            whole = np.moveaxis(x.reshape(inquiry.actual.shape), self.result_axes[number], 0)
            return np.ascontiguousarray(np.moveaxis(whole[self.chosen], 0, self.result_axes[number]))

        left, wrong, blank = (cut(mask).reshape(-1) for mask in (inquiry.open, inquiry.wrong, inquiry.blank))
        return Inquiry(
            cut(inquiry.actual), cut(inquiry.base), left, wrong, blank, inquiry.only_wrong, inquiry.is_bounded
        )

    def _on_all_rows(self, hypothesis: Hypothesis) -> Hypothesis:
        runs = [functools.partial(self._whole, run) for run in hypothesis.runs]
        return dataclasses.replace(hypothesis, runs=runs)

    def _whole(self, run: Run) -> Outputs:
        """Return the whole outputs of a run, made from one chunk of rows after another."""
        results = [np.empty_like(x) for x in self.base]
        total = self.base[0].shape[self.result_axes[0]]
        size = len(self.chosen)
        for start in range(0, total, size):
            start = min(start, total - size)  # the last chunk overlaps, so that all have one shape
            self.probe.load(self._arguments(np.arange(start, start + size)))
            for whole, part, axis in zip(results, run(), self.result_axes, strict=True):
                np.moveaxis(whole, axis, 0)[start : start + size] = np.moveaxis(part, axis, 0)
        return results


def excerpt_of(
    program: Program, arrays: Sequence[Array], base: Outputs, inquiries: Mapping[int, Inquiry]
) -> Excerpt | None:
    """Return an excerpt of the graph, or None if it is small or has no axis along which it can be cut."""
    module = program.module
    sized = program.sized(arrays)
    largest = max(math.prod(sized.shape(value)) for value in sized.fused.graph.values())
    graph = module.entry
    results = [(value.type.dtype.numpy, sized.shape(value)) for value in sized.fused.graph.results]
    if largest < _LEAST_SAVING * _ELEMENTS or results != [(x.dtype, x.shape) for x in base]:
        return None
    shapes = dict(zip((*graph.args, *graph.results), map(np.shape, (*arrays, *base)), strict=True))
    first = graph.results[0]
    longest_first = sorted(rows.row_axes(graph, shapes), key=lambda axes: -shapes[first][axes[first]])
    for axes in longest_first:
        result_axes = [axes[value] for value in graph.results]
        total = base[0].shape[result_axes[0]]
        count = max(_ELEMENTS * total // largest, _LEAST_ROWS)
        if count * _LEAST_SAVING > total:
            return None
        shorter = rows.with_rows(graph, axes, count)
        functions = {**module.functions, graph.name: shorter}
        cut = dataclasses.replace(module, entry=shorter, functions=functions, origin=None, text=None)
        chosen = _telling_rows(inquiries, result_axes, total, count)
        try:
            small = Program(cut, program.options)
            excerpt = Excerpt(small, arrays, base, [axes.get(x) for x in graph.args], result_axes, chosen)
            if excerpt.is_faithful:
                return excerpt
        except Error:  # such as where a scalar argument gives the number of rows
            continue
    return None


def _telling_rows(inquiries: Mapping[int, Inquiry], axes: Sequence[int], total: int, count: int) -> Array:
    """Return `count` rows: first those with unexplained wrong elements, then those with any difference."""
    rank = np.zeros(total, int)
    for number, inquiry in inquiries.items():
        shape = inquiry.actual.shape
        others = tuple(axis for axis in range(len(shape)) if axis != axes[number])
        rank += inquiry.open.reshape(shape).any(others)
        rank += 2 * len(inquiries) * (inquiry.open & inquiry.wrong).reshape(shape).any(others)
    # Ties are broken at random, since a fixed stride could hit the same row of every tile.
    shuffled = np.random.default_rng(0).permutation(total)
    return np.sort(shuffled[np.argsort(-rank[shuffled], kind="stable")[:count]])
