"""Finds what each core's data cache does to the outer kernel's reads and writes of single tensor elements.

Such an access works on the core's own *copy* of a 64-byte line. A store reaches memory, and a copy is
dropped, only at a `dcci` or at the end of the kernel, and then the whole line is written back. Transfers and
SIMT code bypass this cache. Every tensor is taken to start a line.

The rules take `segments` and `lanes` as `Segments.touched` returns them. `slots` and `copies` are indexed
alike, with an entry for each pair of a lane and a watched segment or line.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npujax.diagnostics import Diagnostic, warning
from npujax.memory.arrays import Array, look_up, ragged_indices
from npujax.memory.events import WRITES, Access, Site, SyncCall, SyncKind
from npujax.memory.findings import Findings, Spellings, line_of
from npujax.memory.lanes import core_of
from npujax.memory.order import Order
from npujax.memory.race_reports import actor, verb
from npujax.memory.segments import Segments
from npujax.targets import CACHE_LINE_BYTES, Pipe

_UNCACHED = -1  # stands in for the number of a copy where a write bypasses the cache


class _LastWrites:
    """For each slot, the last write: its tick, lane id and site, and the cached copy that it went to."""

    def __init__(self, count: int) -> None:
        self.ticks = np.zeros(count, np.int64)
        self.lanes = np.zeros(count, np.int32)
        self.sites = np.empty(count, object)
        self.copies = np.full(count, _UNCACHED)

    def record(self, slots: Array, tick: int, lanes: Array, site: Site, copies: Array | int) -> None:
        self.ticks[slots] = tick
        self.lanes[slots] = lanes
        self.sites[slots] = site
        self.copies[slots] = copies

    def last(self, slot: int) -> tuple[Site, int]:
        return self.sites[slot], int(self.lanes[slot])

    def is_by_other_core(self, slots: Array, lanes: Array) -> Array:
        is_other: Array = core_of(self.lanes[slots]) != core_of(lanes)
        return is_other


class Caches:
    """The copies of one tensor's lines in all cores' caches.

    Only the segments and lines that scalar code touches are watched. A *slot* is the position of a segment in
    `_watched`, or of a line in `_lines`. A copy has a key that combines its line and its core, and its number
    is the position of that key in `_keys`.
    """

    def __init__(
        self, segments: Segments, accesses: Sequence[Access], order: Order, spellings: Spellings
    ) -> None:
        self.findings = Findings()
        self._segments = segments
        self._order = order
        self._topology = order.topology
        self._spellings = spellings
        self._core_count = order.topology.core_count
        self._cells_per_line = CACHE_LINE_BYTES // segments.memory.cell_bytes
        scalar = [segments.touched(access) for access in accesses if access.site.pipe is Pipe.S]
        self._watched = np.unique(np.concatenate([touched for touched, _ in scalar]))
        keys = [self._key(self._line_of(touched), lanes) for touched, lanes in scalar]
        self._keys = np.unique(np.concatenate(keys))
        self._lines = np.unique(self._keys // self._core_count)
        self._segment_writes = _LastWrites(self._watched.size)
        self._cached_line_writes = _LastWrites(self._lines.size)
        self._uncached_line_writes = _LastWrites(self._lines.size)
        # The rest hold ticks. `_cache_flushed` is indexed by core, and the others by copy.
        self._cache_flushed = np.zeros(self._core_count, np.int64)  # the last dcci of the whole cache
        self._line_flushed = np.zeros(self._keys.size, np.int64)  # the last dcci of this line alone
        # Its last write-back before `sync_all`.
        self._flushed_before_epoch = np.zeros(self._keys.size, np.int64)
        self._fetched = np.full(self._keys.size, -1)  # when the line last came into the cache
        self._epoch_of_fetch = np.zeros(self._keys.size, np.int64)  # the last `sync_all` before that

    def _line_of(self, segments: Array) -> Array:
        lines: Array = self._segments.first_cell(segments) // self._cells_per_line
        return lines

    def _key(self, lines: Array, lanes: Array) -> Array:
        keys: Array = lines.astype(np.int64) * self._core_count + core_of(lanes)
        return keys

    def _flushed(self, copies: Array) -> Array:
        """Return the tick at which each copy was last written back."""
        cores = self._keys[copies] % self._core_count
        return np.maximum(self._line_flushed[copies], self._cache_flushed[cores])

    def call(self, call: SyncCall) -> None:
        """Update the caches for a sync call. `Syncs` must have applied the call to the clocks already."""
        tick = self._order.tick
        if self._order.epoch == tick:
            self._flushed_before_epoch = self._flushed(np.arange(self._keys.size))
        if call.kind is not SyncKind.DCCI:
            return
        if not call.ids:
            self._cache_flushed[core_of(call.lanes)] = tick
        elif call.memory is self._segments.memory:
            has_copy, copies = look_up(self._keys, self._key(call.ids[0], call.lanes))
            self._line_flushed[copies[has_copy]] = tick

    def access(self, access: Access, segments: Array, lanes: Array) -> None:
        site = access.site
        tick = self._order.tick
        is_watched, positions = look_up(self._watched, segments)
        slots = positions[is_watched]
        lanes = lanes[is_watched]
        if site.pipe is not Pipe.S:
            self._find_unflushed(site, slots, lanes)
            if site.kind in WRITES:
                self._segment_writes.record(slots, tick, lanes, site, _UNCACHED)
                self._write_uncached(access)
            return
        copies = np.searchsorted(self._keys, self._key(self._line_of(self._watched[slots]), lanes))
        misses = copies[self._fetched[copies] < self._flushed(copies)]
        self._fetched[misses] = tick
        self._epoch_of_fetch[misses] = self._order.epoch
        if site.kind in WRITES:
            self._segment_writes.record(slots, tick, lanes, site, copies)
            self._write_cached(site, lanes, copies)
        else:
            self._find_unflushed(site, slots, lanes)
            self._find_stale(site, slots, lanes, copies)

    def _is_across_barrier(self, writes: _LastWrites, slots: Array, lanes: Array) -> Array:
        """Whether each write was made by another core than the lane's, before the last barrier."""
        return writes.is_by_other_core(slots, lanes) & (writes.ticks[slots] < self._order.epoch)

    def _is_unflushed(self, writes: _LastWrites, slots: Array, lanes: Array) -> Array:
        """Whether each write may still lie in its core's cache, as far as the lane can tell."""
        copies = writes.copies[slots]
        is_across_barrier = self._is_across_barrier(writes, slots, lanes)
        flushed = np.where(is_across_barrier, self._flushed_before_epoch[copies], self._flushed(copies))
        return (copies != _UNCACHED) & (flushed < writes.ticks[slots])

    def _find_unflushed(self, site: Site, slots: Array, lanes: Array) -> None:
        """Report a scalar store that this access may not see, because it has not been written back."""
        writes = self._segment_writes
        is_hidden = self._is_unflushed(writes, slots, lanes)
        if site.pipe is Pipe.S:
            is_hidden &= writes.is_by_other_core(slots, lanes)
        if not is_hidden.any():
            return
        first = is_hidden.argmax()
        store, writer = writes.last(slots[first])
        place, details = self._segments.describe(store, self._watched[[slots[first]]])
        details |= self._topology.details(writer)
        message = (
            f"this store to {place} may still lie in the data cache of {self._core_name(writer)} when "
            f"{actor(site, lanes[first], self._topology)} {verb(site)} it at {line_of(site.at, store.at)}"
        )
        flush = self._spellings.flush_cache
        hint = f"call {flush} on the tensor after the store, and before the barrier or the flag"
        self._add(warning("missing-dcci", message, store.at, help=hint, **details), is_hidden)

    def _find_stale(self, site: Site, slots: Array, lanes: Array, copies: Array) -> None:
        """Report a scalar read from a copy that may have been fetched before the last write."""
        writes = self._segment_writes
        is_across_barrier = self._is_across_barrier(writes, slots, lanes)
        fetched = np.where(is_across_barrier, self._epoch_of_fetch[copies], self._fetched[copies])
        is_stale = (writes.copies[slots] != copies) & (fetched < writes.ticks[slots])
        if not is_stale.any():
            return
        first = is_stale.argmax()
        store, writer = writes.last(slots[first])
        place, details = self._segments.describe(site, self._watched[[slots[first]]])
        details |= self._topology.details(lanes[first])
        message = (
            f"this may read an old value of {place}: {self._core_name(lanes[first])} has had its line in "
            f"the data cache since before {actor(store, writer, self._topology)} wrote it at "
            f"{line_of(store.at, site.at)}"
        )
        flush = self._spellings.flush_cache
        hint = f"call {flush} on the tensor before this read, and after the barrier or the flag"
        self._add(warning("missing-dcci", message, site.at, help=hint, **details), is_stale)

    def _write_cached(self, site: Site, lanes: Array, copies: Array) -> None:
        slots = np.searchsorted(self._lines, self._keys[copies] // self._core_count)
        cached = self._cached_line_writes
        for writes in (cached, self._uncached_line_writes):
            is_recent = writes.ticks[slots] > self._epoch_of_fetch[copies]
            may_clash = is_recent | self._is_unflushed(writes, slots, lanes)
            self._find_shared_line(writes, site, slots, lanes, may_clash)
        cached.record(slots, self._order.tick, lanes, site, copies)
        # Two cores may also store into one line within this one access.
        self._find_shared_line(cached, site, slots, lanes, True)

    def _write_uncached(self, access: Access) -> None:
        starts = np.searchsorted(self._lines, access.starts // self._cells_per_line)
        stops = np.searchsorted(self._lines, (access.range_stops() - 1) // self._cells_per_line, "right")
        ranges, steps = ragged_indices(stops - starts)
        slots = starts[ranges] + steps
        lanes = access.lanes[ranges]
        cached = self._cached_line_writes
        may_clash = (cached.ticks[slots] > self._order.epoch) | self._is_unflushed(cached, slots, lanes)
        self._find_shared_line(cached, access.site, slots, lanes, may_clash)
        # If several cores write one line, remember a core without a cached copy: its write can be lost.
        has_copy, _ = look_up(self._keys, self._key(self._lines[slots], lanes))
        tick = self._order.tick
        for chosen in (has_copy, ~has_copy):
            self._uncached_line_writes.record(slots[chosen], tick, lanes[chosen], access.site, _UNCACHED)

    def _find_shared_line(
        self, writes: _LastWrites, site: Site, slots: Array, lanes: Array, may_clash: Array | bool
    ) -> None:
        """Report a line that two cores write, at least one of them through its cache."""
        is_shared = may_clash & writes.is_by_other_core(slots, lanes)
        if not is_shared.any():
            return
        first = is_shared.argmax()
        present = (site, lanes[first])
        past = writes.last(slots[first])
        store, writer = present if site.pipe is Pipe.S else past  # the one that went through the cache
        other, other_lane = past if site.pipe is Pipe.S else present
        memory = self._segments.memory
        start = int(self._lines[slots[first]]) * CACHE_LINE_BYTES
        stop = min(start + CACHE_LINE_BYTES, memory.cells * memory.cell_bytes)
        name, index = store.locate(start)
        message = (
            f"{self._core_name(writer)} stores into the cache line at {name}{list(index)}, and so does "
            f"{actor(other, other_lane, self._topology)} at {line_of(other.at, store.at)}; "
            "a core writes a line back whole, so the device may lose a store"
        )
        store_tile = self._spellings.store_tile
        hint = f"give each core {CACHE_LINE_BYTES} bytes of its own, or store from a tile with {store_tile}"
        details = {"index": index, "byte_range": (start, stop), **self._topology.details(writer)}
        self._add(warning("shared-cache-line", message, store.at, help=hint, **details), is_shared)

    def _core_name(self, lane: int) -> str:
        return self._topology.name(core_of(lane))

    def _add(self, finding: Diagnostic, is_met: Array) -> None:
        self.findings.add((finding.help, finding.file, finding.line), int(np.count_nonzero(is_met)), finding)
