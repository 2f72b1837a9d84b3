"""Shares out the tickets of each kind among its records, so that each lane's tickets rise.

With many equal values that is a hard puzzle. The orders that machines really take are tried first, and what
is left is mended by a bounded search.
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

_STEPS = 2**16  # swaps that the search may try
_PEERS = 16  # records of its kind that are tried for a swap with one


def holders(records: Records, kinds: Array, tickets: Array) -> Array:
    """Return a record for each chosen kind and ticket."""
    lane = records.chains.lane[records.event]
    order = sorted_by(records.chain, lane)
    depth = place_in_run(starts_run(records.chain[order], lane[order]))
    earlier = order[:-1][depth[1:] > 0]
    later = order[1:][depth[1:] > 0]
    tried = []
    for precedence in _precedences(records, kinds, tickets, order, depth):
        held = _dealt(records, kinds, tickets, precedence)
        tried.append((np.count_nonzero(held[earlier] > held[later]), held))
        if not tried[-1][0] or records.multiplicity.max() == 1:
            break
    else:
        held = _untangled(records, min(tried, key=lambda each: each[0])[1], earlier, later)
    placed = np.flatnonzero(held < _beyond(records))
    found = np.empty_like(kinds)
    found[sorted_by(kinds, tickets)] = placed[sorted_by(records.kind[placed], held[placed])]
    return found


def _beyond(records: Records) -> int:
    """The ticket that stands for "in no slot"."""
    return int(records.chains.total.max())


def _precedences(
    records: Records, kinds: Array, tickets: Array, order: Array, depth: Array
) -> Iterator[Array]:
    yield np.arange(records.count)  # as in the emulator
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
    held = np.full(records.count, _beyond(records))
    held[sorted_by(records.kind, precedence)[turns]] = tickets[order]
    return held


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
    return np.split(np.argsort(depth, kind="stable"), np.cumsum(np.bincount(depth))[:-1])


def _untangled(records: Records, tickets: Array, earlier: Array, later: Array) -> Array:
    """Swap tickets between records of one kind, until no lane's tickets fall or the steps are spent.

    Each step takes a falling pair, and makes the swap that mends the most. A pair's weight grows while it
    stays wrong, which gets the search out of a dead end.
    """
    held = [*tickets.tolist(), _beyond(records), -1]  # the last two stand after a lane, and before it
    following = np.full(records.count, records.count)
    following[earlier] = later
    preceding = np.full(records.count, records.count + 1)
    preceding[later] = earlier
    after = following.tolist()
    before = preceding.tolist()
    weight = [1] * len(held)  # of the pair that each record starts
    peers = [group.tolist() for group in _levels(records.kind)]
    kind_of = records.kind.tolist()
    fine = _beyond(records) // 20  # for any fall, besides its height
    generator = random.Random(0)

    def cost(record: int, ticket: int) -> int:
        too_late = ticket - held[after[record]]
        too_early = held[before[record]] - ticket
        total = weight[record] * (too_late + fine) if too_late > 0 else 0
        return total + (weight[before[record]] * (too_early + fine) if too_early > 0 else 0)

    def swaps(record: int, sign: int) -> Iterator[tuple[int, float, int, int]]:
        """Yield the gain of each swap that moves the record in this direction, with a lot to break ties."""
        group = peers[kind_of[record]]
        for other in group if len(group) <= _PEERS else generator.choices(group, k=_PEERS):
            if sign * (held[other] - held[record]) > 0:
                now = cost(record, held[record]) + cost(other, held[other])
                gain = now - cost(record, held[other]) - cost(other, held[record])
                yield gain, generator.random(), record, other

    falling = collections.deque(earlier[tickets[earlier] > tickets[later]].tolist())
    steps = min(_STEPS, 32 * records.count)
    while falling and steps:
        record = falling.popleft()
        if record >= records.count or held[record] <= held[after[record]]:
            continue
        steps -= 1
        best = max((*swaps(record, -1), *swaps(after[record], 1)), default=None)
        if best is None or best[0] <= 0:
            weight[record] += 1
        if best is not None and best[0] >= 0:
            one, other = best[2:]
            held[one], held[other] = held[other], held[one]
            falling.extend({one, before[one], other, before[other]} - {record})
        falling.append(record)
    return np.array(held[:-2])
