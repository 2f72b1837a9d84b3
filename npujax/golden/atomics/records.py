"""Gathers the writes whose addresses come from tickets, and finds where the device has their values.

    slot = atomic_add(n[0], 1)
    out[2 * slot] = key
    out[2 * slot + 1] = value

Each event here has one *record*, which is all that is written under its ticket. The record has two *fields*,
with bases 0 and 1 and stride 2. Records with equal fields are of one *kind*, and the device's output cannot
tell them apart. `Records.candidates` finds the tickets whose *slots* hold each kind on the device.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npujax.golden.atomics.chains import Chains
from npujax.golden.atomics.dependence import Role, sources
from npujax.golden.atomics.groups import first_of, greatest, hashed, least, numbered, occurrence, ranges
from npujax.golden.atomics.guesses import can_hold
from npujax.golden.atomics.observations import Observations, Site, Writes, slope, typical, widened
from npujax.golden.numbers import Array
from npujax.kernel import ir

MAX_PAIRS = 2**25  # the most pairs of a kind and a ticket that `Records.candidates` will check


@dataclass(frozen=True, eq=False)
class Fields:
    """Writes, as parallel arrays. Each goes to element `base + stride * ticket` of its site's output."""

    site: Array  # a position in `Records.sites`
    event: Array
    partner: Array  # the event on a second counter whose ticket is part of `ticket`, or -1
    ticket: Array  # the ticket under which the write was seen, in the run or in the probe
    base: Array
    stride: Array
    key: Array  # the written value, as `keys_of` gives it
    in_run: Array  # false if only the probe made the write, as when a capacity dropped it from the run

    def taken(self, which: Array) -> Fields:
        return Fields(*(getattr(self, field.name)[which] for field in dataclasses.fields(self)))

    @classmethod
    def joined(cls, parts: Sequence[Fields]) -> Fields:
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))


def keys_of(values: Array) -> Array:
    """Return an int64 key for each value. Keys compare as the values do, and all NaNs share one key."""
    values = widened(values)
    if values.dtype == np.int64:
        return values
    bits = np.where(np.isnan(values), np.nan, np.abs(values)).view(np.int64)
    return np.where(values < 0, -bits, bits)


def is_exact(observed: Observations, site: Site) -> bool:
    """Whether rounding cannot change what the site writes."""
    statement = site.statement
    is_copy = isinstance(statement, ir.Store) and observed.dependence.is_copy(statement.value)
    return is_copy or not site.dtype.is_float


def moving_sites(observed: Observations) -> list[Site]:
    """Return the sites at which a ticket says where a value goes, but not what it is.

    If some of them also use the ticket of a partner counter, return only those.
    """
    unknown = {observed.counter, *observed.later}
    sites = [
        site
        for site in observed.sites
        if observed.counter in sources(site.address) or (observed.counter, Role.PLACE) in site.value
        if not any(source in unknown and role in (Role.LINEAR, Role.OTHER) for source, role in site.value)
    ]
    return [site for site in sites if observed.partner(site.address | site.value)] or sites


def fields_of(observed: Observations, site: Site, position: int) -> tuple[Site, Fields]:
    """Return the site and its fields, which get `position` as their site's number.

    If the addresses are not linear in the ticket, the returned site has its output rearranged so that they
    are.
    """
    chains = observed.chains
    probe = observed.first_probe
    base = observed.writes(site)
    first = observed.writes(site, probe)
    partner = observed.partner(site.address | site.value)
    is_even = chains.are_alike.all() and chains.direction.all() and not partner
    if is_even and len(base) and (observed.counter, Role.OTHER) in site.address:
        site, base, first = _linearised(chains, site, base, first)
    in_base, in_first = base.paired(first)
    rate = slope((base.old[in_base], first.old[in_first]), (base.element[in_base], first.element[in_first]))
    skipped = np.full(len(first), observed.counter in sources(site.guards))
    skipped[in_first] = False
    parts = []
    for trace, writes in ((observed.run.trace, base), (probe, first.taken(skipped))):
        ticket = chains.ticket(writes.old, writes.event)
        others = np.full(len(writes), -1)
        if partner:
            others, offsets = observed.partner_tickets(partner, trace, writes)
            ticket += offsets
        stride = (round(rate) or 1) * chains.direction[chains.chain[writes.event]]
        sites = np.full(len(writes), position)
        in_run = np.full(len(writes), trace is not probe)
        start = writes.element - stride * ticket
        fields = Fields(sites, writes.event, others, ticket, start, stride, keys_of(writes.value), in_run)
        parts.append(fields.taken((chains.size[writes.event] > 0) & ((others >= 0) | (partner is None))))
    return site, Fields.joined(parts)


def _linearised(chains: Chains, site: Site, base: Writes, first: Writes) -> tuple[Site, Writes, Writes]:
    """Rearrange the output and the writes by ticket, for an address such as `slot % size` that is not linear.

    All orders hand out the same tickets, so the run shows where each ticket's slot lies.
    """
    width = 1 + max(int(occurrence(writes.event).max(initial=0)) for writes in (base, first))
    ends = np.cumsum(chains.total)
    zero = np.where(chains.direction > 0, ends - chains.total, ends - 1)

    def laid_out(writes: Writes) -> Writes:
        chain = chains.chain[writes.event]
        slot = zero[chain] + chains.direction[chain] * chains.ticket(writes.old, writes.event)
        return dataclasses.replace(writes, element=slot * width + occurrence(writes.event))

    device = np.zeros(ends[-1] * width, site.device.dtype)
    device[laid_out(base).element] = site.device[base.element]
    return dataclasses.replace(site, device=device), laid_out(base), laid_out(first)


class Records:
    """The records of one counter, sorted into kinds, and the device's outputs to look for them in.

    - `fields`, `record` and `output` are indexed by field.
    - `length`, `first`, `event`, `chain`, `size` and `kind` are indexed by record.
    - `multiplicity` and `example` are indexed by kind.

    A method that takes `fields` or `records` takes their numbers, with a parallel array of `tickets`.
    """

    def __init__(self, observed: Observations, sites: Sequence[Site], fields: Fields) -> None:
        chains = observed.chains
        self.chains = chains
        self.sites = sites
        record = numbered(fields.event, fields.partner)
        order = np.argsort(record, kind="stable")
        self.fields = fields.taken(order)
        self.record = record[order]  # the record that each field belongs to
        self.output = np.array([site.output for site in sites])[self.fields.site]
        self.length = np.bincount(record)  # how many fields each record has
        self.count = self.length.size
        self.first = np.cumsum(self.length) - self.length  # each record's first field
        self.event = self.fields.event[self.first]
        self.chain = chains.chain[self.event]
        self.has_partner = bool((fields.partner >= 0).any())
        # How many tickets each record takes. Records are *even* if all of a chain take equally many.
        self.size = np.ones(self.count, np.int64) if self.has_partner else chains.size[self.event]
        self.are_even = self.has_partner or bool(chains.are_alike[self.chain].all())
        # Whether a test of the ticket, such as against a capacity, decides if a record is written.
        self.is_guarded = any(observed.counter in sources(site.guards) for site in sites)
        # Records are compared by a 64-bit hash of their fields. A collision is possible, but very unlikely.
        hashes = hashed(self.fields.site, self.fields.base, self.fields.key)
        signature = np.add.reduceat(hashes, self.first) + hashed(self.chain, self.size)
        self.kind = np.unique(signature, return_inverse=True)[1]
        self.multiplicity = np.bincount(self.kind)  # how many records each kind has
        self.example = first_of(self.kind, self.multiplicity.size)  # a record of each kind
        self._is_exact = np.array([is_exact(observed, site) for site in sites])
        sizes = np.array([site.device.size for site in sites])
        self._ends = np.cumsum(sizes)
        self._starts = self._ends - sizes
        self._device = np.concatenate([keys_of(site.device) for site in sites])

    @functools.cached_property
    def in_run(self) -> Array:
        """The records that the run has written."""
        return np.flatnonzero(self.fields.in_run[self.first])

    @functools.cached_property
    def filled(self) -> Array:
        """For each chain, how many of its tickets lead to a write."""
        if not self.is_guarded:
            return self.chains.total
        ends = self.fields.ticket[self.first] + self.size
        return np.maximum(greatest(self.chain[self.in_run], ends[self.in_run], self.chains.count), 0)

    @functools.cached_property
    def largest(self) -> Array:
        """For each chain, the most tickets that one record takes."""
        return np.maximum(greatest(self.chain, self.size, self.chains.count), 0)

    def element(self, fields: Array, tickets: Array) -> Array:
        """Return the flat index in its output to which each field goes under its ticket."""
        return self.fields.base[fields] + self.fields.stride[fields] * tickets

    def slot(self, records: Array, tickets: Array) -> Array:
        """Return the slot of each ticket in its record's chain. Slots are numbered on through all chains."""
        return (np.cumsum(self.chains.total) - self.chains.total)[self.chain[records]] + tickets

    def device_key(self, fields: Array, tickets: Array) -> Array:
        """Return the key of the value that the device has where each field goes under its ticket."""
        places = self._starts[self.fields.site[fields]] + self.element(fields, tickets)
        return self._device.take(places, mode="clip")

    def candidates(self, roundings: int, is_absolute: bool) -> tuple[Array, Array] | None:
        """Return parallel arrays of each kind and ticket whose slot holds such a record on the device.

        Return None if there are too many to check. A float that rounding can change may be off by `roundings`
        ULP. Those are its own ULP or, with `is_absolute`, a typical value's if that is larger.
        """
        low, high = self._bounds(roundings, is_absolute)
        kinds, fields = ranges(self.first[self.example], self.length[self.example])
        begin, end = self._matches(fields, low[fields], high[fields])
        # Look up one field of each kind, its anchor, and then check the other fields at each hit. The anchor
        # is the field with the fewest hits, or the first if a capacity may cut the record short.
        rarity = np.zeros_like(begin) if self._may_be_cut else end - begin
        # The field's position is packed below its rarity, so that the minimum is an argmin.
        anchors = least(kinds, rarity * fields.size + np.arange(fields.size), self.example.size) % fields.size
        if (end - begin)[anchors].sum() > MAX_PAIRS:
            return None
        kinds, hits = ranges(begin[anchors], (end - begin)[anchors])
        fields = fields[anchors][kinds]
        element = self._by_key[hits] - self._starts[self.fields.site[fields]]
        tickets, rest = np.divmod(element - self.fields.base[fields], self.fields.stride[fields])
        possible = (rest == 0) & self._can_hold(self.example[kinds], tickets)
        kinds = kinds[possible]
        tickets = tickets[possible]
        passed = np.ones(kinds.size, bool)
        pending = np.arange(kinds.size)
        for place in range(self.length.max()):
            pending = pending[passed[pending] & (self.length[self.example[kinds[pending]]] > place)]
            fields = self.first[self.example[kinds[pending]]] + place
            key = self.device_key(fields, tickets[pending])
            passed[pending] = (low[fields] <= key) & (key <= high[fields])
            if self._may_be_cut:
                passed[pending] |= self._is_cut(fields, tickets[pending])
        return kinds[passed], tickets[passed]

    @property
    def _may_be_cut(self) -> bool:
        """Whether a capacity may fall inside a record, so that only its first fields are written."""
        return self.is_guarded and not self.are_even

    def _is_cut(self, fields: Array, tickets: Array) -> Array:
        """Return whether each field would lie beyond all that its site wrote for its chain in the run."""
        reach = np.sign(self.fields.stride[fields]) * self.element(fields, tickets)
        return reach > self._reach[fields]

    @functools.cached_property
    def _reach(self) -> Array:
        """For each field, the furthest element that its site wrote for its chain, times its stride's sign."""
        fields = self.fields
        group = fields.site * self.chains.count + self.chain[self.record]
        reach = np.sign(fields.stride) * (fields.base + fields.stride * fields.ticket)
        furthest = greatest(group[fields.in_run], reach[fields.in_run], len(self.sites) * self.chains.count)
        return furthest[group]

    def _can_hold(self, records: Array, tickets: Array) -> Array:
        chain = self.chain[records]
        limit = self.filled[chain] + (self.largest[chain] if self._may_be_cut else 0)
        is_open = (tickets >= 0) & (tickets < limit)
        return is_open if self.has_partner else is_open & can_hold(self.chains, self.event[records], tickets)

    def _bounds(self, roundings: int, is_absolute: bool) -> tuple[Array, Array]:
        """Return the least and the greatest key that the device may have for each field."""
        low = self.fields.key.copy()
        high = low.copy()
        for position in np.flatnonzero(~self._is_exact).tolist():
            own = self.fields.site == position
            values = np.copysign(np.abs(low[own]).view(np.float64), low[own])
            scale = np.maximum(np.abs(values), typical(values) if is_absolute else 0)
            unit = 2.0 ** -self.sites[position].dtype.fraction_bits
            margin = roundings * unit * np.where(np.isfinite(values), scale, 0)
            low[own] = keys_of(values - margin)
            high[own] = keys_of(values + margin)
        return low, high

    @functools.cached_property
    def _by_key(self) -> Array:
        """The places in `_device`, sorted by key within each site's output."""
        spans = zip(self._starts, self._ends, strict=True)
        return np.concatenate([start + np.argsort(self._device[start:end]) for start, end in spans])

    def _matches(self, fields: Array, low: Array, high: Array) -> tuple[Array, Array]:
        """Return the range of `_by_key` in which the device has each field's value."""
        begin = np.zeros(fields.size, np.int64)
        end = np.zeros(fields.size, np.int64)
        for position, (start, stop) in enumerate(zip(self._starts, self._ends, strict=True)):
            keys = self._device[self._by_key[start:stop]]
            own = np.flatnonzero(self.fields.site[fields] == position)
            own = own[np.argsort(low[own])]  # a search for sorted keys stays in the cache
            begin[own] = start + np.searchsorted(keys, low[own], "left")
            end[own] = start + np.searchsorted(keys, high[own], "right")
        return begin, end
