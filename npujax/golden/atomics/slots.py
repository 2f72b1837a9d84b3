"""Infers tickets from where the device has what each thread wrote, as in a compaction.

In `out[atomic_add(n[0], 1)] = v`, a thread whose `v` is at `out[3]` on the device probably held ticket 3.

The slots are *regular* if in every order the same tickets lead to writes, and no record overwrites another.
Only then is a ticket certain, or a missing value a proof that no order gives the output. So the tests for
regularity must say no when in doubt: a wrong yes can fail a correct device.

Throughout, `kinds` and `tickets` are the parallel arrays that `Records.candidates` returns, and `picks` are
the indices into them that `matching.chosen` returns.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npujax.golden.atomics.dependence import Role
from npujax.golden.atomics.formulas import Formulas
from npujax.golden.atomics.groups import first_of, hashed, least, sorted_by, starts_run
from npujax.golden.atomics.guesses import LATEST, Guess, Trust
from npujax.golden.atomics.holders import holders
from npujax.golden.atomics.matching import chosen, group_starts
from npujax.golden.atomics.observations import Observations, Site
from npujax.golden.atomics.records import Fields, Records, fields_of, is_exact, moving_sites
from npujax.golden.atomics.results import NoOrder
from npujax.golden.atomics.uniformity import Uniformity
from npujax.golden.numbers import Array
from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer

# The margins for floats, as arguments of `Records.candidates`. They are tried in turn until every slot has a
# record.
_MARGINS = ((0, False), (1, False), (4, False), (4, True), (32, True), (512, True))


def read_slots(observed: Observations, guess: Guess) -> NoOrder | set[Buffer]:
    """Add to the guess the tickets that the device's slots suggest.

    Return a `NoOrder` if the slots are proved wrong. Otherwise return the outputs, perhaps none, for which no
    other order would do better than the guess, so that the search may stop despite differences in them.
    """
    sites = moving_sites(observed)
    if not sites or not observed.chains.direction.any():
        return set()
    parts = [fields_of(observed, site, position) for position, site in enumerate(sites)]
    sites = [site for site, _ in parts]
    fields = Fields.joined([part for _, part in parts])
    if not fields.event.size:
        return set()
    records = Records(observed, sites, fields)
    is_regular = _is_regular(observed, records)
    exact = np.array([is_exact(observed, site) for site in sites])[fields.site]
    # Match first on the fields that rounding cannot change. Only those can prove anything.
    if exact.any():
        keyed = records if exact.all() else Records(observed, sites, fields.taken(exact))
        candidates = keyed.candidates(0, is_absolute=False)
        if candidates:
            refusal = _missing(observed, keyed, *candidates) if is_regular else None
            if refusal:
                return refusal
            is_unique = keyed.count == records.count and keyed.multiplicity.max() == 1
            if exact.all() or is_unique:
                _learn(keyed, *candidates, chosen(keyed, *candidates), guess, is_regular)
                return {site.buffer for site in sites if is_regular}
    if exact.all():
        return set()
    nearest = _nearest(records)
    if nearest is None:
        return set()
    kinds, tickets, picks = nearest
    _learn(records, kinds, tickets, picks, guess, is_regular=False)
    lacks_a_kind = not np.bincount(kinds, minlength=records.example.size).all()
    is_best = is_regular and (records.are_even or lacks_a_kind or picks.size >= records.count)
    return {site.buffer for site in sites if is_best}


def _nearest(records: Records) -> tuple[Array, Array, Array] | None:
    """Return `kinds`, `tickets` and `picks` for the narrowest of the margins that fill the most slots."""
    best = None
    for margin in _MARGINS:
        candidates = records.candidates(*margin)
        if candidates is None:
            break
        picks = chosen(records, *candidates)
        if best is None or picks.size > best[2].size:
            best = (*candidates, picks)
        if _is_full(records, candidates[0][picks]):
            break
    return best


def _is_full(records: Records, kinds: Array) -> bool:
    """Whether records of these kinds leave no slot empty that the run has filled."""
    if not records.is_guarded:
        return kinds.size == records.count
    example = records.example[kinds]
    covered = np.bincount(records.chain[example], records.size[example], records.chains.count)
    return bool((covered > records.filled - np.maximum(records.largest, 1)).all())


def _learn(
    records: Records, kinds: Array, tickets: Array, picks: Array, guess: Guess, is_regular: bool
) -> None:
    """Add to the guess the tickets of the chosen candidates, `picks`."""
    chains = records.chains
    # The kinds that have one record and one candidate.
    is_single = (np.bincount(kinds, minlength=records.example.size) == 1) & (records.multiplicity == 1)
    if records.has_partner:
        _order_groups(records, kinds, tickets, picks, is_single, guess)
        return

    def learn(which: Array, assigned: Array, trust: Trust) -> None:
        events = records.event[which]
        fields = records.first[which]
        old = chains.old_for(assigned, events)
        guess.learn(events, old, trust, records.output[fields], records.element(fields, assigned))

    learn(*holders(records, kinds, tickets, picks), Trust.MATCHED)
    if is_regular:
        # Under a capacity the record may have been dropped, and its one candidate be another kind's slot. So
        # its ticket is certain only if no other kind fits that slot.
        is_certain = is_single[kinds]
        if records.is_guarded:
            is_certain &= _is_sole(records, kinds, tickets)
        learn(records.example[kinds[is_certain]], tickets[is_certain], Trust.CERTAIN)
    if records.is_guarded and not records.are_even:
        # The first record that was dropped must be too large for the space that was left. The largest of the
        # unplaced records is the safest choice, so let it land before the others.
        free = np.flatnonzero(guess.trust == Trust.NONE)
        free = free[sorted_by(chains.chain[free], -chains.size[free])]
        guess.lateness[free[starts_run(chains.chain[free])]] -= 1


def _is_sole(records: Records, kinds: Array, tickets: Array) -> Array:
    """Return whether each candidate is the only one for its slot."""
    slots = records.slot(records.example[kinds], tickets)
    _, inverse, counts = np.unique(slots, return_inverse=True, return_counts=True)
    return counts[inverse] == 1


def _order_groups(
    records: Records, kinds: Array, tickets: Array, picks: Array, is_single: Array, guess: Guess
) -> None:
    """Set the lateness of events that each reserve the slots of many records, as one may for its block.

    An event is as late as the lowest ticket at which the device has one of its records. `is_single` marks the
    kinds that have one record and one candidate.
    """
    single = is_single[kinds]
    first_seen = least(records.event[records.example[kinds[single]]], tickets[single], len(records.chains))
    guess.lateness[:] = np.minimum(first_seen, LATEST)
    if (first_seen[records.event] < LATEST).all():
        return
    starts = group_starts(records, records.event, kinds[picks], tickets[picks])
    found = np.flatnonzero(starts >= 0)
    guess.lateness[found] = starts[found]


def _missing(observed: Observations, records: Records, kinds: Array, tickets: Array) -> NoOrder | None:
    """Return a `NoOrder` if counting the kinds proves the device's slots wrong. They must be regular."""
    in_run = records.in_run
    own_tickets = records.fields.ticket[records.first[in_run]]
    if records.are_even:
        slots = records.slot(records.example[kinds], tickets)
        is_unexplained = ~np.isin(records.slot(in_run, own_tickets), slots)
        if is_unexplained.any():
            why = "these slots hold what no thread writes to them"
            return _refusal(observed, records, why, in_run[is_unexplained], own_tickets[is_unexplained])
        is_sole = _is_sole(records, kinds, tickets) & np.isin(slots, records.slot(in_run, own_tickets))
        is_too_common = np.bincount(kinds[is_sole], minlength=records.example.size) > records.multiplicity
        is_repeated = is_sole & is_too_common[kinds]
        if is_repeated.any():
            why = "more slots hold these values than there are threads that write them"
            return _refusal(observed, records, why, records.example[kinds[is_repeated]], tickets[is_repeated])
    is_lost = np.bincount(kinds, minlength=records.example.size) < records.multiplicity
    if records.is_guarded or not is_lost.any():
        return None
    # Some record is in no slot. Blame the slots that no candidate covers, since it belongs in one of them.
    picks = chosen(records, kinds, tickets) if records.are_even else np.arange(kinds.size)
    starts = records.slot(records.example[kinds[picks]], tickets[picks])
    ends = np.sort(starts + records.size[records.example[kinds[picks]]])
    slots = records.slot(in_run, own_tickets)
    started = np.searchsorted(np.sort(starts), slots + records.size[in_run])
    # A slot is uncovered if every candidate that starts before its end has ended by its start.
    is_open = started == np.searchsorted(ends, slots, "right")
    shown = is_open if is_open.any() else is_lost[records.kind[in_run]]
    why = "what a thread writes is in no slot"
    return _refusal(observed, records, why, in_run[shown], own_tickets[shown])


def _refusal(observed: Observations, records: Records, why: str, which: Array, tickets: Array) -> NoOrder:
    """Return a `NoOrder` that blames the first fields of the records `which`, under these tickets."""
    fields = records.first[which]
    outputs = records.output[fields]
    return observed.no_order(why, outputs[0], records.element(fields, tickets)[outputs == outputs[0]])


def _is_regular(observed: Observations, records: Records) -> bool:
    """Whether in every order the same tickets lead to writes, and no record overwrites another."""
    if records.has_partner or not _has_simple_stores(observed, records.sites):
        return False
    fields = records.fields
    for position, site in enumerate(records.sites):
        own = fields.site == position
        probes = [observed.first_probe] if records.is_guarded else [observed.first_probe, observed.last_probe]
        for probe in probes:  # each probe must make the same writes, at the same `base + stride * ticket`
            writes = observed.writes(site, probe)
            stride = fields.stride[own][:1] * records.chains.direction[records.chain[records.record[own][:1]]]
            if probe.has_fault or len(writes) != own.sum() or not stride.size:
                return False
            rate = stride * records.chains.direction[records.chains.chain[writes.event]]
            base = writes.element - rate * records.chains.ticket(writes.old, writes.event)
            if hashed(writes.event, base).sum() != hashed(fields.event[own], fields.base[own]).sum():
                return False
    if records.are_even and _have_one_shape(records):
        return _run_has_no_collision(observed, records)
    return not records.is_guarded and _stay_in_their_slots(records)


def _has_simple_stores(observed: Observations, sites: Sequence[Site]) -> bool:
    """Whether the sites are stores that fill the same slots whichever thread draws which ticket.

    Nothing else may write their outputs. Their addresses must be linear in the ticket, and their values must
    not depend on the order. Any tests of the ticket must be uniform, and the same for all the sites.
    """
    dependence = observed.dependence
    formulas = Formulas(dependence)
    threads = Uniformity(dependence, across_blocks=False)
    statements = {site.statement for site in sites}
    tests = set()
    for site in sites:
        store = site.statement
        if not isinstance(store, ir.Store) or not statements.issuperset(dependence.writers[site.buffer]):
            return False
        if site.address != {(observed.counter, Role.LINEAR)} or site.value:
            return False
        address = (store.view.offset, *store.index)
        is_one_ticket = formulas.roots(formulas.tests(store)) <= formulas.roots(address)
        if not is_one_ticket or not threads.order_guards_are_uniform(store):
            return False
        tests.add(frozenset(map(formulas.number, formulas.tests(store))))
    return len(tests) == 1 and dependence.is_steady(observed.counter)


def _have_one_shape(records: Records) -> bool:
    """Whether all the events of a chain have records, which go to the same addresses for one ticket."""
    chains = records.chains
    addresses = hashed(records.output, records.fields.base, records.fields.stride)
    shapes = np.add.reduceat(addresses, records.first)
    chain = np.unique(records.chain, return_inverse=True)[1]
    counts = np.bincount(records.chain, minlength=chains.count)[records.chain]
    if (shapes != shapes[first_of(chain, chain.max() + 1)][chain]).any():
        return False
    # A capacity must keep the first records of each chain, and keep them whole.
    kept = np.bincount(records.chain[records.in_run], records.size[records.in_run], chains.count)
    if (kept != records.filled)[records.chain].any():
        return False
    is_whole = (records.fields.in_run == records.fields.in_run[records.first][records.record]).all()
    return bool(is_whole and (counts == np.bincount(chains.chain)[records.chain]).all())


def _run_has_no_collision(observed: Observations, records: Records) -> bool:
    return all(observed.stays(site, observed.writes(site)).all() for site in records.sites)


def _stay_in_their_slots(records: Records) -> bool:
    """Whether each record writes only to the slots of its own tickets, and no two chains' slots overlap."""
    fields = records.fields
    output = records.output
    chain = records.chain[records.record]
    group = np.unique(output * records.chains.count + chain, return_inverse=True)[1]
    first = first_of(group, group.max() + 1)
    sign = np.sign(fields.stride)
    origin = least(group, sign * fields.base, first.size)
    offset = sign * fields.base - origin[group]
    if (fields.stride != fields.stride[first][group]).any():
        return False
    if (offset >= np.abs(fields.stride) * records.size[records.record]).any():
        return False
    if np.unique(hashed(records.record, output, offset)).size < offset.size:
        return False
    span = np.abs(fields.stride[first]) * records.chains.total[chain[first]]
    low = np.where(sign[first] > 0, origin, 1 - origin - span)
    order = sorted_by(output[first], low)
    return bool((starts_run(output[first][order])[1:] | (low[order][1:] >= (low + span)[order][:-1])).all())
