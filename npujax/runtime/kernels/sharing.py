"""Decides which calls of a kernel share a compilation with calls of other shapes. It imports no JAX.

Shared code (see `templates`) runs on the grid, on padded tensors. Compiling takes about a second, and a small
launch a millisecond. So a shape starts on shared code, and gets its own once its launches have added up.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from npujax.pypto.definition import Variant
from npujax.runtime.kernels.call import Call
from npujax.simt import selection

# A tensor is padded to one of these lengths. Few lengths mean few compilations, and a short one costs little.
_CAPACITIES = (2**14, 2**18, 2**20, 2**22, 2**24)
_LAUNCH_ELEMENTS = 2**14  # starting a launch takes about as long as running on so many elements

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Sharing:
    """How a call is fitted to shared code."""

    # For each parameter, the length to which it is padded if it fits. Otherwise `capacity_for` decides.
    capacities: tuple[int, ...] = ()
    pads_blocks: bool = False  # whether the code serves other numbers of blocks too


def capacity_for(elements: int) -> int | None:
    """Return the length to which a tensor is padded, or None if it is too large to share code."""
    return next((capacity for capacity in _CAPACITIES if capacity >= elements), None)


def cost_of(shapes: Sequence[tuple[int, ...]]) -> int:
    """Return the cost of one launch, in elements."""
    return _LAUNCH_ELEMENTS + sum(map(math.prod, shapes))


def is_worth_own_code(cost: int) -> bool:
    """Whether launches that cost so much in all justify a compilation for their shape."""
    return cost > 64 * selection.LARGE


class History:
    """The shapes and numbers of blocks with which one kernel has been called."""

    def __init__(self) -> None:
        self._first: tuple[Shapes, int] | None = None
        self._blocks_vary = False
        self._costs: Counter[tuple[Shapes, int]] = Counter()
        self._compiled: set[tuple[Shapes, int]] = set()

    def sharing(self, call: Call, blocks: int) -> Sharing | None:
        """Note a call, and return how it is fitted to shared code.

        Return None for the kernel's first shapes and number of blocks, since most kernels meet no others.
        """
        launch = (call.shapes, blocks)
        self._first = self._first or launch
        if launch == self._first:
            return None
        self._blocks_vary |= blocks != self._first[1]
        return Sharing(pads_blocks=self._blocks_vary)

    def charge(self, call: Call, blocks: int) -> bool:
        """Count one more launch, and return whether it is to run on code of its own."""
        self._costs[call.shapes, blocks] += cost_of(call.shapes)
        return self.has_own_code(call, blocks) or is_worth_own_code(self._costs[call.shapes, blocks])

    def note_own_code(self, call: Call, blocks: int) -> None:
        self._compiled.add((call.shapes, blocks))

    def has_own_code(self, call: Call, blocks: int) -> bool:
        return (call.shapes, blocks) in self._compiled


@functools.lru_cache(maxsize=256)
def history_of(variant: Variant) -> History:
    return History()
