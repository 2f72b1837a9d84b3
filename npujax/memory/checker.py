"""Replays the events of a run against the rules on sync calls, races, caches and uninitialized memory.

Terms that other modules define: *cell* and *site* in `events.py`, *lane* (a thread, or a core outside SIMT
code) in `lanes.py`, *tick* (the number of an event) in `order.py`, and *segment* in `segments.py`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from npujax.diagnostics import Diagnostic
from npujax.memory.arrays import Array
from npujax.memory.caches import Caches
from npujax.memory.carrying import Carrying
from npujax.memory.constants import Constants
from npujax.memory.deadlocks import deadlocks
from npujax.memory.events import INVALIDATIONS, WRITES, Access, Event, Memory, Site, SyncCall, SyncKind
from npujax.memory.findings import Findings, Spellings
from npujax.memory.handshakes import Handshakes
from npujax.memory.lanes import Topology, core_of, is_thread
from npujax.memory.order import Order
from npujax.memory.polling import Polling
from npujax.memory.races import Races
from npujax.memory.release_acquire import ReleaseAcquire
from npujax.memory.segments import Segments
from npujax.memory.stages import find_overwrites
from npujax.memory.stalls import Stalls
from npujax.memory.syncs import Syncs
from npujax.memory.uninitialized import UninitializedReads
from npujax.memory.unit_flags import UnitFlags
from npujax.targets import Pipe

_FENCES = (SyncKind.THREADFENCE, SyncKind.THREADFENCE_BLOCK)


class ReplayResult(NamedTuple):
    """What one replay found. It may be provisional.

    Whether a race of stores is an error or a warning depends on their values, which a first run does not
    record. If `needs_values` is not empty after that run, the caller discards `findings`, runs the kernel
    again to record the values stored in those memories, and takes the findings of the second replay.
    """

    findings: list[Diagnostic]
    needs_values: set[Memory]  # the memories with a race that is harmless if its stores have equal values
    is_deadlocked: bool  # `findings` explain a cross-core wait that never ends


class _Rules:
    """All the rules for one memory."""

    def __init__(
        self,
        segments: Segments,
        accesses_by_tick: Mapping[int, Access],
        order: Order,
        carrying: Carrying,
        handshakes: Handshakes,
        findings: Findings,
        spellings: Spellings,
    ) -> None:
        self._segments = segments
        self._order = order
        accesses = list(accesses_by_tick.values())
        sites = {access.site for access in accesses}
        has_values = any(access.values is not None for access in accesses)
        constants = Constants(segments, accesses_by_tick) if has_values else None
        self.races = Races(segments, order, constants, handshakes, findings, spellings)
        has_phases = any(site.phase for site in sites)
        self.unit_flags = UnitFlags(segments.memory, order, findings, spellings) if has_phases else None
        self.caches = None
        self._uninitialized = None
        if segments.memory.is_on_chip:
            self._uninitialized = UninitializedReads(
                segments, accesses, order.topology, carrying, findings, spellings
            )
        elif any(site.pipe is Pipe.S for site in sites):
            self.caches = Caches(segments, accesses, order, spellings)
        self._polling = Polling(segments, accesses, order) if any(site.polls for site in sites) else None
        self._has_observed_atomics = any(site.observes for site in sites)

    def access(self, access: Access) -> None:
        """Apply each rule to one access. The order of the stages matters."""
        site = access.site
        segments, lanes = self._segments.touched(access)
        if self._uninitialized:
            self._uninitialized.access(access, segments, lanes)
        if site.kind in INVALIDATIONS:  # it moves no data, so no other rule applies
            return
        # The clocks must be up to date before the rules below ask what precedes this access.
        by_threads = is_thread(access.lanes.item(0))
        if site.pipe.is_in_order and not by_threads:
            self._order.pipe_barrier(core_of(access.lanes), site.pipe)
        if self.unit_flags:
            self.unit_flags.access(access)
        if self.caches:
            self.caches.access(access, segments, lanes)
        if self._polling:
            # Polling races with the write by design, so scalar reads of a polled element are exempt.
            reads_flag = self._polling.access(site, segments, lanes)
            if reads_flag.any():
                segments = segments[~reads_flag]
                lanes = lanes[~reads_flag]
                access = self._segments.access_to(site, segments, lanes)
        self.races.access(access, segments, lanes)
        # This comes last, because what an atomic acquires orders only the accesses after it.
        may_pass_on_order = by_threads and site.kind == "atomic" and self._has_observed_atomics
        if self._order.release_acquire and may_pass_on_order:
            self._order.release_acquire.atomic(access)


class Replay:
    """Checks the events of one run, and tells which cells they touched.

    Each core's events must be in the order of issue. A wait may come before the sets that satisfy it.
    """

    def __init__(self, events: Sequence[Event], topology: Topology) -> None:
        self._events = events
        self._topology = topology
        self._accesses = _accesses_by_memory(events)
        self._segments = {memory: Segments(memory, self._accesses_to(memory)) for memory in self._accesses}

    def check(
        self, spellings: Spellings, auto_ids: Mapping[int, Sequence[int]], is_whole: bool
    ) -> ReplayResult:
        """Return what the rules find.

        `auto_ids` maps the id that stands for a tile with `mutex_ids="auto"` (see `ir.Sync`) to the mutexes
        that it locks. `is_whole` says that the events cover the kernel to its end, so that a wait which
        is still held, or a flag which is still set, is a fault.
        """
        findings = Findings()
        stalls = Stalls(self._events, self._topology, auto_ids)
        events = [event for _, event in stalls.passed]
        handshakes = Handshakes(stalls.passed, self._topology)
        release_acquire = ReleaseAcquire() if self._needs_release_acquire() else None
        order = Order(self._topology, release_acquire, any(map(self._joins_some_blocks, set(events))))
        syncs = Syncs(order, auto_ids, findings, spellings)
        carrying = Carrying()
        rules = {
            memory: _Rules(self._segments[memory], accesses, order, carrying, handshakes, findings, spellings)
            for memory, accesses in _accesses_by_memory(events).items()
        }
        _apply(events, order, syncs, rules)
        find_overwrites(self._events, self._segments, self._topology, findings)
        has_ended = is_whole and not stalls.held
        syncs.finish(has_ended)
        for each in rules.values():
            if has_ended and each.unit_flags:
                each.unit_flags.finish()
        stuck = deadlocks(stalls, self._topology, spellings) if is_whole else []
        found = stuck + findings.merged()
        for each in rules.values():
            # Racing accesses also look like a missing `dcci` or a shared line, so only the race is reported.
            if each.caches and not each.races.has_any:
                found += each.caches.findings.merged()
        needs_values = {memory for memory, each in rules.items() if each.races.needs_values}
        return ReplayResult(found, needs_values, bool(stuck))

    def touched(self, memory: Memory) -> Array:
        """Return for each cell whether anything read or wrote it.

        This shows a kernel that walks a strided view as if it were dense, and so touches the gaps.
        """
        segments = self._segments_of(memory)
        return segments.per_cell(_is_touched(segments, self._accesses_to(memory)))

    def first_site(self, memory: Memory) -> Site:
        return self._accesses_to(memory)[0].site

    def writers(self, memory: Memory) -> Array:
        """Return for each cell the id of the lane that last wrote it, or 0, which is the id of no lane."""
        segments = self._segments_of(memory)
        writers = np.zeros(segments.count, np.int32)
        for access in self._writes_to(memory):
            touched, lanes = segments.touched(access)
            writers[touched] = lanes
        return segments.per_cell(writers)

    def unwritten(self, memory: Memory) -> tuple[int, int]:
        """Return how many cells nothing wrote, and the first such cell. Ignore the cell if the count is 0."""
        segments = self._segments_of(memory)
        is_written = _is_touched(segments, self._writes_to(memory))
        return segments.count_cells(~is_written), int(segments.first_cell(is_written.argmin()))

    def _writes_to(self, memory: Memory) -> list[Access]:
        return [access for access in self._accesses_to(memory) if access.site.kind in WRITES]

    def _accesses_to(self, memory: Memory) -> list[Access]:
        return list(self._accesses.get(memory, {}).values())

    def _segments_of(self, memory: Memory) -> Segments:
        return self._segments.get(memory) or Segments(memory, ())

    def _joins_some_blocks(self, event: Event) -> bool:
        """Whether an event orders cores of different blocks, but is no barrier for all cores."""
        if not isinstance(event, SyncCall) or not event.waits_for_all_blocks:
            return False
        return event.kind is SyncKind.CROSS_CORE_WAIT or event.lanes.size < self._topology.core_count

    def _needs_release_acquire(self) -> bool:
        """Whether polling, fences or groups may order anything. If not, the replay keeps no sparse clocks."""
        events = set(self._events)
        kinds = {event.kind for event in events if isinstance(event, SyncCall)}
        if SyncKind.GROUP_SYNC in kinds:
            return True
        sites = {event.site for event in events if isinstance(event, Access)}
        has_fences = not kinds.isdisjoint(_FENCES)
        return any(site.polls or (site.observes and has_fences) for site in sites)


def _apply(events: Sequence[Event], order: Order, syncs: Syncs, rules: Mapping[Memory, _Rules]) -> None:
    """Hand each event in turn to the rules that it concerns."""
    caches = [each.caches for each in rules.values() if each.caches]
    unit_flags = [each.unit_flags for each in rules.values() if each.unit_flags]
    for tick, event in enumerate(events, start=1):
        order.tick = tick
        if isinstance(event, SyncCall):
            syncs.call(event)
            for cache in caches:
                cache.call(event)
            continue
        rules[event.site.memory].access(event)
        if event.site.pipe is Pipe.FIX and event.site.kind in WRITES:
            for flags in unit_flags:
                flags.transfer_writes(event)


def _accesses_by_memory(events: Sequence[Event]) -> dict[Memory, dict[int, Access]]:
    """Return the accesses among the events, by memory and tick."""
    accesses: dict[Memory, dict[int, Access]] = defaultdict(dict)
    for tick, event in enumerate(events, start=1):
        if isinstance(event, Access):
            accesses[event.site.memory][tick] = event
    return dict(accesses)


def _is_touched(segments: Segments, accesses: Sequence[Access]) -> Array:
    """Return for each segment whether one of the accesses touches it."""
    is_touched = np.zeros(segments.count, bool)
    for access in accesses:
        touched, _ = segments.touched(access)
        is_touched[touched] = True
    return is_touched
