"""Shares out the tickets of each kind among its records, so that each lane's tickets rise.

With many equal values that is a hard puzzle. The orders that machines really take are tried first, and what
is left is repaired by a bounded search.
"""

from __future__ import annotations

import collections
import random
from collections.abc import Iterator

import numpy as np

from npujax.golden.atomics.groups import numbered, place_in_run, sorted_by, starts_run
from npujax.golden.atomics.matching import group_starts
from npujax.golden.atomics.records import Records
from npujax.golden.numbers import Array

_STEPS = 2**15  # swaps that the search may try, besides two for each pair that falls at first
_WANDERING = 0.05  # the share of swaps that are made at random
_PEERS = 16  # records that are tried for a swap with one


def holders(records: Records, kinds: Array, tickets: Array, picks: Array) -> tuple[Array, Array]:
    """Return the records that get a slot, and their tickets. `picks` are the chosen candidates."""
    lane = records.chains.lane[records.event]
    order = sorted_by(records.chain, lane)
    depth = place_in_run(starts_run(records.chain[order], lane[order]))
    # Pairs of records that follow each other in one lane. A pair *falls* if the later has the lower ticket.
    earlier = order[:-1][depth[1:] > 0]
    later = order[1:][depth[1:] > 0]
    tried = []
    for precedence in _precedences(records, kinds[picks], tickets[picks], order, depth):
        assigned = _dealt(records, kinds[picks], tickets[picks], precedence)
        falls = np.count_nonzero(assigned[earlier] > assigned[later])
        tried.append((falls, assigned))
        if not falls:
            break
    else:
        best = min(tried, key=lambda each: each[0])[1]
        assigned = _untangled(records, best, earlier, later, _Partners(records, kinds, tickets, best))
    placed = np.flatnonzero(assigned < _beyond(records))
    return placed, assigned[placed]


class _Lists:
    """Lists of numbers, one for each key from 0."""

    def __init__(self, keys: Array, items: Array, count: int) -> None:
        order = sorted_by(keys)
        self._items = items[order]
        self._bounds = np.searchsorted(keys[order], np.arange(count + 1))

    def __getitem__(self, key: int) -> Array:
        return self._items[self._bounds[key] : self._bounds[key + 1]]


class _Partners:
    """Finds the records with which one may swap: those of its kind, and those whose floats are as near."""

    def __init__(self, records: Records, kinds: Array, tickets: Array, assigned: Array) -> None:
        self._records = records
        self._random = random.Random(0)
        self._beyond = _beyond(records)
        slots = int(records.chains.total.sum())
        self._members = _Lists(records.kind, np.arange(records.count), records.example.size)
        self._offers = _Lists(kinds, tickets, records.example.size)
        self._fitting = _Lists(records.slot(records.example[kinds], tickets), kinds, slots)
        self._first_slot = records.slot(np.arange(records.count), np.zeros(1, np.int64))
        self._holder = np.full(slots, -1)
        placed = np.flatnonzero(assigned < self._beyond)
        self._holder[records.slot(placed, assigned[placed])] = placed

    def of(self, record: int, assigned: list[int]) -> list[int]:
        offers = self._offers[self._records.kind[record]]
        if assigned[record] == self._beyond:
            found = self._holder[self._first_slot[record] + self._some(offers)].tolist()
        else:
            kinds = self._fitting[self._first_slot[record] + assigned[record]]
            rivals = self._some(np.concatenate([self._members[kind] for kind in kinds]))
            found = [
                other
                for other in rivals.tolist()
                if assigned[other] == self._beyond or assigned[other] in offers
            ]
        size = self._records.size
        return [other for other in found if other >= 0 and size[other] == size[record]]

    def move(self, record: int, ticket: int) -> None:
        if ticket < self._beyond:
            self._holder[self._first_slot[record] + ticket] = record

    def _some(self, items: Array) -> Array:
        return items if items.size <= _PEERS else items[self._random.sample(range(items.size), _PEERS)]


def _beyond(records: Records) -> int:
    """Return the ticket that stands for "in no slot"."""
    return int(records.chains.total.max())


def _precedences(
    records: Records, kinds: Array, tickets: Array, order: Array, depth: Array
) -> Iterator[Array]:
    """Yield likely orders of the records, as a sort key for each record."""
    yield np.arange(records.count)  # as in the emulator
    if records.multiplicity.max() == 1:
        return
    if records.are_even:
        # The threads of a warp take their tickets together.
        group = numbered(records.chains.warp_turn[records.event], records.chain)
        starts = group_starts(records, group, kinds, tickets)[group]
        yield np.where(starts < 0, _beyond(records), starts)
    yield _estimates(records, kinds, tickets, order, depth)


def _dealt(records: Records, kinds: Array, tickets: Array, precedence: Array) -> Array:
    """Return each record's ticket, if those of a kind take its tickets in order of precedence."""
    order = sorted_by(kinds, tickets)
    firsts = np.cumsum(records.multiplicity) - records.multiplicity
    turns = firsts[kinds[order]] + place_in_run(starts_run(kinds[order]))
    assigned = np.full(records.count, _beyond(records))
    assigned[sorted_by(records.kind, precedence)[turns]] = tickets[order]
    return assigned


def _estimates(records: Records, kinds: Array, tickets: Array, order: Array, depth: Array) -> Array:
    """Return a likely ticket for each record, between the first and the last that its lane leaves it.

    `order` lists the records lane by lane, and `depth` counts those before each in its lane.
    """
    span = _beyond(records) + 1
    is_dropped = np.bincount(kinds, minlength=records.example.size) < records.multiplicity
    offers = np.sort(np.append(kinds * span + tickets, (np.flatnonzero(is_dropped) + 1) * span - 1))
    offset = records.kind[order] * span
    height = place_in_run(np.append(depth[1:] == 0, True)[::-1])[::-1]  # counts those after it
    first = np.zeros(order.size, np.int64)
    last = np.full(order.size, span - 1)
    for level, rows in enumerate(_levels(depth)):
        after = np.minimum(first[rows - 1] + 1, span - 1) if level else 0
        offer = offers.take(np.searchsorted(offers, offset[rows] + after), mode="clip")
        first[rows] = np.clip(offer - offset[rows], 0, span - 1)
    for level, rows in enumerate(_levels(height)):
        before = last[rows + 1] - (last[rows + 1] < span - 1) if level else span - 1
        offer = offers.take(np.searchsorted(offers, offset[rows] + before, "right") - 1, mode="clip")
        last[rows] = np.clip(offer - offset[rows], 0, span - 1)
    estimates = np.empty(order.size)
    estimates[order] = first + (last - first) * (depth + 1) / (depth + height + 2)
    return estimates


def _levels(depth: Array) -> list[Array]:
    """Return the rows of each depth."""
    return np.split(np.argsort(depth, kind="stable"), np.cumsum(np.bincount(depth))[:-1])


def _untangled(records: Records, tickets: Array, earlier: Array, later: Array, partners: _Partners) -> Array:
    """Swap tickets between records, until no lane's tickets fall or the steps are spent.

    Each step takes a falling pair, and makes the swap that gains the most. A pair's weight grows while it
    stays wrong; that, and a few random swaps, get the search out of dead ends.
    """
    assigned = [*tickets.tolist(), _beyond(records), -1]  # the last two stand after a lane, and before it
    following = np.full(records.count, records.count)
    following[earlier] = later
    preceding = np.full(records.count, records.count + 1)
    preceding[later] = earlier
    after = following.tolist()
    before = preceding.tolist()
    weight = [1] * len(assigned)  # of the pair that each record starts
    fine = _beyond(records) // 20  # for any fall, besides its height
    generator = random.Random(0)

    def cost(record: int, ticket: int) -> int:
        too_late = ticket - assigned[after[record]]
        too_early = assigned[before[record]] - ticket
        total = 0
        if too_late > 0:
            total += weight[record] * (too_late + fine)
        if too_early > 0:
            total += weight[before[record]] * (too_early + fine)
        return total

    def swaps(record: int, sign: int) -> Iterator[tuple[int, float, int, int]]:
        """Yield the gain of each swap that moves the record this way, and a random tie-breaker."""
        for other in partners.of(record, assigned):
            if sign * (assigned[other] - assigned[record]) > 0:
                now = cost(record, assigned[record]) + cost(other, assigned[other])
                gain = now - cost(record, assigned[other]) - cost(other, assigned[record])
                yield gain, generator.random(), record, other

    falling = collections.deque(earlier[tickets[earlier] > tickets[later]].tolist())
    steps = min(_STEPS, 16 * records.count) + 2 * min(len(falling), 4 * _STEPS)
    while falling and steps:
        record = falling.popleft()
        if record >= records.count or assigned[record] <= assigned[after[record]]:
            continue
        steps -= 1
        choices = [*swaps(record, -1), *swaps(after[record], 1)]
        wanders = bool(choices) and generator.random() < _WANDERING
        gain, _, one, other = generator.choice(choices) if wanders else max(choices, default=(-1, 0.0, 0, 0))
        if gain <= 0:
            weight[record] += 1
        if gain >= 0 or wanders:
            assigned[one], assigned[other] = assigned[other], assigned[one]
            partners.move(one, assigned[one])
            partners.move(other, assigned[other])
            falling.extend({one, before[one], other, before[other]} - {record})
        falling.append(record)
    return np.array(assigned[:-2])
