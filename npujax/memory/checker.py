"""Replays the events of a run against the rules of pipe order, races and unset memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npujax.diagnostics import Diagnostic
from npujax.memory.cells import Pieces
from npujax.memory.events import Access, Array, Call, Event, Findings, Memory, S, V, block_of, thread_of
from npujax.memory.order import Order
from npujax.memory.races import Races
from npujax.memory.tickets import Tickets
from npujax.memory.unset import Unset


class Replay:
    def __init__(self, events: Sequence[Event]) -> None:
        self._events = events
        self._accesses: dict[Memory, list[Access]] = {}
        for event in events:
            if isinstance(event, Access):
                self._accesses.setdefault(event.site.memory, []).append(event)
        self._pieces = {memory: Pieces(memory, accesses) for memory, accesses in self._accesses.items()}

    def findings(self, blocks: int, auto_ids: dict[int, Sequence[int]], is_whole: bool) -> list[Diagnostic]:
        """`is_whole` says that the kernel ran to its end."""
        found = Findings()
        observed = {m for m, accesses in self._accesses.items() if any(a.site.observes for a in accesses)}
        fences = any(isinstance(e, Call) and e.name.startswith("threadfence") for e in self._events)
        order = Order(blocks, auto_ids, Tickets() if observed and fences else None, found)
        races = {memory: Races(pieces, order, found) for memory, pieces in self._pieces.items()}
        unset = {
            memory: Unset(pieces, found) for memory, pieces in self._pieces.items() if memory.space == "UB"
        }
        for order.tick, event in enumerate(self._events, start=1):
            if isinstance(event, Call):
                order.call(event)
                continue
            site, memory = event.site, event.site.memory
            pieces, who = self._pieces[memory].touched(event)
            if memory in unset:
                unset[memory].access(site, pieces, who)
            if site.kind in ("spoil", "outdate"):
                continue
            by_threads = thread_of(event.who[0]) >= 0
            if site.pipe in (S, V) and not by_threads:
                order.take_turn(block_of(event.who), site.pipe)
            races[memory].access(event, pieces, who)
            if order.tickets and by_threads and site.kind == "atomic" and memory in observed:
                order.tickets.atomic(event)
        if is_whole:
            order.finish()
        return found.merged()

    def _last_writers(self, memory: Memory, dtype: type) -> tuple[Pieces, Array]:
        pieces = self._pieces.get(memory) or Pieces(memory, ())
        writers: Array = np.zeros(pieces.count, dtype)
        for access in self._accesses.get(memory, ()):
            if access.site.kind in ("write", "atomic"):
                touched, who = pieces.touched(access)
                writers[touched] = who
        return pieces, writers

    def writers(self, memory: Memory) -> Array:
        """Who last wrote each cell, or 0."""
        pieces, writers = self._last_writers(memory, np.int32)
        return pieces.per_cell(writers)

    def unwritten(self, memory: Memory) -> tuple[int, int]:
        """How many cells nothing wrote, and the first of those."""
        pieces, is_written = self._last_writers(memory, bool)
        return pieces.cells_in(~is_written), pieces.first_cell(int(is_written.argmin()))
