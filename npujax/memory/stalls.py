"""Puts the events of a run in an order in which no core passes a wait or a barrier too early.

A run lists each core's events in the order of issue. But a cross-core wait stalls only its pipe, so the list
may have it before the sets that satisfy it. Such an event is *held*, and so is each later event of its core
that shares a *resource* with a held one: a pipe, a flag or a mutex. What is still held at the end never runs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from npujax.memory.arrays import Array
from npujax.memory.counters import CounterKey, all_counters_of, counters_of
from npujax.memory.cross_core import reach
from npujax.memory.events import Access, Event, SyncCall, SyncKind, of_lanes, queues_of
from npujax.memory.lanes import Topology, core_of
from npujax.targets import Pipe

_ALL_LANES = slice(None)
_MEETINGS = (SyncKind.CROSS_CORE_WAIT, SyncKind.SYNC_ALL)
_MUTEX_CALLS = (SyncKind.MUTEX_LOCK, SyncKind.MUTEX_UNLOCK, SyncKind.AUTO_LOCK, SyncKind.AUTO_UNLOCK)


class Issued(NamedTuple):
    """An event, or its part in some lanes, and its position in the run's own list."""

    position: int
    event: Event


class Stalls:
    """The events that run, in order, and those that never do."""

    def __init__(
        self, events: Sequence[Event], topology: Topology, auto_ids: Mapping[int, Sequence[int]]
    ) -> None:
        """`auto_ids` maps the id of a tile with automatic mutexes (see `ir.Sync`) to those mutexes."""
        self.passed: list[Issued] = []
        self.held: list[Issued] = []
        self.waiting: list[SyncCall] = []  # the held waits and barriers that only other cores hold up
        self.counts: Counter[CounterKey] = Counter()
        self._topology = topology
        self._auto_ids = auto_ids
        self._is_stalled: dict[Hashable, Array] = {}  # by resource and core
        self._has_stall = np.zeros(topology.core_count, bool)
        self._may_release = False  # whether a set or an arrival has come since the last look at `waiting`
        for position, event in enumerate(events):
            self._offer(position, event)
            while self._may_release:
                self._release(position)

    def is_ready(self, keys: Sequence[CounterKey]) -> bool:
        """Whether a wait that needs these counters can pass. One without partners never can."""
        return bool(keys) and all(map(self.counts.get, keys))

    def _offer(self, position: int, event: Event) -> None:
        """Pass an event in the lanes that nothing holds up, and hold it in the others."""
        if self.held:
            is_behind = self._is_behind(event)
            if is_behind.any():
                self._hold(position, of_lanes(event, is_behind))
                if is_behind.all():
                    return
                event = of_lanes(event, ~is_behind)
        if isinstance(event, SyncCall) and event.kind in _MEETINGS:
            self._meet(position, event)
            return
        self.passed.append(Issued(position, event))
        if isinstance(event, SyncCall) and event.kind is SyncKind.CROSS_CORE_SET:
            self.counts.update(all_counters_of(self._topology, event))
            self._may_release = True

    def _meet(self, position: int, call: SyncCall) -> None:
        """Pass a wait in the lanes whose counters allow it. Hold it in the others, and a barrier in all."""
        can_pass = np.zeros(call.lanes.size, bool)
        if call.kind is SyncKind.SYNC_ALL:
            self._may_release = True
        else:
            for number, (_, keys) in enumerate(counters_of(self._topology, call)):
                if self.is_ready(keys):
                    can_pass[number] = True
                    for key in keys:
                        self.counts[key] -= 1
        if can_pass.any():
            self.passed.append(Issued(position, of_lanes(call, can_pass)))
        if not can_pass.all():
            waiting = of_lanes(call, ~can_pass)
            self.waiting.append(waiting)
            self._hold(position, waiting)

    def _hold(self, position: int, event: Event) -> None:
        self.held.append(Issued(position, event))
        cores = core_of(event.lanes)
        self._has_stall[cores] = True
        for resource, lanes in self._resources(event):
            if resource not in self._is_stalled:
                self._is_stalled[resource] = np.zeros(self._topology.core_count, bool)
            self._is_stalled[resource][cores[lanes]] = True

    def _is_behind(self, event: Event) -> Array:
        """Return for each lane whether it needs a resource that a held event of its core has."""
        cores = core_of(event.lanes)
        is_behind = np.zeros(cores.size, bool)
        if self._has_stall[cores].any():
            # Pipe S issues the work of all pipes.
            for resource, lanes in ((Pipe.S, _ALL_LANES), *self._resources(event)):
                if resource in self._is_stalled:
                    is_behind[lanes] |= self._is_stalled[resource][cores[lanes]]
        return is_behind

    def _resources(self, event: Event) -> Iterator[tuple[Hashable, Array | slice]]:
        """Yield each resource of an event, with an index of the lanes that need it."""
        if isinstance(event, Access):
            yield event.site.pipe, _ALL_LANES
            if event.site.phase:
                yield "unit flags", _ALL_LANES
            return
        for pipe in queues_of(event.kind, event.pipes):
            yield pipe, _ALL_LANES
        for given, lanes in event.lanes_by_id.items():
            for resource in self._named(event, given):
                yield resource, lanes

    def _named(self, call: SyncCall, given: int) -> list[Hashable]:
        """Return the flag, the counters or the mutexes that an id of a call stands for."""
        if call.kind in _MUTEX_CALLS:
            return [("mutex", number) for number in self._auto_ids.get(given, (given,)) if number >= 0]
        if call.kind in (SyncKind.SYNC_SRC, SyncKind.SYNC_DST):
            return [(call.pipes, given)]
        if call.kind in (SyncKind.CROSS_CORE_SET, SyncKind.CROSS_CORE_WAIT):
            place = call.cores.item(0) % len(self._topology.cores)
            flag, partners, in_all_blocks = reach(self._topology.cores, place, call.mode, given)
            return [(call.kind, flag, partner, in_all_blocks) for partner in partners]
        return []

    def _release(self, position: int) -> None:
        """Offer the held events again, if a wait or a barrier among them can now pass."""
        self._may_release = False
        arrivals = self._complete_barrier()
        if arrivals:
            lanes = np.concatenate([arrival.lanes for arrival in arrivals])
            self.passed.append(Issued(position, replace(arrivals[0], lanes=lanes)))
        elif not any(map(self._has_ready_lane, self.waiting)):
            return
        held = [each for each in self.held if not any(each.event is arrival for arrival in arrivals)]
        self.held = []
        self.waiting = []
        self._is_stalled = {}
        self._has_stall[:] = False
        for each in held:
            self._offer(*each)

    def _has_ready_lane(self, call: SyncCall) -> bool:
        is_wait = call.kind is SyncKind.CROSS_CORE_WAIT
        return is_wait and any(self.is_ready(keys) for _, keys in counters_of(self._topology, call))

    def _complete_barrier(self) -> list[SyncCall]:
        """Return the calls of a barrier at which all its cores have arrived, or none."""
        barriers = [call for call in self.waiting if call.kind is SyncKind.SYNC_ALL]
        for among in dict.fromkeys(call.among for call in barriers):
            arrivals = [call for call in barriers if call.among == among]
            per_block = sum(kind in among for kind in self._topology.cores)
            if sum(call.lanes.size for call in arrivals) == per_block * self._topology.blocks:
                return arrivals
        return []
