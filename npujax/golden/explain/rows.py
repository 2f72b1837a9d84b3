"""Makes a graph for fewer rows. A *row* is one position along an axis whose elements are independent."""

import dataclasses
from collections.abc import Iterator, Mapping

from npujax.golden.graph_axes import cut_axes
from npujax.graph.ir import Graph, Node, Value

_SIZE_ATTRIBUTES = ("static_output_shape", "static_sizes")

_Shape = tuple[int | None, ...]


def row_axes(graph: Graph, shapes: Mapping[Value, tuple[int, ...]]) -> Iterator[dict[Value, int]]:
    """Yield each way to see the graph as rows: the axis of the rows, in each value that has them.

    `shapes` has the actual shape of each argument and result of the graph.
    """

    def followed(given: Mapping[Value, int]) -> dict[Value, int] | None:
        axes = cut_axes(graph, given, lambda value: value.type.shape, with_destinations=True) or {}
        lengths = {shapes.get(value, value.type.shape)[axis] for value, axis in axes.items()}
        return axes if len(lengths - {None}) == 1 else None  # a reshape may merge the rows with another axis

    first, *others = graph.results
    for axis in range(first.type.rank):
        axes = followed({first: axis})
        for result in others:  # each may have the rows along an axis of its own
            if axes and result not in axes:
                choices = [followed(axes | {result: own}) for own in range(result.type.rank)]
                axes = next(filter(None, choices), None)
        if axes:
            yield axes


def with_rows(graph: Graph, axes: Mapping[Value, int], count: int) -> Graph:
    """Return the graph with `count` rows along one of its `row_axes`. A dynamic size stays so."""

    def shortened(sizes: _Shape, axis: int) -> _Shape:
        return sizes if sizes[axis] is None else (*sizes[:axis], count, *sizes[axis + 1 :])

    new = {}
    for value, axis in axes.items():
        shorter = dataclasses.replace(value.type, shape=shortened(value.type.shape, axis))
        new[value] = dataclasses.replace(value, type=shorter)

    def resized(node: Node) -> Node:
        attrs = dict(node.attrs)
        for name in _SIZE_ATTRIBUTES:
            if attrs.get(name) and node.results[0] in axes:
                attrs[name] = shortened(attrs[name], axes[node.results[0]])
        results = tuple(new.get(value, value) for value in node.results)
        return node.substituted(new).replace(results=results, attrs=attrs)

    return graph.replace(
        args=tuple(new.get(value, value) for value in graph.args),
        nodes=tuple(map(resized, graph.nodes)),
        results=tuple(new[value] for value in graph.results),
    )
