"""Decides which segments of a dense program run in chunks, and how large those are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from npujax.kernel.analysis.buffers import Buffer
from npujax.simt.dense import nodes
from npujax.simt.dense.chunking import chunk_width, chunked, free_axes, in_chunks, segments
from npujax.simt.dense.compaction import compacted, may_compact
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.independence import may_redo
from npujax.simt.dense.indices import points
from npujax.simt.dense.temporaries import temporary_bytes
from npujax.simt.dense.write_patterns import WritePatterns

# An operation may have twice this many lanes, or twice as many as the largest buffer has cells.
ALWAYS_FITTING_LANES = 2**22
# A whole segment runs on all cores, so it stays whole until its temporaries would cost fresh pages.
WHOLE_BYTES = 24 * 2**20
CHUNK_BYTES = 4 * 2**20  # the temporaries of a chunk, which stay in the cache
DIVERGENT_LANES = 2**16  # so many go together through a `Repeat` that has stragglers
IN_TURN_LANES = 2**14  # atomics whose old values are used run on one core, in its own cache
RETRIED_WORK = 2**19  # a segment with less simply runs on the exact path
RETRIED_CHUNKS = 128


def within_memory(body: nodes.Body, largest_buffer: int) -> nodes.Body | None:
    """Return the body with no array much larger than the kernel's tensors, or None if it must have one."""
    most = 2 * max(ALWAYS_FITTING_LANES, largest_buffer)
    result = chunked(body, lambda segment: most // 2 if nodes.lanes_of(segment) > most else None)
    return result if nodes.lanes_of(result) <= 4 * most else None


@dataclass(frozen=True)
class CpuSchedule:
    patterns: WritePatterns
    cells: Callable[[Buffer], int]
    retries: bool = False  # this is an exact path that may try the fast one first
    copies_tensors: bool = False  # XLA cannot hand a tensor to a scatter as it is

    def scheduled(self, body: nodes.Body) -> nodes.Body:
        """Return the body as a CPU runs it best."""
        result: list[nodes.Node] = []
        for segment, passed_on in segments(body, frozenset()):
            may_retry = self.retries and not passed_on and not self._chunk_size(segment)
            retried = _retried(segment) if may_retry else None
            if retried:
                result.append(retried)
            else:
                result += compacted(chunked(segment, self._chunk_size, passed_on))
        return tuple(result)

    def _chunk_size(self, segment: nodes.Body) -> int | None:
        """Return the lanes in a chunk of a segment, or None to keep it whole."""
        lanes = nodes.lanes_of(segment)
        groups = _groups_of_lanes(segment)
        if groups > 2:
            return max(1, int(lanes / groups))
        updates = [node for node in segment if isinstance(node, nodes.Update)]
        if lanes > 2 * IN_TURN_LANES and any(update.result for update in updates):
            return IN_TURN_LANES
        sums = [self.cells(update.buffer) for update in updates if update.buffer in self.patterns.summed]
        if self.retries and sums and lanes > 4 * max(IN_TURN_LANES, *sums):
            return max(IN_TURN_LANES, *sums)  # only a chunk with a tiny term is then added in turn
        temporaries = temporary_bytes(segment, self.patterns, self.cells, self.copies_tensors)
        return max(1, lanes * CHUNK_BYTES // temporaries) if temporaries > WHOLE_BYTES else None


def _groups_of_lanes(segment: nodes.Body) -> float:
    """Return how many chunks it takes so that no lane of a `Repeat` waits for too many others."""
    groups = 0.0
    for loop in nodes.walk(segment):
        if isinstance(loop, nodes.Repeat):
            together = DIVERGENT_LANES if may_compact(loop) else DIVERGENT_LANES / 8
            groups = max(groups, points(loop.is_inside.axes) / together)
    return groups


def _retried(segment: nodes.Body) -> nodes.Retried | None:
    """Return the segment as one that redoes only its flagged chunks, if it can."""
    # One flag stops a `Repeat` in all lanes.
    has_repeat = any(isinstance(node, nodes.Repeat) for node in nodes.walk(segment))
    if has_repeat or nodes.work(segment) < RETRIED_WORK:
        return None
    axes = [axis for axis in free_axes(segment) if may_redo(segment, axis)]
    if not axes:
        return None
    axis = max(axes, key=lambda axis: min(axis.size, RETRIED_CHUNKS // 4))  # the first that is long enough
    width = chunk_width(segment, axis, nodes.lanes_of(segment) // RETRIED_CHUNKS)
    return nodes.Retried(segment, axis, width, in_chunks((*_undoing(segment), *segment), axis, width))


def _undoing(segment: nodes.Body) -> list[nodes.Node]:
    """Return nodes that put back the old cells, wherever a second run of a segment could tell."""
    read = {access.buffer for access in nodes.accesses(segment) if isinstance(access, nodes.Read)}
    undoing: list[nodes.Node] = []
    for write in (node for node in segment if isinstance(node, nodes.Write)):
        depends_on_data = any(isinstance(part, Array) for part in write.active.parts())
        if write.buffer in read or depends_on_data:
            old = Array(write.buffer.cell, write.address.axes)
            active = Condition(write.active.bounds)
            access = (write.statement, write.address, active, write.order)
            undoing += (nodes.Read(*access, old, is_of_old_memory=True), nodes.Write(*access, old))
    return undoing
