"""Builds the happens-before graph of a run's log, and sorts it topologically.

The edges are program order, barriers, conflicting accesses, and a proposed order of each chain. The proposal
is legal if the graph has no cycle. Every read then follows the write that it saw in the emulator, so threads
that were interleaved in the sorted order would do just what the run did.

*Ranks* are indexed by the rows of the trace, and give each row's place in such an order.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npujax.golden.atomics.groups import first_of, numbered, occurrence, sorted_by, starts_run
from npujax.golden.atomics.logged import Kind
from npujax.golden.atomics.trace import Trace
from npujax.golden.numbers import Array
from npujax.kernel.analysis.buffers import Buffer
from npujax.kernel.ir import WARP_SIZE

Edges = tuple[Array, Array]  # parallel arrays: each node of the first comes before its node of the second


@dataclass(frozen=True, eq=False)
class Stages:
    """A partial order, as parallel arrays: within a group, each row follows all the rows of a lower stage."""

    rows: Array
    group: Array
    stage: Array


def phases(trace: Trace, buffer: Buffer) -> Stages:
    """Return the order of a buffer's accesses, with one group for each cell.

    A stage is a stretch of accesses that may be reordered: all reads, all equal writes, or all atomics.
    """
    rows = trace.rows_on(buffer)
    rows = rows[sorted_by(trace.cell[rows])]
    kind = trace.kind[rows]
    keys = [trace.cell[rows], kind, np.where(kind == Kind.WRITE, trace.columns["value"][rows], 0)]
    if buffer.is_on_chip:  # tile operations, which are not logged, may change UB between two launches
        block = trace.lane // trace.width
        by_block = sorted_by(block)
        launch = np.empty(len(trace), np.int64)
        launch[by_block] = np.cumsum(trace.lane[by_block] % trace.width == trace.width - 1)
        keys.append(launch[rows])
    return Stages(rows, keys[0], np.cumsum(starts_run(*keys)))


class Precedence:
    """The edges between a trace's rows: program order, barriers, and accesses that conflict."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._conflicts = [_contested(phases(trace, buffer)) for buffer in trace.dependence.watched]
        # A row that meets no other lane's can be left out.
        matters = trace.kind >= Kind.WARP_SYNC
        for conflicts in self._conflicts:
            matters[conflicts.rows] = True
        for counter in trace.dependence.counters:
            matters[trace.atomics_on(counter)] = True
        self._rows = np.flatnonzero(matters)

    def ranks(self, chains: Sequence[Stages]) -> Array:
        """Return each row's place in a legal order that has these chains, or -1 where a cycle leaves none."""
        return self._sorted([*chains, *self._conflicts], [*self._promised, *self._in_warps])

    def proposed_ranks(self, chains: Sequence[Stages]) -> Array:
        """Return ranks for a run that is still to be made; -1 where a cycle leaves none.

        Conflicts between plain accesses are ignored, since new old values may change their addresses.
        """
        return self._sorted(chains, [*self._promised, *self._in_warps])

    def allows(self, ranks: Array, chains: Sequence[Stages]) -> bool:
        """Whether these ranks of the rows are a legal order that has these chains."""
        if any((ranks[before] >= ranks[after]).any() for before, after in (*self._promised, *self._in_warps)):
            return False
        for stages in (*chains, *self._conflicts, self._grid_barriers):
            order = sorted_by(stages.group, ranks[stages.rows], -stages.stage.astype(np.int64))
            if ((np.diff(stages.stage[order]) < 0) & ~starts_run(stages.group[order])[1:]).any():
                return False
        return True

    def promised_ranks(self, chains: Sequence[Stages]) -> Array:
        """Return ranks under only the edges that every order has: program order and barriers.

        So a -1, which marks a cycle or what follows one, proves that these orders of the chains are illegal.
        """
        return self._sorted(chains, self._promised)

    @functools.cached_property
    def _promised(self) -> list[Edges]:
        """The edges of program order, and those of a block's barriers."""
        trace = self._trace
        rows = self._rows[trace.kind[self._rows] != Kind.WARP_SYNC]
        lane = trace.lane[rows]
        by_lane = rows[sorted_by(lane)]
        follows = ~starts_run(trace.lane[by_lane])[1:]
        is_barrier = (trace.kind[rows] >= Kind.BLOCK_SYNC) | (lane % trace.width == trace.width - 1)
        return [
            (by_lane[:-1][follows], by_lane[1:][follows]),
            *_around(rows, lane // trace.width, is_barrier),
        ]

    @functools.cached_property
    def _in_warps(self) -> list[Edges]:
        """The edges of the statements that a warp runs together."""
        trace = self._trace
        is_sync = trace.kind[self._rows] == Kind.WARP_SYNC
        if not is_sync.any():
            return []
        block, thread = np.divmod(trace.lane[self._rows], trace.width)
        warp = block * trace.width + thread // WARP_SIZE
        in_thread = thread != trace.width - 1
        return _around(self._rows[in_thread], warp[in_thread], is_sync[in_thread])

    @functools.cached_property
    def _grid_barriers(self) -> Stages:
        """Each block's nth `sync_all` is left only when all blocks have arrived at theirs."""
        trace = self._trace
        rows = np.flatnonzero(trace.kind >= Kind.GRID_ARRIVE)
        return Stages(rows, occurrence(trace.lane[rows], trace.kind[rows]), trace.kind[rows])

    def _sorted(self, staged: Sequence[Stages], fixed: Sequence[Edges]) -> Array:
        """Return each row's rank in a topological order of these stages and edges; -1 after a cycle."""
        nodes = np.full(len(self._trace), -1)
        nodes[self._rows] = np.arange(self._rows.size)
        edges = [(nodes[before], nodes[after]) for before, after in fixed]
        count = self._rows.size
        for stages in (*staged, self._grid_barriers):
            more, count = _between(nodes[stages.rows], stages, count)
            edges += more
        before, after = (np.concatenate(part) for part in zip(*edges, strict=True))
        ranks = np.zeros(len(self._trace), np.int64)
        ranks[self._rows] = _topological_ranks(before, after, count, self._rows.size)[: self._rows.size]
        return ranks


def _contested(stages: Stages) -> Stages:
    """Return only the groups that have more than one stage. The rows must be sorted by group and stage."""
    group = np.cumsum(starts_run(stages.group)) - 1
    kept = np.bincount(group[starts_run(stages.stage)])[group] > 1
    return Stages(stages.rows[kept], stages.group[kept], stages.stage[kept])


def _around(rows: Array, group: Array, is_barrier: Array) -> list[Edges]:
    """Return edges that put each row after the last barrier of its group, and before the next."""
    order = sorted_by(group)
    barriers = np.flatnonzero(is_barrier[order])
    rows = rows[order]
    group = group[order]
    edges = []
    for side, shift in (("left", -1), ("right", 0)):
        nearest = np.searchsorted(barriers, np.arange(rows.size), side) + shift  # type: ignore[call-overload]
        members = np.flatnonzero((nearest >= 0) & (nearest < barriers.size))
        members = members[group[barriers[nearest[members]]] == group[members]]
        pair = (rows[barriers[nearest[members]]], rows[members])
        edges.append(pair if side == "left" else pair[::-1])
    return edges


def _between(nodes: Array, stages: Stages, count: int) -> tuple[list[Edges], int]:
    """Return edges from each stage to the next, and the new number of nodes.

    `nodes` is parallel to `stages.rows`. The graph has `count` nodes so far, and this may add some.
    """
    if not nodes.size:
        return [], count
    stage = numbered(stages.group, stages.stage)
    sizes = np.bincount(stage)
    first = first_of(stage, sizes.size)
    # A stage of several rows gets an extra node as its end, so two stages need m + n edges, not m * n.
    is_shared = sizes > 1
    ends = np.where(is_shared, count + np.cumsum(is_shared) - 1, nodes[first])
    shares = is_shared[stage]
    follows = ~starts_run(stages.group[first])[stage]
    edges = [(nodes[shares], ends[stage[shares]]), (ends[stage[follows] - 1], nodes[follows])]
    return edges, count + int(is_shared.sum())


def _topological_ranks(before: Array, after: Array, count: int, rows: int) -> Array:
    """Return the rank of each of `count` nodes in a topological order; -1 on or after a cycle.

    Edge i runs from `before[i]` to `after[i]`. The first `rows` nodes keep their order as far as possible.
    """
    order = sorted_by(before)
    bounds = np.searchsorted(before[order], np.arange(count + 1)).tolist()
    successors = after[order].tolist()
    waits = np.bincount(after, minlength=count)
    waits[:rows] += 1  # each also waits until the loop below has reached it
    waiting = waits.tolist()
    done = []
    for turn in range(rows):
        waiting[turn] -= 1
        ready = [] if waiting[turn] else [turn]
        for node in ready:  # the list grows while it is walked
            for successor in successors[bounds[node] : bounds[node + 1]]:
                waiting[successor] -= 1
                if not waiting[successor]:
                    ready.append(successor)
        done += ready
    ranks = np.full(count, -1)
    ranks[done] = np.arange(len(done))
    return ranks
