"""The settings of one run of a kernel, which both engines take."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.buffers import Buffer
from npujax.kernel.analysis.tracing import Needed, needed_by_trace
from npujax.memory.lanes import Topology
from npujax.ops.faults import NO_FAULT, Faults
from npujax.ops.numerics import Numerics, Path
from npujax.targets import CoreKind, Owner


@dataclass(frozen=True)
class Run:
    """What is fixed while a kernel is traced and compiled."""

    analysis: Analysis
    numerics: Numerics
    blocks: int
    order_seed: int | None  # shuffles the order in which the lanes' writes land
    max_steps: int
    max_gradient_steps: int
    can_fault: bool = True  # False where a run on the same arguments has met no fault
    traces: bool = False  # it sends trace records to the checker, and prints nothing
    valued: frozenset[Buffer] = frozenset()  # the buffers whose stores are recorded with their values
    has_sliced_arguments: bool = False  # to XLA they are slices, so it copies one that it needs in memory

    @property
    def cores_per_block(self) -> int:
        return len(self.analysis.module.cores)

    @property
    def cores(self) -> int:
        """The number of lanes outside a launch. They are numbered block by block."""
        return self.blocks * self.cores_per_block

    def cores_of(self, kind: CoreKind) -> np.ndarray:
        """Return the numbers of the cores of one kind."""
        return Topology(self.blocks, self.analysis.module.cores).cores_of(kind)

    def copies(self, buffer: Buffer) -> int:
        """Return how many copies of a buffer lie end to end in its array."""
        return {Owner.DEVICE: 1, Owner.BLOCK: self.blocks, Owner.CORE: self.cores}[buffer.owner]

    @functools.cached_property
    def _needed(self) -> frozenset[Needed]:
        return needed_by_trace(self.analysis, self.valued, self.can_fault)

    def needs(self, holder: Needed) -> bool:
        """Whether a variable, buffer or statement of register code matters. A trace gives no results."""
        return not self.traces or holder in self._needed

    @property
    def record_type(self) -> type:
        """The type of the numbers in trace records."""
        return np.int64 if self.valued or self.analysis.oversized else np.int32

    @property
    def is_fast(self) -> bool:
        """Whether this is the fast path. It treats a fault as a need for the exact path, which locates it."""
        return self.numerics.path is Path.FAST

    @property
    def may_suspend(self) -> bool:
        """Whether lanes are scheduled cooperatively.

        The fast path does that only where waiting is certain. Elsewhere, a lane that would wait gives up.
        """
        analysis = self.analysis
        will_wait = analysis.has_cross_core_flags or self.cores_per_block > 1
        return analysis.may_wait and (will_wait or not self.is_fast)

    @property
    def faultless(self) -> Faults:
        """No fault, as host arrays, so that a clean fast run has nothing more to fetch."""
        site = np.array(NO_FAULT, np.int32)
        details = np.zeros(self.analysis.detail_count, np.int32)
        return Faults(site, details, self.analysis.describe)  # type: ignore[arg-type]
