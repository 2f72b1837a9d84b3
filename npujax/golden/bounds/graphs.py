"""Runs a graph on intervals. It runs whole, as written, since any tiling is legal."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from npujax.golden.bounds.bound import Bound, Ends
from npujax.golden.bounds.dot_products import dot_product, narrow_product_in
from npujax.golden.bounds.ends import ends_of
from npujax.golden.bounds.implied_casts import implied_casts
from npujax.golden.bounds.pieces import WHOLE, Pieces, pieces_of
from npujax.golden.bounds.runs import bounds_of
from npujax.golden.graph_labels import labels
from npujax.golden.numbers import Array
from npujax.graph.bodies import nodes_within
from npujax.graph.ir import Graph, Node, Value
from npujax.lowering import whole
from npujax.lowering.frame import Frame, Sites
from npujax.ops.chip import chip_of
from npujax.ops.intervals.choices import Choice
from npujax.ops.intervals.values import Interval, maybe_rounded
from npujax.ops.numerics import Numerics
from npujax.runtime.graphs.sized import SizedGraph


def graph_ends(frame: Frame, graph: Graph, arrays: Sequence[jax.Array]) -> Ends:
    """Trace one run. The frame's numerics are on the INTERVAL path."""
    numerics = frame.numerics
    held = {arg: numerics.encode(x, arg.type.dtype) for arg, x in zip(graph.args, arrays, strict=True)}
    implied = implied_casts(graph)
    for node in graph.nodes:
        if node in implied:
            dtype = node.result.type.dtype
            rounded = maybe_rounded(Interval.of(held[node.inputs[0]]), dtype)
            held[node.result] = numerics.decisions.after_rounding(rounded, dtype).held
        elif product := narrow_product_in(graph, node):
            add_up = functools.partial(_with_terms, frame, node, held[node.outs[0]])
            held[node.result] = dot_product(numerics, node, product, held, add_up)
        else:
            results = whole.run_node(frame, node, [held[value] for value in node.operands])
            held.update(zip(node.results, results, strict=True))
    dtypes = [value.type.dtype for value in graph.results]
    return ends_of([held[value] for value in graph.results], dtypes, numerics.decisions)


def _with_terms(frame: Frame, reduce: Node, init: jax.Array, terms: jax.Array) -> jax.Array:
    return whole.run_node(frame, reduce, [terms, init])[0]


def graph_bounds(plan: SizedGraph, arrays: Sequence[Array], wanted: Sequence[Value]) -> list[Bound] | None:
    """Return a bound for each of the wanted values."""
    graph = plan.fused.graph
    pieces, compiled = _compiled(plan, tuple(wanted))

    def run(number: int, is_sample: bool) -> Ends:
        lows = [np.empty(plan.shape(value), value.type.dtype.numpy) for value in wanted]
        highs = list(map(np.empty_like, lows))
        for start in pieces.starts():
            parts = [x[pieces.window(arg, x.shape, start)] for arg, x in zip(graph.args, arrays, strict=True)]
            with jax.enable_x64(True), jax.core.eval_context():
                ends = compiled(np.int32(number), is_sample, parts)
            for value, end, part in zip([*wanted] * 2, lows + highs, [*ends.lows, *ends.highs], strict=True):
                end[pieces.window(value, end.shape, start)] = np.asarray(part)
        return ends._replace(lows=lows, highs=highs)

    return bounds_of(run, arrays, lambda: are_quantised(graph, wanted))


@dataclasses.dataclass
class _PieceFrame(Frame):
    pieces: Pieces = WHOLE

    def shape(self, value: Value) -> tuple[int, ...]:
        return self.pieces.shape(value, super().shape(value))


@functools.lru_cache(maxsize=32)
def _compiled(plan: SizedGraph, wanted: tuple[Value, ...]) -> tuple[Pieces, Callable[..., Ends]]:
    planner, sizes = plan.fused, plan.sizes or {}
    graph = _needed_for(planner.graph, wanted)
    pieces = pieces_of(graph, wanted, plan.shape)
    graph = graph.replace(nodes=tuple(pieces.node(node, plan.shape) for node in graph.nodes))
    sites = Sites(tuple(nodes_within(graph)))

    @functools.partial(jax.jit, static_argnums=1)
    def compiled(number: jax.Array, is_sample: bool, arrays: Sequence[jax.Array]) -> Ends:
        numerics = Numerics.on_intervals(
            chip_of(planner.options.chip, planner.options), Choice(number, is_sample)
        )
        return graph_ends(
            _PieceFrame(numerics, planner.shapes, sizes, sizes, sites, pieces=pieces), graph, arrays
        )

    return pieces, compiled


def _needed_for(graph: Graph, wanted: tuple[Value, ...]) -> Graph:
    """Return the graph with these results, and without the nodes that they do not depend on."""
    needed = set(wanted)
    for node in reversed(graph.nodes):
        if needed.intersection(node.results):
            needed.update(node.operands)
    nodes = tuple(node for node in graph.nodes if needed.intersection(node.results))
    return graph.replace(nodes=nodes, results=wanted)


def are_quantised(graph: Graph, wanted: Sequence[Value]) -> list[bool]:
    return [label.quantised for label in labels(graph.replace(results=tuple(wanted)))]
