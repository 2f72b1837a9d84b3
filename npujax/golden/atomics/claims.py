"""Infers old values for a table whose cells are claimed once each, by compare-and-swap.

The device's table names each cell's owner. In a *claiming* run, a thread that offers another value loses to
that owner even if it comes first, and so takes the path that it took on the device.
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
    run: Run  # which need not be legal
    guess: Guess
    output: int
    is_decisive: bool  # every order that gives the device's table gives this run's outputs


def claimed(tracer: Tracer, counter: Buffer, actuals: Sequence[Array | None]) -> Claims | None:
    """Return the claiming run, if the counter is such a table and the device's is known."""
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
    has_rival = owns & (np.bincount(chains.chain[owns], minlength=chains.count) > 1)[chains.chain]
    is_plain = _is_plain(dependence, counter) and not (chains.value == chains.compare).any()
    trust = Trust.CERTAIN if is_plain and not has_rival.any() else Trust.MATCHED
    old = _with_winners(Observations(run, counter, actuals, []), has_rival) if has_rival.any() else chains.old
    guess.learn(np.arange(len(chains)), old, trust, output, chains.cell)
    return Claims(run, guess, output, is_plain and _winner_is_moot(run, counter, has_rival))


def _with_winners(observed: Observations, has_rival: Array) -> Array:
    """Return old values in which, of equal offers, the one wins whose writes as a winner the device has."""
    chains = observed.chains
    if not observed.sites:
        return chains.old
    probe = observed.run.probed(observed.counter, np.where(has_rival, chains.compare, chains.old))
    lacking = np.zeros(len(chains), np.int64)
    for site in observed.sites:
        writes = observed.writes(site, probe)
        np.add.at(lacking, writes.event, ~close(writes.value, site.device[writes.element], site.dtype))
    rivals = np.flatnonzero(has_rival)
    rivals = rivals[sorted_by(chains.chain[rivals], lacking[rivals])]
    old = chains.old.copy()
    old[rivals] = np.where(starts_run(chains.chain[rivals]), chains.compare[rivals], chains.value[rivals])
    return old


def _is_plain(dependence: Dependence, counter: Buffer) -> bool:
    """Whether threads learn of each other only through these atomics, which all expect one integer."""
    compare = dependence.atomics[counter][0].inputs[0]
    return (
        dependence.counters == [counter]
        and isinstance(compare, ir.Const)
        and not compare.dtype.is_float
        and dependence.writers[counter] == dependence.atomics[counter]
        and dependence.watched.isdisjoint(dependence.readers)
    )


def _winner_is_moot(run: Run, counter: Buffer, has_rival: Array) -> bool:
    """Whether the threads that offer a cell the same value do the same, whichever of them wins."""
    chains = run.chains[counter]
    if not has_rival.any():
        return True
    # Two probes would not show every mix of one lane's wins and losses.
    if np.bincount(chains.lane[has_rival]).max() > 1:
        return False
    probes = [
        run.probed(counter, np.where(has_rival, old, chains.old)) for old in (chains.compare, chains.value)
    ]
    return not any(probe.has_fault for probe in probes) and len({*map(_digest, [run.trace, *probes])}) == 1


def _digest(trace: Trace) -> int:
    rows = np.flatnonzero(trace.kind <= Kind.ATOMIC)
    return int(hashed(*(trace.columns[name][rows] for name in ("tag", "lane", "cell", "value"))).sum())
