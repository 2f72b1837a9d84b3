"""The rules on `phase`: the order that L0C's unit flags give pipes M and FIX, and how they are misused.

There is a flag for each *fractal*, which is 16 by 16 elements. A *chain* is the matrix products that build
one result: the first overwrites Acc, and the others add to it.
"""

from __future__ import annotations

from enum import IntEnum, auto

import numpy as np

from npujax.diagnostics import Severity, diagnostic
from npujax.memory.arrays import Array, ragged_indices
from npujax.memory.events import INVALIDATIONS, Access, Memory, Phase, Site
from npujax.memory.findings import Findings, Spellings, line_of
from npujax.memory.lanes import core_of
from npujax.memory.order import Order
from npujax.targets import Pipe

_FRACTAL_BYTES = 1024
_ALL_OR_NONE = "pass phase to every product and transfer of one result, or to none"
_FOR_A_TAIL = (
    "with phase, a tail needs compact=1 on the Acc tile and one valid shape for the product and "
    "the transfer, and a split of the columns needs a multiple of 32"
)


class _State(IntEnum):
    """What last happened to a fractal. Its flag is 1 in the last two states."""

    UNUSED = auto()
    PLAIN = auto()  # a product without a phase wrote it
    OPEN = auto()  # a partial product wrote it
    DRAINED = auto()  # a final transfer read it
    FULL = auto()  # a final product wrote it
    LEFT = auto()  # the same, and a final transfer has read only other fractals of that product


class UnitFlags:
    """The flags of one memory in L0C. Arrays are indexed by fractal, with the cores' copies end to end."""

    def __init__(self, memory: Memory, order: Order, findings: Findings, spellings: Spellings) -> None:
        self._memory = memory
        self._order = order
        self._findings = findings
        self._spellings = spellings
        self._cells_per_fractal = _FRACTAL_BYTES // memory.cell_bytes
        self._per_copy = (memory.cells_per_copy - 1) // self._cells_per_fractal + 1
        count = memory.copies * self._per_copy
        self._states = np.full(count, _State.UNUSED, np.int8)
        # The access that put each fractal in its state: its site and its tick.
        self._sites = np.full(count, None, object)
        self._ticks = np.zeros(count, np.int64)
        # What the last final call passes on to the other pipe, and its tick.
        self._snapshots = np.full(count, None, object)
        self._snapshot_ticks = np.zeros(count, np.int64)
        # By core: the sites of the call that it is making, and the tick of the first. A call may read twice.
        self._call_sites: list[list[Site]] = [[] for _ in range(memory.copies)]
        self._call_ticks = np.zeros(memory.copies, np.int64)
        self._last_sent = np.full(memory.copies, None, object)  # by core: the snapshot of its last final call

    def access(self, access: Access) -> None:
        """Check an access, and put it after what its flags wait for. Call this before the race detector."""
        site = access.site
        if site.kind in INVALIDATIONS:
            return
        self._note_call(site, core_of(access.lanes))
        fractals = self._fractals(access)
        if site.phase is None:
            self._without_phase(site, fractals)
        elif site.pipe is Pipe.FIX:
            self._transfer(site, fractals)
        elif site.kind == "read":
            self._start_product(site, fractals)
            self._accumulate(site, fractals)
        else:
            self._start_product(site, fractals)
            self._write(site, fractals)

    def transfer_writes(self, access: Access) -> None:
        """Let the flags that a final transfer has cleared stand for its write too, in another memory."""
        cores = np.unique(core_of(access.lanes))
        is_draining = [self._is_in_final_call(core, access.site) for core in cores.tolist()]
        cores = cores[is_draining]
        for snapshot in set(self._last_sent[cores]):
            self._order.send(snapshot, cores[self._last_sent[cores] == snapshot], Pipe.FIX)

    def _is_in_final_call(self, core: int, site: Site) -> bool:
        sites = self._call_sites[core]
        return bool(sites) and sites[0].instruction is site.instruction and sites[0].phase is Phase.FINAL

    def finish(self) -> None:
        """Report the flags that are 1 as the kernel ends."""
        final = self._spellings.phase(Pipe.FIX, Phase.FINAL)
        harm = "which is still 1 at the end, so the next kernel's product hangs"
        for site, fractals in self._by_site(_State.FULL).items():
            fault = f"sets the unit flag of its Acc tile, {harm}"
            hint = f"pass {final} to the last transfer from this Acc tile"
            self._report("unpaired-sync", "error", site, fractals, fault, hint)
        for site, fractals in self._by_site(_State.LEFT).items():
            fault = f"sets the unit flag of a part of Acc that no final transfer reads, {harm}"
            self._report("phase-mismatch", "warning", site, fractals, fault, _FOR_A_TAIL)

    def _by_site(self, state: _State) -> dict[Site, Array]:
        """Return all the fractals in a state, by the site that put them there."""
        fractals = np.flatnonzero(self._states == state)
        sites = self._sites[fractals]
        return {site: fractals[sites == site] for site in dict.fromkeys(sites)}

    def _fractals(self, access: Access) -> Array:
        """Return the fractals that an access touches, each once."""
        copies, starts = np.divmod(access.starts, self._memory.cells_per_copy)
        lengths = access.range_stops() - access.starts
        firsts = starts // self._cells_per_fractal
        lasts = (starts + lengths - 1) // self._cells_per_fractal
        ranges, steps = ragged_indices(lasts - firsts + 1)
        return np.unique((copies * self._per_copy + firsts)[ranges] + steps)

    def _note_call(self, site: Site, cores: Array) -> None:
        """Add a site to the call that each core is making. One that comes again belongs to the next call."""
        for core in set(cores.tolist()):
            sites = self._call_sites[core]
            starts_call = not sites or site in sites or sites[0].instruction is not site.instruction
            if starts_call:
                sites.clear()
                self._call_ticks[core] = self._order.tick
            sites.append(site)

    def _in(self, fractals: Array, *states: _State) -> Array:
        """Return the fractals that are in one of these states."""
        own = self._states[fractals]
        return fractals[np.logical_or.reduce([own == state for state in states])]

    def _cores(self, fractals: Array) -> Array:
        return fractals // self._per_copy

    def _without_phase(self, site: Site, fractals: Array) -> None:
        phased = self._in(fractals, _State.OPEN, _State.FULL)
        if phased.size:
            self._report_mismatch(site, phased)
        if site.kind == "write":
            unflagged = fractals[self._states[fractals] < _State.FULL]
            self._enter(_State.PLAIN, site, unflagged)

    def _report_mismatch(self, site: Site, fractals: Array) -> None:
        """Report a call without a phase on a chain with one. It does harm if nothing else orders them."""
        cores = self._cores(fractals)
        finished = np.maximum(self._order.finished(cores, Pipe.M, cores, site.pipe), self._order.epoch)
        early = fractals[self._ticks[fractals] > finished] if site.pipe is Pipe.FIX else fractals[:0]
        fault = f"has no phase, but {self._last(site, fractals)} has one"
        if early.size:
            fault += ", so nothing makes it wait for the product"
            self._report("phase-mismatch", "error", site, early, fault, _ALL_OR_NONE)
            self._assume_order(early, Pipe.M, Pipe.FIX)
            self._states[early] = _State.PLAIN
        else:
            self._report("phase-mismatch", "warning", site, fractals, fault, _ALL_OR_NONE)

    def _start_product(self, site: Site, fractals: Array) -> None:
        """Wait for the flags to be 0."""
        full = self._in(fractals, _State.FULL)
        left = self._in(fractals, _State.LEFT)
        if full.size:
            fault = (
                f"waits for ever for the unit flag of its Acc tile to be 0: {self._last(site, full)} "
                "has set it, and no transfer has cleared it since"
            )
            hint = (
                f"pass {self._spellings.phase(Pipe.M, Phase.FINAL)} only to the last product of a chain, and "
                f"{self._spellings.phase(Pipe.FIX, Phase.FINAL)} to the last transfer of its result"
            )
            self._report("unpaired-sync", "error", site, full, fault, hint)
        elif left.size:
            fault = f"may hang: no final transfer has read all that {self._last(site, left)} wrote"
            self._report("phase-mismatch", "warning", site, left, fault, _FOR_A_TAIL)
        flagged = np.concatenate([full, left])
        if flagged.size:
            self._assume_order(flagged, Pipe.FIX, Pipe.M)
            self._states[flagged] = _State.OPEN if site.kind == "read" else _State.DRAINED
        self._receive(fractals, Pipe.M)

    def _accumulate(self, site: Site, fractals: Array) -> None:
        """Check that a product which adds to Acc continues a chain with phases."""
        states = self._states[fractals]
        hint = f"start each chain with {self._spellings.first_product}, which overwrites Acc"
        if (states == _State.UNUSED).all():
            self._report(
                "phase-mismatch", "error", site, fractals, "starts a chain on an Acc tile never written", hint
            )
        elif (states == _State.DRAINED).all():
            fault = f"starts a chain, after {self._last(site, fractals)} has ended the last"
            self._report("phase-mismatch", "warning", site, fractals, fault, hint)
        plain = self._in(fractals, _State.PLAIN)
        if plain.size:
            fault = f"has a phase, but {self._last(site, plain)} has none"
            self._report("phase-mismatch", "warning", site, plain, fault, _ALL_OR_NONE)

    def _write(self, site: Site, fractals: Array) -> None:
        begun = self._in(fractals, _State.OPEN)
        if begun.size and not self._has_read(self._cores(begun)[0]):
            fault = f"overwrites the sum in the middle of a chain, after {self._last(site, begun)}"
            hint = f"continue a chain with {self._spellings.next_product}"
            self._report("phase-mismatch", "warning", site, begun, fault, hint)
        if site.phase is Phase.FINAL:
            self._enter(_State.FULL, site, fractals)
            self._send(fractals, Pipe.M)
        else:
            self._enter(_State.OPEN, site, fractals)

    def _has_read(self, core: int) -> bool:
        """Whether the call that a core is making has read Acc, as a product that adds to it does."""
        return any(site.kind == "read" for site in self._call_sites[core])

    def _transfer(self, site: Site, fractals: Array) -> None:
        """Wait for the flags to be 1, and clear them if the transfer is final."""
        is_set = self._states[fractals] >= _State.FULL
        is_cleared_by_this_call = self._ticks[fractals] >= self._call_ticks[self._cores(fractals)]
        is_ready = is_set | is_cleared_by_this_call
        if not is_ready.all():
            self._report_unready(site, fractals, is_ready)
        self._receive(fractals[is_set], Pipe.FIX)
        if site.phase is Phase.FINAL:
            self._leave_rest_of_products(fractals[is_set])
            self._enter(_State.DRAINED, site, fractals)
            self._send(fractals, Pipe.FIX)

    def _report_unready(self, site: Site, fractals: Array, is_ready: Array) -> None:
        """Report a transfer that finds flags at 0: an error if all those of some core are, else a warning."""
        unready = fractals[~is_ready]
        self._assume_order(unready, Pipe.M, Pipe.FIX)
        stuck = unready[~np.isin(self._cores(unready), self._cores(fractals[is_ready]))]
        if not stuck.size:
            fault = f"may hang: it reads more of Acc than {self._last(site, fractals[is_ready])} wrote"
            self._report("phase-mismatch", "warning", site, unready, fault, _FOR_A_TAIL)
            return
        spell = self._spellings
        hint = f"pass {spell.phase(Pipe.M, Phase.FINAL)} to the last product of the chain"
        match self._states[stuck[0]]:
            case _State.UNUSED:
                why = "no product has written it"
            case _State.DRAINED:
                why = f"{self._last(site, stuck)} has cleared it"
                hint = (
                    f"pass {spell.phase(Pipe.FIX, Phase.PARTIAL)} to all transfers of a result but the last"
                )
            case _:
                why = f"the last product, {self._last(site, stuck)}, does not set it"
        fault = f"waits for ever for the unit flag of its Acc tile to be 1: {why}"
        self._report("unpaired-sync", "error", site, stuck, fault, hint)

    def _leave_rest_of_products(self, fractals: Array) -> None:
        """Mark the other fractals that the same products wrote on the same cores."""
        full = np.flatnonzero(self._states == _State.FULL)
        if full.size > fractals.size:
            is_sibling = np.isin(self._products(full), self._products(fractals))
            self._states[full[is_sibling]] = _State.LEFT

    def _products(self, fractals: Array) -> Array:
        """Return for each fractal a number for the tick and the core of its last access."""
        numbers: Array = self._ticks[fractals] * self._memory.copies + self._cores(fractals)
        return numbers

    def _enter(self, state: _State, site: Site, fractals: Array) -> None:
        self._states[fractals] = state
        self._sites[fractals] = site
        self._ticks[fractals] = self._order.tick

    def _send(self, fractals: Array, pipe: Pipe) -> None:
        """Let the flags of these fractals stand for all work of a pipe so far."""
        snapshot = self._order.empty_snapshot()
        cores = np.unique(self._cores(fractals))
        self._order.send(snapshot, cores, pipe)
        self._last_sent[cores] = snapshot
        self._snapshots[fractals] = snapshot
        self._snapshot_ticks[fractals] = self._order.tick

    def _receive(self, fractals: Array, pipe: Pipe) -> None:
        """Put what the flags of these fractals stand for before the later work of a pipe."""
        ticks = self._snapshot_ticks[fractals]
        for tick in set(ticks.tolist()) - {0}:
            sent = fractals[ticks == tick]
            cores = np.unique(self._cores(sent))
            self._order.receive(self._snapshots[sent[0]], cores, pipe)
        if pipe is Pipe.M:  # its later work comes after this anyway
            self._snapshot_ticks[fractals] = 0

    def _assume_order(self, fractals: Array, source: Pipe, target: Pipe) -> None:
        """Order two pipes as the kernel meant to, so that one fault is not reported as a race too."""
        cores = np.unique(self._cores(fractals))
        snapshot = self._order.empty_snapshot()
        self._order.send(snapshot, cores, source)
        self._order.receive(snapshot, cores, target)

    def _last(self, site: Site, fractals: Array) -> str:
        """Return how a message at `site` names the access that put the first fractal in its state."""
        other = self._sites[fractals[0]]
        return f"{other.action} at {line_of(other.at, site.at)}"

    def _report(
        self, code: str, severity: Severity, site: Site, fractals: Array, fault: str, hint: str
    ) -> None:
        cores = np.unique(self._cores(fractals))
        block = int(self._order.topology.block_of(cores[0]))
        finding = diagnostic(
            code, f"{site.action} {fault}", site.at, severity=severity, help=hint, block=block
        )
        self._findings.add((code, severity, site.at, hint), cores.size, finding)
