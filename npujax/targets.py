"""The chips: their on-chip buffer (UB) and core counts, under the vendor's names."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from npujax.diagnostics import did_you_mean, error

UB_ALIGNMENT = 32  # bytes, on every target
CACHE_LINE_BYTES = 64  # of the data cache through which scalar code reaches GM

Family = Literal["910B", "310B", "950"]


class Pipe(Enum):
    """A queue of instructions that a core works through in order, side by side with its other pipes."""

    S = auto()  # scalar code
    MTE2 = auto()  # transfers from GM
    V = auto()  # vector instructions and SIMT code
    MTE3 = auto()  # transfers from UB


class Owner(Enum):
    """Who has a copy of a memory."""

    DEVICE = auto()
    BLOCK = auto()
    CORE = auto()


@dataclass(frozen=True)
class Space:
    """A kind of memory."""

    name: str
    owner: Owner
    alignment: int  # bytes


GM = Space("GM", Owner.DEVICE, 1)
UB = Space("UB", Owner.CORE, UB_ALIGNMENT)


@dataclass(frozen=True)
class Target:
    name: str
    family: Family
    ub_bytes: int
    vector_cores: int


_UB_BYTES: dict[Family, int] = {"910B": 192 * 1024, "310B": 256 * 1024, "950": 248 * 1024}

# Family, vector cores, name prefix, name endings.
_PARTS: tuple[tuple[Family, int, str, str], ...] = (
    ("910B", 48, "910B", "1 2 2C"),
    ("910B", 40, "910B", "3 4 4-1"),
    ("910B", 48, "910_", "9381 9382 9391 9392"),
    ("910B", 40, "910_", "9362 9363 9372"),
    ("310B", 1, "310B", "1 2 3 4"),
    ("950", 8, "910_", "950z"),
    ("950", 56, "910_", "9579 957b 957d"),
    ("950", 64, "910_", "9581 9589 958a 958b"),
    ("950", 72, "910_", "9599"),
    ("950", 8, "950PR_", "950z"),
    ("950", 56, "950PR_", "9579 957a 957b 957c 957d"),
    ("950", 64, "950PR_", "9589 958a 958b 958c 958d"),
    ("950", 72, "950PR_", "9599 959a 959b"),
    ("950", 16, "950DT_", "950x 950y"),
    ("950", 56, "950DT_", "9571 9572 9573 9574 9575 9576 9577 9578"),
    ("950", 64, "950DT_", "9581 9582 9583 9584 9585 9586 9587 9588"),
    ("950", 72, "950DT_", "9591 9592 9595 9596 95A1 95A2"),
)

TARGETS = tuple(
    Target(f"Ascend{prefix}{ending}", family, _UB_BYTES[family], cores)
    for family, cores, prefix, endings in _PARTS
    for ending in endings.split()
)


def _folded(name: str) -> str:
    # The vendor writes both 910B4-1 and 910B4_1.
    return name.lower().removeprefix("ascend").replace("-", "_")


_BY_NAME = {_folded(target.name): target for target in TARGETS}


def find_target(name: str) -> Target:
    """Look a target up in any letter case, with or without the `Ascend` prefix."""
    if _folded(name) not in _BY_NAME:
        names = [target.name for target in TARGETS]
        hint = did_you_mean(f"Ascend{_folded(name).upper()}", names) or f"the targets are {', '.join(names)}"
        if _folded(name) and (parts := [each for each in names if _folded(each).startswith(_folded(name))]):
            hint = f"name one part: {', '.join(parts)}"
        raise error("usage", f"unknown target {name!r}", help=hint)
    return _BY_NAME[_folded(name)]


GRAPH_TARGET = find_target("Ascend910B1")
KERNEL_TARGET = find_target("Ascend950PR_9589")
