"""The state of one lane while it is traced. A lane is a core in the outer kernel, and a thread in a launch.

Every value here is one lane's; `vmap` makes the grid. What lanes share is computed through collectives over
the named axes, so `vmap` leaves it unbatched: there is one memory, and loops and branches stay real.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.ops.arrays import Encoded
from npujax.ops.evaluate import Evaluator
from npujax.ops.faults import NO_FAULT
from npujax.ops.indexing import take
from npujax.simt.common.buffers import Memory
from npujax.simt.common.memory import any_of
from npujax.simt.common.read_order import ReadOrder
from npujax.simt.common.run import Run
from npujax.simt.recording import TraceRecord
from npujax.targets import CoreKind

# The names of the axes of `vmap`.
CORE = "npujax_core"
THREAD = "npujax_thread"
ITERATION = "npujax_iteration"

# The cores of all blocks can meet at each cross-core flag, and at a barrier for each of these sets of kinds.
BARRIERS = (frozenset({CoreKind.VECTOR}), frozenset({CoreKind.CUBE}), frozenset(CoreKind))
MEETINGS = ir.CROSS_CORE_IDS + len(BARRIERS)


class Status(NamedTuple):
    """What all lanes share besides memory. Every loop carries it."""

    # `Analysis.site` of the first fault, or `NO_FAULT`. On the fast path, any other value than `NO_FAULT`
    # only means that the exact path is needed.
    site: Any
    details: Any
    steps: Any  # how many iterations of `while` loops have run
    changed_awaited: Any  # this iteration has changed a buffer that some loop waits on
    advanced: Any  # some lane has got further in this round (see `scheduling`)
    idle_rounds: Any
    # These three are None unless cores may be suspended.
    flags: Any  # the counter of each cross-core flag, by block, sender, receiver and flag
    arrivals: Any  # by core and meeting: how often it has come there
    departures: Any  # likewise, how often it has gone on
    stall: Any  # in a traced run: the site and the details of the first wait that was let pass
    recording: Any  # the number of the `Recording`; passing it through each delivery keeps them in order
    probes: Any  # for each `Probe`: how many lanes met it, and the core, thread and values of the first

    @staticmethod
    def initial(run: Run, recording: Any = 0) -> Status:
        analysis = run.analysis
        places = run.cores_per_block
        flags = jnp.zeros((run.blocks, places, places, ir.CROSS_CORE_IDS), np.int32)
        meetings = jnp.zeros((run.cores, MEETINGS), np.int32) if run.may_suspend else None
        may_stall = run.traces and run.can_fault and analysis.has_cross_core_flags
        return Status(
            site=jnp.int32(NO_FAULT),
            details=jnp.zeros(analysis.detail_count, np.int32),
            steps=jnp.int32(0),
            changed_awaited=jnp.bool_(False),
            advanced=jnp.bool_(True),
            idle_rounds=jnp.int32(0),
            flags=flags if run.may_suspend else None,
            arrivals=meetings,
            departures=meetings,
            stall=jnp.full(1 + analysis.detail_count, NO_FAULT, np.int32) if may_stall else None,
            recording=jnp.asarray(recording, np.int32),
            probes={n: jnp.zeros(3 + len(probe.values), np.int64) for n, probe in analysis.probes.items()},
        )


class Check(NamedTuple):
    """A test for a fault whose outcome is not yet in the `Status`."""

    fails: jax.Array  # in this lane
    site: int
    values: tuple[Any, ...]  # what its message shows


class ProbeHit(NamedTuple):
    number: int  # the statement number of the `Probe`
    checks_before: int
    record: jax.Array


@dataclass
class Pending:
    """What has gathered since the last `flush`."""

    checks: list[Check] = field(default_factory=list)
    records: list[tuple[TraceRecord, jax.Array]] = field(default_factory=list)
    probes: list[ProbeHit] = field(default_factory=list)


@dataclass
class Lane:
    run: Run
    math: Evaluator
    kind: CoreKind  # the `vmap` over cores has only those of this kind
    core: jax.Array  # its number among all cores
    active: jax.Array
    values: dict[ir.Var, Encoded]
    memory: Memory
    status: Status
    # The number of the statement at which the lane is suspended, or 0. It is negative until the round in
    # which the lane was suspended ends, so that the lane cannot resume within that round.
    waiting: jax.Array
    may_suspend: bool = False  # false inside a segment, and in a run that suspends no lane
    thread: jax.Array | None = None
    threads: int = 1
    iterations: int = 0  # how many iterations of a vectorised loop run side by side; 0 outside one
    elements: jax.Array | None = None  # inside a `Where`: its mask
    threads_waiting: dict[ir.Launch, jax.Array] = field(default_factory=dict)  # `waiting` of each thread
    exits: dict[ir.Label, jax.Array] = field(default_factory=dict)  # whether it is on its way to each label
    pending: Pending = field(default_factory=Pending)
    reads: ReadOrder = field(default_factory=ReadOrder)
    in_while: bool = False

    def nested(self, **changes: Any) -> Lane:
        """Return a lane for the inside of a `vmap`. The caller takes its memory and status back."""
        return dataclasses.replace(
            self,
            math=self.math.nested(),
            values=dict(self.values),
            memory=dict(self.memory),
            exits={},
            pending=Pending(),
            reads=ReadOrder(),
            **changes,
        )

    @property
    def block(self) -> jax.Array:
        count = self.run.cores_per_block
        return self.core if count == 1 else self.core // count

    @property
    def cores(self) -> np.ndarray:
        """The numbers of the cores that run side by side with this one, itself too."""
        return self.run.cores_of(self.kind)

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes of `vmap` around this lane, innermost first."""
        if self.thread is None:
            return (CORE,)
        return (ITERATION, THREAD, CORE) if self.iterations else (THREAD, CORE)

    def across(self, value: Any) -> jax.Array:
        """Return every lane's value, flat, in the order of cores and then threads."""
        for axis in self.axes:
            value = lax.all_gather(value, axis)
        return value.ravel()

    def own(self, everyones: jax.Array) -> jax.Array:
        """Return this lane's part of an array that is ordered as `across` orders it."""
        place = lax.axis_index(CORE)
        return take(everyones, place if self.thread is None else place * self.threads + self.thread)

    def anyone(self, flag: jax.Array) -> jax.Array:
        return any_of(self.across(flag))

    def update(self, **fields: Any) -> None:
        self.status = self.status._replace(**fields)

    @property
    def active_elements(self) -> jax.Array:
        """Whether the lane is active or, inside a `Where`, which elements are."""
        return self.active if self.elements is None else self.active & self.elements

    def mask_for(self, shape: ir.Shape) -> jax.Array:
        """Return which elements of a result matter: those that are broadcast to some active element."""
        mask = self.active_elements
        extra = max(mask.ndim - len(shape), 0)
        if extra:
            mask = mask.any(tuple(range(extra)))
        shared = tuple(axis for axis in range(-mask.ndim, 0) if shape[axis] == 1 < mask.shape[axis])
        return mask.any(shared, keepdims=True) if shared else mask

    def get(self, value: ir.Value) -> Encoded:
        if isinstance(value, ir.Const):
            return self.math.constant(value.value, value.dtype)
        return self.values[value]

    def integer(self, value: ir.Value) -> jax.Array:
        """Return an integer or a boolean, which has only one form."""
        assert not value.dtype.is_float
        return self.get(value).array

    def define(self, variable: ir.Var, value: Encoded) -> None:
        # An inactive lane never reads this definition, unless it is suspended with an earlier one.
        if self.run.may_suspend and variable in self.run.analysis.suspension.kept:
            self.assign(variable, value)
        else:
            self.values[variable] = value

    def define_integer(self, variable: ir.Var, array: jax.Array) -> None:
        self.define(variable, Encoded(array, variable.dtype))

    def assign(self, variable: ir.Var, value: Encoded) -> None:
        if variable in self.values:
            value = self.math.select(self.mask_for(variable.shape), value, self.values[variable])
        self.values[variable] = value

    def leave(self, label: ir.Label, is_leaving: jax.Array) -> None:
        """Turn inactive until the end of the scope or loop with this label."""
        self.exits[label] = self.exits.get(label, False) | is_leaving
        self.active &= ~is_leaving

    def arrive(self, label: ir.Label) -> None:
        self.active |= self.exits.pop(label, False)


Execute = Callable[[Lane, ir.Body], None]
