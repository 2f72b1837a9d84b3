"""Checks a kernel: runs it with a trace, and tests what it did against the rules of `npujax.memory`."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from npujax.diagnostics import Diagnostic, diagnostic, error, warning
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, idioms
from npujax.kernel.placement import Placement
from npujax.memory.arrays import Array
from npujax.memory.checker import Replay, ReplayResult
from npujax.memory.events import Memory, SyncCall
from npujax.memory.findings import Findings
from npujax.memory.lanes import core_of, thread_of
from npujax.ops.sizes import ceil_div
from npujax.pypto.hints import SPELLINGS
from npujax.pypto.strided import MAKE_IT_CONTIGUOUS, mistaken_for_dense
from npujax.runtime.kernels.plan import uses
from npujax.runtime.kernels.static import barrier_deadlock, certain_barrier, overlapping_tiles
from npujax.runtime.kernels.views import bytes_of, taken_for_dense
from npujax.targets import Target

if TYPE_CHECKING:
    from npujax.runtime.kernels.templates import Instance
    from npujax.simt.common.run import Run

_FOR_A_LONG_TRACE = "raise it with max_bytes or --max-bytes, or check a smaller case"


def is_unfinished(finding: Diagnostic) -> bool:
    """Whether this error says only that the check was cut short, and names no fault of the kernel."""
    return finding.subcode == "unfinished-check"


def is_stall(fault: Diagnostic) -> bool:
    """Whether this fault says only that the engine could not go on. The checker knows if the chip could."""
    return fault.subcode == "stalled-core"


def static_findings(analysis: Analysis, chip: Target, blocks: int) -> list[Diagnostic]:
    """Return what the checker finds without running the kernel."""
    found = overlapping_tiles(analysis, SPELLINGS)
    cores = analysis.module.cores
    limit, _ = chip.blocks_at_once(cores)
    if blocks > limit:
        barrier = certain_barrier(analysis)
        if barrier:
            found.append(barrier_deadlock(barrier.at, chip, cores, blocks))
    return found


class Trace:
    """One traced run of a kernel, and what the checker finds in it."""

    def __init__(
        self, run: Run, arrays: Sequence[Any], chip: Target, max_bytes: int, instance: Instance | None = None
    ) -> None:
        """Given an `instance`, it runs on that shared code."""
        from npujax.runtime.kernels.trace import record

        self._analysis = run.analysis
        self._chip = chip
        self._record = functools.partial(record, run, arrays, instance, max_bytes)
        self._recording, self.faults, self._probed = self._record()
        self._topology = self._recording.topology
        self._replay = Replay(self._recording.events, self._topology)

    @property
    def _is_whole(self) -> bool:
        """Whether the record covers the kernel to its end. A traced run goes on past a stalled core."""
        return all(map(is_stall, self.faults)) and not self._recording.is_full

    def findings(self) -> list[Diagnostic]:
        """Return all findings but those of `unwritten_outputs`."""
        crowded = self._crowded_barrier()
        if crowded:  # the chip gets no further, and clocks for so many cores would be huge
            return [*self._probed, *self.faults, *self._barrier_deadlocks(crowded), *self._assertions()]
        result, is_cut_short = self._replayed()
        faults = [] if result.is_deadlocked else self.faults
        found = [*self._probed, *faults, *result.findings, *self._assertions()]
        found += self._recording.register_calls.findings(SPELLINGS)
        if is_cut_short:
            message = (
                "the check did not finish: its record outgrew max_bytes, "
                "so only the start of the run was checked"
            )
            at = self._analysis.module.at
            found.append(diagnostic("limit", message, at, help=_FOR_A_LONG_TRACE, subcode="unfinished-check"))
        return [*found, *self._mistaken_views()]

    def _replayed(self) -> tuple[ReplayResult, bool]:
        """Return the findings of the rules, and whether they cover only the start of the run.

        Values are costly to compute and to record, so only a race of two stores gets a run with them.
        """
        auto_ids = _automatic_ids(self._analysis.module)
        result = self._replay.check(SPELLINGS, auto_ids, self._is_whole)
        if not result.needs_values:
            return result, self._recording.is_full
        memories = self._recording.memories
        valued = frozenset(buffer for buffer, memory in memories.items() if memory in result.needs_values)
        recording = self._record(valued).recording
        is_whole = self._is_whole and not recording.is_full
        result = Replay(recording.events, self._topology).check(SPELLINGS, auto_ids, is_whole)
        return result, recording.is_full

    def _crowded_barrier(self) -> SyncCall | None:
        """Return the first call that waits for all blocks, if the chip cannot run that many at once."""
        limit, _ = self._chip.blocks_at_once(self._topology.cores)
        if self._topology.blocks <= limit:
            return None
        calls = (event for event in self._recording.events if isinstance(event, SyncCall))
        return next((call for call in calls if call.waits_for_all_blocks), None)

    def _barrier_deadlocks(self, call: SyncCall) -> list[Diagnostic]:
        """Return the error for a crowded barrier, unless `static_findings` has it already."""
        if certain_barrier(self._analysis):
            return []
        return [barrier_deadlock(call.at, self._chip, self._topology.cores, self._topology.blocks)]

    def _assertions(self) -> list[Diagnostic]:
        found = Findings()
        for statement, lanes in self._recording.failed_assertions:
            message = self._topology.on_core("this assertion fails", core_of(lanes[0]))
            failure = warning("assertion", message, statement.at, **self._topology.details(lanes[0]))
            found.add(statement.at, lanes.size, failure)
        return found.merged()

    def _mistaken_views(self) -> Iterator[Diagnostic]:
        """Yield an error for each argument with gaps that the kernel walks as if it had none."""
        if not self._is_whole:
            return
        for allocation, buffer in self._analysis.layout.items():
            # Without gaps, as in a transpose, a dense walk touches the same bytes as a right one.
            if not allocation.has_gaps or buffer in self._analysis.oversized:
                continue
            memory = self._recording.memories[buffer]
            is_touched = np.repeat(self._replay.touched(memory), memory.cell_bytes)
            for view in taken_for_dense(is_touched, allocation.placements):
                at = self._replay.first_site(memory).at
                yield diagnostic("shape", mistaken_for_dense(view), at, help=MAKE_IT_CONTIGUOUS)

    def _memory(self, output: ir.Parameter) -> tuple[Memory, int]:
        """Return the memory of an output, and how many of its cells make an element."""
        assert isinstance(output.holds, ir.Allocation)
        memory = self._recording.memories[self._analysis.layout[output.holds]]
        return memory, output.dtype.itemsize // memory.cell_bytes

    def unwritten_outputs(self) -> Iterator[Diagnostic]:
        """Yield a warning for each output that the kernel writes only in part.

        A tensor that the kernel also reads, adds to or updates has contents to keep, and gets none.
        """
        if self.faults or self._recording.is_full:
            return
        used = uses(self._analysis)
        for output in self._analysis.written_parameters:
            allocation = output.holds
            assert isinstance(allocation, ir.Allocation)
            name = allocation.name if len(allocation.placements) == 1 else output.name
            if used.get(name) != "written":
                continue
            shape, count, first = self._unwritten(output, allocation.placements)
            if count and allocation not in idioms.updated_in_place(self._analysis):
                index = tuple(map(int, np.unravel_index(first, shape)))
                share = f"{count:,} of the {math.prod(shape):,} elements of {output.name}"
                message = f"nothing writes {share}, the first being {output.name}{list(index)}"
                hint = "they keep what the tensor held before; look at the tails and at block_dim"
                yield warning("unwritten-output", message, output.at, help=hint, index=index)

    def _unwritten(self, output: ir.Parameter, views: Sequence[Placement]) -> tuple[ir.Shape, int, int]:
        """Return the shape of an output, how many of its elements nothing wrote, and the first of those."""
        memory, width = self._memory(output)
        if views:
            count, first = _unwritten_in_view(self._replay.writers(memory), memory, views[0])
            return views[0].shape, count, first
        cells, first_cell = self._replay.unwritten(memory)
        return output.shape, ceil_div(cells, width), first_cell // width

    def writers(self) -> dict[str, tuple[Array, Array]]:
        """Return for each output the block and the thread that last wrote each element, or -1 for none."""
        if self._recording.is_full:
            raise error(
                "limit", "the trace outgrew max_bytes", self._analysis.module.at, help=_FOR_A_LONG_TRACE
            )
        found = {}
        for output in self._analysis.outputs:
            memory, width = self._memory(output)
            lanes = self._replay.writers(memory).reshape(*output.shape, width).max(-1)
            blocks = np.where(lanes > 0, self._topology.block_of(core_of(lanes)), -1)
            found[output.name] = (blocks, np.maximum(thread_of(lanes), -1))
        return found


def _unwritten_in_view(writers: Array, memory: Memory, view: Placement) -> tuple[int, int]:
    """Return how many of the view's own elements nothing wrote, and the first. Its gaps do not count."""
    is_unwritten = np.repeat(writers == 0, memory.cell_bytes)  # for each byte
    own = bytes_of(view, is_unwritten)[..., 0]
    return int(np.count_nonzero(own)), int(own.argmax())


def _automatic_ids(program: ir.Module) -> dict[int, Sequence[int]]:
    """Return the mutexes that each automatic id stands for: its tile's, and those of the tiles within."""
    ranges = dict(enumerate(program.auto_ranges, start=ir.MUTEX_IDS))
    return {
        number: [
            inner
            for inner, (other, low, high) in ranges.items()
            if other is space and start <= low and high <= end
        ]
        for number, (space, start, end) in ranges.items()
    }
