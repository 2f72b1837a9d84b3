"""Sets what a kernel writes, under several old values, beside what the device holds.

The search never inverts the kernel's arithmetic symbolically. To learn that a store writes `100 + 2 * old`,
it runs the kernel with different old values, pairs up each event's writes, and takes the `slope`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npujax.golden.atomics.chains import Chains
from npujax.golden.atomics.dependence import Influences, output_buffers, sources
from npujax.golden.atomics.groups import occurrence
from npujax.golden.atomics.logged import Kind
from npujax.golden.atomics.results import NoOrder
from npujax.golden.atomics.runs import Run
from npujax.golden.atomics.tables import from_bits
from npujax.golden.atomics.trace import Trace
from npujax.golden.numbers import Array
from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.dtypes import DType

_CLOSE = 16  # how far `close` lets floats differ, in ULP of the element or of a typical one, if larger


@dataclass(frozen=True, eq=False)
class Site:
    """A statement that writes an output, and whose address, value or guards depend on the counter."""

    tag: int  # the tag of its rows in the trace
    statement: ir.Statement
    buffer: Buffer
    dtype: DType
    output: int  # a position in `analysis.outputs`
    device: Array  # the device's values of that output, flattened
    # The counters that bear on where it writes, on what it writes, and on whether it runs.
    address: Influences
    value: Influences
    guards: Influences


@dataclass(frozen=True, eq=False)
class Writes:
    """The writes of one site in one run, as parallel arrays."""

    row: Array  # the write's row in the trace
    event: Array  # the event that the write depends on
    old: Array  # the old value of that event
    element: Array  # a flat index into the output
    value: Array

    def __len__(self) -> int:
        return self.row.size

    def taken(self, which: Array) -> Writes:
        return Writes(*(getattr(self, field.name)[which] for field in dataclasses.fields(self)))

    def paired(self, other: Writes) -> tuple[Array, Array]:
        """Return the positions, here and in `other`, of the writes that both runs make.

        The nth write of an event in one run is paired with the nth write of that event in the other.
        """
        stride = max(len(self), len(other))
        names = [writes.event * stride + occurrence(writes.event) for writes in (self, other)]
        _, own, others = np.intersect1d(names[0], names[1], assume_unique=True, return_indices=True)
        return own, others


class Observations:
    """The writes that depend on one counter, in a legal run and in two *probes*.

    In one probe every atomic gets the first old value of its chain, and in the other the last. Those are no
    legal orders, but they show how each write depends on the old value, even a write that the run skips.
    """

    def __init__(
        self, run: Run, counter: Buffer, actuals: Sequence[Array | None], later: Sequence[Buffer]
    ) -> None:
        self.run = run
        self.counter = counter
        self.chains: Chains = run.chains[counter]
        self.dependence = run.trace.dependence
        self.actuals = actuals
        self.later = later  # the counters whose order is still to be found
        self._writes: dict[tuple[Site, Trace], Writes] = {}

    @functools.cached_property
    def sites(self) -> list[Site]:
        buffers = output_buffers(self.dependence.analysis)
        found = []
        for tag, topic in enumerate(self.run.trace.topics):
            if topic.kind is not Kind.WRITE or topic.view is None:
                continue
            buffer = self.dependence.buffer(topic.view)
            address, value = self.dependence.of_write(topic.statement)
            guards = self.dependence.of_guards(topic.statement)
            if buffer in buffers and self.counter in sources(address | value | guards):
                output = buffers.index(buffer)
                device = self.actuals[output]
                dtype = topic.view.dtype
                if device is not None and device.dtype == dtype.numpy:
                    site = Site(tag, topic.statement, buffer, dtype, output, device, address, value, guards)
                    found.append(site)
        return found

    @functools.cached_property
    def first_probe(self) -> Trace:
        return self.run.probed(self.counter, self.chains.start[self.chains.chain])

    @functools.cached_property
    def last_probe(self) -> Trace:
        chains = self.chains
        old = self.run.finals[self.counter]
        counts = chains.direction[chains.chain] != 0
        if counts.any():
            old = np.where(counts, chains.old_for(chains.total[chains.chain] - chains.size), old)
        return self.run.probed(self.counter, old)

    def writes(self, site: Site, probe: Trace | None = None) -> Writes:
        """Return the site's writes in the run, or in a probe, that depend on an event and hit the output."""
        trace = self.run.trace if probe is None else probe
        if (site, trace) not in self._writes:
            rows = np.flatnonzero(trace.tag == site.tag)
            origins = trace.origins(self.counter)[rows]
            events = self.events(self.counter, trace, origins)
            elements = trace.cell[rows]
            old = from_bits(trace.columns["old"][origins], self.chains.dtype)
            values = from_bits(trace.columns["value"][rows], site.dtype)
            is_kept = (events >= 0) & (elements >= 0) & (elements < site.device.size)
            self._writes[site, trace] = Writes(rows, events, old, elements, values).taken(is_kept)
        return self._writes[site, trace]

    def events(self, counter: Buffer, trace: Trace, origins: Array) -> Array:
        """Translate origins, which are rows of `trace`, into events of the legal run; -1 if there is none."""
        if trace is not self.run.trace:
            origins = self.run.guided_rows(np.where(origins >= 0, trace.guided_by[origins], -1))
        return self.run.chains[counter].events_of(origins)

    def partner_tickets(self, partner: Buffer, trace: Trace, writes: Writes) -> tuple[Array, Array]:
        """Return for each write its event on the partner counter, and that event's ticket; else -1 and 0."""
        chains = self.run.chains[partner]
        events = self.events(partner, trace, trace.origins(partner)[writes.row])
        return events, np.append(chains.ticket(chains.old), 0)[events]

    def partner(self, influences: Influences) -> Buffer | None:
        """Return a counter that is still to be solved, and whose tickets may be added to this counter's.

        In `out[base + local]`, say, a block draws `base` from this counter, and each of its threads draws
        `local` from the *partner*, a counter in UB.
        """
        later = (each for each in self.later if not self.run.chains[each].dtype.is_float)
        return next((each for each in later if each in sources(influences)), None)

    def stays(self, site: Site, writes: Writes, probe: Trace | None = None) -> Array:
        """Return whether each write survives: no later write or atomic touches its element."""
        trace = self.run.trace if probe is None else probe
        rows = trace.rows_on(site.buffer)
        is_inside = (trace.cell[rows] >= 0) & (trace.cell[rows] < site.device.size)
        rows = rows[is_inside & (trace.kind[rows] != Kind.READ)]
        last = np.full(site.device.size, -1)
        np.maximum.at(last, trace.cell[rows], rows)
        return last[writes.element] == writes.row

    def written(self, site: Site) -> Array:
        """Return every value that the run wrote to the site's output."""
        trace = self.run.trace
        rows = trace.rows_on(site.buffer)
        return from_bits(trace.columns["value"][rows[trace.kind[rows] == Kind.WRITE]], site.dtype)

    def initial(self, output: int) -> Array:
        """Return an output as it was given to the kernel, flat."""
        analysis = self.dependence.analysis
        argument = analysis.module.parameters.index(analysis.outputs[output])
        return np.asarray(self.run.tracer.arrays[argument]).ravel()

    def no_order(self, why: str, output: int, elements: Array) -> NoOrder:
        name = self.dependence.analysis.outputs[output].name
        reason = f"No order of the atomics at line {self.chains.line} gives these values of {name}: {why}."
        return NoOrder(reason, int(output), np.unique(elements))


def widened(values: Array) -> Array:
    return values.astype(np.int64 if values.dtype.kind in "iub" else np.float64)


def slope(old: tuple[Array, Array], result: tuple[Array, Array]) -> float:
    """Estimate by how much a result changes for each unit of the old value; 0 if nothing shows a change.

    Each argument has parallel arrays from two runs. The estimate is the median over the pairs whose old
    values differ the least, since those are the least likely to span a wrap-around.
    """
    with np.errstate(all="ignore"):
        change = widened(old[0]) - widened(old[1])
        ratios = (widened(result[0]) - widened(result[1])) / change
    usable = np.isfinite(ratios) & np.isfinite(change)
    if not usable.any():
        return 0.0
    distance = np.abs(change[usable])
    nearest = np.sort(ratios[usable][distance == distance.min()])
    return float(nearest[nearest.size // 2])


def typical(values: Array) -> float:
    """Return the mean magnitude of the floats that are finite and not zero."""
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(magnitudes.mean()) if magnitudes.size else 0.0


def same(ours: Array, device: Array) -> Array:
    """Return where the values are equal, or both NaN."""
    return (ours == device) | ((ours != ours) & (device != device))


def close(ours: Array, device: Array, dtype: DType) -> Array:
    """Return where integers are equal, and floats are no more than a few roundings apart."""
    if not dtype.is_float:
        return same(ours, device)
    ours = widened(ours)
    device = widened(device)
    with np.errstate(all="ignore"):
        scale = np.maximum(np.abs(ours), typical(ours))
        is_near = np.abs(ours - device) <= _CLOSE * 2.0**-dtype.fraction_bits * scale
    return same(ours, device) | (is_near & np.isfinite(ours))
