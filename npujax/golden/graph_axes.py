"""Finds the axes along which a graph's elements are independent, as the rows of a softmax are.

Along such an axis a large graph can be cut, and run a part at a time. The bounds do that to save memory, and
the search for a mismatch's cause to save time.
"""

from collections.abc import Callable, Mapping, Sequence

from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import loops, read_operands, role
from npujax.graph.ops.arith import constant_elements
from npujax.graph.ops.row import Role
from npujax.graph.ops.sequences import SCANS

ShapeOf = Callable[[Value], Sequence[int | None]]  # None is a size that is not known
_Cuts = Sequence[int | None]  # for each operand, the axis along which it is cut, or None if it stays whole


def cut_axes(
    graph: Graph, given: Mapping[Value, int], shape_of: ShapeOf, *, with_destinations: bool = False
) -> dict[Value, int] | None:
    """Return the axis along which each value is cut, if some results are cut along the `given` axes.

    Values that stay whole are left out. Return None if some node works across the cut, or some value would
    need two cuts. An operand that only gives a node its shape is followed only `with_destinations`.
    A node's body is not looked into, so the caller must allow for one that uses an element's position.
    """
    cuts: dict[Value, int | None] = dict(given)
    for node in reversed(graph.nodes):
        wanted = {cuts[value] for value in node.results if value in cuts}
        if len(wanted) > 1:
            return None
        if not wanted:
            continue
        (own,) = wanted
        cuts |= dict.fromkeys(node.results, own)
        operand_cuts = _uncut(node.operands) if own is None else _operand_cuts(node, own, shape_of)
        if operand_cuts is None:
            return None
        followed: Sequence[int] = (*read_operands(node), *node.attrs.get("unfilled", ()))
        if with_destinations and node.outs:
            followed = range(len(node.operands))
        for number in followed:
            if cuts.setdefault(node.operands[number], operand_cuts[number]) != operand_cuts[number]:
                return None
    return {value: cut for value, cut in cuts.items() if cut is not None}


def _uncut(operands: Sequence[Value]) -> _Cuts:
    return [None] * len(operands)


def _operand_cuts(node: Node, axis: int, shape_of: ShapeOf) -> _Cuts | None:
    """Return how the operands are cut if the results are cut along `axis`, or None if they cannot be."""
    is_splat = role(node) is Role.CONSTANT and not constant_elements(node).ndim
    if role(node) is Role.EMPTY or is_splat:
        return _uncut(node.operands)
    if role(node) is Role.RESHAPE:
        source_axis = _before_reshape(node, axis, shape_of)
        return None if source_axis is None else [source_axis, *_uncut(node.operands[1:])]
    if node.op == "tensor.extract_slice":
        return [axis, *_uncut(node.operands[1:])] if _takes_whole_axis(node, axis, shape_of) else None
    if node.op == "tensor.concat":
        return None if axis == node.attrs["dim"] else [axis] * len(node.operands)
    if node.op in SCANS:
        return None if axis in node.attrs["cum_dims"] else [axis] * len(node.operands)
    nest = loops(node)
    if nest is None or len(set(nest.results)) > 1:
        return None
    loop = nest.results[0][axis]
    return [along.index(loop) if loop in along else None for along in nest.operands]


def _before_reshape(node: Node, axis: int, shape_of: ShapeOf) -> int | None:
    """Return the source's axis that has the same cuts. Of a group of axes, only the outermost can be cut."""
    groups = node.attrs["reassociation"]
    if node.op == "tensor.collapse_shape":
        source = shape_of(node.inputs[0])
        return next((part for part in groups[axis] if source[part] != 1), None)
    result = shape_of(node.result)
    for source_axis, group in enumerate(groups):
        if axis in group and all(result[part] == 1 for part in group if part < axis):
            return source_axis
    return None


def _takes_whole_axis(node: Node, axis: int, shape_of: ShapeOf) -> bool:
    source = shape_of(node.inputs[0])
    result = shape_of(node.result)
    if len(source) != len(result) or source[axis] is None:
        return False
    return source[axis] == result[axis] and node.attrs["static_strides"][axis] == 1
