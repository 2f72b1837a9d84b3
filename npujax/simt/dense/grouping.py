"""Splits the lanes of a data-dependent loop into groups, each of which runs until its last lane is done."""

from __future__ import annotations

import math

from npujax.simt.dense import nodes
from npujax.simt.dense.indices import Axes, points, shape_of

# Lanes that go through such a loop together on a CPU. Each may stream its own memory, so more miss the cache.
# XLA shares every gather from a large tensor among its threads, so fewer spend their time on the hand-over.
GROUP = 8192

_SOLITARY = (nodes.Constant, nodes.Compute, nodes.Select, nodes.Check, nodes.Loop)


def group_shape(loop: nodes.Repeat) -> list[int]:
    """Lanes that only read and compute need not advance together."""
    sizes = list(shape_of(loop.lanes))
    if all(isinstance(node, _SOLITARY) or _is_gather(node, loop.lanes) for node in nodes.walk(loop.body)):
        for number, size in enumerate(sizes):
            room = GROUP // math.prod(sizes[number + 1 :])
            fitting = [n for n in range(1, min(size, max(room, 1)) + 1) if size % n == 0]
            # A piece may follow only pieces of one index, or the groups would not be in row-major order.
            sizes[number] = fitting[-1] if 4 * fitting[-1] >= min(room, size) else size
            if sizes[number] > 1:
                break
    return sizes


def fitting_width(body: nodes.Body, width: int) -> int:
    """How many of `width` iterations may run at once, if one long lane is not to hold up too many others."""
    loops = (node for node in nodes.walk(body) if isinstance(node, nodes.Repeat))
    crowds = [points(loop.lanes) for loop in loops if math.prod(group_shape(loop)) > GROUP]
    return max(1, width * GROUP // max(crowds)) if crowds else width


def _is_gather(node: nodes.Node, lanes: Axes) -> bool:
    place = node.place if isinstance(node, nodes.Read) else None
    return isinstance(place, nodes.Scattered) and place.run not in lanes
