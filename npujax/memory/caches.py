"""Finds what each core's data cache does to the outer kernel's reads and writes of single tensor elements.

Such an access works on the core's own copy of a 64-byte line. A store reaches memory, and a copy is dropped,
only at a `dcci` or at the end of the kernel, and then the whole line is written back. Transfers and SIMT code
go past this cache. Every tensor is taken to start a line.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npujax.diagnostics import Diagnostic, warning
from npujax.memory.cells import Pieces
from npujax.memory.events import (
    Access,
    Array,
    Call,
    Findings,
    S,
    Site,
    block_of,
    lane_details,
    line_of,
    spread,
)
from npujax.memory.order import Order
from npujax.memory.race_reports import actor, verb
from npujax.targets import CACHE_LINE_BYTES

_PAST_THE_CACHE = -1  # in place of a copy's number


class _Writes:
    """The last write to each of some places: when, by whom, at which site, and into which copy of a line."""

    def __init__(self, count: int) -> None:
        self.ticks = np.zeros(count, np.int64)
        self.who = np.zeros(count, np.int32)
        self.sites = np.empty(count, object)
        self.copies = np.full(count, _PAST_THE_CACHE)

    def note(self, places: Array, tick: int, who: Array, site: Site, copies: Array | int) -> None:
        self.ticks[places] = tick
        self.who[places] = who
        self.sites[places] = site
        self.copies[places] = copies

    def last(self, place: int) -> tuple[Site, int]:
        return self.sites[place], int(self.who[place])


class Caches:
    """Of one tensor that scalar code touches. A *copy* is one line in one core's cache."""

    def __init__(self, pieces: Pieces, accesses: Sequence[Access], order: Order) -> None:
        self.findings = Findings()
        self._pieces, self._order, self._blocks = pieces, order, len(order.known)
        self._cells_per_line = CACHE_LINE_BYTES // pieces.memory.cell_bytes
        scalar = [pieces.touched(access) for access in accesses if access.site.pipe == S]
        self._watched = np.unique(np.concatenate([touched for touched, _ in scalar]))
        self._keys = np.unique(np.concatenate([self._key(*touched) for touched in scalar]))
        self._lines = np.unique(self._keys // self._blocks)
        self._to_pieces = _Writes(self._watched.size)
        self._scalar_to_lines = _Writes(self._lines.size)
        self._direct_to_lines = _Writes(self._lines.size)
        # Ticks: of each core's last dcci on the whole cache, and of each copy's last dcci on its line alone.
        self._core_flushed = np.zeros(self._blocks, np.int64)
        self._line_flushed = np.zeros(self._keys.size, np.int64)
        self._flushed_by_epoch = np.zeros(self._keys.size, np.int64)  # before the last `sync_all`
        self._fetched = np.full(self._keys.size, -1)
        self._epoch_of_fetch = np.zeros(self._keys.size, np.int64)

    def _key(self, pieces: Array, who: Array) -> Array:
        return self._pieces.first_cells(pieces) // self._cells_per_line * self._blocks + block_of(who)

    def _flushed(self, copies: Array) -> Array:
        return np.maximum(self._line_flushed[copies], self._core_flushed[self._keys[copies] % self._blocks])

    def call(self, call: Call) -> None:
        """Take a call that `Order` has just taken."""
        order, blocks = self._order, block_of(call.who)
        if order.epoch == order.tick:
            self._flushed_by_epoch = self._flushed(np.arange(self._keys.size))
        elif call.name == "dcci" and not call.ids:
            self._core_flushed[blocks] = order.tick
        elif call.name == "dcci" and call.memory is self._pieces.memory:
            _, copies = _look_up(self._keys, call.ids[0].astype(np.int64) * self._blocks + blocks)
            self._line_flushed[copies] = order.tick

    def access(self, access: Access, pieces: Array, who: Array) -> None:
        site, tick = access.site, self._order.tick
        is_watched, places = _look_up(self._watched, pieces)
        pieces, who = pieces[is_watched], who[is_watched]
        writes = site.kind in ("write", "atomic")
        if site.pipe != S:
            self._find_unflushed(site, pieces, places, who)
            if writes:
                self._to_pieces.note(places, tick, who, site, _PAST_THE_CACHE)
                self._write_past_the_cache(access)
            return
        copies = np.searchsorted(self._keys, self._key(pieces, who))
        missed = copies[self._fetched[copies] < self._flushed(copies)]
        self._fetched[missed] = tick
        self._epoch_of_fetch[missed] = self._order.epoch
        if writes:
            self._to_pieces.note(places, tick, who, site, copies)
            self._write_into_copies(site, who, copies)
        else:
            self._find_unflushed(site, pieces, places, who)
            self._find_stale(site, pieces, places, who, copies)

    def _is_held_back(self, writes: _Writes, places: Array, who: Array) -> Array:
        """Whether each of these writes may still lie in its core's cache, as far as `who` can tell."""
        ticks, copies = writes.ticks[places], writes.copies[places]
        is_across_barrier = (block_of(writes.who[places]) != block_of(who)) & (ticks < self._order.epoch)
        flushed = np.where(is_across_barrier, self._flushed_by_epoch[copies], self._flushed(copies))
        return (copies != _PAST_THE_CACHE) & (flushed < ticks)

    def _is_missed(self, writes: _Writes, places: Array, who: Array, copies: Array) -> Array:
        """Whether each copy may have been fetched before that write."""
        ticks = writes.ticks[places]
        is_across_barrier = (block_of(writes.who[places]) != block_of(who)) & (ticks < self._order.epoch)
        fetched = np.where(is_across_barrier, self._epoch_of_fetch[copies], self._fetched[copies])
        return (writes.copies[places] != copies) & (fetched < ticks)

    def _find_unflushed(self, site: Site, pieces: Array, places: Array, who: Array) -> None:
        writes = self._to_pieces
        is_hidden = self._is_held_back(writes, places, who)
        if site.pipe == S:
            is_hidden &= block_of(writes.who[places]) != block_of(who)
        for first in np.flatnonzero(is_hidden)[:1]:
            store, writer = writes.last(places[first])
            place, details = self._pieces.spelled(store, pieces[first : first + 1])
            message = (
                f"this store to {place} may still lie in the data cache of block {block_of(writer)} when "
                f"{actor(site, who[first])} {verb(site)} it at {line_of(site.at, store.at)}"
            )
            hint = "call pl.system.dcci on the tensor after the store, and before the barrier or the flag"
            found = warning("missing-dcci", message, store.at, help=hint, **details, **lane_details(writer))
            self._add(found, is_hidden)

    def _find_stale(self, site: Site, pieces: Array, places: Array, who: Array, copies: Array) -> None:
        writes = self._to_pieces
        is_stale = self._is_missed(writes, places, who, copies)
        for first in np.flatnonzero(is_stale)[:1]:
            store, writer = writes.last(places[first])
            place, details = self._pieces.spelled(site, pieces[first : first + 1])
            message = (
                f"this may read an old value of {place}: block {block_of(who[first])} has had its line in "
                f"the data cache since before {actor(store, writer)} wrote it at {line_of(store.at, site.at)}"
            )
            hint = "call pl.system.dcci on the tensor before this read, and after the barrier or the flag"
            found = warning(
                "missing-dcci", message, site.at, help=hint, **details, **lane_details(who[first])
            )
            self._add(found, is_stale)

    def _write_into_copies(self, site: Site, who: Array, copies: Array) -> None:
        lines = np.searchsorted(self._lines, self._keys[copies] // self._blocks)
        scalar, direct = self._scalar_to_lines, self._direct_to_lines
        for writes in (scalar, direct):
            is_recent = writes.ticks[lines] > self._epoch_of_fetch[copies]
            self._find_shared(writes, site, lines, who, is_recent | self._is_held_back(writes, lines, who))
        scalar.note(lines, self._order.tick, who, site, copies)
        self._find_shared(scalar, site, lines, who, True)  # with another block in this very statement

    def _write_past_the_cache(self, access: Access) -> None:
        stops = access.starts + 1 if access.stops is None else access.stops
        low = np.searchsorted(self._lines, access.starts // self._cells_per_line)
        high = np.searchsorted(self._lines, (stops - 1) // self._cells_per_line, "right")
        runs, steps = spread(high - low)
        lines, who = low[runs] + steps, access.who[runs]
        scalar = self._scalar_to_lines
        is_open = (scalar.ticks[lines] > self._order.epoch) | self._is_held_back(scalar, lines, who)
        self._find_shared(scalar, access.site, lines, who, is_open)
        # Of several blocks at one line, keep one that has no copy of it: that is the one that can lose.
        has_copy, _ = _look_up(self._keys, self._lines[lines] * self._blocks + block_of(who))
        for chosen in (has_copy, ~has_copy):
            self._direct_to_lines.note(
                lines[chosen], self._order.tick, who[chosen], access.site, _PAST_THE_CACHE
            )

    def _find_shared(
        self, writes: _Writes, site: Site, lines: Array, who: Array, where: Array | bool
    ) -> None:
        is_shared = where & (block_of(writes.who[lines]) != block_of(who))
        for first in np.flatnonzero(is_shared)[:1]:
            pair = [(site, who[first]), writes.last(lines[first])]
            (store, writer), (other, rival) = pair if site.pipe == S else pair[::-1]
            start = int(self._lines[lines[first]]) * CACHE_LINE_BYTES
            memory = self._pieces.memory
            span = (start, min(start + CACHE_LINE_BYTES, memory.cells * memory.cell_bytes))
            name, index = store.locate(start)
            message = (
                f"block {block_of(writer)} stores into the cache line at {name}{list(index)}, and so does "
                f"{actor(other, rival)} at {line_of(other.at, store.at)}; a core writes a line back whole, "
                "so the device may lose a store"
            )
            hint = f"give each core {CACHE_LINE_BYTES} bytes of its own, or store from a tile with pl.store"
            details = {"index": index, "byte_range": span, **lane_details(writer)}
            self._add(warning("shared-cache-line", message, store.at, help=hint, **details), is_shared)

    def _add(self, found: Diagnostic, where: Array) -> None:
        self.findings.add((found.help, found.file, found.line), int(np.count_nonzero(where)), lambda: found)


def _look_up(known: Array, keys: Array) -> tuple[Array, Array]:
    """Whether the sorted array `known` has each key, and the places of those that it has."""
    places = np.searchsorted(known, keys).clip(max=known.size - 1)
    is_there = known[places] == keys
    return is_there, places[is_there]
