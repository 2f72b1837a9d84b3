"""Replays the events of a run against the rules on sync calls, races, caches and uninitialized memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from npujax.diagnostics import Diagnostic
from npujax.memory.caches import Caches
from npujax.memory.constants import Constants
from npujax.memory.events import INVALIDATIONS, WRITES, Access, Event, Memory, Site, SyncCall, SyncKind
from npujax.memory.findings import Findings, Spellings
from npujax.memory.lanes import Array, Topology, core_of, is_thread
from npujax.memory.order import Order
from npujax.memory.polling import Polling
from npujax.memory.races import Races
from npujax.memory.release_acquire import ReleaseAcquire
from npujax.memory.segments import Segments
from npujax.memory.syncs import Syncs
from npujax.memory.uninitialized import UninitializedReads
from npujax.targets import Pipe

_FENCES = (SyncKind.THREADFENCE, SyncKind.THREADFENCE_BLOCK)


class Verdict(NamedTuple):
    findings: list[Diagnostic]
    needs_values: set[Memory]  # those with a race that is harmless if its stores have equal values


class _Rules:
    """All the rules for one memory."""

    def __init__(
        self,
        segments: Segments,
        accesses_by_tick: Mapping[int, Access],
        order: Order,
        findings: Findings,
        spellings: Spellings,
    ) -> None:
        self._segments = segments
        self._order = order
        accesses = list(accesses_by_tick.values())
        sites = {access.site for access in accesses}
        has_values = any(access.values is not None for access in accesses)
        constants = Constants(segments, accesses_by_tick) if has_values else None
        self.races = Races(segments, order, constants, findings, spellings)
        self.caches = None
        self._uninitialized = None
        if segments.memory.is_on_chip:
            self._uninitialized = UninitializedReads(segments, order.topology, findings, spellings)
        elif any(site.pipe is Pipe.S for site in sites):
            self.caches = Caches(segments, accesses, order, spellings)
        self._polling = Polling(segments, accesses, order) if any(site.polls for site in sites) else None
        self._has_observed_atomics = any(site.observes for site in sites)

    def access(self, access: Access) -> None:
        site = access.site
        segments, lanes = self._segments.touched(access)
        if self._uninitialized:
            self._uninitialized.access(site, segments, lanes)
        if site.kind in INVALIDATIONS:
            return
        by_threads = is_thread(access.lanes[0])
        if site.pipe.is_in_order and not by_threads:
            self._order.pipe_barrier(core_of(access.lanes), site.pipe)
        if self.caches:
            self.caches.access(access, segments, lanes)
        if self._polling:
            reads_flag = self._polling.access(site, segments, lanes)
            if reads_flag.any():
                segments = segments[~reads_flag]
                lanes = lanes[~reads_flag]
                access = self._segments.access_to(site, segments, lanes)
        self.races.access(access, segments, lanes)
        if (
            self._order.release_acquire
            and by_threads
            and site.kind == "atomic"
            and self._has_observed_atomics
        ):
            self._order.release_acquire.atomic(access)


class Replay:
    """The events of one run. Each wait must follow the sets that satisfy it, also those of other cores."""

    def __init__(self, events: Sequence[Event], topology: Topology) -> None:
        self._events = events
        self._topology = topology
        accesses: dict[Memory, dict[int, Access]] = defaultdict(dict)
        for tick, event in enumerate(events, start=1):
            if isinstance(event, Access):
                accesses[event.site.memory][tick] = event
        self._accesses = dict(accesses)  # by memory and tick
        self._segments = {memory: Segments(memory, self._accesses_to(memory)) for memory in accesses}

    def verdict(self, spellings: Spellings, auto_ids: Mapping[int, Sequence[int]], is_whole: bool) -> Verdict:
        """Return what the rules find.

        `auto_ids` gives the mutexes that each automatic id stands for. `is_whole` says that the events cover
        the kernel to its end.
        """
        findings = Findings()
        order = Order(self._topology, ReleaseAcquire() if self._needs_release_acquire() else None)
        syncs = Syncs(order, auto_ids, findings, spellings)
        rules = {
            memory: _Rules(self._segments[memory], accesses, order, findings, spellings)
            for memory, accesses in self._accesses.items()
        }
        caches = [each.caches for each in rules.values() if each.caches]
        for tick, event in enumerate(self._events, start=1):
            order.tick = tick
            if isinstance(event, SyncCall):
                syncs.call(event)
                for cache in caches:
                    cache.call(event)
            else:
                rules[event.site.memory].access(event)
        if is_whole:
            syncs.finish()
        found = findings.merged()
        for each in rules.values():
            if each.caches and not each.races.has_any:  # or they would tell of the race a second time
                found += each.caches.findings.merged()
        return Verdict(found, {memory for memory, each in rules.items() if each.races.needs_values})

    def touched(self, memory: Memory) -> Array:
        """Return whether anything read or wrote each cell."""
        segments = self._segments_of(memory)
        is_touched = np.zeros(segments.count, bool)
        for access in self._accesses_to(memory):
            touched, _ = segments.touched(access)
            is_touched[touched] = True
        return segments.per_cell(is_touched)

    def first_site(self, memory: Memory) -> Site:
        return self._accesses_to(memory)[0].site

    def writers(self, memory: Memory) -> Array:
        """Return the id of the lane that last wrote each cell, or 0."""
        return self._segments_of(memory).per_cell(self._last_writers(memory, np.int32))

    def unwritten(self, memory: Memory) -> tuple[int, int]:
        """Return how many cells nothing wrote, and the first of those."""
        segments = self._segments_of(memory)
        is_written = self._last_writers(memory, bool)
        return segments.count_cells(~is_written), int(segments.first_cell(is_written.argmin()))

    def _accesses_to(self, memory: Memory) -> list[Access]:
        return list(self._accesses.get(memory, {}).values())

    def _segments_of(self, memory: Memory) -> Segments:
        return self._segments.get(memory) or Segments(memory, ())

    def _needs_release_acquire(self) -> bool:
        sites = {event.site for event in self._events if isinstance(event, Access)}
        has_fences = any(isinstance(event, SyncCall) and event.kind in _FENCES for event in self._events)
        return any(site.polls or (site.observes and has_fences) for site in sites)

    def _last_writers(self, memory: Memory, dtype: type) -> Array:
        """Return the id of the lane that last wrote each segment, or 0, as a `dtype`."""
        segments = self._segments_of(memory)
        writers: Array = np.zeros(segments.count, dtype)
        for access in self._accesses_to(memory):
            if access.site.kind in WRITES:
                touched, lanes = segments.touched(access)
                writers[touched] = lanes
        return writers
