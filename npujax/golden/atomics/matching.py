"""Chooses which kind of record lies at each ticket, where the device's values fit several kinds.

That happens when floats are matched with a margin, or when a short record, such as [5], also fits the start
of a long one, such as [5, 7]. The choice is a heuristic, and a rerun of the kernel checks it.
"""

from __future__ import annotations

import collections

import numpy as np

from npujax.golden.atomics.groups import hashed, sorted_by, starts_run
from npujax.golden.atomics.records import Records
from npujax.golden.numbers import Array

_MAX_BACKTRACKS = 2**18  # the most steps back that `_end_to_end` takes, over all chains
_MAX_MISSES = 4096  # `group_starts` gives up after this many consecutive slots that start no group


def chosen(records: Records, kinds: Array, tickets: Array) -> Array:
    """Return the indices of some candidates that do not overlap, and use no kind more often than it occurs.

    `kinds` and `tickets` are parallel arrays of candidates: the device has a record of kind `kinds[i]` in the
    slot of ticket `tickets[i]`. The choice tries to fill all slots, but may leave some empty.
    """
    example = records.example[kinds]
    order = sorted_by(records.chain[example], tickets)
    ends = (tickets + records.size[example])[order]
    overlaps = ~starts_run(records.chain[example][order])[1:] & (tickets[order][1:] < ends[:-1])
    is_enough = np.bincount(kinds, minlength=records.example.size) <= records.multiplicity
    if is_enough.all() and not overlaps.any():
        return order
    return _by_value(records, kinds, tickets) if records.are_even else _end_to_end(records, kinds, tickets)


def _by_value(records: Records, kinds: Array, tickets: Array) -> Array:
    """Choose greedily among records of equal size, pairing the smallest values first.

    Floats that are a little off mostly keep their order, so each of them still finds a slot.
    """
    example = records.example[kinds]
    field = records.first[example]
    order = sorted_by(-records.length[example], records.fields.key[field], records.device_key(field, tickets))
    slots = records.slot(example, tickets)
    remaining = records.multiplicity.tolist()
    taken: dict[int, int] = {}
    candidates = zip(order.tolist(), kinds[order].tolist(), slots[order].tolist(), strict=True)
    for candidate, kind, slot in candidates:
        if remaining[kind] and slot not in taken:
            remaining[kind] -= 1
            taken[slot] = candidate
    return np.array(list(taken.values()), np.int64)


def _end_to_end(records: Records, kinds: Array, tickets: Array) -> Array:
    """Lay records of different sizes end to end along each chain, by a search with bounded backtracking."""
    example = records.example[kinds]
    size = records.size[example]
    starting: dict[tuple[int, int], list[int]] = collections.defaultdict(list)
    order = np.argsort(-size, kind="stable")  # a long record is the least likely to match by chance
    chain_of = records.chain[example]
    candidates = zip(order.tolist(), chain_of[order].tolist(), tickets[order].tolist(), strict=True)
    for candidate, chain, ticket in candidates:
        starting[chain, ticket].append(candidate)
    # A chain is done at this ticket. Under a capacity, the last slots may stay empty.
    goals = records.filled - (records.largest - 1 if records.is_guarded else 0)
    kind_of = kinds.tolist()
    end_of = (tickets + size).tolist()
    remaining = records.multiplicity.tolist()
    steps = _MAX_BACKTRACKS
    found: list[int] = []
    for chain in np.unique(chain_of).tolist():
        path: list[int] = []
        untried = [iter(starting[chain, 0])]
        while untried:
            candidate = next((each for each in untried[-1] if remaining[kind_of[each]]), None)
            if candidate is not None:
                remaining[kind_of[candidate]] -= 1
                path.append(candidate)
                untried.append(iter(starting[chain, end_of[candidate]]))
            elif not path or not steps or end_of[path[-1]] >= goals[chain]:
                break
            else:
                steps -= 1
                remaining[kind_of[path.pop()]] += 1
                untried.pop()
        found += path
    return np.array(found, np.int64)


def group_starts(records: Records, group: Array, kinds: Array, tickets: Array) -> Array:
    """Guess the first ticket of each group of records that fill consecutive slots, as a warp's records do.

    `group` has the group of each record, and the result is indexed by group, with -1 for one that was not
    found. `kinds` and `tickets` list the chosen candidates. The records must have `are_even` set.

    A group's records may lie in any order, so it is recognised by the sum of the hashes of their kinds.
    """
    slots = records.slot(records.example[kinds], tickets)
    order = np.argsort(slots)
    running = np.append(np.uint64(0), np.cumsum(hashed(kinds[order])))
    lengths = np.bincount(group)
    sums = np.zeros(lengths.size, np.uint64)
    np.add.at(sums, group, hashed(records.kind))
    waiting: dict[int, list[int]] = {}
    for number in np.flatnonzero(lengths)[::-1].tolist():
        waiting.setdefault(int(sums[number]), []).append(number)
    widths = np.unique(lengths[lengths > 0])[::-1]
    starts = np.full(lengths.size, -1)
    place = 0
    misses = 0
    while place < order.size and misses < _MAX_MISSES:
        windows = running[place + widths[place + widths <= order.size]] - running[place]
        fitting = next(filter(None, map(waiting.get, windows.tolist())), None)
        if fitting:
            starts[fitting[-1]] = tickets[order[place]]
            place += lengths[fitting.pop()]
        else:
            place += 1
        misses = 0 if fitting else misses + 1
    return starts
