"""Checks a kernel: runs it with a trace, and holds what it did against the rules of `npujax.memory`."""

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
from npujax.memory.checker import Replay
from npujax.memory.events import Array, Call, Findings, Memory, block_of, thread_of
from npujax.pypto.strided import MAKE_IT_CONTIGUOUS, mistaken_for_dense
from npujax.runtime.kernels.plan import uses
from npujax.runtime.kernels.static import barrier_deadlock, certain_barrier, overlapping_tiles
from npujax.runtime.kernels.views import bytes_of, taken_for_dense
from npujax.targets import Target

if TYPE_CHECKING:
    from npujax.simt.grid.lanes import Run

_UNFINISHED = "the check did not finish"
_FOR_A_LONG_TRACE = "raise it with max_bytes or --max-bytes, or check a smaller case"


def is_unfinished(finding: Diagnostic) -> bool:
    """Whether this error says only that the check was cut short, and names no fault of the kernel."""
    return finding.code == "limit" and finding.message.startswith(_UNFINISHED)


def static_findings(analysis: Analysis, chip: Target, blocks: int) -> list[Diagnostic]:
    """What the checker finds without running the kernel."""
    found = overlapping_tiles(analysis)
    if blocks > chip.vector_cores and (barrier := certain_barrier(analysis)):
        found.append(barrier_deadlock(barrier.at, chip, blocks))
    return found


class Trace:
    """One traced run."""

    def __init__(self, run: Run, arrays: Sequence[Any], chip: Target, max_bytes: int) -> None:
        from npujax.runtime.kernels.trace import record

        self._analysis, self._blocks, self._chip = run.analysis, run.blocks, chip
        self._record = functools.partial(record, run, arrays, max_bytes)
        self._recording, self._faults, self._probed = self._record()
        self._replay = Replay(self._recording.events)

    @property
    def _is_whole(self) -> bool:
        """Whether the record covers the kernel to its end."""
        return not self._faults and not self._recording.is_full

    def findings(self) -> list[Diagnostic]:
        """Return all findings but those of `unwritten_outputs`."""
        replayed, is_cut_short = self._replayed(self._is_whole)
        found = [*self._probed, *self._faults, *self._deadlocks(), *replayed]
        found += self._assertions()
        if is_cut_short:
            message = f"{_UNFINISHED}: its record outgrew max_bytes, so only the start of the run was checked"
            found.append(diagnostic("limit", message, self._analysis.module.at, help=_FOR_A_LONG_TRACE))
        return [*found, *self._mistaken_views()]

    def _replayed(self, is_whole: bool) -> tuple[list[Diagnostic], bool]:
        """Return the findings of the rules, and whether they cover only the start of the run.

        Values are costly to compute and to record, so only a race of two stores gets a run with them.
        """
        ids = _automatic_ids(self._analysis.module)
        found, contested = self._replay.verdict(self._blocks, ids, is_whole)
        if not contested:
            return found, self._recording.is_full
        valued = frozenset(
            buffer for buffer, memory in self._recording.memories.items() if memory in contested
        )
        recording = self._record(valued).recording
        verdict = Replay(recording.events).verdict(self._blocks, ids, is_whole and not recording.is_full)
        return verdict.findings, recording.is_full

    def _deadlocks(self) -> list[Diagnostic]:
        """`static_findings` has the barrier that every run reaches."""
        if self._blocks <= self._chip.vector_cores or certain_barrier(self._analysis):
            return []
        barriers = [x for x in self._recording.events if isinstance(x, Call) and x.name == "sync_all"]
        return [barrier_deadlock(barrier.at, self._chip, self._blocks) for barrier in barriers[:1]]

    def _assertions(self) -> list[Diagnostic]:
        found = Findings()
        for statement, blocks in self._recording.failed_assertions:
            failure = warning("assertion", "this assertion fails", statement.at, block=int(blocks[0]))
            found.add(statement.at, blocks.size, lambda: failure)  # noqa: B023
        return found.merged()

    def _mistaken_views(self) -> Iterator[Diagnostic]:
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
        """With the number of its cells to an element."""
        assert isinstance(output.holds, ir.Allocation)
        memory = self._recording.memories[self._analysis.layout[output.holds]]
        return memory, output.dtype.itemsize // memory.cell_bytes

    def unwritten_outputs(self) -> Iterator[Diagnostic]:
        """A tensor that the kernel also reads, adds to or updates has contents of its own to keep."""
        if not self._is_whole:
            return
        used = uses(self._analysis)
        updated = idioms.updated_in_place(self._analysis)
        for output in self._analysis.outputs:
            if output.holds in updated:
                continue
            memory, width = self._memory(output)
            assert isinstance(output.holds, ir.Allocation)
            placements = output.holds.placements
            name = output.holds.name if len(placements) == 1 else output.name
            if used.get(name) != "written":
                continue
            if placements:
                shape, width = placements[0].shape, 1
                count, first = _unwritten_in_view(self._replay.writers(memory), memory, placements[0])
            else:
                shape = output.shape
                count, first = self._replay.unwritten(memory)
            if count:
                index = tuple(map(int, np.unravel_index(first // width, shape)))
                share = f"{-(-count // width):,} of the {math.prod(shape):,} elements of {output.name}"
                message = f"nothing writes {share}, the first being {output.name}{list(index)}"
                hint = "they keep what the tensor held before; look at the tails and at block_dim"
                yield warning("unwritten-output", message, output.at, help=hint, index=index)

    def writers(self) -> dict[str, tuple[Array, Array]]:
        if self._recording.is_full:
            raise error(
                "limit", "the trace outgrew max_bytes", self._analysis.module.at, help=_FOR_A_LONG_TRACE
            )
        found = {}
        for output in self._analysis.outputs:
            memory, width = self._memory(output)
            who = self._replay.writers(memory).reshape(*output.shape, width).max(-1)
            found[output.name] = (np.where(who > 0, block_of(who), -1), np.maximum(thread_of(who), -1))
        return found


def _unwritten_in_view(writers: Array, memory: Memory, view: Placement) -> tuple[int, int]:
    """Return how many of the view's own elements nothing wrote, and the first. Its gaps do not count."""
    is_unwritten = np.repeat(writers == 0, memory.cell_bytes)  # for each byte
    own = bytes_of(view, is_unwritten)[..., 0]
    return int(np.count_nonzero(own)), int(own.argmax())


def _automatic_ids(program: ir.Module) -> dict[int, Sequence[int]]:
    """A tile holds the mutex of each tile inside it, and so its own."""
    ranges = dict(enumerate(program.auto_ranges, start=ir.MUTEX_IDS))
    return {
        number: [inner for inner, (low, high) in ranges.items() if start <= low and high <= end]
        for number, (start, end) in ranges.items()
    }
