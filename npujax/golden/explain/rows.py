"""Finds an axis along which a graph's rows are independent, and makes the same graph for fewer rows."""

import dataclasses
from collections.abc import Iterator, Mapping

from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import loops, role
from npujax.graph.ops.row import Role

Axis = tuple[Value, int]
_TIED = None  # linked to each axis along which elements meet or move

_SIZE_ATTRIBUTES = ("static_output_shape", "static_sizes")


def independent_axes(graph: Graph) -> Iterator[dict[Value, int]]:
    """Yield each axis that all results have and no op works across, as its place in each value."""
    neighbours: dict[Axis | None, list[Axis | None]] = {}
    for node in graph.nodes:
        for a, b in _links(node):
            neighbours.setdefault(a, []).append(b)
            neighbours.setdefault(b, []).append(a)
    for axis in range(graph.results[0].type.rank):
        reached: list[Axis | None] = [(graph.results[0], axis)]
        seen = set(reached)
        for each in reached:
            fresh = [other for other in dict.fromkeys(neighbours.get(each, ())) if other not in seen]
            seen.update(fresh)
            reached += fresh
        places = dict(each for each in reached if each is not _TIED)
        # Fewer places than axes means that the axis is tied, or that some value has it twice.
        if len(places) == len(reached) and all(value in places for value in graph.results):
            yield places


def _axes(value: Value) -> list[Axis]:
    return [(value, axis) for axis in range(value.type.rank)]


def _links(node: Node) -> Iterator[tuple[Axis, Axis | None]]:
    """Yield the pairs of axes that run together in a node, and tie those that it works across."""
    if role(node) is Role.EMPTY or node.op == "tensor.dim":
        return
    free: list[list[Axis]] = []
    if indexing := loops(node):
        along = zip((*node.operands, *node.results), (*indexing.operands, *indexing.results), strict=True)
        placed = [(axis, loop) for value, own in along for axis, loop in zip(_axes(value), own, strict=True)]
        parallel = set(range(indexing.rank)) - set(indexing.reduced)
        free = [[axis for axis, own in placed if own == loop] for loop in parallel]
    elif "reassociation" in node.attrs:
        free = list(_through_reshape(node))
    elif node.op == "tensor.concat":
        kept = set(range(node.result.type.rank)) - {node.attrs["dim"]}
        free = [[(value, axis) for value in (*node.inputs, node.result)] for axis in kept]
    elif node.op == "tensor.extract_slice":
        free = list(_through_slice(node))
    for first, *others in free:
        yield from ((first, other) for other in others)
    untied = {axis for group in free for axis in group}
    for value in (*node.operands, *node.results):
        yield from ((axis, _TIED) for axis in _axes(value) if axis not in untied)


def _through_reshape(node: Node) -> Iterator[list[Axis]]:
    """An axis passes where the others of its group have length 1."""
    flat, split = sorted((node.inputs[0], node.result), key=lambda value: value.type.rank)
    for axis, group in enumerate(node.attrs["reassociation"]):
        long = [part for part in group if split.type.shape[part] != 1]
        if len(long) == 1:
            yield [(flat, axis), (split, long[0])]


def _through_slice(node: Node) -> Iterator[list[Axis]]:
    """An axis of a known length passes where the slice takes all of it."""
    whole, part = node.inputs[0], node.result
    if whole.type.rank == part.type.rank:
        for axis, size in enumerate(whole.type.shape):
            if size is not None and size == part.type.shape[axis] and node.attrs["static_strides"][axis] == 1:
                yield [(whole, axis), (part, axis)]


def with_rows(graph: Graph, places: Mapping[Value, int], count: int) -> Graph:
    """Return the graph with `count` rows along one of its independent axes. A dynamic size stays so."""

    def shortened(sizes: tuple[int | None, ...], axis: int) -> tuple[int | None, ...]:
        return sizes if sizes[axis] is None else (*sizes[:axis], count, *sizes[axis + 1 :])

    new = {
        value: dataclasses.replace(
            value, type=dataclasses.replace(value.type, shape=shortened(value.type.shape, axis))
        )
        for value, axis in places.items()
    }

    def resized(node: Node) -> Node:
        attrs = dict(node.attrs)
        for name in _SIZE_ATTRIBUTES:
            if attrs.get(name) and node.results[0] in places:
                attrs[name] = shortened(attrs[name], places[node.results[0]])
        results = tuple(new.get(value, value) for value in node.results)
        return node.substituted(new).replace(results=results, attrs=attrs)

    return graph.replace(
        args=tuple(new.get(value, value) for value in graph.args),
        nodes=tuple(map(resized, graph.nodes)),
        results=tuple(new[value] for value in graph.results),
    )
