"""Checks a kernel: runs it with a trace, and holds what it did against the rules of `npujax.memory`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from npujax.diagnostics import Diagnostic, diagnostic, error, warning
from npujax.memory.checker import Replay
from npujax.memory.events import Array, Findings, Memory, block_of, line_of, thread_of
from npujax.runtime.kernel_plan import uses
from npujax.simt import ir
from npujax.simt.facts import Facts
from npujax.targets import Target

if TYPE_CHECKING:
    from npujax.simt.grid.lanes import Run

_UNFINISHED = "the check did not finish"
_FOR_A_LONG_TRACE = "raise it with max_bytes or --max-bytes, or check a smaller case"


def is_unfinished(finding: Diagnostic) -> bool:
    """Whether this error says only that the check was cut short, and names no fault of the kernel."""
    return finding.code == "limit" and finding.message.startswith(_UNFINISHED)


def static_findings(facts: Facts, chip: Target, blocks: int) -> list[Diagnostic]:
    """What the checker finds without running the kernel."""
    return overlapping_tiles(facts)


def overlapping_tiles(facts: Facts) -> list[Diagnostic]:
    """One call of `make_tile` that is read twice, as in a helper, makes one tile."""
    choices = [tile for tile in facts.layout if tile.space == "UB" and tile not in facts.program.tiles]
    chosen = {address for tile in choices for address in tile.addresses}  # at run time
    slots = {
        (tile.at, start, start + tile.slot_bytes, tile.name): f"{tile.name}[{number}]"
        if len(tile.addresses) > 1
        else tile.name
        for tile in facts.program.tiles
        if tile in facts.layout or not chosen.isdisjoint(tile.addresses)
        for number, start in enumerate(tile.addresses)
    }
    found = Findings()
    for (first, name), (second, other) in itertools.combinations(slots.items(), 2):
        span = (max(first[1], second[1]), min(first[2], second[2]))
        if span[0] < span[1]:
            there = line_of(first[0], second[0])
            message = f"tile {other} shares bytes {span[0]} to {span[1]} with {name} of {there}"
            hint = "if that is meant, pl.reinterpret says so; Auto Mutex goes by id, and not by address"
            overlap = warning("tile-overlap", message, second[0], help=hint, byte_range=span)
            found.add((first[0], second[0]), 1, lambda: overlap)  # noqa: B023
    return found.merged()


class Trace:
    """One traced run."""

    def __init__(self, run: Run, arrays: Sequence[Any], chip: Target, max_bytes: int) -> None:
        from npujax.runtime.kernel_trace import record

        self._facts, self._blocks = run.facts, run.blocks
        self._recording, self._faults = record(run, arrays, max_bytes)
        self._replay = Replay(self._recording.events)

    def findings(self) -> list[Diagnostic]:
        is_whole = not self._faults and not self._recording.is_full
        found = self._replay.findings(self._blocks, _automatic_ids(self._facts.program), is_whole)
        found += self._assertions()
        if self._recording.is_full:
            message = f"{_UNFINISHED}: its record outgrew max_bytes, so only the start of the run was checked"
            found.append(diagnostic("limit", message, self._facts.program.at, help=_FOR_A_LONG_TRACE))
        return [*self._faults, *found, *(self._unwritten_outputs() if is_whole else ())]

    def _assertions(self) -> list[Diagnostic]:
        found = Findings()
        for statement, blocks in self._recording.failed_assertions:
            failure = warning("assertion", "this assertion fails", statement.at, block=int(blocks[0]))
            found.add(statement.at, blocks.size, lambda: failure)  # noqa: B023
        return found.merged()

    def _memory(self, output: ir.Parameter) -> tuple[Memory, int]:
        """With the number of its cells to an element."""
        assert isinstance(output.holds, ir.Allocation)
        memory = self._recording.memories[self._facts.layout[output.holds]]
        return memory, output.dtype.itemsize // memory.cell_bytes

    def _unwritten_outputs(self) -> Iterator[Diagnostic]:
        """A tensor that the kernel also reads, or adds to, has contents of its own to keep."""
        used = uses(self._facts)
        for output in self._facts.outputs:
            memory, width = self._memory(output)
            count, first = self._replay.unwritten(memory) if used.get(output.name) == "written" else (0, 0)
            if count:
                index = tuple(map(int, np.unravel_index(first // width, output.shape)))
                share = f"{-(-count // width):,} of the {math.prod(output.shape):,} elements of {output.name}"
                message = f"nothing writes {share}, the first being {output.name}{list(index)}"
                hint = "they keep what the tensor held before; look at the tails and at block_dim"
                yield warning("unwritten-output", message, output.at, help=hint, index=index)

    def writers(self) -> dict[str, tuple[Array, Array]]:
        if self._recording.is_full:
            raise error(
                "limit", "the trace outgrew max_bytes", self._facts.program.at, help=_FOR_A_LONG_TRACE
            )
        found = {}
        for output in self._facts.outputs:
            memory, width = self._memory(output)
            who = self._replay.writers(memory).reshape(*output.shape, width).max(-1)
            found[output.name] = (np.where(who > 0, block_of(who), -1), np.maximum(thread_of(who), -1))
        return found


def _automatic_ids(program: ir.Program) -> dict[int, Sequence[int]]:
    """A tile holds the mutex of each tile inside it, and so its own."""
    ranges = dict(enumerate(program.auto_ranges, start=ir.MUTEX_IDS))
    return {
        number: [inner for inner, (low, high) in ranges.items() if start <= low and high <= end]
        for number, (start, end) in ranges.items()
    }
