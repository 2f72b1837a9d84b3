"""Strip-mining: runs a large part of a dense program for one chunk of its lanes after another.

XLA computes an elementwise chain in one pass, on all cores. Anything else makes temporary arrays, which at
full size miss the cache and cost fresh pages of memory. In chunks, they stay in the cache. A loop whose
length depends on data also waits only for the slowest lane of its own chunk.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from npujax.simt.dense import nodes
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.independence import may_chunk
from npujax.simt.dense.indices import Axes, Axis, StaticIndex, along, points, union
from npujax.simt.dense.lanes import derived
from npujax.simt.dense.operands import Part, arrays_of, inputs_of, replaced
from npujax.simt.dense.proofs import effective_range
from npujax.simt.dense.state import SERIAL, is_element

ChunkSize = Callable[[nodes.Body], int | None]  # the lanes in a chunk of a segment, or None to keep it whole


def chunked(body: nodes.Body, size_for: ChunkSize, needed: frozenset[Array] = frozenset()) -> nodes.Body:
    """Return the body with its large segments in chunks. The arrays of `needed` are used after it."""
    result: list[nodes.Node] = []
    for segment, passed_on in segments(body, needed):
        size = size_for(segment)
        axis = _chunk_axis(segment) if size and not passed_on else None
        if size and axis:
            width = chunk_width(segment, axis, size)
            if width > 1:
                result += in_chunks(segment, axis, width)
                continue
            segment = in_chunks(segment, axis, width)  # one index may still have too many lanes
        result += (_with_chunked_body(node, size_for) for node in segment)
    return tuple(result)


def narrowed(body: nodes.Body, needed: frozenset[Array] = frozenset()) -> nodes.Body:
    """Return the body with each segment cut to the lanes that take effect, as after `if thread < half`."""
    result: list[nodes.Node] = []
    for segment, passed_on in segments(body, needed):
        for axis in () if passed_on else free_axes(segment):
            kept = effective_range(axis, nodes.effect_bounds(segment))
            if 2 * len(kept) <= axis.size:
                segment = part_of(segment, axis, StaticIndex(kept.start), len(kept))
        for node in segment:
            if isinstance(node, nodes.Loop):
                node = dataclasses.replace(node, body=narrowed(node.body, frozenset(arrays_of(node))))
            result.append(node)
    return tuple(result)


def _with_chunked_body(node: nodes.Node, size_for: ChunkSize) -> nodes.Node:
    if not isinstance(node, nodes.Loop):
        return node
    return dataclasses.replace(node, body=chunked(node.body, size_for, frozenset(arrays_of(node))))


def segments(body: nodes.Body, needed: frozenset[Array]) -> Iterator[tuple[nodes.Body, frozenset[Array]]]:
    """Cut a body where only scalars pass. Yield each part, with those of its values that are used later."""
    last_uses: dict[Array, int] = {}
    for number, node in enumerate(body):
        last_uses |= {array: number for inner in nodes.walk((node,)) for array in arrays_of(inner)}
    last_uses |= dict.fromkeys(needed, len(body))
    start = 0
    defined: list[Array] = []
    for number, node in enumerate(body):
        defined = [array for array in (*defined, *nodes.defined_by(node)) if last_uses[array] > number]
        if not any(array.axes for array in defined) or number == len(body) - 1:
            yield body[start : number + 1], frozenset(defined)
            start = number + 1
            defined = []


def free_axes(segment: nodes.Body) -> Axes:
    """Return the axes of the largest node along which the segment can be cut."""
    all_nodes = list(nodes.walk(segment))
    axes = max(map(nodes.axes_of, all_nodes), key=points)
    whole = {axis for array in inputs_of(segment) for axis in array.axes}
    whole |= {node.threads for node in all_nodes if isinstance(node, nodes.InWarp)}
    whole |= {node.axis for node in all_nodes if isinstance(node, nodes.Pick | nodes.Stack)}
    if any(isinstance(node, nodes.Call | nodes.Resize) for node in all_nodes):
        whole |= set(filter(is_element, axes))
    return () if nodes.has_fallback(segment) else tuple(axis for axis in axes if axis not in whole)


def _chunk_axis(segment: nodes.Body) -> Axis | None:
    """Return the axis to cut, if any. Arrays are laid out like memory, so the first will do best."""
    return next((axis for axis in free_axes(segment) if may_chunk(segment, axis)), None)


def chunk_width(segment: nodes.Body, axis: Axis, size: int) -> int:
    """Return how many indices of an axis make a chunk of about `size` lanes.

    It divides the axis if it can, since the nodes for a rest are compiled once more.
    """
    half = axis.size // 2
    wanted = max(1, min(size * axis.size // nodes.lanes_of(segment), half))
    near = range(max(1, wanted // 2), min(wanted * 3 // 2, half) + 1)
    divisors = (width for width in near if axis.size % width == 0)
    return min(divisors, key=lambda width: (width % 8 != 0, abs(width - wanted)), default=wanted)


def in_chunks(segment: nodes.Body, axis: Axis, width: int) -> nodes.Body:
    """Return a loop over the whole chunks along an axis, and then the nodes for the rest."""
    steps, rest = divmod(axis.size, width)
    serial = derived(SERIAL, steps, axis)._replace(is_serial=True)
    loop = nodes.Steps((), part_of(segment, axis, along(serial) * width, width), None, serial)
    tail = part_of(segment, axis, StaticIndex(steps * width), rest) if rest else ()
    return (loop, *tail)


def part_of(segment: nodes.Body, axis: Axis, start: StaticIndex, length: int) -> nodes.Body:
    """Return a copy of a segment for so many indices of an axis."""
    shorter = derived(axis.place, length, axis)
    position = start + along(shorter)
    from_outside = inputs_of(segment)

    @functools.cache
    def change(part: Part) -> Any:
        match part:
            case Array() if part not in from_outside:
                return Array(part.dtype, union(map(change, part.axes)))
            case StaticIndex():
                return part.substituted(axis, position)
            case Condition():
                return part.mapped(change, change)
        return shorter if part == axis else part

    copy: nodes.Body = replaced(segment, change)
    return copy
