"""Groups the atomics on a counter into chains, and works out the old values that an order gives them.

A *chain* is the atomics on one cell with no plain access between them. The search reorders events only within
their chains. If a cell starts at 10 and three events add 1, 2 and 4 in that order, their old values are 10,
11 and 13, their tickets 0, 1 and 3, and their sizes 1, 2 and 4. The chain's total is 7.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from npujax.golden.atomics.groups import any_in, first_of, place_in_run, sorted_by, starts_run
from npujax.golden.atomics.logged import Kind
from npujax.golden.atomics.precedence import phases
from npujax.golden.atomics.tables import from_bits, to_bits
from npujax.golden.atomics.trace import Trace
from npujax.golden.numbers import Array
from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer

_Update = Callable[[Array, Array, Array], Array]

_UPDATES: dict[str, _Update] = {
    "add": lambda old, value, compare: old + value,
    "sub": lambda old, value, compare: old - value,
    "max": lambda old, value, compare: _extreme(np.fmax, np.bitwise_and, old, value),
    "min": lambda old, value, compare: _extreme(np.fmin, np.bitwise_or, old, value),
    "and": lambda old, value, compare: old & value,
    "or": lambda old, value, compare: old | value,
    "xor": lambda old, value, compare: old ^ value,
    "exch": lambda old, value, compare: value,
    "cas": lambda old, value, compare: np.where(to_bits(old) == to_bits(compare), value, old),
    "inc": lambda old, limit, compare: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit, compare: np.where((old == 0) | (old > limit), limit, old - 1),
}
_OPS = list(_UPDATES)
# `cas` is associative only if all the events of a chain compare with the same value.
_ASSOCIATIVE = ("max", "min", "and", "or", "xor", "exch", "cas")


def _extreme(choose: np.ufunc, merge_signs: np.ufunc, old: Array, value: Array) -> Array:
    """Return the larger or the smaller value. As on the chip, a number wins over NaN, and -0 is below +0."""
    unsigned = f"u{old.dtype.itemsize}"
    merged = merge_signs(old.view(unsigned), value.view(unsigned)).view(old.dtype)
    return np.where(old == value, merged, choose(old, value))


class Chains:
    """The atomics on one counter in one run. An *event* is a position in `rows`, its row in the trace.

    `first`, `start`, `direction`, `total` and `are_alike` are indexed by chain. The other arrays are indexed
    by event. A method that takes `events` works on only those, and its other array is parallel to them.
    """

    def __init__(self, trace: Trace, counter: Buffer) -> None:
        self.counter = counter
        self.dtype = trace.dependence.atomics[counter][0].result.dtype
        self.line = trace.dependence.atomics[counter][0].at.line
        staged = phases(trace, counter)
        atomics = np.flatnonzero(trace.kind[staged.rows] == Kind.ATOMIC)
        order = np.argsort(staged.rows[atomics])
        self.rows = staged.rows[atomics][order]
        self.chain = (np.cumsum(starts_run(staged.stage[atomics])) - 1)[order]  # each event's chain
        self.count = int(self.chain.max(initial=-1)) + 1  # the number of chains
        self.lane = trace.lane[self.rows]
        self._width = trace.width
        self.cell = trace.cell[self.rows]
        self.old = self._column(trace, "old")
        self.value = self._column(trace, "value")
        self.compare = self._column(trace, "compare")
        ops = [
            topic.statement.op if isinstance(topic.statement, ir.Atomic) else "add" for topic in trace.topics
        ]
        self._op = trace.by_topic(list(map(_OPS.index, ops)))[self.rows]
        self.first = first_of(self.chain, self.count)  # the event of each chain that really ran first
        self.start = self._column(trace, "found")[self.first]  # what the cell held before each chain
        self._events = np.full(len(trace) + 1, -1)
        self._events[self.rows] = np.arange(self.rows.size)

    @functools.cached_property
    def warp_turn(self) -> Array:
        """For each event, a number that it shares with the events that its warp made in the same step."""
        block, thread = np.divmod(self.lane, self._width)
        is_apart = np.append(True, (np.diff(self.rows) != 1) | (np.diff(self.lane) <= 0))
        return np.cumsum(is_apart | starts_run(block, thread // ir.WARP_SIZE))

    def __len__(self) -> int:
        return self.rows.size

    def _column(self, trace: Trace, name: str) -> Array:
        return from_bits(trace.columns[name][self.rows], self.dtype)

    def events_of(self, rows: Array) -> Array:
        """Return the event in each row of the log; -1 for the row -1."""
        return self._events[rows]

    def has_op(self, *ops: str) -> Array:
        """Return whether each event is one of these operations."""
        return np.isin(self._op, [_OPS.index(op) for op in ops])

    def all_in_chain(self, flags: Array) -> Array:
        """Return, for each chain, whether the flag holds for all of its events."""
        return ~any_in(self.chain, ~flags, self.count)

    def updated(self, old: Array, events: Array | slice = slice(None)) -> Array:
        """Return the value that each of the events would leave in its cell, if it found `old` there."""
        ops = self._op[events]
        value = self.value[events]
        compare = self.compare[events]
        new = old.copy()
        with np.errstate(all="ignore"):
            for op in np.flatnonzero(np.bincount(ops)):
                own = ops == op
                new[own] = _UPDATES[_OPS[op]](old[own], value[own], compare[own])
        return new

    @functools.cached_property
    def step(self) -> Array:
        """What each event of an integer counter adds, as an int64."""
        signed = self.value.view(self.dtype.signed.numpy).astype(np.int64)
        cases = [self.has_op("add"), self.has_op("sub"), self.has_op("inc"), self.has_op("dec")]
        return np.select(cases, [signed, -signed, 1, -1], 0)

    @functools.cached_property
    def direction(self) -> Array:
        """For each chain, 1 if it counts up, -1 if it counts down, and 0 if it hands out no tickets.

        A chain has no tickets if it holds floats, moves both ways, wraps around, or does not count at all.
        """
        if self.dtype.is_float:
            return np.zeros(self.count, np.int64)
        rises = any_in(self.chain, self.step > 0, self.count)
        falls = any_in(self.chain, self.step < 0, self.count)
        counts = self.all_in_chain(self.has_op("add", "sub")) | (self.are_alike & self._stays_within_limit)
        end = self.start.astype(np.float64) + np.bincount(self.chain, self.step, self.count)
        low, high = self.dtype.limits
        does_not_wrap = (max(low, -(2**52)) <= end) & (end <= min(high, 2**52))
        sign = np.select([rises & ~falls, falls & ~rises], [1, -1], 0)
        return np.where(counts & does_not_wrap, sign, 0)

    @property
    def _stays_within_limit(self) -> Array:
        """Whether a chain of `inc` or `dec` wraps, if at all, only with its last event."""
        later = np.bincount(self.chain, minlength=self.count) - 1
        start = self.start.astype(np.float64)
        limit = self.value[self.first]
        rising = self.has_op("inc")[self.first] & (start + later <= limit)
        return rising | (self.has_op("dec")[self.first] & (later <= start) & (start <= limit))

    @functools.cached_property
    def are_alike(self) -> Array:
        """For each chain, whether all its events have the same operation and operands.

        Every order then hands out the same old values, only to different events.
        """
        first = self.first[self.chain]
        columns = (self._op, to_bits(self.value), to_bits(self.compare))
        return self.all_in_chain(np.logical_and.reduce([column == column[first] for column in columns]))

    @functools.cached_property
    def size(self) -> Array:
        """How many tickets each event takes, such as 4 for an add of 4; 0 in a chain without tickets."""
        return self.step * self.direction[self.chain]

    @functools.cached_property
    def total(self) -> Array:
        """How many tickets each chain hands out."""
        return np.bincount(self.chain, self.size, self.count).astype(np.int64)

    def ticket(self, old: Array, events: Array | slice = slice(None)) -> Array:
        """Return each event's ticket if its old value is `old`; 0 in a chain without tickets."""
        chain = self.chain[events]
        return (old.astype(np.int64) - self.start[chain].astype(np.int64)) * self.direction[chain]

    def old_for(self, ticket: Array, events: Array | slice = slice(None)) -> Array:
        """Return the old value that gives each event this ticket. It is the inverse of `ticket`."""
        chain = self.chain[events]
        return (self.start[chain].astype(np.int64) + ticket * self.direction[chain]).astype(self.dtype.numpy)

    def played(self, ranks: Array) -> tuple[Array, Array]:
        """Return each event's old value, and its chain's final value, if events land in order of rank.

        `ranks` and both results are indexed by event.
        """
        order = sorted_by(self.chain, ranks)
        chain = self.chain[order]
        old = np.empty_like(self.old)
        old[order] = self._olds_in(order)
        last = order[starts_run(chain[::-1])[::-1]]
        return old, self.updated(old[last], last)[self.chain]

    def _olds_in(self, order: Array) -> Array:
        """Return the old values of the events in `order`, which lists them chain by chain as they land.

        Integer sums and associative updates are prefix scans. The other chains are stepped event by event.
        """
        chain = self.chain[order]
        place = place_in_run(starts_run(chain))
        # Each chain's start, and then its operands: the old values are the running results of these.
        old = np.where(place == 0, self.start[chain], np.roll(self.value[order], 1))
        pending = np.ones(order.size, bool)
        if not self.dtype.is_float:
            is_sum = (self.all_in_chain(self.has_op("add", "sub")) | (self.direction != 0))[chain]
            before = np.cumsum(self.step[order]) - self.step[order]
            sums = self.start[chain].astype(np.int64) + before - before[np.arange(order.size) - place]
            old[is_sum] = sums[is_sum].astype(old.dtype)
            pending = ~is_sum
        compares_alike = to_bits(self.compare) == to_bits(self.compare[self.first])[self.chain]
        for op in _ASSOCIATIVE:
            own = self.all_in_chain(self.has_op(op) & (compares_alike | (op != "cas")))[chain]
            old[own] = _running(_UPDATES[op], old[own], self.compare[order[own]], place[own])
            pending &= ~own
        turn = np.flatnonzero(pending & (place == 1))
        while turn.size:
            old[turn] = self.updated(old[turn - 1], order[turn - 1])
            turn = turn[turn + 1 < order.size] + 1
            turn = turn[place[turn] > 0]
        return old


def _running(update: _Update, values: Array, compare: Array, place: Array) -> Array:
    """Return the segmented prefix scan of an associative update. A segment starts where `place` is 0."""
    span = 1
    while span <= place.max(initial=0):
        combined = update(values[:-span], values[span:], compare[span:])
        values[span:] = np.where(place[span:] >= span, combined, values[span:])
        span *= 2
    return values
