"""The state of one lane while it is traced. A lane is a block in the outer kernel, a thread in a launch.

Every value here is one lane's; `vmap` makes the grid. What lanes share is computed through collectives over
the named axes, so `vmap` leaves it unbatched: there is one memory, and loops and branches stay real.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, Fault
from npujax.kernel.analysis.buffers import Buffer
from npujax.kernel.analysis.dependences import Holder, needed_by_trace
from npujax.kernel.folding import wrapped
from npujax.ops import floats
from npujax.ops.dtypes import I32, I64, DType
from npujax.ops.faults import NO_FAULT, Faults
from npujax.ops.numerics import Numerics, Path
from npujax.simt.grid import host_memory
from npujax.simt.grid.fences import Reads
from npujax.simt.grid.memory import NOWHERE, Access, any_of, differs, take
from npujax.simt.recording import Elements, RecordKind, TraceRecord, is_store, receive

BLOCK, THREAD, ITERATION = "npujax_block", "npujax_thread", "npujax_iteration"


@dataclass(frozen=True)
class Run:
    """What is fixed for one launch of a kernel."""

    analysis: Analysis
    numerics: Numerics
    blocks: int
    order_seed: int | None
    max_steps: int
    max_gradient_steps: int
    can_fault: bool = True  # False where a run on the same arguments has met no fault
    traces: bool = False  # it sends notes to the checker, and prints nothing
    valued: frozenset[Buffer] = frozenset()  # the notes of stores to these have the values too

    @functools.cached_property
    def _needed(self) -> frozenset[Holder]:
        return needed_by_trace(self.analysis, self.valued, self.can_fault)

    def needs(self, holder: Holder) -> bool:
        """Whether the contents of a variable or buffer matter. A traced run gives no results."""
        return not self.traces or holder in self._needed

    @property
    def note_type(self) -> type:
        return np.int64 if self.valued or self.analysis.oversized else np.int32

    @property
    def is_fast(self) -> bool:
        """The fast path only notes that something is amiss, and leaves the rest to the exact one."""
        return self.numerics.path is Path.FAST

    @property
    def stored(self) -> Numerics:
        return self.numerics.exact if self.is_fast else self.numerics

    @property
    def faultless(self) -> Faults:
        """On the host, so that a run without doubts has nothing more to fetch."""
        site, details = np.array(NO_FAULT, np.int32), np.zeros(self.analysis.detail_count, np.int32)
        return Faults(site, details, self.analysis.describe)  # type: ignore[arg-type]

    @property
    def takes_turns(self) -> bool:
        return self.analysis.takes_turns and not self.is_fast


class Status(NamedTuple):
    """What all lanes share besides memory."""

    site: Any  # of the first fault
    details: Any
    steps: Any  # iterations of `while` loops
    stirred: Any  # this iteration has changed an awaited buffer
    advanced: Any  # some lane has got further in this round
    idle_rounds: Any
    released: Any  # as this round began, every block waited at some `sync_all`
    recording: Any  # its number; passing it through each delivery keeps them in order
    probes: Any  # for each `Probe`: how many lanes met it, and the block, thread and values of the first


def initial_status(analysis: Analysis, recording: Any) -> Status:
    details = jnp.zeros(analysis.detail_count, np.int32)
    zero, no = jnp.int32(0), jnp.bool_(False)
    number = jnp.asarray(recording, np.int32)
    probes = {n: jnp.zeros(3 + len(probe.values), np.int64) for n, probe in analysis.probes.items()}
    return Status(jnp.int32(NO_FAULT), details, zero, no, jnp.bool_(True), zero, no, number, probes)


@dataclass
class Lane:
    run: Run
    block: jax.Array
    thread: jax.Array | None
    threads: int
    active: jax.Array
    values: dict[ir.Var | ir.Launch, jax.Array]  # for a launch: where each of its threads waits
    memory: dict[Buffer, jax.Array]
    status: Status
    # 0, or the number of the statement at which it waits; negated if it stopped this round.
    waiting: jax.Array
    exits: dict[ir.Label, jax.Array] = field(default_factory=dict)  # whether it is on its way to each label
    doubts: list[jax.Array] = field(default_factory=list)
    # For each check since the last time: the lowest lane that fails it, its site, and its details.
    checks: list[tuple[jax.Array, int, jax.Array]] = field(default_factory=list)
    notes: list[tuple[TraceRecord, jax.Array]] = field(default_factory=list)
    # For each probe since the last time: its number, how many `checks` precede it, and its record.
    probes: list[tuple[int, int, jax.Array]] = field(default_factory=list)
    reads: Reads = field(default_factory=Reads)
    in_while: bool = False
    iterations: int = 0  # how many run side by side, inside a loop that runs all at once

    @property
    def axes(self) -> tuple[str, ...]:
        """Innermost first."""
        return (BLOCK,) if self.thread is None else (ITERATION,) * bool(self.iterations) + (THREAD, BLOCK)

    def across(self, value: Any) -> jax.Array:
        """Every lane's value, flat, in (block, thread) order."""
        for axis in self.axes:
            value = lax.all_gather(value, axis)
        return value.ravel()

    def own(self, everyones: jax.Array) -> jax.Array:
        return take(everyones, self.block if self.thread is None else self.block * self.threads + self.thread)

    def anyone(self, flag: jax.Array) -> jax.Array:
        return any_of(self.across(flag))

    def update(self, **fields: Any) -> None:
        self.status = self.status._replace(**fields)

    def stored(self, value: ir.Value) -> jax.Array:
        """A value with every bit that it has in memory, for moving only."""
        if isinstance(value, ir.Var):
            return self.values[value]
        if value.dtype.is_float:
            return self.run.stored.constant(value.value, value.dtype)
        return jnp.asarray(np.asarray(value.value, value.dtype.numpy))

    def get(self, value: ir.Value) -> jax.Array:
        """A value to compute with."""
        stored = self.stored(value)
        return self.run.numerics.admit(stored, value.dtype) if self._is_unchecked(value) else stored

    def for_memory(self, value: ir.Value) -> jax.Array:
        if not self._is_unchecked(value):
            self.doubt(self.stored(value), value.dtype)
        return self.stored(value)

    def _is_unchecked(self, value: ir.Value) -> bool:
        return isinstance(value, ir.Const) or value in self.run.analysis.loaded

    def define(self, variable: ir.Var, value: jax.Array) -> None:
        # An inactive lane never reads this definition, unless it is waiting to go on with an earlier one.
        if self.run.takes_turns:
            self.assign(variable, value)
        else:
            self.values[variable] = value

    def assign(self, variable: ir.Var, value: jax.Array) -> None:
        known = variable in self.values
        self.values[variable] = jnp.where(self.active, value, self.values[variable]) if known else value

    def leave(self, label: ir.Label, leaving: jax.Array) -> None:
        self.exits[label] = self.exits.get(label, False) | leaving
        self.active &= ~leaving

    def arrive(self, label: ir.Label) -> None:
        self.active |= self.exits.pop(label, False)

    def doubt(self, held: jax.Array, dtype: DType, where: jax.Array | None = None) -> None:
        doubts = self.run.numerics.doubts(held, dtype)
        if doubts is not None:
            self.doubts.append((doubts & (self.active if where is None else where)).any())

    def settle_doubts(self) -> None:
        """Reduce over the lanes, once for all the checks since the last time."""
        if self.doubts:
            found = self.doubts.pop()
            while self.doubts:
                found |= self.doubts.pop()
            self.update(site=jnp.where(self.anyone(found), np.int32(0), self.status.site))

    def settle_checks(self) -> jax.Array:
        """Record the first that failed. Returns how many passed before it, or -1 after an earlier fault."""
        checks, self.checks = self.checks, []
        site, details, passed = self.status.site, self.status.details, jnp.int32(0)
        if checks:
            # One reduce for all. If each check asked whether the one before had failed, XLA would copy
            # that chain into each, and compile in quadratic time: see tests/simt/test_long_kernels.py.
            failed = jnp.stack([first for first, _, _ in checks]) != NOWHERE
            passed = jnp.where(failed, lax.iota(np.int32, len(checks)), len(checks)).min()
        passed = jnp.where(site == NO_FAULT, passed, -1)
        for number, (_, own_site, words) in enumerate(checks):  # XLA's CPU back end crashes on a `take` here
            site = jnp.where(passed == number, np.int32(own_site), site)
            details = jnp.where(passed == number, words, details)
        self.update(site=site, details=details)
        return passed

    def settle(self) -> None:
        """Leave nothing pending, as a loop or a launch begins or ends."""
        self.settle_doubts()
        passed = self.settle_checks() if self.checks or self.notes or self.probes else 0
        for number, checks, found in self.probes:
            known = self.status.probes[number]
            merged = jnp.where(known[0] > 0, known.at[0].add(found[0]), found)
            self.update(probes=self.status.probes | {number: jnp.where(passed >= checks, merged, known)})
        self.probes = []
        if self.notes:
            header = jnp.stack([self.status.recording, passed]).astype(self.run.note_type)
            numbers = host_memory.as_words(lax.concatenate([header, *(flat for _, flat in self.notes)], 0))
            delivery = functools.partial(receive, [note for note, _ in self.notes], self.run.note_type)
            self.notes = []
            self.update(recording=io_callback(delivery, jax.ShapeDtypeStruct((), np.int32), numbers))

    def note(self, topic: RecordKind, active: jax.Array, first: Any, *others: Any) -> None:
        """Keep a note for the checker. Its first number is negative in the lanes that take no part."""
        numbers = [jnp.where(active, first, -1), *others]
        rows = jnp.stack(numbers, dtype=self.run.note_type)
        flat = self.across(rows)
        shape = (flat.size // rows.size, len(numbers), rows.size // len(numbers))
        self.notes.append((TraceRecord(topic, len(self.checks), shape), flat))

    def probe(self, statement: ir.Probe) -> None:
        """Count the active lanes, and keep the values of the lowest."""
        everyones = self.across(self.active)
        first = jnp.where(everyones, lax.iota(np.int32, everyones.size), NOWHERE).min()
        thread = jnp.int32(-1) if self.thread is None else first % self.threads
        values = [take(self.across(self.get(value)), first) for value in statement.values]
        numbers = [everyones.sum(), first // self.threads, thread, *values]
        found = jnp.stack([number.astype(np.int64) for number in numbers])
        self.probes.append((self.run.analysis.numbers[statement], len(self.checks), found))

    def fault(self, statement: ir.Statement, fault: Fault, failing: jax.Array, *values: Any) -> None:
        """Record the lowest failing lane, unless an earlier statement has failed."""
        if not self.run.can_fault:
            return
        if self.run.is_fast:
            self.doubts.append(failing)
            return
        everyones = self.across(failing)
        first = jnp.where(everyones, lax.iota(np.int32, everyones.size), NOWHERE).min()
        thread = jnp.int32(-1) if self.thread is None else first % self.threads
        words = [jnp.stack([first // self.threads, thread])]
        for value in values:
            # Taken once for each word: XLA fails to compile one element that goes to two places of a stack.
            twice = take(self.across(jnp.asarray(value)), jnp.full(2, first)).astype(np.int64)
            words.append((twice >> np.array([0, 32])).astype(np.int32))
        words.append(jnp.zeros(self.run.analysis.detail_count - 2 * len(words), np.int32))
        self.checks.append((first, self.run.analysis.site(statement, fault), jnp.concatenate(words)))

    def access(self, view: ir.View, statement: ir.Statement) -> Access:
        return Access(self.run.stored, self.run.analysis.layout[view.allocation], view.dtype, statement.at)

    def address_type(self, view: ir.View) -> DType:
        return I64 if self.run.analysis.layout[view.allocation] in self.run.analysis.oversized else I32

    def address(self, view: ir.View, index: tuple[ir.Value, ...]) -> jax.Array:
        """Where an element lies in its buffer. Axes that `index` leaves out are at 0."""
        buffer, itemsize = self.run.analysis.layout[view.allocation], view.dtype.itemsize
        dtype = self.address_type(view)
        start = (min(view.allocation.addresses) - buffer.start) // itemsize
        terms = [self.block * (buffer.bytes // itemsize)] if buffer.per_block else []
        for part, stride in zip((view.offset, *index), (1, *view.strides), strict=False):
            if isinstance(part, ir.Const):
                start += int(part.value) * stride
            else:
                position = self.get(part).astype(dtype.numpy)
                terms.append(position if stride == 1 else position * stride)
        first = dtype.numpy.type(wrapped(start, dtype))  # if it wraps, a check has failed
        address: jax.Array = terms[0] if terms else jnp.asarray(first)
        others: list[Any] = [*terms[1:], *[first] * bool(terms and start)]
        for term in others:
            address = address + term
        return address

    def order(self, statement: ir.Statement, each: int = 1) -> Any:
        """An index that puts the lanes' writes, `each` from every lane, in the order in which they land."""
        if self.run.order_seed is None:
            return slice(None)
        generator = np.random.default_rng([self.run.order_seed % 2**64, self.run.analysis.numbers[statement]])
        lanes = generator.permutation(self.run.blocks * self.threads)
        return (lanes[:, None] * each + np.arange(each)).ravel().astype(np.int32)

    def read(self, access: Access, address: jax.Array) -> jax.Array:
        if not self.run.needs(access.buffer):
            return jnp.zeros(address.shape, self.run.stored.encoded_type(access.dtype))
        if access.buffer in self.run.analysis.oversized:
            everyones = host_memory.read(self, access, self.across(address))
            return self.own(everyones.reshape(-1, *address.shape))
        return self.reads.taken(access.buffer, access.read(self.memory[access.buffer], address), self.across)

    def write(
        self, statement: ir.Statement, view: ir.View, where: jax.Array, address: jax.Array, value: Any
    ) -> None:
        access, order = (
            self.access(view, statement),
            self.order(statement, address.size * (self.iterations or 1)),
        )
        if access.buffer in self.run.valued and is_store(statement, view, "write"):
            bits = floats.to_bits(value) if jnp.issubdtype(value.dtype, jnp.floating) else value
            topic = Elements(
                statement, view, "write", 0 if self.thread is None else self.threads, order, True
            )
            self.note(topic, where, address, jnp.broadcast_to(bits, address.shape))
        if not self.run.needs(access.buffer):
            return
        if access.buffer in self.run.analysis.oversized:
            stored = self.across(jnp.broadcast_to(value, address.shape))[order]
            self.write_on_host(access, self.across(jnp.where(where, address, -1))[order], stored)
            return
        addresses = self.reads.after(access.buffer, self.across(jnp.where(where, address, NOWHERE))[order])
        values = self.across(jnp.broadcast_to(value, address.shape))[order]
        self.settle_doubts()
        self.commit(access, addresses, access.write(self.memory[access.buffer], addresses, values))

    def write_on_host(self, access: Access, addresses: jax.Array, values: jax.Array) -> None:
        """Write the values of all lanes into an oversized buffer, leaving out negative addresses."""
        if self.in_while and access.buffer in self.run.analysis.awaited:
            is_new = differs(host_memory.read(self, access, addresses), values) & (addresses >= 0)
            self.update(stirred=self.status.stirred | is_new.any())
        host_memory.write(self, access, addresses, values)

    def commit(self, access: Access, addresses: jax.Array, cells: jax.Array) -> None:
        """Replace a buffer that has been written at `addresses`."""
        if self.in_while and access.buffer in self.run.analysis.awaited:
            before, after = (access.read(array, addresses) for array in (self.memory[access.buffer], cells))
            self.update(stirred=self.status.stirred | (differs(before, after) & (addresses != NOWHERE)).any())
        self.memory[access.buffer] = cells
