"""Proves that no order gives an output, from properties that are the same in every order.

In `out[thread_id] = atomic_add(n[0], 1) % 4`, the order decides which thread gets which value, but not how
often each value occurs. So a device with too many zeros is wrong, though no thread's ticket is known.

The search comes here after it has found no order. What this module returns turns `Undecided` into a failure,
so each function first checks that its argument applies, and proves nothing when in doubt.
"""

from __future__ import annotations

import numpy as np

from npujax.golden.atomics.dependence import Role
from npujax.golden.atomics.formulas import Formulas
from npujax.golden.atomics.groups import any_in, greatest, least, numbered, occurrence
from npujax.golden.atomics.logged import Kind
from npujax.golden.atomics.observations import Observations, Site, same
from npujax.golden.atomics.records import is_exact, keys_of
from npujax.golden.atomics.results import NoOrder
from npujax.golden.atomics.uniformity import Uniformity
from npujax.golden.numbers import Array
from npujax.kernel import ir


def broken_count(observed: Observations) -> NoOrder | None:
    """Return a `NoOrder` if an output is proved to hold some value more often than any order allows."""
    for output in dict.fromkeys(site.output for site in observed.sites):
        sites = [site for site in observed.sites if site.output == output]
        stores = [site.statement for site in sites if isinstance(site.statement, ir.Store)]
        if stores == observed.dependence.writers[sites[0].buffer]:
            refusal = _moved_values(observed, sites) or _shared_values(observed, sites, stores)
            if refusal:
                return refusal
    return None


def _surplus(given: tuple[Array, ...], possible: tuple[Array, ...]) -> Array:
    """Return whether each row of `given` occurs more often there than in `possible`.

    Each argument is a table, as a tuple of parallel columns.
    """
    numbers = numbered(*(np.concatenate(pair) for pair in zip(given, possible, strict=True)))
    own, others = np.split(numbers, [given[0].size])
    return (np.bincount(own, minlength=numbers.size) > np.bincount(others, minlength=numbers.size))[own]


def _moved_values(observed: Observations, sites: list[Site]) -> NoOrder | None:
    """Return a `NoOrder` if more elements have changed to a value than there are writes of it.

    This holds where the order decides only where values go.
    """
    if any(site.value or site.guards or not is_exact(observed, site) for site in sites):
        return None
    site = sites[0]
    written = observed.written(site)
    changed = np.flatnonzero(~same(observed.initial(site.output), site.device))
    is_surplus = _surplus((keys_of(site.device[changed]),), (keys_of(written),))
    if not is_surplus.any():
        return None
    why = "more elements hold these values than there are threads that write them"
    return observed.no_order(why, site.output, changed[is_surplus])


def _shared_values(observed: Observations, sites: list[Site], stores: list[ir.Store]) -> NoOrder | None:
    """Return a `NoOrder` if the device's values are not a permutation of the run's.

    This holds where each event sets its own element to one function of its old value.
    """
    chains = observed.chains
    if not chains.are_alike.all() or not _are_uniform(observed, sites, stores):
        return None
    probes = (None, observed.first_probe, observed.last_probe)
    writes = [observed.writes(site, probe) for site in sites for probe in probes]
    events = np.concatenate([each.event for each in writes])
    elements = np.concatenate([each.element for each in writes])
    element = least(events, elements, len(chains))
    if (element != greatest(events, elements, len(chains))).any() or occurrence(element).any():
        return None
    site = sites[0]
    in_run = np.concatenate([observed.writes(each).event for each in sites])
    is_unwritten = np.bincount(in_run, minlength=len(chains)) == 0
    initial = keys_of(observed.initial(site.output)[element])
    may_be_unwritten = any_in(chains.chain, is_unwritten, chains.count)[chains.chain]
    if (may_be_unwritten & (initial != initial[chains.first][chains.chain])).any():
        return None
    ours = keys_of(observed.run.trace.outputs[site.output].ravel()[element])
    is_surplus = _surplus((chains.chain, keys_of(site.device[element])), (chains.chain, ours))
    if not is_surplus.any():
        return None
    why = "more threads have these values than the old values allow"
    return observed.no_order(why, site.output, element[is_surplus])


def _are_uniform(observed: Observations, sites: list[Site], stores: list[ir.Store]) -> bool:
    """Whether the stores share one address, and their values depend on old values but not the thread."""
    dependence = observed.dependence
    formulas = Formulas(dependence)
    threads = Uniformity(dependence, across_blocks=False)
    atomic, *others = dependence.atomics[observed.counter]
    if others or dependence.counters != [observed.counter] or not dependence.is_steady(observed.counter):
        return False
    for site, store in zip(sites, stores, strict=True):
        if site.address or site.dtype.is_float or threads.is_divergent(store.value):
            return False
        # A guard around both the atomic and the store holds for every event, so it may be divergent.
        own = set(dependence.clauses[store]) - set(dependence.clauses[atomic])
        if any(threads.is_divergent(*clause) for clause in own):
            return False
    addresses = {
        (*map(formulas.number, (each.view.offset, *each.index)), each.view.strides) for each in stores
    }
    return len(addresses) == 1 and dependence.watched.isdisjoint(dependence.readers)


def fixed_elements(observed: Observations) -> dict[int, Array]:
    """Return, by output, a flat mask of the elements that are the same whichever event comes last.

    This is for kernels in which each block takes a ticket, and only the block with the last ticket goes on. A
    device that differs in such an element differs from every order. For other kernels the result is empty.
    """
    chains = observed.chains
    if not _only_the_last_acts(observed):
        return {}
    probe = observed.last_probe
    fixed = {}
    for output in dict.fromkeys(site.output for site in observed.sites):
        sites = [site for site in observed.sites if site.output == output]
        if any(site.address or site.value - {(observed.counter, Role.GUARD)} for site in sites):
            continue
        is_fixed = np.ones(sites[0].device.size, bool)
        for site in sites:
            # Each element must get the same values, in the same order, from every event.
            writes = observed.writes(site, probe)
            if np.unique(writes.event).size < len(chains):
                return {}  # the run cannot show for which tickets it acts
            write = numbered(writes.element, occurrence(writes.event, writes.element), keys_of(writes.value))
            is_fixed[writes.element[np.bincount(write)[write] != len(chains)]] = False
        fixed[output] = is_fixed
    return {} if probe.has_fault else fixed


def _only_the_last_acts(observed: Observations) -> bool:
    """Whether each block takes one ticket, and only the block with the last one writes anything after it."""
    dependence = observed.dependence
    chains = observed.chains
    counter = observed.counter
    if dependence.counters != [counter] or not dependence.has_fixed_updates(counter):
        return False
    if chains.count != 1 or not chains.are_alike.all() or not chains.direction.all():
        return False
    trace = observed.run.trace
    blocks = Uniformity(dependence, across_blocks=True)
    has_repeated_block = occurrence(chains.lane // trace.width).any()
    if has_repeated_block or any(map(blocks.has_divergent_guards, dependence.atomics[counter])):
        return False
    guarded = [bool(dependence.of_guards(topic.statement)) for topic in trace.topics]
    for topic, is_guarded in zip(trace.topics, guarded, strict=True):
        if topic.view is None:
            continue
        buffer = dependence.buffer(topic.view)
        if is_guarded and (topic.kind is Kind.ATOMIC or not blocks.order_guards_are_uniform(topic.statement)):
            return False
        # In the probe all blocks go on at once, so none may read what another writes then.
        if topic.kind is Kind.READ and not buffer.is_on_chip and dependence.of_buffer(buffer):
            return False
    origins = trace.origins(counter)[trace.by_topic(guarded) & (trace.kind == Kind.WRITE)]
    last = chains.rows[np.argmax(chains.ticket(chains.old))]
    return bool((origins == last).all())
