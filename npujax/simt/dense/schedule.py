"""Decides which segments of a dense program run in chunks, and how large those are."""

from __future__ import annotations

from collections.abc import Callable

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.elementwise import OPS
from npujax.simt.dense import nodes
from npujax.simt.dense.chunking import chunked
from npujax.simt.dense.conditions import Array
from npujax.simt.dense.indices import points
from npujax.simt.dense.patterns import write_slice
from npujax.simt.dense.write_patterns import WritePatterns

# A whole segment runs on all cores, so it stays whole until its temporaries would cost fresh pages.
WHOLE_BYTES = 20 * 2**20
CHUNK_BYTES = 4 * 2**20  # the temporaries of a chunk, which stay in the cache
DIVERGENT_LANES = 2**14  # so many go together through a loop whose length depends on data
SMALL = 2**22  # an operation may have twice this many lanes, or twice as many as the largest buffer has cells

_ADDRESS_BYTES = 4


def within_memory(body: nodes.Body, largest_buffer: int) -> nodes.Body | None:
    """Return the body with no array much larger than the kernel's tensors, or None if it must have one."""
    most = 2 * max(SMALL, largest_buffer)
    result = chunked(body, lambda segment: most // 2 if nodes.lanes_of(segment) > most else None)
    return result if nodes.lanes_of(result) <= 4 * most else None


def for_the_cache(body: nodes.Body, patterns: WritePatterns, cells: Callable[[Buffer], int]) -> nodes.Body:
    """Return the body as a CPU runs it best."""

    def size_for(segment: nodes.Body) -> int | None:
        lanes = nodes.lanes_of(segment)
        waiting = _divergent_lanes(segment)
        if waiting > 2 * DIVERGENT_LANES:
            return lanes * DIVERGENT_LANES // waiting
        temporaries = _temporary_bytes(segment, patterns, cells)
        return max(1, lanes * CHUNK_BYTES // temporaries) if temporaries > WHOLE_BYTES else None

    return chunked(body, size_for)


def _divergent_lanes(segment: nodes.Body) -> int:
    """Return the most lanes that wait for each other in a loop, each with its own number of iterations."""
    loops = (node for node in nodes.walk(segment) if isinstance(node, nodes.Repeat))
    return max((points(loop.going.axes if loop.going else loop.is_inside.axes) for loop in loops), default=0)


def _temporary_bytes(segment: nodes.Body, patterns: WritePatterns, cells: Callable[[Buffer], int]) -> int:
    """Estimate what XLA keeps in memory: all that is not part of a cheap elementwise chain."""
    all_nodes = list(nodes.walk(segment))
    writes = [node for node in all_nodes if isinstance(node, nodes.Write)]
    # Flags and costly results take an array of each shape, whose memory is then used again.
    flagged = {nodes.axes_of(node) for node in all_nodes if _raises_flags(node)}
    flagged -= {
        write.axes for write in writes if write.buffer in patterns.set_once and write.buffer.cell.is_float
    }
    costly = [
        _bytes(node.result) for node in all_nodes if isinstance(node, nodes.Compute) and _is_costly(node)
    ]
    total = sum(map(points, flagged)) + max(costly, default=0)
    for node in all_nodes:
        if isinstance(node, nodes.Loop):
            total += sum(2 * _bytes(carry.variable) for carry in node.carries)
        elif isinstance(node, nodes.Call | nodes.InWarp):
            total += sum(
                _bytes(each) for each in (*node.inputs, *nodes.defined_by(node)) if isinstance(each, Array)
            )
        elif isinstance(node, nodes.Write | nodes.Update):
            total += points(node.axes) * _bytes_per_lane(node, cells(node.buffer))
    return total


def _bytes_per_lane(node: nodes.Write | nodes.Update, cells: int) -> int:
    itemsize = node.buffer.cell.itemsize
    strided = write_slice(node, cells) if isinstance(node, nodes.Write) else None
    if strided is None:
        return _ADDRESS_BYTES + itemsize + sum(each.dtype.itemsize for each in nodes.defined_by(node))
    return 0 if strided.is_contiguous or strided.sizes == strided.shape else 2 * itemsize


def _bytes(array: Array) -> int:
    return points(array.axes) * array.dtype.itemsize


def _raises_flags(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Compute):
        return node.inputs[0].dtype.is_float and not node.result.dtype.is_float
    return isinstance(node, nodes.Assert)


def _is_costly(node: nodes.Compute) -> bool:
    """Whether XLA keeps a result for its readers, and does not compute it again for each."""
    if not isinstance(node.statement, ir.Apply) or not node.result.dtype.is_float:
        return False
    op = OPS[node.statement.op]
    return op.divides or not (op.single or op.bitwise)
