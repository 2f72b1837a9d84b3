"""Splits the lanes of a data-dependent loop into groups, each of which runs until its last lane is done.

Otherwise one lane with many iterations, such as a long row of a sparse matrix, would hold up all the others.
"""

from __future__ import annotations

import math

from npujax.simt.dense import nodes
from npujax.simt.dense.indices import Axes, points, shape_of

# How many lanes go through such a loop together on a CPU. A larger group misses the cache, since each lane
# may stream its own memory. A smaller one spends its time handing each gather over to XLA's threads.
GROUP = 8192

_LANE_LOCAL = (nodes.Constant, nodes.Compute, nodes.Select, nodes.Assert, nodes.Loop)


def group_shape(loop: nodes.Repeat) -> list[int]:
    """Return a group's size along each axis of the lanes. Only a loop that writes no memory is split."""
    sizes = list(shape_of(loop.lanes))
    if not all(_runs_on_a_group(node, loop.lanes) for node in nodes.walk(loop.body)):
        return sizes
    for number, size in enumerate(sizes):
        sizes[number] = _chunk_size(size, wanted=GROUP // math.prod(sizes[number + 1 :]))
        if sizes[number] > 1:
            break  # the later axes stay whole, or the groups would not be in row-major order
    return sizes


def fitting_width(body: nodes.Body, width: int) -> int:
    """Return how many of `width` iterations may run at once, if the loops in them are to fit a group."""
    loops = (node for node in nodes.walk(body) if isinstance(node, nodes.Repeat))
    oversized = [points(loop.lanes) for loop in loops if math.prod(group_shape(loop)) > GROUP]
    return max(1, width * GROUP // max(oversized)) if oversized else width


def _chunk_size(size: int, wanted: int) -> int:
    """Return the largest divisor of `size` up to `wanted`, or `size` itself if that divisor is too small."""
    most = min(size, wanted)
    divisor = max((number for number in range(1, most + 1) if size % number == 0), default=1)
    return divisor if 4 * divisor >= most else size


def _runs_on_a_group(node: nodes.Node, lanes: Axes) -> bool:
    """Whether a node can run for some of `lanes` without the others."""
    if isinstance(node, nodes.Read):
        return isinstance(node.pattern, nodes.Scattered) and node.pattern.contiguous not in lanes
    return isinstance(node, _LANE_LOCAL)
