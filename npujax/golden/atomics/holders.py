"""Guesses which thread holds which ticket, where several threads wrote equal values.

In `out[atomic_add(n[0], 1)] = v`, the device's output shows which slots hold each value, but not which thread
wrote which of two equal values. Say that thread A writes 5, and thread B writes 5 and then 7:

    out = [5, 7, 5]

Both 5s fit ticket 0 and ticket 2. But B took the ticket for its 5 before the ticket for its 7, which is 1.
So B must hold ticket 0, and A ticket 2. Giving B tickets 2 and 1 would be an *inversion*: two consecutive
records of one lane, of which the later has the lower ticket. The package's docstring defines the other terms.

The search for an assignment without inversions is best effort. It tries a few likely orders, and then repairs
the best of them by a bounded local search. Inversions may remain, and the guess may be wrong without any.
Neither is a risk, because a rerun of the kernel checks the guess.
"""

from __future__ import annotations

import collections
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from npujax.golden.atomics.groups import numbered, place_in_run, sorted_by, starts_run
from npujax.golden.atomics.matching import group_starts
from npujax.golden.atomics.records import Records
from npujax.golden.numbers import Array

# The local search gets some steps for each record, and some more for each inversion that it starts with.
# Each of the two parts has its own cap.
_STEPS_PER_RECORD = 16
_MAX_STEPS_FOR_RECORDS = 2**15
_STEPS_PER_INVERSION = 2
_MAX_STEPS_FOR_INVERSIONS = 2**18
_RANDOM_SWAP_RATE = 0.05  # the share of steps that make a random swap instead of the best one
_SAMPLE_SIZE = 16  # the most records that one step considers swapping a record with


def holders(records: Records, kinds: Array, tickets: Array, picks: Array) -> tuple[Array, Array]:
    """Return the records that get a slot, and the ticket that is guessed for each of them.

    `kinds` and `tickets` are parallel arrays of candidates: the device has a record of kind `kinds[i]` in the
    slot of ticket `tickets[i]`. `picks` indexes them, and selects the candidates that `matching.chosen` kept.
    """
    lane = records.chains.lane[records.event]
    order = sorted_by(records.chain, lane)
    depth = place_in_run(starts_run(records.chain[order], lane[order]))
    # Record `later[i]` directly follows record `earlier[i]`, in one lane and on one chain.
    earlier = order[:-1][depth[1:] > 0]
    later = order[1:][depth[1:] > 0]
    tried = []
    for sort_key in _likely_orders(records, kinds[picks], tickets[picks], order, depth):
        ticket_of = _assign_in_order(records, kinds[picks], tickets[picks], sort_key)
        inversions = np.count_nonzero(ticket_of[earlier] > ticket_of[later])
        tried.append((inversions, ticket_of))
        if not inversions:
            break
    inversions, ticket_of = min(tried, key=lambda each: each[0])
    if inversions:
        finder = _SwapFinder(records, kinds, tickets, ticket_of)
        ticket_of = _reduce_inversions(records, ticket_of, earlier, later, finder)
    placed = np.flatnonzero(ticket_of < _no_slot(records))
    return placed, ticket_of[placed]


def _no_slot(records: Records) -> int:
    """Return the ticket that marks a record as being in no slot, as when a capacity has dropped it.

    It is higher than every real ticket, so a lane's dropped records are expected to be its last.
    """
    return int(records.chains.total.max())


def _likely_orders(
    records: Records, kinds: Array, tickets: Array, order: Array, depth: Array
) -> Iterator[Array]:
    """Yield orders in which the device may have handed out tickets, each as a sort key for each record."""
    yield np.arange(records.count)  # the order in which the emulator ran them
    if records.multiplicity.max() == 1:  # no two records are equal, so the order makes no difference
        return
    if records.are_even:
        # The threads of a warp take their tickets together.
        group = numbered(records.chains.warp_turn[records.event], records.chain)
        starts = group_starts(records, group, kinds, tickets)[group]
        yield np.where(starts < 0, _no_slot(records), starts)
    yield _estimated_tickets(records, kinds, tickets, order, depth)


def _assign_in_order(records: Records, kinds: Array, tickets: Array, sort_key: Array) -> Array:
    """Return a ticket for each record. Within a kind, a lower `sort_key` gets a lower ticket.

    `kinds` and `tickets` list the chosen candidates. The records that are left over get `_no_slot`.
    """
    order = sorted_by(kinds, tickets)
    by_kind = sorted_by(records.kind, sort_key)
    kind_starts = np.cumsum(records.multiplicity) - records.multiplicity  # positions in `by_kind`
    rank_in_kind = place_in_run(starts_run(kinds[order]))
    ticket_of = np.full(records.count, _no_slot(records))
    ticket_of[by_kind[kind_starts[kinds[order]] + rank_in_kind]] = tickets[order]
    return ticket_of


def _estimated_tickets(records: Records, kinds: Array, tickets: Array, order: Array, depth: Array) -> Array:
    """Return a fractional estimate of each record's ticket, from the other records of its lane.

    A forward pass finds the lowest ticket of the record's kind that leaves room for the lane's earlier
    records, and a backward pass the highest that leaves room for its later ones. The estimate lies between.

    `kinds` and `tickets` list the chosen candidates. `order` lists the records lane by lane, and `depth[i]`
    counts the records before `order[i]` in its lane.
    """
    no_slot = _no_slot(records)
    # Each candidate is packed into `kind * span + ticket`, so that one sorted array serves to look up the
    # nearest ticket of any kind. A kind with fewer candidates than records has `no_slot` as a ticket too.
    span = no_slot + 1
    short_kinds = np.flatnonzero(np.bincount(kinds, minlength=records.example.size) < records.multiplicity)
    keys = np.sort(np.append(kinds * span + tickets, short_kinds * span + no_slot))
    base = records.kind[order] * span

    lane = np.cumsum(depth == 0) - 1
    remaining = np.bincount(lane)[lane] - 1 - depth  # how many records follow each one in its lane
    lowest = np.zeros(order.size, np.int64)
    highest = np.full(order.size, no_slot)
    for level, rows in enumerate(_positions_by_value(depth)):
        at_least = np.minimum(lowest[rows - 1] + 1, no_slot) if level else 0
        key = keys.take(np.searchsorted(keys, base[rows] + at_least), mode="clip")
        lowest[rows] = np.clip(key - base[rows], 0, no_slot)
    for level, rows in enumerate(_positions_by_value(remaining)):
        at_most = np.full(rows.size, no_slot)
        if level:
            following = highest[rows + 1]
            at_most = np.where(following == no_slot, no_slot, following - 1)
        key = keys.take(np.searchsorted(keys, base[rows] + at_most, "right") - 1, mode="clip")
        highest[rows] = np.clip(key - base[rows], 0, no_slot)
    # The kth of a lane's n records is put k / (n + 1) of the way from its lowest ticket to its highest.
    estimates = np.empty(order.size)
    estimates[order] = lowest + (highest - lowest) * (depth + 1) / (depth + remaining + 2)
    return estimates


def _positions_by_value(values: Array) -> list[Array]:
    """Return the positions that hold 0, then the positions that hold 1, and so on."""
    return np.split(np.argsort(values, kind="stable"), np.cumsum(np.bincount(values))[:-1])


class _Multimap:
    """Maps each key below `count` to an array of items. `keys` and `items` are parallel arrays."""

    def __init__(self, keys: Array, items: Array, count: int) -> None:
        order = sorted_by(keys)
        self._items = items[order]
        self._bounds = np.searchsorted(keys[order], np.arange(count + 1))

    def __getitem__(self, key: int) -> Array:
        return self._items[self._bounds[key] : self._bounds[key + 1]]


class _SwapFinder:
    """Finds records that could swap tickets with a given record, and still fit the device's values.

    Records of one kind always can. Floats are matched with a margin, so records of different kinds may too.
    `kinds` and `tickets` list all candidates, chosen or not. `ticket_of` is indexed by record.
    """

    def __init__(self, records: Records, kinds: Array, tickets: Array, ticket_of: Array) -> None:
        self._records = records
        self._random = random.Random(0)
        self._no_slot = _no_slot(records)
        slots = int(records.chains.total.sum())
        self._records_of_kind = _Multimap(records.kind, np.arange(records.count), records.example.size)
        self._tickets_of_kind = _Multimap(kinds, tickets, records.example.size)
        self._kinds_of_slot = _Multimap(records.slot(records.example[kinds], tickets), kinds, slots)
        # For each record, the slot of its chain's ticket 0.
        self._first_slot = records.slot(np.arange(records.count), np.zeros(1, np.int64))
        self._record_in_slot = np.full(slots, -1)  # -1 for an empty slot
        placed = np.flatnonzero(ticket_of < self._no_slot)
        self._record_in_slot[records.slot(placed, ticket_of[placed])] = placed

    def swappable_with(self, record: int, ticket_of: list[int]) -> list[int]:
        """Return a sample of the records that could swap tickets with this record."""
        fitting_tickets = self._tickets_of_kind[self._records.kind[record]]
        if ticket_of[record] == self._no_slot:
            found = self._record_in_slot[self._first_slot[record] + self._sample(fitting_tickets)].tolist()
        else:
            kinds = self._kinds_of_slot[self._first_slot[record] + ticket_of[record]]
            others = self._sample(np.concatenate([self._records_of_kind[kind] for kind in kinds]))
            found = [
                other
                for other in others.tolist()
                if ticket_of[other] == self._no_slot or ticket_of[other] in fitting_tickets
            ]
        size = self._records.size
        return [other for other in found if other >= 0 and size[other] == size[record]]

    def move(self, record: int, ticket: int) -> None:
        """Note that the record now holds this ticket."""
        if ticket < self._no_slot:
            self._record_in_slot[self._first_slot[record] + ticket] = record

    def _sample(self, items: Array) -> Array:
        if items.size <= _SAMPLE_SIZE:
            return items
        return items[self._random.sample(range(items.size), _SAMPLE_SIZE)]


class _Swap(NamedTuple):
    """An exchange of two records' tickets. The best swap compares as the greatest."""

    gain: int  # by how much it lowers the cost of the inversions
    tie_breaker: float
    one: int
    other: int


def _reduce_inversions(
    records: Records, initial: Array, earlier: Array, later: Array, finder: _SwapFinder
) -> Array:
    """Return a ticket for each record, after swapping tickets until no inversion or no step is left.

    `initial` has the ticket of each record. Record `later[i]` directly follows `earlier[i]` in its lane.

    Each step takes one inversion, and makes the best swap that lowers its earlier record's ticket or raises
    its later record's. An inversion costs more after each step that gains nothing on it. That, and a few
    random swaps, get the search out of local minima.
    """
    # Two dummy records stand after and before every lane. Their tickets can never make an inversion.
    lane_end = records.count
    lane_start = records.count + 1
    ticket_of = [*initial.tolist(), _no_slot(records), -1]
    following = np.full(records.count, lane_end)
    following[earlier] = later
    preceding = np.full(records.count, lane_start)
    preceding[later] = earlier
    after = following.tolist()
    before = preceding.tolist()
    weight = [1] * len(ticket_of)  # `weight[r]` scales the cost of an inversion between r and `after[r]`
    # An inversion costs the distance between its tickets plus this penalty, so that removing one gains more
    # than shortening one. A twentieth of the tickets' range is a heuristic choice.
    penalty = _no_slot(records) // 20
    generator = random.Random(0)

    def cost(record: int, ticket: int) -> int:
        """Return the cost of the record's inversions with its two neighbours, if it held this ticket."""
        too_late = ticket - ticket_of[after[record]]
        too_early = ticket_of[before[record]] - ticket
        total = 0
        if too_late > 0:
            total += weight[record] * (too_late + penalty)
        if too_early > 0:
            total += weight[before[record]] * (too_early + penalty)
        return total

    def swaps(record: int, *, to_lower: bool) -> Iterator[_Swap]:
        """Yield swaps that give the record a lower ticket, or else swaps that give it a higher one."""
        own = ticket_of[record]
        for other in finder.swappable_with(record, ticket_of):
            new = ticket_of[other]
            is_wanted = new < own if to_lower else new > own
            if is_wanted:
                gain = cost(record, own) + cost(other, new) - cost(record, new) - cost(other, own)
                yield _Swap(gain, generator.random(), record, other)

    # The worklist holds the earlier record of each pair that may be an inversion.
    worklist = collections.deque(earlier[initial[earlier] > initial[later]].tolist())
    steps = min(_STEPS_PER_RECORD * records.count, _MAX_STEPS_FOR_RECORDS)
    steps += min(_STEPS_PER_INVERSION * len(worklist), _MAX_STEPS_FOR_INVERSIONS)
    while worklist and steps:
        record = worklist.popleft()
        if record == lane_start or ticket_of[record] <= ticket_of[after[record]]:
            continue
        steps -= 1
        choices = [*swaps(record, to_lower=True), *swaps(after[record], to_lower=False)]
        if not choices:
            weight[record] += 1
            worklist.append(record)
            continue
        is_random = generator.random() < _RANDOM_SWAP_RATE
        gain, _, one, other = generator.choice(choices) if is_random else max(choices)
        if gain <= 0:
            weight[record] += 1
        if gain >= 0 or is_random:
            ticket_of[one], ticket_of[other] = ticket_of[other], ticket_of[one]
            finder.move(one, ticket_of[one])
            finder.move(other, ticket_of[other])
            worklist.extend({one, before[one], other, before[other]} - {record})
        worklist.append(record)
    return np.array(ticket_of[: records.count])
