"""Holds guesses at the old values of a counter's atomics, and orders each chain to fit them.

`values`, `slots` and `claims` fill in a `Guess`. `placing` turns its old values into positions in the chains.
`all_stages` adds the events that have no guess, and gives an order for `precedence` to check.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from npujax.golden.atomics.chains import Chains
from npujax.golden.atomics.groups import any_in, occurrence, sorted_by, starts_run
from npujax.golden.atomics.precedence import Stages
from npujax.golden.atomics.tables import to_bits
from npujax.golden.numbers import Array
from npujax.memory.arrays import ragged_indices

LATEST = 2**60  # the lateness of an event of which the device's outputs show no trace
_LAST = np.iinfo(np.int64).max  # the position of an event whose old value is unknown


class Trust(IntEnum):
    """How firmly the device's outputs imply a guessed old value. Only CERTAIN may be used in a proof."""

    NONE = 0  # there is no guess
    READ = 1  # it was decoded from a stored value, which may really be a default or a mark for "no room"
    MATCHED = 2  # it comes from a slot that fits this event, but perhaps other events too
    CERTAIN = 3  # any order that gives the device's outputs has this old value


@dataclass(frozen=True, eq=False)
class Guess:
    """What the device's outputs suggest about one counter. Each array has an element for each event."""

    old: Array
    trust: Array
    lateness: Array  # a sort key for the events whose old value is unknown; a higher one lands later
    # The output, and the flat index in it, at which the device shows the old value. Messages point there.
    output: Array
    element: Array

    @classmethod
    def blank(cls, chains: Chains) -> Guess:
        """Return a guess that knows nothing yet."""
        return cls(chains.old.copy(), *np.zeros((4, len(chains)), np.int64))

    def learn(
        self, events: Array, old: Array, trust: Array | int, output: Array | int, element: Array
    ) -> None:
        """Record old values for these events in place, unless a guess with as much trust is there already.

        The other arguments are parallel to `events`, or are one number for all.
        """
        better = trust > self.trust[events]
        columns = (self.old, self.trust, self.output, self.element)
        for column, new in zip(columns, (old, trust, output, element), strict=True):
            column[events[better]] = np.broadcast_to(new, events.shape)[better]

    def carried(self, events: Array) -> Guess:
        """Return the same guess, indexed by the events of another run.

        `events` has, for each event of that run, its number in this run, or -1 if it is new and so has no
        guess.
        """
        columns = (getattr(self, field.name) for field in dataclasses.fields(self))
        return Guess(*(np.append(column, np.zeros(1, column.dtype))[events] for column in columns))

    def certain(self) -> Guess:
        """Return a copy that keeps only the old values that are certain."""
        trust = np.where(self.trust == Trust.CERTAIN, self.trust, Trust.NONE)
        return dataclasses.replace(self, trust=trust, lateness=np.zeros_like(self.lateness))


@dataclass(frozen=True, eq=False)
class Placing:
    """Where the events of known old value lie in their chains. Each array is indexed by event."""

    is_known: Array
    position: Array  # a sort key within the chain, which is the ticket if the chain has tickets
    changes: Array  # whether the event changes its cell
    is_forced: Array  # no other position fits the old values

    @property
    def stage(self) -> Array:
        """A finer sort key than `position`: events that leave a value alone precede the one changing it."""
        return 2 * self.position + np.where(self.changes, 1, 0)


def placing(chains: Chains, guess: Guess) -> Placing:
    """Return the position in its chain that each guessed old value implies."""
    counts = (chains.direction != 0)[chains.chain]
    is_known = guess.trust > Trust.NONE
    position = chains.ticket(guess.old) if counts.any() else np.zeros(len(chains), np.int64)
    changes = chains.size > 0
    is_forced = np.ones(len(chains), bool)
    # Of the events that claim one ticket, only the most trusted keeps it.
    takers = np.flatnonzero(is_known & changes)
    takers = takers[np.argsort(-guess.trust[takers], kind="stable")]
    is_known[takers[occurrence(chains.chain[takers], position[takers]) > 0]] = False
    if counts.all():
        return Placing(is_known, position, changes, is_forced)

    # A chain without tickets is ordered by its old values if those only rise or only fall.
    new = chains.updated(guess.old)
    old_rank, new_rank = np.unique(np.concatenate([guess.old, new]), return_inverse=True)[1].reshape(2, -1)
    rises = any_in(chains.chain, is_known & (new_rank > old_rank), chains.count)[chains.chain]
    falls = any_in(chains.chain, is_known & (new_rank < old_rank), chains.count)[chains.chain]
    position = np.where(counts, position, np.where(falls, -old_rank, old_rank))
    changes = np.where(counts, changes, old_rank != new_rank)
    # A chain whose values both rise and fall can be ordered only if all its old values are known.
    non_monotonic = np.flatnonzero(rises & falls & ~counts)
    is_known[non_monotonic] = chains.all_in_chain(is_known)[chains.chain[non_monotonic]]
    non_monotonic = non_monotonic[is_known[non_monotonic]]
    trail = _trails(chains, non_monotonic, to_bits(guess.old), to_bits(new))
    position[trail] = np.arange(trail.size)
    repeats = occurrence(chains.chain[non_monotonic], old_rank[non_monotonic]) > 0
    is_forced[non_monotonic] = ~any_in(chains.chain[non_monotonic], repeats, chains.count)[
        chains.chain[non_monotonic]
    ]
    return Placing(is_known, position, changes, is_forced)


def _trails(chains: Chains, events: Array, old: Array, new: Array) -> Array:
    """Return the events in an order in which each finds what the one before left, if there is one.

    That is an Euler trail through the values of each chain, found by Hierholzer's method.

    `old` and `new` are indexed by event, and hold the bits that each event finds and leaves. If a chain has
    no such trail, the order is not a valid one, and the caller's rerun or replay shows that.
    """
    leaving: dict[tuple[int, int], list[int]] = defaultdict(list)
    backwards = events[::-1]
    steps = zip(backwards.tolist(), chains.chain[backwards].tolist(), old[backwards].tolist(), strict=True)
    for event, chain, value in steps:
        leaving[chain, value].append(event)
    leads_to = new.tolist()
    starts = to_bits(chains.start).tolist()
    trail: list[int] = []
    for chain in np.unique(chains.chain[events]).tolist():
        path: list[int] = []
        while True:
            onward = leaving.get((chain, leads_to[path[-1]] if path else starts[chain]))
            if onward:
                path.append(onward.pop())
            elif path:
                trail.append(path.pop())
            else:
                break
    unreached = [event for rest in leaving.values() for event in rest]
    return np.array(trail[::-1] + unreached, np.int64)


def known_stages(chains: Chains, placed: Placing, wanted: Array) -> Stages:
    """Return the order among the events whose old value is known, and for which the mask `wanted` is set."""
    events = np.flatnonzero(placed.is_known & wanted)
    return Stages(chains.rows[events], chains.chain[events], placed.stage[events])


def all_stages(chains: Chains, guess: Guess, placed: Placing, ranks: Array) -> Stages:
    """Return an order in which the events of unknown old value fill the gaps between the known ones.

    They are sorted by lateness, and then by `ranks`, which is indexed by the rows of the trace.
    """
    takes_none = (chains.direction != 0)[chains.chain] & ~placed.changes
    free = np.flatnonzero(~placed.is_known & ~takes_none)
    free = free[sorted_by(chains.chain[free], guess.lateness[free], ranks[chains.rows[free]])]
    position = np.where(placed.is_known, placed.position, _LAST)
    fillers = free[(chains.are_alike & (chains.direction != 0))[chains.chain[free]]]
    position[fillers] = _gaps(chains, placed, fillers)

    events = np.concatenate([np.flatnonzero(placed.is_known), free])
    minor = np.where(placed.is_known, placed.changes, guess.lateness)
    events = events[sorted_by(chains.chain[events], position[events], minor[events])]
    known_position = np.where(placed.is_known, position, _LAST)
    stage = np.cumsum(starts_run(known_position[events], minor[events]))
    return Stages(chains.rows[events], chains.chain[events], stage)


def _gaps(chains: Chains, placed: Placing, fillers: Array) -> Array:
    """Return the lowest tickets that no known event holds, one for each of `fillers`.

    `fillers` lists events of unknown old value, sorted by chain. All events of their chains have one size.
    """
    lengths = np.bincount(chains.chain, minlength=chains.count)
    chain, turn = ragged_indices(lengths)
    is_open = any_in(chains.chain[fillers], np.ones(fillers.size, bool), chains.count)[chain]
    firsts = np.cumsum(lengths) - lengths
    holders = np.flatnonzero(placed.is_known & is_open[firsts[chains.chain]])
    is_open[firsts[chains.chain[holders]] + placed.position[holders] // chains.size[holders]] = False
    return turn[is_open] * chains.size[fillers]


def can_hold(chains: Chains, events: Array, ticket: Array) -> Array:
    """Return whether each of `events` could hold the ticket at the same position of `ticket`.

    False is certain: no order gives it that ticket. True only says that its range and alignment fit.
    """
    chain = chains.chain[events]
    size = chains.size[events]
    is_aligned = ~chains.are_alike[chain] | (ticket % np.maximum(size, 1) == 0)
    return (ticket >= 0) & (ticket + size <= chains.total[chain]) & is_aligned
