"""Reads old values off the outputs that hold them, or that hold what a test of them gave."""

from __future__ import annotations

import numpy as np

from npujax.golden.atomics.dependence import Role, output_buffers, roles, sources
from npujax.golden.atomics.evidence import Evidence, Marks, Site, close, same, slope, widened
from npujax.golden.atomics.groups import any_in, greatest, least, numbered, occurrence, sorted_by
from npujax.golden.atomics.guesses import Guess, Trust, can_hold
from npujax.golden.atomics.logged import Kind
from npujax.golden.atomics.results import NoOrder
from npujax.golden.numbers import Array
from npujax.kernel import ir


def read_values(evidence: Evidence, guess: Guess) -> NoOrder | None:
    """Add to the guess what the writes to fixed addresses show."""
    has_tests = False
    for site in evidence.sites:
        if evidence.counter in sources(site.address) or (evidence.counter, Role.PLACE) in site.value:
            continue
        if sources(site.address).intersection(evidence.later):
            _weigh_presence(evidence, site, guess)
            continue
        rate = _rate(evidence, site)
        if Role.OTHER in roles(site.value, evidence.counter):
            _trade_values(evidence, site, guess)
        refusal = _read_site(evidence, site, rate, guess) if rate else None
        if refusal:
            return refusal
        if site.guards or roles(site.value, evidence.counter) != {Role.LINEAR}:
            _weigh_tests(evidence, site, guess)
            has_tests = True
    if has_tests:
        _order_records(evidence, guess)
    return _read_finals(evidence, guess)


def _rate(evidence: Evidence, site: Site) -> float:
    """Return how much the stored value grows with the old one; 0 if it does not seem linear in it."""
    base = evidence.marks(site)
    first = evidence.marks(site, evidence.first_probe)
    in_base, in_first = base.paired(first)
    base = base.taken(in_base)
    first = first.taken(in_first)
    rate = slope((base.old, first.old), (base.value, first.value))
    if Role.LINEAR in roles(site.value, evidence.counter):
        return rate or 1.0
    fitting = _lies_on_line(first, base, rate)
    return rate if np.unique(widened(base.old[fitting]) - widened(first.old[fitting])).size > 2 else 0.0


def _lies_on_line(first: Marks, other: Marks, rate: float) -> Array:
    with np.errstate(all="ignore"):
        return widened(other.value) - widened(first.value) == rate * (widened(other.old) - widened(first.old))


def _read_site(evidence: Evidence, site: Site, rate: float, guess: Guess) -> NoOrder | None:
    chains = evidence.chains
    # The probe has the writes that a capacity keeps from the run, and no mark for "no room".
    marks = evidence.marks(site, evidence.first_probe)
    marks = marks.taken(evidence.stays(site, marks, evidence.first_probe))
    old, is_whole = _decoded(marks, site.device[marks.element], rate)
    counts = chains.direction[chains.chain[marks.event]] != 0
    ticket = chains.ticket(old, marks.event) if counts.any() else np.zeros(len(marks), np.int64)
    partner = evidence.partner(site.value)
    if partner:
        ticket += evidence.partner_tickets(partner, evidence.first_probe, marks)[1]
        fits = is_whole & (ticket >= 0) & (ticket < chains.total[chains.chain[marks.event]])
        guess.lateness[:] = np.minimum(least(marks.event[fits], ticket[fits], len(chains)), 2**60)
        return None
    fits = is_whole & (~counts | can_hold(chains, marks.event, ticket))
    is_certain = _is_certain(evidence, site, rate)
    if is_certain and not fits.all():
        return evidence.no_order("no old value leads to them", site.output, marks.element[~fits])
    trust = Trust.CERTAIN if is_certain else Trust.READ
    guess.learn(marks.event[fits], old[fits], trust, site.output, marks.element[fits])
    differs = old != guess.old[marks.event]
    if is_certain and differs.any():
        why = "they come from one atomic, but show different old values"
        return evidence.no_order(why, site.output, marks.element[np.isin(marks.event, marks.event[differs])])
    return None


def _decoded(marks: Marks, device: Array, rate: float) -> tuple[Array, Array]:
    """Return the old value that gives each of the device's values, and whether there is one."""
    value = widened(marks.value)
    with np.errstate(all="ignore"):
        if widened(marks.old).dtype == np.float64:
            offset = np.where(same(value, widened(marks.old)), 0, value - rate * widened(marks.old))
            return ((widened(device) - offset) / rate).astype(marks.old.dtype), np.ones(len(marks), bool)
        change = widened(device) - value
        if value.dtype == np.int64 and rate.is_integer() and abs(rate) < 2**62:
            steps, rest = np.divmod(change, int(rate))
            is_whole = rest == 0
        else:
            steps = np.rint(change / rate).astype(np.int64)
            is_whole = np.isfinite(change)
    return (widened(marks.old) + steps).astype(marks.old.dtype), is_whole


def _is_certain(evidence: Evidence, site: Site, rate: float) -> bool:
    """Whether in every order each of the site's elements ends as one linear function of an old value."""
    dependence = evidence.dependence
    chains = evidence.chains
    if site.value != {(evidence.counter, Role.LINEAR)} or not dependence.is_steady(evidence.counter):
        return False
    if chains.dtype.is_float or site.dtype.is_float:
        return False
    for writer in dependence.writers[site.buffer]:
        if isinstance(writer, ir.Atomic) or dependence.of_guards(writer) or dependence.of_write(writer)[0]:
            return False
    base = evidence.marks(site)
    first = evidence.marks(site, evidence.first_probe)
    last = evidence.marks(site, evidence.last_probe)
    if evidence.first_probe.has_fault or evidence.last_probe.has_fault:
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


def _trade_values(evidence: Evidence, site: Site, guess: Guess) -> None:
    """Give each event the old value under which the run wrote, for any event, what the device has for it.

    That inverts any function that is the same for all events, such as a look into a list of free pages.
    """
    chains = evidence.chains
    marks = evidence.marks(site)
    marks = marks.taken(chains.are_alike[chains.chain[marks.event]] & (occurrence(marks.event) == 0))
    if np.unique(marks.value).size <= 2:  # a test, which leaves the order within each outcome open
        return
    chain = chains.chain[marks.event]
    givers = sorted_by(chain, widened(marks.value), evidence.run.ranks[chains.rows[marks.event]])
    takers = sorted_by(chain, widened(site.device[marks.element]))
    fits = close(marks.value[givers], site.device[marks.element[takers]], site.dtype)
    if fits.all():
        guess.learn(marks.event[takers], marks.old[givers], Trust.READ, site.output, marks.element[takers])


def _weigh_presence(evidence: Evidence, site: Site, guess: Guess) -> None:
    """Make an event late if the device has nowhere what it would append to a list when first."""
    if roles(site.guards, evidence.counter) and not site.dtype.is_float:
        marks = evidence.marks(site, evidence.first_probe)
        guess.lateness[any_in(marks.event, ~np.isin(marks.value, site.device), len(evidence.chains))] += 1


def _weigh_tests(evidence: Evidence, site: Site, guess: Guess) -> None:
    """Make an event late if the device lacks what it would write when first, and early for the reverse."""
    if evidence.partner(site.value):
        return
    for probe, sign in ((evidence.first_probe, 1), (evidence.last_probe, -1)):
        marks = evidence.marks(site, probe)
        lacking = ~close(marks.value, site.device[marks.element], site.dtype)
        guess.lateness[any_in(marks.event, lacking, len(evidence.chains))] += sign


def _order_records(evidence: Evidence, guess: Guess) -> None:
    """An early `max` or `min` is one that set a record, and records come in the order of their operands."""
    chains = evidence.chains
    is_early = guess.lateness == least(chains.chain, guess.lateness, chains.count)[chains.chain]
    is_record = chains.has_op("max", "min") & is_early
    if is_record.any():
        height = np.unique(chains.value, return_inverse=True)[1]
        height = np.where(chains.has_op("max"), height, -height)
        guess.lateness[:] = numbered(guess.lateness, height * is_record)


def _read_finals(evidence: Evidence, guess: Guess) -> NoOrder | None:
    """Make the `exch` whose operand the device's counter holds the last of its chain."""
    chains = evidence.chains
    buffers = output_buffers(evidence.dependence.analysis)
    output = buffers.index(evidence.counter) if evidence.counter in buffers else None
    device = None if output is None else evidence.actuals[output]
    if output is None or device is None or device.dtype != chains.dtype.numpy:
        return None
    trace = evidence.run.trace
    rows = trace.rows_on(evidence.counter)
    rows = rows[trace.kind[rows] != Kind.READ]
    cell = chains.cell[chains.first]
    is_final = greatest(trace.cell[rows], rows, device.size)[cell] == greatest(
        chains.chain, chains.rows, chains.count
    )
    exchanges = is_final & chains.all_in_chain(chains.has_op("exch"))
    writers = np.flatnonzero(exchanges[chains.chain] & close(chains.value, device[chains.cell], chains.dtype))
    # Of several, take an exact one, then a late one, and then the one that the emulator ran last.
    merit = numbered(same(chains.value, device[chains.cell]), guess.lateness)[writers] * len(chains) + writers
    best = greatest(chains.chain[writers], merit, chains.count)
    guess.lateness[best[best >= 0] % len(chains)] = guess.lateness.max() + 1
    lacking = exchanges & (best < 0)
    if lacking.any() and not chains.dtype.is_float and evidence.dependence.is_steady(evidence.counter):
        return evidence.no_order("no thread writes them", output, cell[lacking])
    return None
