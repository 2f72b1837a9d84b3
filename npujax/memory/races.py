"""Finds two accesses to the same bytes, one of them a write, that nothing orders.

Each site keeps a *stamp* for every piece of memory: the tick of its last access, and who made it. Where
earlier accesses may still be under way, the stamp names their whole block, or several blocks. That says
exactly whether flags and barriers order a new access. Only if they do not is the site's history searched, for
an access that no ticket orders either.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from npujax.memory.cells import Pieces
from npujax.memory.constants import Constants
from npujax.memory.events import BLOCK_SHIFT, Access, Array, Findings, Site, V, block_of, spread, thread_of
from npujax.memory.order import Order
from npujax.memory.race_reports import Excuse, Race, describe
from npujax.memory.tickets import Heard, pipe_key

_SEVERAL_BLOCKS = 2**31 - 1
_WHO = 2**32 - 1  # the low half of a stamp


class _Touch(NamedTuple):
    """An access, piece by piece."""

    site: Site
    pieces: Array
    who: Array
    values: Array | None

    def at(self, places: Array) -> _Touch:
        values = None if self.values is None else self.values[places]
        return _Touch(self.site, self.pieces[places], self.who[places], values)


class _History:
    def __init__(self, pieces: Pieces, blocks: int, has_values: bool) -> None:
        self.stamps = np.zeros(pieces.count, np.int64)
        self.last_ticks = np.zeros(blocks, np.int64)
        self.recent: list[tuple[Access, int]] = []
        self._pieces = pieces
        self._table = np.zeros((4 if has_values else 3, 0), np.int64)

    def table(self, epoch: int) -> Array:
        """The pieces, lanes, ticks and any values of the accesses since `epoch`, sorted by piece."""
        if self.recent:
            parts = [self._rows(access, tick) for access, tick in self.recent if tick > epoch]
            table = np.concatenate([self._table, *parts], axis=1)
            table = table[:, table[2] > epoch]
            has_values = len(table) > 3
            self._table = _latest(table) if has_values else table[:, np.argsort(table[0], kind="stable")]
            self.recent = []
        return self._table

    def _rows(self, access: Access, tick: int) -> Array:
        pieces, who = self._pieces.touched(access)
        rows = [pieces, who, np.full(who.size, tick)]
        return np.stack(rows if access.values is None else [*rows, access.values])


def _latest(table: Array) -> Array:
    """Sort stores by piece, and keep of each lane's only the last one and the last with another value.

    Whatever races with an earlier one races with these too, and a loop of stores is searched at every turn.
    """
    table = table[:, np.lexsort((-table[2], table[1], table[0]))]
    pieces, who, _, values = table
    is_last = (np.diff(pieces, prepend=-1) != 0) | (np.diff(who, prepend=-1) != 0)
    groups = np.cumsum(is_last) - 1
    others = np.flatnonzero(values != values[is_last][groups])
    is_kept = is_last.copy()
    is_kept[others[np.diff(groups[others], prepend=-1) != 0]] = True
    return table[:, is_kept]


def _conflict(a: Site, b: Site) -> bool:
    return "write" in (a.kind, b.kind) or (a.kind == "atomic") != (b.kind == "atomic")


def _is_retested(a: Site, b: Site) -> bool:
    return "atomic" in (a.kind, b.kind) and (a.guards_atomic or b.guards_atomic)


def _values_decide(a: Site, b: Site) -> bool:
    """Whether a race of these two does no harm if all stores to the place have one value."""
    return (a.stores and (b.stores or b.guards_store)) or (b.stores and a.guards_store)


class Races:
    """Of one memory."""

    def __init__(self, pieces: Pieces, order: Order, findings: Findings, constants: Constants | None) -> None:
        """`constants` is there if the writes have their values."""
        self._pieces, self._order, self._findings, self._constants = pieces, order, findings, constants
        self._histories: dict[Site, _History] = {}
        self._reported: dict[tuple[Site, Site, Excuse | None], Hashable] = {}
        # For each piece, the stamp of the last atomic if its old value is used, and otherwise 0.
        self._last_tickets = np.zeros(pieces.count, np.int64)

    @property
    def has_any(self) -> bool:
        return bool(self._reported)

    @property
    def has_rival_stores(self) -> bool:
        """Whether the values of the stores decide between an error and a warning for some race."""
        return any(_values_decide(a, b) for a, b, _ in self._reported)

    def access(self, access: Access, pieces: Array, who: Array) -> None:
        site, order = access.site, self._order
        if self._constants and site.kind == "read":
            is_open = ~self._constants.is_settled(pieces, who, site.pipe, order)
            pieces, who = pieces[is_open], who[is_open]
            access = self._pieces.access_to(site, pieces, who)
        touch = _Touch(site, pieces, who, access.values)
        if site not in self._histories:
            self._histories[site] = _History(self._pieces, len(order.known), access.values is not None)
        for other in self._histories:
            if other is not site and site.kind != "borrow" and _conflict(site, other):
                self._check(other, touch, self._unordered(other, touch)[0])
        history = self._histories[site]
        places, earlier = self._unordered(site, touch)
        if site.kind == "write":
            self._check(site, touch, places)
        history.stamps[pieces] = stamps = who + np.int64(order.tick << 32)
        history.last_ticks[block_of(access.who)] = order.tick
        history.recent.append((access, order.tick))
        if site.kind == "atomic":
            self._last_tickets[pieces] = stamps if site.observes else 0
        beaten = np.flatnonzero(history.stamps[pieces] != stamps)  # by another lane in this very statement
        if beaten.size and site.kind == "write":
            self._report_rivals(touch, beaten, history.stamps)
        if beaten.size or places.size:
            self._crowd(
                history, pieces[np.concatenate([places, beaten])], np.concatenate([earlier, who[beaten]])
            )

    def _report_rivals(self, touch: _Touch, beaten: Array, stamps: Array) -> None:
        """Report the lanes of one statement that write where another of its lanes does."""
        site, pieces, who, values = touch
        count, excuse = beaten.size, None
        if values is not None:
            distinct, numbers = np.unique(pieces, return_inverse=True)
            kept = np.empty(distinct.size, np.int64)
            kept[numbers] = values  # as with the stamps, the last stays
            differing = beaten[values[beaten] != kept[numbers[beaten]]]
            beaten, excuse = (differing, None) if differing.size else (beaten, Excuse.EQUAL_VALUES)
        winner = stamps[pieces[beaten[0]]] & _WHO
        self._report(Race(site, site, who[beaten[0]], winner, pieces[beaten[:1]]), excuse, count)

    def _crowd(self, history: _History, pieces: Array, others: Array) -> None:
        blocks, now = block_of(history.stamps[pieces] & _WHO), self._order.tick << 32
        history.stamps[pieces] = now + (blocks << BLOCK_SHIFT)
        history.stamps[pieces[block_of(others) != blocks]] = now + _SEVERAL_BLOCKS

    def _known(self, other: Site, site: Site) -> Array:
        """For each block, the tick up to which its accesses at `other` are over before one at `site`."""
        known = self._order.known[:, site.pipe, other.pipe]
        return np.full_like(known, self._order.tick) if other.is_awaited else known

    def _unordered(self, other: Site, touch: _Touch) -> tuple[Array, Array]:
        """The places of this access that no flag or barrier puts after `other`, and who was there."""
        history, order = self._histories[other], self._order
        known = self._known(other, touch.site)
        is_private = self._pieces.memory.space == "UB" or len(known) == 1
        if (history.last_ticks <= (np.maximum(known, order.epoch) if is_private else order.epoch)).all():
            return touch.pieces[:0], touch.who[:0]
        stamps = history.stamps[touch.pieces]
        places = np.flatnonzero(stamps >= (order.epoch + 1) << 32)
        ticks, earlier, later = stamps[places] >> 32, stamps[places] & _WHO, touch.who[places]
        is_over = (block_of(earlier) == block_of(later)) & (ticks <= known[block_of(later)])
        is_open = ~is_over & ((earlier != later) | (thread_of(later) < 0))
        return places[is_open], earlier[is_open]

    def _holds_last_ticket(self, touch: _Touch) -> Array:
        """Whether each lane knows what the last atomic there returned, so that all before it are over."""
        stamps, later = self._last_tickets[touch.pieces], touch.who
        holders = stamps & _WHO
        is_shared = stamps >> 32 <= self._order.known[block_of(later), touch.site.pipe, V]
        holds: Array = (holders == later) | (is_shared & (block_of(holders) == block_of(later)))
        return holds & (stamps > 0)

    def _check(self, other: Site, touch: _Touch, places: Array) -> None:
        if places.size and other.kind == "atomic":
            places = places[~self._holds_last_ticket(touch.at(places))]
        if not places.size:
            return
        site, touch = touch.site, touch.at(places)
        unvalued = touch._replace(values=None)
        if not self._constants or not _values_decide(other, site):
            self._find(other, unvalued, Excuse.RETESTED if _is_retested(other, site) else None)
            return
        are_stores = other.stores and site.stores
        varying = (touch if are_stores else unvalued).at(~self._constants.is_constant[touch.pieces])
        if not (varying.pieces.size and self._find(other, varying, None)):
            self._find(other, unvalued, Excuse.EQUAL_VALUES if are_stores else Excuse.SET_ONCE)

    def _find(self, other: Site, touch: _Touch, excuse: Excuse | None) -> bool:
        """Report a race of this access with one at `other`. If it has values, only with one that differs."""
        count = 1 + int(np.count_nonzero(touch.who[1:] != touch.who[:-1]))
        key = self._reported.get((other, touch.site, excuse))
        if key and not self._order.tickets:
            self._findings.repeat(key, count)
            return True
        table = self._histories[other].table(self._order.epoch)
        for heard, members in self._groups(touch.site, touch.who):
            if race := self._search(other, table, heard, touch.at(members)):
                self._report(race, excuse, count)
                return True
        return False

    def _groups(self, site: Site, who: Array) -> Iterator[tuple[Heard | None, Array]]:
        """The places of lanes that are in one block and have heard the same, lowest first."""
        tickets = self._order.tickets
        lanes, inverse = np.unique(who, return_inverse=True)
        numbers: dict[tuple[int, Heard | None], int] = {}
        keys = [(block_of(lane), tickets.of(lane, site.pipe) if tickets else None) for lane in lanes.tolist()]
        groups = np.array([numbers.setdefault(key, len(numbers)) for key in keys])[inverse]
        parts = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
        return zip((heard for _, heard in numbers), parts, strict=True)

    def _search(self, other: Site, table: Array, heard: Heard | None, touch: _Touch) -> Race | None:
        site, pieces, who, values = touch.at(np.lexsort((touch.who, touch.pieces)))
        order, block = self._order, block_of(int(who[0]))
        # Of the lanes at one piece, the lowest and the highest will do: one of them is not the earlier lane.
        distinct, first, counts = np.unique(pieces, return_index=True, return_counts=True)
        lowest, highest = who[first], who[first + counts - 1]
        low, high = np.searchsorted(table[0], distinct), np.searchsorted(table[0], distinct, "right")
        owners, places = spread(high - low)
        found, earlier, ticks, *stored = table[:, low[owners] + places]
        later = np.where(lowest[owners] == earlier, highest[owners], lowest[owners])
        is_over = (block_of(earlier) == block) & (ticks <= self._known(other, site)[block])
        is_open = ~is_over & (ticks > order.epoch) & ((earlier != later) | (thread_of(later) < 0))
        if values is not None:
            least, greatest = np.minimum.reduceat(values, first), np.maximum.reduceat(values, first)
            is_open &= (stored[0] != least[owners]) | (stored[0] != greatest[owners])
        if heard and order.tickets:
            done = order.tickets.unfold(heard)
            lanes, inverse = np.unique(earlier, return_inverse=True)
            limits = [
                max(done.get(x, 0), done.get(pipe_key(block_of(x), other.pipe), 0)) for x in lanes.tolist()
            ]
            is_open &= ticks > np.array(limits, np.int64)[inverse]
        if not is_open.any():
            return None
        chosen = np.flatnonzero(is_open)[later[is_open].argmin()]
        is_same = is_open & (earlier == earlier[chosen]) & (later == later[chosen]) & (ticks == ticks[chosen])
        return Race(other, site, earlier[chosen], later[chosen], found[is_same])

    def _report(self, race: Race, excuse: Excuse | None, count: int) -> None:
        lines = [(x.at.file, x.at.line, x.issued_at.line, x.pipe) for x in (race.first, race.second)]
        key = (race.is_between_pipes, *(lines if race.is_between_pipes else sorted(lines)))
        self._reported[race.first, race.second, excuse] = key
        self._findings.add(key, count, lambda: describe(race, self._pieces, excuse), is_error=excuse is None)
