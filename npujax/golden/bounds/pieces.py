"""Cuts a large graph into pieces that do not depend on each other, such as groups of rows.

An interval takes 16 bytes, so whole tensors of them would need many times the memory of the case.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import loops, read_operands, role
from npujax.graph.ops.arith import constant_elements
from npujax.graph.ops.row import Role
from npujax.graph.ops.sequences import SCANS
from npujax.graph.ops.slices import WINDOW, mixed

_ELEMENTS = 2**20  # of the largest value, in one piece
_MOST_PARTS = 64  # each piece works through the operands that are not cut once more

Shape = tuple[int, ...]
ShapeOf = Callable[[Value], Shape]
Axes = Sequence[int | None]  # for each operand, the axis along which it is cut


@dataclass(frozen=True, eq=False)
class Pieces:
    """Each value in `axes` consists of `units` equal parts along its axis. A piece takes `length` of them."""

    axes: Mapping[Value, int]
    units: int
    length: int

    def starts(self) -> Iterator[int]:
        """The last piece overlaps the one before it, so that all have one shape."""
        for start in range(0, self.units, self.length):
            yield min(start, self.units - self.length)

    def window(self, value: Value, shape: Shape, start: int) -> tuple[slice, ...]:
        if value not in self.axes:
            return ()
        axis = self.axes[value]
        each = shape[axis] // self.units
        return (*[slice(None)] * axis, slice(start * each, (start + self.length) * each))

    def shape(self, value: Value, whole: Shape) -> Shape:
        if value not in self.axes:
            return whole
        axis = self.axes[value]
        return (*whole[:axis], whole[axis] // self.units * self.length, *whole[axis + 1 :])

    def node(self, node: Node, shape_of: ShapeOf) -> Node:
        """Return the node as it runs on one piece. Only a slice states its own sizes."""
        if node.op != "tensor.extract_slice" or node.result not in self.axes:
            return node
        offsets, _, strides = mixed(node, WINDOW, node.inputs)
        dynamic = [each for each in (*offsets, *strides) if isinstance(each, Value)]
        sizes = self.shape(node.result, shape_of(node.result))
        return node.replace(inputs=(node.inputs[0], *dynamic), attrs={**node.attrs, "static_sizes": sizes})


WHOLE = Pieces({}, 1, 1)


def pieces_of(graph: Graph, wanted: Sequence[Value], shape_of: ShapeOf) -> Pieces:
    """Cut along the first axis of the wanted values that allows enough pieces, or else the most."""
    largest = max((math.prod(shape_of(value)) for value in graph.values()), default=0)
    count = min(math.ceil(largest / _ELEMENTS), _MOST_PARTS)
    best = WHOLE
    for axis in range(min((value.type.rank for value in wanted), default=0) if count > 1 else 0):
        axes = _cut_axes(graph, dict.fromkeys(wanted, axis), shape_of)
        units = math.gcd(*(shape_of(value)[own] for value, own in axes.items())) if axes else 1
        if axes and units > best.units:
            best = Pieces(axes, units, math.ceil(units / count))
        if best.units >= count:
            break
    return best


def _cut_axes(graph: Graph, wanted: Mapping[Value, int], shape_of: ShapeOf) -> dict[Value, int] | None:
    """Follow the cut back to the arguments. Return None if a node needs all of it, or a value two cuts."""
    needed: dict[Value, int | None] = dict(wanted)
    for node in reversed(graph.nodes):
        cuts = {needed[value] for value in node.results if value in needed}
        if len(cuts) > 1:
            return None
        if not cuts:
            continue
        (axis,) = cuts
        needed |= dict.fromkeys(node.results, axis)
        axes = [None] * len(node.operands) if axis is None else _operand_axes(node, axis, shape_of)
        if axes is None:
            return None
        for number in (*read_operands(node), *node.attrs.get("unfilled", ())):
            if needed.setdefault(node.operands[number], axes[number]) != axes[number]:
                return None
    return {value: axis for value, axis in needed.items() if axis is not None}


def _operand_axes(node: Node, axis: int, shape_of: ShapeOf) -> Axes | None:
    """Return how the operands are cut if the results are cut along `axis`, or None if they cannot be."""
    others: Axes = [None] * (len(node.operands) - 1)
    if node.body or node.op == "hfusion.arange":  # these may use an element's position
        return None
    if role(node) is Role.EMPTY or (role(node) is Role.CONSTANT and not constant_elements(node).ndim):
        return [None] * len(node.operands)
    if role(node) is Role.RESHAPE:
        source = shape_of(node.inputs[0])
        before = math.prod(shape_of(node.result)[:axis])
        alike = [n for n in range(len(source)) if math.prod(source[:n]) == before]
        return [alike[-1], *others] if alike else None
    if node.op == "tensor.extract_slice":
        source, result = shape_of(node.inputs[0]), shape_of(node.result)
        is_whole_axis = len(source) == len(result) and source[axis] == result[axis]
        return [axis, *others] if is_whole_axis and node.attrs["static_strides"][axis] == 1 else None
    if node.op == "tensor.concat":
        return None if node.attrs["dim"] == axis else [axis] * len(node.operands)
    if node.op in SCANS:
        return None if axis in node.attrs["cum_dims"] else [axis] * len(node.operands)
    if node.op == "hfusion.reduce_with_index":
        (reduced,) = node.attrs["dimensions"]
        return [axis + (axis >= reduced)] * len(node.inputs) + [axis] * len(node.outs)
    nest = loops(node)
    if nest is None or len(set(nest.results)) > 1:
        return None
    loop = nest.results[0][axis]
    return [along.index(loop) if loop in along else None for along in nest.operands]
