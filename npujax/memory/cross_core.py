"""What a cross-core flag means. The engine and the checker both take it from here.

There is a counter for each sender, receiver and flag, which is 0 at the launch. A call names a flag and some
*partners*. A set adds 1 to the counter from its core to each partner. A wait needs the counter from each
partner to its core to be positive, and subtracts 1 from each. `INTER_BLOCK` has counters of its own, and the
other modes share theirs.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple, assert_never

from npujax.targets import CoreKind

CROSS_CORE_IDS = 16
MAX_COUNT = 15  # one more set aborts the kernel


class FlagMode(Enum):
    """Who the partners of a call are."""

    INTER_BLOCK = auto()  # all cores of the same kind in the launch, the caller too
    INTER_SUBBLOCK = auto()  # all cores of the same kind in the block, the caller too
    INTRA_BLOCK = auto()  # the cores of the other kind in the block
    UNICAST_BLOCK = auto()  # the same, but the Cube core names one: id 16 + n is flag n of vector core 1


class Partners(NamedTuple):
    """The flag and the partners of a call."""

    flag: int  # below `CROSS_CORE_IDS`
    places: tuple[int, ...]  # the positions of the partners within a block; there may be none
    in_all_blocks: bool  # if false, the partners are in the caller's block


def id_count(kind: CoreKind, mode: FlagMode) -> int:
    """Return how many ids, from 0 on, a core of this kind may give."""
    names_a_core = mode is FlagMode.UNICAST_BLOCK and kind is CoreKind.CUBE
    return 2 * CROSS_CORE_IDS if names_a_core else CROSS_CORE_IDS


def reach(cores: tuple[CoreKind, ...], place: int, mode: FlagMode, given_id: int) -> Partners:
    """Return the flag and the partners of a set or a wait by the core at `place` in a block of `cores`."""
    alike = tuple(other for other, kind in enumerate(cores) if kind is cores[place])
    unlike = tuple(other for other, kind in enumerate(cores) if kind is not cores[place])
    named, flag = divmod(given_id, CROSS_CORE_IDS)
    match mode:
        case FlagMode.INTER_BLOCK:
            return Partners(flag, alike, in_all_blocks=True)
        case FlagMode.INTER_SUBBLOCK:
            return Partners(flag, alike, in_all_blocks=False)
        case FlagMode.UNICAST_BLOCK if cores[place] is CoreKind.CUBE:
            return Partners(flag, unlike[named : named + 1], in_all_blocks=False)
        case FlagMode.INTRA_BLOCK | FlagMode.UNICAST_BLOCK:
            return Partners(flag, unlike, in_all_blocks=False)
        case _:
            assert_never(mode)
