"""Carries undefined elements from the operands of a move or a matrix product to its result.

A Cube kernel copies and multiplies unset rows and columns all the time, and drops them at the end. So such
an instruction reports nothing itself. A matrix here has the number of a cause for each undefined element,
and 0 for each other.
"""

from __future__ import annotations

import numpy as np

from npujax import targets
from npujax.memory.arrays import Array
from npujax.memory.causes import Causes
from npujax.memory.events import Site
from npujax.targets import Pipe

# One element of an operand in these memories goes into a whole row, or a whole column, of the result.
_SPOIL_ROWS = (targets.L0A, targets.SCALE_LEFT)
_SPOIL_COLUMNS = (targets.L0B, targets.SCALE_RIGHT, targets.BIAS, targets.SCALING)


class Carrying:
    """The undefined elements that instructions have read, and not yet written."""

    def __init__(self) -> None:
        self.causes = Causes()
        self._operands: dict[tuple[int, Pipe], dict[Site, Array]] = {}  # by lane and pipe

    def read(self, site: Site, lanes: Array, matrices: dict[int, Array]) -> None:
        """Note an operand, given the matrix of each lane that has undefined elements."""
        if not matrices and not self._operands:
            return
        for lane in lanes.tolist():
            # An instruction whose result was empty has left its operands behind.
            earlier = self._operands.pop((lane, site.pipe), {})
            operands = {
                each: x
                for each, x in earlier.items()
                if each is not site and each.instruction is site.instruction
            }
            if lane in matrices:
                operands[site] = matrices[lane]
            if operands:
                self._operands[lane, site.pipe] = operands

    @property
    def is_idle(self) -> bool:
        return not self._operands

    def result(self, site: Site, lane: int, shape: Array) -> Array | None:
        """Return the matrix that a lane writes, or None if all of it is defined."""
        operands = self._operands.pop((lane, site.pipe), None)
        if not operands:
            return None
        result = np.zeros(shape, np.int32)
        for source, matrix in operands.items():
            if source.instruction is site.instruction:
                _spoil(result, source.memory.space, matrix)
        return result if result.any() else None


def _spoil(result: Array, space: targets.Space, operand: Array) -> None:
    rows, columns = result.shape
    if space in _SPOIL_ROWS:
        spoiled = operand[:rows].min(axis=1, keepdims=True)
        part = result[: len(spoiled)]
    elif space in _SPOIL_COLUMNS:
        spoiled = operand[:, :columns].min(axis=0)
        part = result[:, : len(spoiled)]
    else:
        spoiled = operand[:rows, :columns]
        part = result[: spoiled.shape[0], : spoiled.shape[1]]
    np.minimum(part, spoiled, out=part)
