"""Rewrites a reducing `linalg.generic` as an elementwise generic and a `linalg.reduce`.

The scheduler can tile those two, so the sum gets a real tiling and order. This applies where each result is
`init op term` and some operand spans all loops. Other generics run on whole tensors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from npujax.graph.affine import AffineMap
from npujax.graph.bodies import body_of, split_captures
from npujax.graph.builder import Builder
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops.regions import combined_terms, mapped_operands, reduced_loops
from npujax.graph.passes import without_dead_nodes


def with_generics_expanded(graph: Graph) -> Graph:
    """Return the graph with every such generic rewritten. Its results stay the same values."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.op == "scf.for":
            nodes.append(node.replace(body=with_generics_expanded(body_of(node))))
        else:
            reduces = node.op == "linalg.generic" and reduced_loops(node)
            nodes += _expanded(node) if reduces else [node]
    return graph.replace(nodes=tuple(nodes))


def _expanded(node: Node) -> Sequence[Node]:
    """Return the nodes that replace one reducing generic; the generic itself if it does not qualify."""
    maps = node.attrs["indexing_maps"]
    rank = len(node.attrs["iterator_types"])
    spanning = [
        (value, affine.loops)
        for value, affine in zip(mapped_operands(node), maps, strict=True)
        if affine.loops and len(affine.loops) == rank
    ]
    combined = [pair for pair in combined_terms(node) if pair]
    if not spanning or len(combined) != len(node.results):  # the terms of a matmul would not fit in memory
        return [node]
    # The terms are laid out like an input, so that the reduce has the axes that the data has.
    model, layout = spanning[0]
    build = Builder(node.at, node.results[0].name.replace("#", "_"))
    terms = [_terms(build, node, term, model, layout) for _, term in combined]
    axes = tuple(axis for axis, loop in enumerate(layout) if loop in reduced_loops(node))
    kept = [loop for loop in layout if loop not in reduced_loops(node)]
    written = [affine.loops for affine in maps[-len(node.outs) :]]
    inits = [_permuted(build, out, loops, kept) for out, loops in zip(node.outs, written, strict=True)]
    attrs: dict[str, Any] = {"dimensions": axes, "combiners": tuple(name for name, _ in combined)}
    if "unfilled" in node.attrs:
        attrs["unfilled"] = tuple(number - len(node.inputs) + len(terms) for number in node.attrs["unfilled"])
    totals = build.add("linalg.reduce", terms, [init.type for init in inits], inits, **attrs)
    ends = [_permuted(build, total, kept, loops) for total, loops in zip(totals, written, strict=True)]
    renamed = dict(zip(ends, node.results, strict=True))
    return [new.replace(results=tuple(renamed.get(v, v) for v in new.results)) for new in build.nodes]


def _permuted(build: Builder, value: Value, loops: Sequence[int], wanted: Sequence[int]) -> Value:
    if list(loops) == list(wanted):
        return value
    permutation = tuple(map(loops.index, wanted))
    return build.into(
        "linalg.transpose", [value], build.empty_like(value, axes=permutation), permutation=permutation
    )


def _terms(build: Builder, node: Node, term: Value, model: Value, layout: tuple[int, ...]) -> Value:
    """Return a tensor shaped like `model` that holds the value of `term` at every point of the loops."""
    body = body_of(node)
    own = split_captures(node, node.inputs)[0]
    maps = node.attrs["indexing_maps"][: len(own)]
    whole = AffineMap.of_loops(len(layout), layout)
    if term in body.args[: len(own)] and maps[body.args.index(term)] == whole:
        return own[body.args.index(term)]
    out = build.empty_like(model, term.type.dtype)
    args = (*body.args[: len(own)], Value("%out", term.type), *split_captures(node, body.args)[1])
    attrs = {name: node.attrs[name] for name in node.attrs.keys() & {"captures"}}
    attrs |= {"indexing_maps": (*maps, whole), "iterator_types": ("parallel",) * len(layout)}
    body = without_dead_nodes(body.replace(args=args, results=(term,)))
    return build.add("linalg.generic", node.inputs, [out.type], [out], body, **attrs)[0]
