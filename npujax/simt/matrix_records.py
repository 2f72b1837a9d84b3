"""Tells the checker which instructions pass undefined elements on, and where their matrices lie."""

from __future__ import annotations

import dataclasses

import numpy as np

from npujax.kernel import ir
from npujax.memory.arrays import Array
from npujax.memory.events import Memory
from npujax.memory.matrices import Matrices
from npujax.targets import UB


def carries(instruction: ir.Instruction) -> bool:
    """Whether an instruction is a matrix product, a move to or from the Cube's memories, or one into NZ."""
    statements = list(ir.walk(instruction.body))
    sources = [each.region for each in statements if isinstance(each, ir.ReadRegion)]
    targets = [each.region for each in statements if isinstance(each, ir.WriteRegion)]
    if not sources or not targets:
        return False
    if any(region.view.allocation.space is not UB for region in (*sources, *targets)):
        return True
    return len(sources) == 1 and not sources[0].strips and all(region.strips for region in targets)


def matrices_of(
    memory: Memory, view: ir.View, strips: ir.Strips | None, lanes: Array, numbers: Array
) -> Matrices:
    """Return the matrices of a `Box` record, given its rows."""
    element_cells = view.dtype.itemsize // memory.cell_bytes
    starts = numbers[0] * element_cells
    slots = (np.sort(view.allocation.addresses) - memory.start) // memory.cell_bytes
    within_copy = starts % memory.cells_per_copy
    tile_starts = starts - within_copy + slots[np.searchsorted(slots, within_copy, "right") - 1]
    matrices = Matrices(lanes, starts, tile_starts, numbers[1:3].T, numbers[3:5].T, element_cells)
    if not strips:
        return matrices
    return dataclasses.replace(matrices, pitches=numbers[5], strip_axis=strips.axis, strip_width=strips.width)
