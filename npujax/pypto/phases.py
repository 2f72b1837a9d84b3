"""The `phase` of a matrix product, or of a transfer from Acc.

It changes no value. It orders pipes M and FIX by a flag that the hardware keeps for the bytes of Acc, so
Auto Mutex leaves the Acc tiles of such a call alone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from npujax.memory.events import Phase
from npujax.pypto import tiles
from npujax.pypto.builder import Builder
from npujax.pypto.objects import TileValue, member
from npujax.pypto.types import AccPhase, STPhase
from npujax.targets import L0C, Pipe

_PHASES = {"Unspecified": None, "Partial": Phase.PARTIAL, "Final": Phase.FINAL}


@contextlib.contextmanager
def phased(build: Builder, pipe: Pipe, given: Any, *operands: Any) -> Iterator[Phase | None]:
    """Lock the operands' mutexes around the block, and yield the phase for the instruction that it emits.

    `given` is the call's argument `phase`, or None.
    """
    phase = _phase(build, pipe, given)
    if phase and not any(map(_is_acc, operands)):
        raise build.refuse("type", "phase is only for a call that reads or writes an Acc tile")
    locked = [operand for operand in operands if not (phase and _is_acc(operand))]
    with build.auto_locked(pipe, tiles.mutex_ids(build, *locked)):
        yield phase


def _phase(build: Builder, pipe: Pipe, given: Any) -> Phase | None:
    if given is None:
        return None
    if not isinstance(given, AccPhase | STPhase):  # the vendor's own pages pass one for the other
        given = member(build, given, AccPhase if pipe is Pipe.M else STPhase, "phase")
    return _PHASES[given.name]


def _is_acc(operand: Any) -> bool:
    return isinstance(operand, TileValue) and operand.view.allocation.space is L0C
