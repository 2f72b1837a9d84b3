"""Cuts a large graph into chunks that do not depend on each other, such as groups of rows.

An interval takes 16 bytes, so whole tensors of them would need many times the memory of the case.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from npujax.golden.graph_axes import cut_axes
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops.slices import WINDOW, mixed
from npujax.ops.sizes import ceil_div

_ELEMENTS = 2**20  # a chunk should hold about this many elements of the graph's largest value
_MOST_CHUNKS = 64  # each chunk works through the operands that are not cut once more

Shape = tuple[int, ...]
ShapeOf = Callable[[Value], Shape]


@dataclass(frozen=True, eq=False)
class Chunks:
    """Each value in `axes` consists of `units` equal parts along its axis. A chunk takes `length` of them."""

    axes: Mapping[Value, int]
    units: int
    length: int

    def starts(self) -> Iterator[int]:
        """Yield each chunk's first unit. The last overlaps the one before, so that all have one shape."""
        for start in range(0, self.units, self.length):
            yield min(start, self.units - self.length)

    def window(self, value: Value, shape: Shape, start: int) -> tuple[slice, ...]:
        """Return the index that takes one chunk out of the whole value."""
        if value not in self.axes:
            return ()
        axis = self.axes[value]
        unit = shape[axis] // self.units
        return (*[slice(None)] * axis, slice(start * unit, (start + self.length) * unit))

    def shape(self, value: Value, whole: Shape) -> Shape:
        """Return the value's shape in one chunk."""
        if value not in self.axes:
            return whole
        axis = self.axes[value]
        return (*whole[:axis], whole[axis] // self.units * self.length, *whole[axis + 1 :])

    def node(self, node: Node, shape_of: ShapeOf) -> Node:
        """Return the node as it runs on one chunk. Only a slice states its own sizes."""
        if node.op != "tensor.extract_slice" or node.result not in self.axes:
            return node
        offsets, _, strides = mixed(node, WINDOW, node.inputs)
        dynamic = [each for each in (*offsets, *strides) if isinstance(each, Value)]
        sizes = self.shape(node.result, shape_of(node.result))
        return node.replace(inputs=(node.inputs[0], *dynamic), attrs={**node.attrs, "static_sizes": sizes})


WHOLE = Chunks({}, 1, 1)


def chunks_of(graph: Graph, shape_of: ShapeOf) -> Chunks:
    """Cut along the first axis of the results that allows enough chunks, or else along the one with most."""
    largest = max((math.prod(shape_of(value)) for value in graph.values()), default=0)
    count = min(ceil_div(largest, _ELEMENTS), _MOST_CHUNKS)
    best = WHOLE
    for axis in range(min((value.type.rank for value in graph.results), default=0)):
        if best.units >= count:
            break
        axes = cut_axes(graph, dict.fromkeys(graph.results, axis), shape_of)
        # A body may use an element's position, which would start from 0 again in each chunk.
        if not axes or any(node.body and node.results[0] in axes for node in graph.nodes):
            continue
        units = math.gcd(*(shape_of(value)[own] for value, own in axes.items()))
        if units > best.units:
            best = Chunks(axes, units, ceil_div(units, count))
    return best
