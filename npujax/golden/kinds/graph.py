"""The `Inspector` of a graph. What needs JAX is imported when it is first used."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npujax.diagnostics import Diagnostic, did_you_mean, error
from npujax.golden import graph_indices, graph_labels, graph_nodes, graph_tiles, numbers, traced
from npujax.golden.bounds.bound import Bound, spanning
from npujax.golden.case import Label, TileMap
from npujax.golden.explain.hypotheses import Hypothesis, Outputs
from npujax.golden.inputs import Recipe
from npujax.golden.inspector import Inspector, source_digest
from npujax.golden.numbers import Array
from npujax.graph.calls import inline_calls
from npujax.graph.ir import Value
from npujax.runtime.graphs.program import Program
from npujax.runtime.graphs.sized import SizedGraph
from npujax.runtime.runnable import results_of

if TYPE_CHECKING:
    from npujax.golden.explain.causes import Inquiry
    from npujax.runtime.graphs.probe import Probe


@dataclass(frozen=True, eq=False)
class GraphInspector(Inspector):
    runnable: Program

    def _sized(self) -> SizedGraph:
        return self.runnable.sized(self.arguments)

    def _probe(self) -> Probe:
        from npujax.runtime.graphs.probe import Probe

        return Probe(self.runnable, self.arguments)

    def special_recipes(self) -> dict[int, Recipe]:
        return graph_indices.index_recipes(self._sized())

    def identity(self) -> dict[str, Any]:
        module = self.runnable.module
        text = module.text or self.runnable.to_mlir()
        at = module.entry.at
        return {
            "kind": "graph",
            "name": self.runnable.name,
            "file": Path(at.file).name if at else None,
            "sha256": source_digest(text),
            "text": text,
            **traced.python_fields(module),
        }

    def findings(self) -> list[Diagnostic]:
        return self.runnable.findings(self._sized())

    def float64_results(self) -> list[Array]:
        options = dataclasses.replace(self.runnable.options, mode="float64", tile_sizes=None, contract=False)
        return results_of(Program(self.runnable.module, options), self.arguments)

    def tiles(self) -> Sequence[TileMap | None]:
        return graph_tiles.tile_maps(self._sized())

    def values(self, names: Sequence[str], results: Outputs) -> dict[str, Array]:
        graph = self.runnable.fused.graph
        known = {value.name.removeprefix("%"): value for value in graph_nodes.filled_values(graph)}
        if "all" in names and "all" not in known:
            wanted = list(known)
        else:
            wanted = [name.removeprefix("%") for name in names]
        for name in wanted:
            if name not in known:
                message = f"no output depends on a value %{name} in {self.runnable.options.mode} mode"
                hint = did_you_mean(name, known) or f"the values are {', '.join(list(known)[:40])}"
                raise error("usage", message, graph.at, help=hint)
        probe = self._probe()
        if any(numbers.differ(*pair).any() for pair in zip(probe.results(), results, strict=True)):
            raise error("unsupported", "this schedule has no intermediate values that can be shown", graph.at)
        return {name: probe.values[known[name]] for name in wanted}

    def labels(self) -> list[Label]:
        labels = graph_labels.labels(self.runnable.fused.graph)
        if self.runnable.options.mode != "compiled":
            return labels
        # The compiler takes some integer ops through floats; a standard still asks that they be exact.
        as_written, _ = inline_calls(self.runnable.module)
        return [
            dataclasses.replace(label, quantised=own.quantised, moved=own.moved)
            for label, own in zip(labels, graph_labels.labels(as_written), strict=True)
        ]

    def bounds(self) -> list[Bound] | None:
        own = self._bounds_of(self.runnable.fused.graph.results)
        if self.runnable.options.mode != "compiled" or own is None:
            return own
        # A device may follow the graph as written, or as the compiler rewrote it.
        as_written = GraphInspector(self.runnable.as_written(), self.arguments).bounds()
        return own if as_written is None else list(map(spanning, own, as_written))

    def value_bounds(self, names: Sequence[str]) -> dict[str, Bound]:
        known = {value.name.removeprefix("%"): value for value in self.runnable.fused.graph.values()}
        names = [name for name in names if name in known]
        bounds = self._bounds_of([known[name] for name in names])
        return dict(zip(names, bounds or (), strict=False))

    def _bounds_of(self, wanted: Sequence[Value]) -> list[Bound] | None:
        from npujax.golden.bounds.graphs import graph_bounds

        return graph_bounds(self._sized(), self.arguments, wanted)

    def trace_nonfinite(self, outputs: Mapping[int, Array]) -> list[str]:
        from npujax.golden.explain.nonfinite import in_graph

        probe = self._probe()
        return [in_graph(probe, number) for number in outputs]

    def summed_outputs(self) -> set[int]:
        from npujax.golden.explain.graph_faults import summed_outputs

        return summed_outputs(self.runnable.fused.graph)

    def hypotheses(
        self, base: Outputs, actuals: Outputs
    ) -> tuple[Iterator[Hypothesis], Iterator[Hypothesis]]:
        from npujax.golden.explain import graph_hypotheses, graph_magnifiers

        probe = self._probe()
        return graph_hypotheses.causes(probe, self.run), graph_magnifiers.magnifiers(probe)

    def search_excerpt(self, base: Outputs, inquiries: dict[int, Inquiry]) -> bool:
        from npujax.golden.explain.excerpt import excerpt_of

        excerpt = excerpt_of(self.runnable, self.arguments, base, inquiries)
        if excerpt:
            excerpt.search(inquiries)
        return excerpt is not None
