"""The alignments that the compiler's scheduler imposes on tiles, each as {anchor axis: elements}.

A stride alignment pads rows so that each starts on a 32-byte block. A size alignment makes the tile's length
a multiple of some unit. Both enter the tile sizes, so the compiler's rules are kept even where they are odd.
"""

import math
from collections.abc import Iterator, Sequence

from npujax.autoschedule.anchor import Anchor
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import role
from npujax.graph.ops.row import Role
from npujax.targets import UB_ALIGNMENT

BLOCK_BITS = 8 * UB_ALIGNMENT


def stride_alignments(graph: Graph, anchor: Anchor, smallest_bits: int) -> dict[int, int]:
    """Return the one axis whose rows are padded: the innermost that any family of ops asks for."""
    proposals = [
        (axis, _unit(shape, axis, BLOCK_BITS // smallest_bits))
        for axis, shape in (*_of_broadcasts(graph), *_of_reduces(graph), *_in_anchor(graph, anchor))
    ]
    needed = [(axis, unit) for axis, unit in proposals if unit > 1 and axis < anchor.rank]
    return dict([max(needed, key=lambda proposal: proposal[0])] if needed else [])


def _unit(shape: Sequence[int | None], axis: int, block: int) -> int:
    """Return the multiple to which rows are padded: `block`, or 1 if `shape[axis:]` fills whole blocks."""
    return block if math.prod(size for size in shape[axis:] if size is not None) % block else 1


def _of_reduces(graph: Graph) -> Iterator[tuple[int, Sequence[int | None]]]:
    """Yield the axis after the first reduce's last reduced one, with the shape of its input.

    Here and for broadcasts, the compiler takes the op's own axis number for a position in the anchor.
    """
    node = next((node for node in graph.nodes if node.op == "linalg.reduce"), None)
    if node:
        shape = node.inputs[0].type.shape
        if len(shape) > 1 and node.attrs["dimensions"]:
            yield min(max(node.attrs["dimensions"]) + 1, len(shape) - 1), shape


def _of_broadcasts(graph: Graph) -> Iterator[tuple[int, Sequence[int | None]]]:
    """Yield the axis after the innermost broadcast one, not counting the last, and a result's shape."""
    nodes = [node for node in graph.nodes if role(node) is Role.BROADCAST]
    shape = max((node.result.type.shape for node in nodes), key=len, default=())
    added = {axis for node in nodes for axis in node.attrs["dimensions"]} - {len(shape) - 1}
    if added:
        yield max(added) + 1, shape


def _in_anchor(graph: Graph, anchor: Anchor) -> Iterator[tuple[int, Sequence[int | None]]]:
    """Yield the anchor axis that slices, concats and transposes each ask for."""

    def nth(value: Value, number: int) -> int:
        """Return the n-th lowest anchor position of the value's axes, or its highest; -1 if it has none."""
        places = sorted(place for place in anchor.positions[value] if place is not None)
        return places[min(number, len(places) - 1)] if places else -1

    families: dict[str, list[int]] = {"tensor.extract_slice": [], "tensor.concat": [], "linalg.transpose": []}
    for node in graph.nodes:
        last = node.results[0].type.rank - 1
        if node.op == "tensor.extract_slice":
            sizes = zip(node.inputs[0].type.shape, node.attrs["static_sizes"], strict=True)
            partial = [axis for axis, (whole, part) in enumerate(sizes) if whole != part]
            families[node.op] += [nth(node.result, axis) for axis in partial[-1:]]
        elif node.op == "tensor.concat" and last > 0:
            families[node.op].append(nth(node.result, last))
        elif node.op == "linalg.transpose" and last >= 0 and last not in _swapped(node):
            families[node.op].append(max(nth(node.inputs[0], last), nth(node.result, last)))
    for places in families.values():
        if max(places, default=-1) >= 0 and anchor.rank > 1:
            yield min(max(places) + 1, anchor.rank - 1), anchor.static_sizes


def _swapped(node: Node) -> list[int]:
    return [axis for axis, source in enumerate(node.attrs["permutation"]) if axis != source]


def size_alignments(graph: Graph, anchor: Anchor, smallest_bits: int) -> dict[int, int]:
    units: dict[int, int] = {}
    for node in graph.nodes:
        for value, axis, unit in _size_demands(node, smallest_bits):
            place = anchor.positions[value][axis]
            if place is not None:
                units[place] = math.lcm(units.get(place, 1), unit)
    return units


def _size_demands(node: Node, smallest_bits: int) -> Iterator[tuple[Value, int, int]]:
    """Yield (tensor, axis, unit) for each axis whose tile must be a multiple of the unit."""
    result = node.results[0]
    last = result.type.rank - 1
    dtype = result.type.dtype
    if node.op == "tensor.concat" and node.attrs["dim"] == last:
        yield result, last, BLOCK_BITS // dtype.bits
    elif node.op == "linalg.transpose" and last in _swapped(node):
        # The compiler refuses other widths, and more than one swap. These get the nearest rule.
        for axis in (node.attrs["permutation"][last], last):
            yield node.inputs[0], axis, 32 if smallest_bits <= 8 else 16
    elif node.op == "hfusion.cast" and dtype.name in ("i8", "u8"):
        source = node.inputs[0].type.dtype
        if not source.is_float and source.bits in (16, 32):
            yield from ((result, axis, 32 if last else 1024) for axis in range(last + 1)[-2:])
