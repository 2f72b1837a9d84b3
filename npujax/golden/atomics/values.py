"""Infers old values from outputs that store them, or that store the result of a test of them.

    out[thread_id] = 100 + 2 * old  # a 106 on the device means that this thread's old value was 3
    out[thread_id] = old == 0       # a 1 means only that this thread came early

The first kind of store gives a guess at the old value, which may be certain. The second only changes the
event's `Guess.lateness`. `slots` deals with old values that are used as addresses.
"""

from __future__ import annotations

import numpy as np

from npujax.golden.atomics.dependence import Role, output_buffers, roles, sources
from npujax.golden.atomics.groups import any_in, greatest, least, numbered, occurrence, sorted_by
from npujax.golden.atomics.guesses import LATEST, Guess, Trust, can_hold
from npujax.golden.atomics.logged import Kind
from npujax.golden.atomics.observations import Observations, Site, Writes, close, same, slope, widened
from npujax.golden.atomics.results import NoOrder
from npujax.golden.numbers import Array
from npujax.kernel import ir


def read_values(observed: Observations, guess: Guess) -> NoOrder | None:
    """Add to the guess what the writes show whose addresses do not depend on this counter.

    Return a `NoOrder` if they are proved wrong in every order.
    """
    has_tests = False
    for site in observed.sites:
        if observed.counter in sources(site.address) or (observed.counter, Role.PLACE) in site.value:
            continue
        if sources(site.address).intersection(observed.later):
            _weigh_presence(observed, site, guess)
            continue
        rate = _rate(observed, site)
        if Role.OTHER in roles(site.value, observed.counter):
            _invert_by_lookup(observed, site, guess)
        refusal = _read_site(observed, site, rate, guess) if rate else None
        if refusal:
            return refusal
        if site.guards or roles(site.value, observed.counter) != {Role.LINEAR}:
            _weigh_tests(observed, site, guess)
            has_tests = True
    if has_tests:
        _order_extremes(observed, guess)
    return _read_finals(observed, guess)


def _rate(observed: Observations, site: Site) -> float:
    """Return how much the stored value grows with the old one; 0 if it does not seem linear in it."""
    base = observed.writes(site)
    first = observed.writes(site, observed.first_probe)
    in_base, in_first = base.paired(first)
    base = base.taken(in_base)
    first = first.taken(in_first)
    rate = slope((base.old, first.old), (base.value, first.value))
    if Role.LINEAR in roles(site.value, observed.counter):
        return rate or 1.0
    fitting = _lies_on_line(first, base, rate)
    return rate if np.unique(widened(base.old[fitting]) - widened(first.old[fitting])).size > 2 else 0.0


def _lies_on_line(first: Writes, other: Writes, rate: float) -> Array:
    """Return whether each value changes by `rate` times its old value's change, between two paired runs."""
    with np.errstate(all="ignore"):
        return widened(other.value) - widened(first.value) == rate * (widened(other.old) - widened(first.old))


def _read_site(observed: Observations, site: Site, rate: float, guess: Guess) -> NoOrder | None:
    """Add to the guess the old values behind a site's values, taken to be `rate * old` plus an offset."""
    chains = observed.chains
    # Use the probe, where every event is first. There no capacity drops a write, or puts a mark for "no room"
    # in its place.
    writes = observed.writes(site, observed.first_probe)
    writes = writes.taken(observed.stays(site, writes, observed.first_probe))
    old, is_whole = _decoded(writes, site.device[writes.element], rate)
    counts = chains.direction[chains.chain[writes.event]] != 0
    ticket = chains.ticket(old, writes.event) if counts.any() else np.zeros(len(writes), np.int64)
    partner = observed.partner(site.value)
    if partner:
        ticket += observed.partner_tickets(partner, observed.first_probe, writes)[1]
        fits = is_whole & (ticket >= 0) & (ticket < chains.total[chains.chain[writes.event]])
        guess.lateness[:] = np.minimum(least(writes.event[fits], ticket[fits], len(chains)), LATEST)
        return None
    fits = is_whole & (~counts | can_hold(chains, writes.event, ticket))
    is_certain = _is_certain(observed, site, rate)
    if is_certain and not fits.all():
        return observed.no_order("no old value leads to them", site.output, writes.element[~fits])
    trust = Trust.CERTAIN if is_certain else Trust.READ
    guess.learn(writes.event[fits], old[fits], trust, site.output, writes.element[fits])
    differs = old != guess.old[writes.event]
    if is_certain and differs.any():
        why = "they come from one atomic, but show different old values"
        is_affected = np.isin(writes.event, writes.event[differs])
        return observed.no_order(why, site.output, writes.element[is_affected])
    return None


def _decoded(writes: Writes, device: Array, rate: float) -> tuple[Array, Array]:
    """Return the old value that gives each of the device's values, and whether there is one.

    `device` and both results are parallel to `writes`.
    """
    value = widened(writes.value)
    with np.errstate(all="ignore"):
        if widened(writes.old).dtype == np.float64:
            offset = np.where(same(value, widened(writes.old)), 0, value - rate * widened(writes.old))
            return ((widened(device) - offset) / rate).astype(writes.old.dtype), np.ones(len(writes), bool)
        change = widened(device) - value
        if value.dtype == np.int64 and rate.is_integer() and abs(rate) < 2**62:
            steps, rest = np.divmod(change, int(rate))
            is_whole = rest == 0
        else:
            steps = np.rint(change / rate).astype(np.int64)
            is_whole = np.isfinite(change)
    return (widened(writes.old) + steps).astype(writes.old.dtype), is_whole


def _is_certain(observed: Observations, site: Site, rate: float) -> bool:
    """Whether it is proved that, in every order, each of the site's elements is linear in one old value.

    A wrong yes can fail a correct device, so every doubt gives no.
    """
    dependence = observed.dependence
    chains = observed.chains
    if site.value != {(observed.counter, Role.LINEAR)} or not dependence.is_steady(observed.counter):
        return False
    if chains.dtype.is_float or site.dtype.is_float:
        return False
    for writer in dependence.writers[site.buffer]:
        if isinstance(writer, ir.Atomic) or dependence.of_guards(writer) or dependence.of_write(writer)[0]:
            return False
    base = observed.writes(site)
    first = observed.writes(site, observed.first_probe)
    last = observed.writes(site, observed.last_probe)
    if observed.first_probe.has_fault or observed.last_probe.has_fault:
        return False
    if not np.array_equal(base.event, first.event) or not np.array_equal(base.event, last.event):
        return False
    if np.bincount(base.element).max(initial=0) > 1:  # two threads race for one element
        return False
    if not (_lies_on_line(first, base, rate) & _lies_on_line(first, last, rate)).all():
        return False
    # Both ends of a range of tickets lie on the line, so nothing between wraps. Other chains have no ends.
    is_bare = rate == 1 and site.dtype.bits >= chains.dtype.bits and (base.value == base.old).all()
    is_constant = chains.all_in_chain(chains.has_op("add", "sub") & (chains.step == 0))
    return bool(is_bare or ((chains.direction != 0) | is_constant).all())


def _invert_by_lookup(observed: Observations, site: Site, guess: Guess) -> None:
    """Guess old values by using the run as a lookup table from stored values back to old values.

    If the run stored 42 under the old value 3, the event for which the device has 42 gets the old value 3.
    That inverts any function that is the same for all events, such as `free_pages[old]`.
    """
    chains = observed.chains
    writes = observed.writes(site)
    writes = writes.taken(chains.are_alike[chains.chain[writes.event]] & (occurrence(writes.event) == 0))
    if np.unique(writes.value).size <= 2:  # a test, which leaves the order within each outcome open
        return
    chain = chains.chain[writes.event]
    in_run = sorted_by(chain, widened(writes.value), observed.run.ranks[chains.rows[writes.event]])
    on_device = sorted_by(chain, widened(site.device[writes.element]))
    fits = close(writes.value[in_run], site.device[writes.element[on_device]], site.dtype)
    if fits.all():
        guess.learn(
            writes.event[on_device], writes.old[in_run], Trust.READ, site.output, writes.element[on_device]
        )


def _weigh_presence(observed: Observations, site: Site, guess: Guess) -> None:
    """Make an event later if the device lacks the value that it would append to a list when first."""
    if roles(site.guards, observed.counter) and not site.dtype.is_float:
        writes = observed.writes(site, observed.first_probe)
        guess.lateness[any_in(writes.event, ~np.isin(writes.value, site.device), len(observed.chains))] += 1


def _weigh_tests(observed: Observations, site: Site, guess: Guess) -> None:
    """Adjust each event's lateness by whether the device has what the event writes in the two probes.

    It gets later if the device lacks what it would write as the first event of its chain, and earlier if the
    device lacks what it would write as the last.
    """
    if observed.partner(site.value):
        return
    for probe, delay in ((observed.first_probe, 1), (observed.last_probe, -1)):
        writes = observed.writes(site, probe)
        lacking = ~close(writes.value, site.device[writes.element], site.dtype)
        guess.lateness[any_in(writes.event, lacking, len(observed.chains))] += delay


def _order_extremes(observed: Observations, guess: Guess) -> None:
    """Sort the earliest `max` and `min` events by operand, on the guess that each set a new extreme."""
    chains = observed.chains
    is_early = guess.lateness == least(chains.chain, guess.lateness, chains.count)[chains.chain]
    sets_extreme = chains.has_op("max", "min") & is_early
    if sets_extreme.any():
        height = np.unique(chains.value, return_inverse=True)[1]
        height = np.where(chains.has_op("max"), height, -height)
        guess.lateness[:] = numbered(guess.lateness, height * sets_extreme)


def _read_finals(observed: Observations, guess: Guess) -> NoOrder | None:
    """In each chain of `exch`, make last the event whose operand the device's counter ends with.

    Return a `NoOrder` if it is proved that no event leaves that value.
    """
    chains = observed.chains
    buffers = output_buffers(observed.dependence.analysis)
    output = buffers.index(observed.counter) if observed.counter in buffers else None
    device = None if output is None else observed.actuals[output]
    if output is None or device is None or device.dtype != chains.dtype.numpy:
        return None
    trace = observed.run.trace
    rows = trace.rows_on(observed.counter)
    rows = rows[trace.kind[rows] != Kind.READ]
    cell = chains.cell[chains.first]
    last_change = greatest(trace.cell[rows], rows, device.size)[cell]
    is_final = last_change == greatest(chains.chain, chains.rows, chains.count)
    exchanges = is_final & chains.all_in_chain(chains.has_op("exch"))
    writers = np.flatnonzero(exchanges[chains.chain] & close(chains.value, device[chains.cell], chains.dtype))
    # Of several such events, take an exact match, then a late event, and then the one that the emulator ran
    # last. The event's number is packed below its merit, so that the maximum is an argmax.
    merit = numbered(same(chains.value, device[chains.cell]), guess.lateness)[writers] * len(chains) + writers
    best = greatest(chains.chain[writers], merit, chains.count)
    guess.lateness[best[best >= 0] % len(chains)] = guess.lateness.max() + 1
    lacking = exchanges & (best < 0)
    if lacking.any() and not chains.dtype.is_float and observed.dependence.is_steady(observed.counter):
        return observed.no_order("no thread writes them", output, cell[lacking])
    return None
