"""Release-acquire order: the order that fences and atomics give.

A thread writes, calls a fence, and then does an atomic. That *releases* its writes: a thread that later does
an atomic on the same element, and uses the old value, *acquires* them.

A vector clock with an entry for every thread in every thread would be far too large. So a clock is a node in
a graph, which is flattened only for accesses that nothing else orders.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from npujax.memory.arrays import Array
from npujax.memory.events import Access, Memory
from npujax.memory.lanes import core_of, thread_of
from npujax.targets import Pipe

Worker = int | tuple[int, Pipe]  # the lane id of a thread, or a core and one of its pipes
Progress = tuple[tuple[Worker, int], ...]  # pairs a worker with the tick up to which its work is over

# How many flattened clocks are kept. A lock passes from holder to holder, so the newest are the useful ones.
_CACHED = 32
# The *scope* of a fence says who can acquire its writes: `_DEVICE` for all cores, or else the number of one
# core.
_DEVICE = -1
_WARP_SIZE = 32


@dataclass(frozen=True, eq=False)
class SparseClock:
    """The maximum of its own entries and of the clocks in `sources`. None stands for an empty clock."""

    sources: tuple[SparseClock, ...]
    entries: Progress = ()


def joined(a: SparseClock | None, b: SparseClock | None) -> SparseClock | None:
    """Return the maximum of two clocks, without a new node if one plainly includes the other."""
    if a is None or b is None or a is b:
        return a or b
    if b in a.sources:
        return a
    if a in b.sources:
        return b
    return SparseClock((a, b))


class _ThreadClocks:
    """The clock that all threads of a core share, and by lane id the clocks of threads that are ahead."""

    def __init__(self) -> None:
        self.common: SparseClock | None = None
        self.own: dict[int, SparseClock | None] = {}

    def of(self, lane: int) -> SparseClock | None:
        return self.own.get(lane, self.common)

    def join(self) -> None:
        """Give every thread the maximum of all their clocks."""
        distinct = tuple(dict.fromkeys(filter(None, self.own.values())))
        if distinct:
            self.common = joined(self.common, SparseClock(distinct))
        self.own = {}

    def join_group(self, lanes: Sequence[int], entries: Progress = ()) -> None:
        """Give these threads the maximum of their clocks and of the entries."""
        distinct = tuple(dict.fromkeys(filter(None, map(self.of, lanes))))
        if distinct or entries:
            self.own |= dict.fromkeys(lanes, SparseClock(distinct, entries))


class ReleaseAcquire:
    """What each pipe and thread has acquired, and what has been released through each element."""

    def __init__(self) -> None:
        self._acquired: dict[tuple[int, Pipe], _ThreadClocks] = defaultdict(_ThreadClocks)  # by core and pipe
        self._fenced: dict[tuple[int, int], _ThreadClocks] = defaultdict(_ThreadClocks)  # by core and scope
        self._released: dict[tuple[Memory, int, int], SparseClock | None] = {}  # by memory, cell and scope
        self._releases_seen: set[tuple[Memory, int, SparseClock]] = set()
        self._flattened: dict[SparseClock, dict[Worker, int]] = {}

    def lane_clock(self, lane: int, pipe: Pipe) -> SparseClock | None:
        return self._acquired[core_of(lane), pipe].of(lane)

    def pipe_clock(self, core: int, pipe: Pipe) -> SparseClock | None:
        return self._acquired[core, pipe].common

    def acquire(self, core: int, pipe: Pipe, clock: SparseClock | None) -> None:
        """Put all that `clock` covers before the later work of a pipe."""
        clocks = self._acquired[core, pipe]
        clocks.common = joined(clocks.common, clock)

    def join_pipes(self, core: int, pipes: Sequence[Pipe]) -> None:
        """Let each of the pipes acquire what any of them has acquired."""
        for clock in [self.pipe_clock(core, pipe) for pipe in pipes]:
            for pipe in pipes:
                self.acquire(core, pipe, clock)

    def join_threads(self, core: int) -> None:
        """Let what one thread of a core has acquired or fenced hold for all of them."""
        self._acquired[core, Pipe.V].join()
        for scope in (core, _DEVICE):
            if (core, scope) in self._fenced:
                self._fenced[core, scope].join()

    def group_barriers(self, lanes: Array, masks: Array, tick: int) -> None:
        """Order the work so far of each group before its later work. A group is one mask in one warp."""
        groups: dict[tuple[int, int, int], list[int]] = defaultdict(list)
        for lane, mask in zip(lanes.tolist(), masks.tolist(), strict=True):
            groups[core_of(lane), thread_of(lane) // _WARP_SIZE, mask].append(lane)
        for (core, _, _), members in groups.items():
            self._acquired[core, Pipe.V].join_group(members, tuple((lane, tick) for lane in members))
            for scope in (core, _DEVICE):
                if (core, scope) in self._fenced:
                    self._fenced[core, scope].join_group(members)

    def fence(self, lanes: Array, is_for_device: bool, tick: int, progress: Mapping[int, Progress]) -> None:
        """Record what the next atomics of these threads release.

        `progress` has for each core the work of pipes that is over before its threads run.
        """
        pipe_clocks = {core: SparseClock((), entries) for core, entries in progress.items()}
        for lane in lanes.tolist():
            core = core_of(lane)
            fenced = self._fenced[core, _DEVICE if is_for_device else core]
            sources = filter(None, (pipe_clocks[core], self.lane_clock(lane, Pipe.V), fenced.common))
            fenced.own[lane] = SparseClock(tuple(sources), ((lane, tick),))

    def atomic(self, access: Access) -> None:
        """Let each thread acquire what was released through its element, and release what it has fenced."""
        if not self._fenced:
            return
        memory = access.site.memory
        threads_pipe = Pipe.V  # looked up once, since the loop runs for every thread
        for lane, cell in zip(access.lanes.tolist(), access.starts.tolist(), strict=True):
            core = core_of(lane)
            for scope in (_DEVICE, core):
                released = self._released.get((memory, cell, scope))
                if released and access.site.observes:
                    acquired = self._acquired[core, threads_pipe]
                    acquired.own[lane] = joined(acquired.of(lane), released)
                fenced = self._fenced.get((core, scope))
                clock = fenced.of(lane) if fenced else None
                if clock and (memory, cell, clock) not in self._releases_seen:
                    self._releases_seen.add((memory, cell, clock))
                    self._released[memory, cell, scope] = joined(released, clock)

    def flatten(self, root: SparseClock) -> dict[Worker, int]:
        """Return the tick up to which the work of each thread and pipe is over, by this clock."""
        if root in self._flattened:
            return self._flattened[root]
        ticks: dict[Worker, int] = {}
        pending = [root]
        seen = {root}
        while pending:
            node = pending.pop()
            cached = self._flattened.get(node)
            entries = node.entries if cached is None else cached.items()
            for worker, tick in entries:
                if tick > ticks.get(worker, 0):
                    ticks[worker] = tick
            if cached is None:
                unseen = [source for source in node.sources if source not in seen]
                seen.update(unseen)
                pending += unseen
        if len(self._flattened) == _CACHED:
            oldest = next(iter(self._flattened))
            del self._flattened[oldest]
        self._flattened[root] = ticks
        return ticks
