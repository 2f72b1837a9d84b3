"""Replays the events of a run against the rules of pipe order, races, caches and unset memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npujax.diagnostics import Diagnostic
from npujax.memory.caches import Caches
from npujax.memory.cells import Pieces
from npujax.memory.constants import Constants
from npujax.memory.events import Access, Array, Call, Event, Findings, Memory, S, Site, V, block_of, thread_of
from npujax.memory.order import Order
from npujax.memory.polling import Polling
from npujax.memory.races import Races
from npujax.memory.tickets import Tickets
from npujax.memory.unset import Unset


class Verdict(NamedTuple):
    findings: list[Diagnostic]
    contested: set[Memory]  # those with a race that the values of the stores may excuse


class _Rules:
    """All the rules for one memory."""

    def __init__(
        self, pieces: Pieces, accesses: Sequence[tuple[int, Access]], order: Order, found: Findings
    ) -> None:
        """Each access comes with its tick."""
        self._pieces, self._order = pieces, order
        plain = [access for _, access in accesses]
        sites = {access.site for access in plain}
        in_ub = pieces.memory.space == "UB"
        has_values = any(access.values is not None for access in plain)
        self.races = Races(pieces, order, found, Constants(pieces, accesses) if has_values else None)
        self.caches = Caches(pieces, plain, order) if not in_ub and any(x.pipe == S for x in sites) else None
        self._unset = Unset(pieces, found) if in_ub else None
        self._is_observed = any(site.observes for site in sites)
        self._polling = None
        if order.tickets and any(site.polls for site in sites):
            self._polling = Polling(pieces, plain, order, order.tickets)

    def access(self, access: Access) -> None:
        site, order = access.site, self._order
        pieces, who = self._pieces.touched(access)
        if self._unset:
            self._unset.access(site, pieces, who)
        if site.kind in ("spoil", "outdate"):
            return
        by_threads = thread_of(access.who[0]) >= 0
        if site.pipe in (S, V) and not by_threads:
            order.take_turn(block_of(access.who), site.pipe)
        if self.caches:
            self.caches.access(access, pieces, who)
        if self._polling and (reads_flag := self._polling.access(site, pieces, who)).any():
            pieces, who = pieces[~reads_flag], who[~reads_flag]
            access = self._pieces.access_to(site, pieces, who)
        self.races.access(access, pieces, who)
        if order.tickets and by_threads and site.kind == "atomic" and self._is_observed:
            order.tickets.atomic(access)


class Replay:
    def __init__(self, events: Sequence[Event]) -> None:
        self._events = events
        self._accesses: dict[Memory, list[tuple[int, Access]]] = {}  # with their ticks
        for tick, event in enumerate(events, start=1):
            if isinstance(event, Access):
                self._accesses.setdefault(event.site.memory, []).append((tick, event))
        self._pieces = {
            memory: Pieces(memory, [access for _, access in accesses])
            for memory, accesses in self._accesses.items()
        }

    def verdict(self, blocks: int, auto_ids: dict[int, Sequence[int]], is_whole: bool) -> Verdict:
        """`is_whole` says that the kernel ran to its end."""
        found = Findings()
        order = Order(blocks, auto_ids, Tickets() if self._needs_tickets() else None, found)
        rules = {m: _Rules(self._pieces[m], accesses, order, found) for m, accesses in self._accesses.items()}
        caches = [each.caches for each in rules.values() if each.caches]
        for order.tick, event in enumerate(self._events, start=1):
            if isinstance(event, Call):
                order.call(event)
                for cache in caches:
                    cache.call(event)
            else:
                rules[event.site.memory].access(event)
        if is_whole:
            order.finish()
        findings = found.merged()
        for each in rules.values():
            if each.caches and not each.races.has_any:  # or they would tell of the race a second time
                findings += each.caches.findings.merged()
        return Verdict(findings, {memory for memory, each in rules.items() if each.races.has_rival_stores})

    def _needs_tickets(self) -> bool:
        sites = {event.site for event in self._events if isinstance(event, Access)}
        fences = any(isinstance(e, Call) and e.name.startswith("threadfence") for e in self._events)
        return any(site.polls or (site.observes and fences) for site in sites)

    def _last_writers(self, memory: Memory, dtype: type) -> tuple[Pieces, Array]:
        pieces = self._pieces.get(memory) or Pieces(memory, ())
        writers: Array = np.zeros(pieces.count, dtype)
        for _, access in self._accesses.get(memory, ()):
            if access.site.kind in ("write", "atomic"):
                touched, who = pieces.touched(access)
                writers[touched] = who
        return pieces, writers

    def touched(self, memory: Memory) -> Array:
        """Whether anything read or wrote each cell."""
        pieces = self._pieces.get(memory) or Pieces(memory, ())
        is_touched = np.zeros(pieces.count, bool)
        for _, access in self._accesses.get(memory, ()):
            is_touched[pieces.touched(access)[0]] = True
        return pieces.per_cell(is_touched)

    def first_site(self, memory: Memory) -> Site:
        _, access = self._accesses[memory][0]
        return access.site

    def writers(self, memory: Memory) -> Array:
        """Who last wrote each cell, or 0."""
        pieces, writers = self._last_writers(memory, np.int32)
        return pieces.per_cell(writers)

    def unwritten(self, memory: Memory) -> tuple[int, int]:
        """How many cells nothing wrote, and the first of those."""
        pieces, is_written = self._last_writers(memory, bool)
        return pieces.cells_in(~is_written), pieces.first_cell(int(is_written.argmin()))
