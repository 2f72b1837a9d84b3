"""The compiler's axis analysis, which finds the axes along which a whole kernel is tiled.

Ops tie the axes of their tensors into classes. The anchor, in the compiler's word, is an imaginary tensor
with one axis for each class. A tiling gives one tile size for each anchor axis, and each real tensor takes
its tile from where its axes lie in the anchor.

For example, a softmax over the rows of a 96 x 1000 matrix has the anchor 96 x 1000. The matrix has the
positions (0, 1), and the vector of row sums has (0,).
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import loops, role
from npujax.graph.ops.arith import constant_elements
from npujax.graph.ops.row import Role
from npujax.graph.ops.slices import RESIZING, kept_axes
from npujax.graph.passes import is_structured

Axis = tuple[Value, int]
Tie = tuple[Axis, Axis, bool]  # two axes that are tiled together, and whether their sizes are equal

_ANCHORING = (*RESIZING, "tensor.extract_slice", "tensor.insert_slice")


class _AxisClasses:
    """A union-find over axes."""

    def __init__(self) -> None:
        self._parent: dict[Axis, Axis] = {}

    def find(self, axis: Axis) -> Axis:
        root = axis
        while root in self._parent:
            root = self._parent[root]
        while axis in self._parent:
            parent = self._parent[axis]
            self._parent[axis] = root
            axis = parent
        return root

    def join(self, a: Axis, b: Axis) -> None:
        a = self.find(a)
        b = self.find(b)
        if a != b:
            self._parent[b] = a


@dataclass(frozen=True)
class Anchor:
    static_sizes: tuple[int, ...]  # the largest static size in each class, at least 1
    dynamic_axes: tuple[tuple[Axis, ...], ...]  # each class's axes of dynamic size, which may be larger
    positions: Mapping[Value, tuple[int | None, ...]]  # where each axis of a tensor lies in the anchor

    @property
    def rank(self) -> int:
        return len(self.static_sizes)


def find_anchor(graph: Graph, more_ties: Iterator[Tie]) -> Anchor:
    """Return the anchor of a graph from `counted_form`. `more_ties` adds to the ties that its ops make."""
    tied = _AxisClasses()  # axes that are tiled together
    equal = _AxisClasses()  # tied axes that also have equal sizes, unlike a slice and its source
    for a, b, same_size in (*(tie for node in graph.nodes for tie in _ties(graph, node)), *more_ties):
        tied.join(a, b)
        if same_size:
            equal.join(a, b)
    static = {equal.find(axis): size for v in graph.values() for axis, size in _axes(v) if size is not None}

    def slots(value: Value) -> Iterator[tuple[Axis, int]]:
        """Yield (class, occurrence) for each axis. A class that a tensor has twice gets two anchor axes."""
        seen: Counter[Axis] = Counter()
        for axis, _ in _axes(value):
            root = tied.find(axis)
            seen[root] += 1
            yield root, seen[root]

    places: dict[tuple[Axis, int], int] = {}
    largest: dict[Axis, int] = {}
    dynamic: dict[Axis, dict[Axis, None]] = {}
    for value in _candidates(graph):
        for (axis, _), slot in zip(_axes(value), slots(value), strict=True):
            places.setdefault(slot, len(places))
            size = static.get(equal.find(axis))
            largest[slot[0]] = max(largest.get(slot[0], 1), size or 1)
            if size is None:
                dynamic.setdefault(slot[0], {})[axis] = None
    return Anchor(
        tuple(largest[root] for root, _ in places),
        tuple(tuple(dynamic.get(root, ())) for root, _ in places),
        {value: tuple(map(places.get, slots(value))) for value in graph.values()},
    )


def positions_in(kernel: Graph, counted: Graph, anchor: Anchor) -> dict[Value, tuple[int | None, ...]]:
    """Return the anchor positions of the values of `kernel`.

    The anchor was found on `counted`, whose folds replaced some values. Those get their positions from their
    neighbours.
    """
    positions = dict(anchor.positions)
    missing = [v for v in kernel.values() if v.type.rank and None in positions.get(v, (None,))]
    if all(role(kernel.producers.get(value)) is Role.EMPTY or value in kernel.args for value in missing):
        return positions
    reduces = {
        (node.at, node.inputs[0].type.rank): node for node in counted.nodes if role(node) is Role.REDUCE
    }
    # Pair the values that both graphs must have: the results, and the inputs of reduces.
    twins = list(zip(kernel.results, counted.results, strict=True))
    for node in kernel.nodes:
        twin = reduces.get((node.at, node.inputs[0].type.rank)) if role(node) is Role.REDUCE else None
        if twin:
            twins.append((node.inputs[0], twin.inputs[0]))
    tied = _AxisClasses()
    for a, b, _ in (
        *(tie for node in kernel.nodes for tie in _ties(kernel, node)),
        *(tie for pair in twins for tie in _by_position(*pair)),
    ):
        tied.join(a, b)
    known: dict[Axis, set[int]] = {}
    for value, places in anchor.positions.items():
        for number, place in enumerate(places):
            known.setdefault(tied.find((value, number)), set()).update(() if place is None else (place,))
    for value in missing:
        found: list[int | None] = []
        for axis, _ in _axes(value):
            found.append(min(known.get(tied.find(axis), set()).difference(found), default=None))
        positions[value] = tuple(found)
    return positions


def _axes(value: Value) -> Iterator[tuple[Axis, int | None]]:
    return (((value, axis), size) for axis, size in enumerate(value.type.shape))


def _candidates(graph: Graph) -> Iterator[Value]:
    """Yield tensors in the order that numbers the anchor: the first reduce's input, stores, the rest."""
    yield from [node.inputs[0] for node in graph.nodes if node.op == "linalg.reduce"][:1]
    nodes = [node for node in graph.nodes if is_structured(node) or node.op in _ANCHORING]
    for node in sorted(nodes, key=lambda node: role(node) is not Role.STORE):
        yield from node.results


def _ties(graph: Graph, node: Node) -> Iterator[Tie]:
    """Yield the pairs of axes that one op ties together."""
    values = (*node.operands, *node.results)
    maps = loops(node)
    if maps:
        yield from _along_loops(values, [*maps.operands, *maps.results])
    elif node.op == "tensor.extract_slice":
        yield from _slice_ties(node, node.inputs[0], node.result)
    elif node.op == "tensor.insert_slice":
        yield from _slice_ties(node, node.result, node.operands[0])
        yield from _by_position(node.result, node.operands[1])
    elif role(node) is Role.EMPTY:
        yield from _measured_ties(graph, node)
    elif role(node) is not Role.RESHAPE:
        for value in values:
            if value.type.rank == node.results[0].type.rank:
                yield from _by_position(node.results[0], value, _resized_axes(node))


def _measured_ties(graph: Graph, empty: Node) -> Iterator[Tie]:
    """Tie each leading axis of an empty tensor whose size is a `tensor.dim` to the axis measured."""
    for axis, (size, given) in enumerate(zip(empty.result.type.shape, empty.inputs, strict=False)):
        measure = graph.producers.get(given)
        if size is not None or measure is None or measure.op != "tensor.dim":
            return
        number = graph.producers.get(measure.inputs[1])
        if number and role(number) is Role.CONSTANT:
            yield (measure.inputs[0], int(constant_elements(number))), (empty.result, axis), True


def _resized_axes(node: Node) -> list[int]:
    rank = node.results[0].type.rank
    if node.op == "tensor.concat":
        return [node.attrs["dim"]]
    if node.op == "tensor.pad":
        return [
            a for a in range(rank) if (node.attrs["static_low"][a], node.attrs["static_high"][a]) != (0, 0)
        ]
    return [rank - 1] if node.op in RESIZING else list(range(rank))


def _by_position(a: Value, b: Value, resized: list[int] | None = None) -> Iterator[Tie]:
    return (((a, axis), (b, axis), axis not in (resized or ())) for axis in range(a.type.rank))


def _along_loops(values: tuple[Value, ...], maps: list[tuple[int, ...]]) -> Iterator[Tie]:
    first: dict[int, Axis] = {}
    for value, own in zip(values, maps, strict=True):
        for axis, loop in enumerate(own):
            yield first.setdefault(loop, (value, axis)), (value, axis), True


def _slice_ties(node: Node, whole: Value, part: Value) -> Iterator[Tie]:
    return (((whole, axis), (part, own), False) for own, axis in enumerate(kept_axes(node)))
