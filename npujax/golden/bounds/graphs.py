"""Runs a graph on intervals. The run ignores the schedule, since a device may use any tiling."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from npujax.golden.bounds.bound import Bound, Ends
from npujax.golden.bounds.chunks import WHOLE, Chunks, chunks_of
from npujax.golden.bounds.dot_products import dot_product, narrow_product_in
from npujax.golden.bounds.ends import ends_of
from npujax.golden.bounds.implied_casts import implied_casts
from npujax.golden.bounds.runs import bounds_of
from npujax.golden.graph_labels import labels
from npujax.golden.numbers import Array
from npujax.graph.bodies import nodes_within
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.passes import without_dead_nodes
from npujax.lowering import whole
from npujax.lowering.frame import Frame, Sites
from npujax.ops.chip import chip_of
from npujax.ops.evaluate import Evaluator
from npujax.ops.intervals.choices import Choice
from npujax.ops.intervals.values import Interval, maybe_rounded
from npujax.ops.numerics import Numerics
from npujax.runtime.graphs.sized import SizedGraph


def graph_ends(frame: Frame, graph: Graph, arrays: Sequence[jax.Array]) -> Ends:
    """Trace one run, and return the ends of its results. The frame's numerics are on the INTERVAL path."""
    numerics = frame.numerics
    encoded = {arg: numerics.encode(x, arg.type.dtype) for arg, x in zip(graph.args, arrays, strict=True)}
    implied = implied_casts(graph)
    for node in graph.nodes:
        product = narrow_product_in(graph, node)
        if node in implied:
            dtype = node.result.type.dtype
            rounded = maybe_rounded(Interval.of(encoded[node.inputs[0]]), dtype)
            encoded[node.result] = numerics.decisions.after_rounding(rounded, dtype).encoded
        elif product:
            add_up = functools.partial(_with_terms, frame, node, encoded[node.outs[0]])
            encoded[node.result] = dot_product(numerics, node, product, encoded, add_up)
        else:
            results = whole.run_node(frame, node, [encoded[value] for value in node.operands])
            encoded.update(zip(node.results, results, strict=True))
    dtypes = [value.type.dtype for value in graph.results]
    return ends_of([encoded[value] for value in graph.results], dtypes, numerics.decisions)


def _with_terms(frame: Frame, reduce: Node, init: jax.Array, terms: jax.Array) -> jax.Array:
    return whole.run_node(frame, reduce, [terms, init])[0]


def graph_bounds(sized: SizedGraph, arrays: Sequence[Array], wanted: Sequence[Value]) -> list[Bound] | None:
    """Return a bound for each of the wanted values."""
    graph = sized.fused.graph
    chunks, compiled = _compiled(sized, tuple(wanted))

    def run(number: int, is_sample: bool) -> Ends:
        lows = [np.empty(sized.shape(value), value.type.dtype.numpy) for value in wanted]
        highs = list(map(np.empty_like, lows))
        for start in chunks.starts():
            parts = [x[chunks.window(arg, x.shape, start)] for arg, x in zip(graph.args, arrays, strict=True)]
            with jax.enable_x64(True), jax.core.eval_context():
                ends = compiled(np.int32(number), is_sample, parts)
            for position, value in enumerate(wanted):
                window = chunks.window(value, lows[position].shape, start)
                lows[position][window] = np.asarray(ends.lows[position])
                highs[position][window] = np.asarray(ends.highs[position])
        return ends._replace(lows=lows, highs=highs)

    return bounds_of(run, arrays, lambda: are_quantised(graph, wanted))


@dataclasses.dataclass
class _ChunkFrame(Frame):
    """A frame in which each value has its shape in one chunk."""

    chunks: Chunks = WHOLE

    def shape(self, value: Value) -> tuple[int, ...]:
        return self.chunks.shape(value, super().shape(value))


@functools.lru_cache(maxsize=32)
def _compiled(sized: SizedGraph, wanted: tuple[Value, ...]) -> tuple[Chunks, Callable[..., Ends]]:
    """Return how the graph is cut, and a function that runs one chunk on intervals."""
    fused = sized.fused
    sizes = sized.sizes or {}
    graph = without_dead_nodes(fused.graph.replace(results=wanted))
    chunks = chunks_of(graph, sized.shape)
    graph = graph.replace(nodes=tuple(chunks.node(node, sized.shape) for node in graph.nodes))
    sites = Sites(tuple(nodes_within(graph)))
    chip = chip_of(fused.options.chip, fused.options)

    @functools.partial(jax.jit, static_argnums=1)
    def compiled(number: jax.Array, is_sample: bool, arrays: Sequence[jax.Array]) -> Ends:
        numerics = Numerics.on_intervals(chip, Choice(number, is_sample))
        frame = _ChunkFrame(Evaluator(numerics), fused.shapes, sizes, sizes, sites, chunks=chunks)
        return graph_ends(frame, graph, arrays)

    return chunks, compiled


def are_quantised(graph: Graph, wanted: Sequence[Value]) -> list[bool]:
    """Return for each wanted value whether it holds integers that were rounded from floats."""
    return [label.quantised for label in labels(graph.replace(results=tuple(wanted)))]
