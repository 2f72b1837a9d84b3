"""Infers old values for a table whose cells are each claimed once by compare-and-swap, such as a hash table.

    while atomic_cas(table[h], EMPTY, key) != EMPTY:
        h += 1

Here the order decides even which atomics a thread makes. But the device's table shows which key won each
cell: its *owner*. In a *claiming* run, a thread that offers another value loses to that owner even if it
comes first, and so takes the path that it took on the device. Events are *tied* if several of them offer a
cell its owner's value, so that the table cannot show which of them won.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npujax.golden.atomics.dependence import Dependence, output_buffers
from npujax.golden.atomics.groups import hashed, sorted_by, starts_run
from npujax.golden.atomics.guesses import Guess, Trust
from npujax.golden.atomics.logged import Kind
from npujax.golden.atomics.observations import Observations, close
from npujax.golden.atomics.runs import Run
from npujax.golden.atomics.tables import to_bits
from npujax.golden.atomics.trace import Trace, Tracer
from npujax.golden.numbers import Array
from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer


@dataclass(frozen=True, eq=False)
class Claims:
    """A claiming run, and the old values that it suggests."""

    run: Run  # this run need not be legal
    guess: Guess
    output: int  # the table's position among the kernel's outputs
    is_decisive: bool  # every order that gives the device's table gives this run's outputs


def claimed(tracer: Tracer, counter: Buffer, actuals: Sequence[Array | None]) -> Claims | None:
    """Return the claiming run; None unless the counter is such a table, and `actuals` has it."""
    dependence = tracer.dependence
    atomics = dependence.atomics[counter]
    buffers = output_buffers(dependence.analysis)
    compares = {atomic.inputs[0] for atomic in atomics}
    if counter not in buffers or len(compares) > 1 or any(atomic.op != "cas" for atomic in atomics):
        return None
    output = buffers.index(counter)
    table = actuals[output]
    if table is None or table.dtype != atomics[0].result.dtype.numpy or dependence.of(*compares):
        return None
    position = dependence.counters.index(counter)
    claiming = np.arange(len(dependence.counters)) == position
    run = Run.unguided(tracer, {"claiming": claiming, f"owners {position}": to_bits(table)})
    if run.trace.has_fault:
        return None
    chains = run.chains[counter]
    guess = Guess.blank(chains)
    owns = (chains.value == table[chains.cell]) & (chains.start[chains.chain] == chains.compare)
    is_tied = owns & (np.bincount(chains.chain[owns], minlength=chains.count) > 1)[chains.chain]
    only_claims = _only_claims_interact(dependence, counter) and not (chains.value == chains.compare).any()
    trust = Trust.CERTAIN if only_claims and not is_tied.any() else Trust.MATCHED
    old = _with_winners(Observations(run, counter, actuals, []), is_tied) if is_tied.any() else chains.old
    guess.learn(np.arange(len(chains)), old, trust, output, chains.cell)
    return Claims(run, guess, output, only_claims and _winner_is_irrelevant(run, counter, is_tied))


def _with_winners(observed: Observations, is_tied: Array) -> Array:
    """Return an old value for each event, with a guess at the winner of each tie.

    A probe lets every tied event win. The guess is the event with the fewest writes that the device lacks.
    """
    chains = observed.chains
    if not observed.sites:
        return chains.old
    probe = observed.run.probed(observed.counter, np.where(is_tied, chains.compare, chains.old))
    lacking = np.zeros(len(chains), np.int64)
    for site in observed.sites:
        writes = observed.writes(site, probe)
        np.add.at(lacking, writes.event, ~close(writes.value, site.device[writes.element], site.dtype))
    tied = np.flatnonzero(is_tied)
    tied = tied[sorted_by(chains.chain[tied], lacking[tied])]
    old = chains.old.copy()
    old[tied] = np.where(starts_run(chains.chain[tied]), chains.compare[tied], chains.value[tied])
    return old


def _only_claims_interact(dependence: Dependence, counter: Buffer) -> bool:
    """Whether threads affect each other only through these atomics, which all expect one constant integer."""
    compare = dependence.atomics[counter][0].inputs[0]
    return (
        dependence.counters == [counter]
        and isinstance(compare, ir.Const)
        and not compare.dtype.is_float
        and dependence.writers[counter] == dependence.atomics[counter]
        and dependence.watched.isdisjoint(dependence.readers)
    )


def _winner_is_irrelevant(run: Run, counter: Buffer, is_tied: Array) -> bool:
    """Whether two probes show that the tied threads make the same accesses, whichever of them wins."""
    chains = run.chains[counter]
    if not is_tied.any():
        return True
    # Two probes would not show every mix of one lane's wins and losses.
    if np.bincount(chains.lane[is_tied]).max() > 1:
        return False
    probes = [
        run.probed(counter, np.where(is_tied, old, chains.old)) for old in (chains.compare, chains.value)
    ]
    return not any(probe.has_fault for probe in probes) and len({*map(_digest, [run.trace, *probes])}) == 1


def _digest(trace: Trace) -> int:
    """Return a hash of a run's reads, writes and atomics that ignores their order."""
    rows = np.flatnonzero(trace.kind <= Kind.ATOMIC)
    return int(hashed(*(trace.columns[name][rows] for name in ("tag", "lane", "cell", "value"))).sum())
