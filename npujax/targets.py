"""The chips, under the vendor's names: their cores, the pipes of each core, and their memories."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Literal

from npujax.diagnostics import did_you_mean, error

UB_ALIGNMENT = 32  # bytes, on every target
CACHE_LINE_BYTES = 64  # of the data cache through which scalar code reaches GM

Family = Literal["910B", "310B", "950"]


class Pipe(StrEnum):
    """A queue of instructions that a core works through side by side with its other pipes."""

    S = "S"  # scalar code
    MTE2 = "MTE2"  # transfers from GM
    V = "V"  # vector instructions and SIMT code
    MTE3 = "MTE3"  # transfers from UB
    MTE1 = "MTE1"  # transfers from L1
    M = "M"  # matrix products
    FIX = "FIX"  # transfers from L0C

    @property
    def is_in_order(self) -> bool:
        """Whether each instruction ends before the next starts. Transfers may end in any order."""
        return self in _IN_ORDER


_IN_ORDER = frozenset({Pipe.S, Pipe.V, Pipe.M})


class CoreKind(Enum):
    """A kind of core. The values are the names that messages use."""

    VECTOR = "vector"
    CUBE = "Cube"

    @property
    def pipes(self) -> tuple[Pipe, ...]:
        return _PIPES[self]


_PIPES = {
    CoreKind.VECTOR: (Pipe.S, Pipe.MTE2, Pipe.V, Pipe.MTE3),
    CoreKind.CUBE: (Pipe.S, Pipe.MTE2, Pipe.MTE1, Pipe.M, Pipe.FIX),
}

ONE_VECTOR_CORE = (CoreKind.VECTOR,)  # the cores of a block, in a kernel that does not use the Cube


class Owner(Enum):
    """Who has a copy of a memory."""

    DEVICE = auto()
    BLOCK = auto()
    CORE = auto()


@dataclass(frozen=True)
class Space:
    """A kind of memory. Its size differs between chips: see `Target.sizes`."""

    name: str
    owner: Owner
    alignment: int  # bytes; 1 where none is documented


GM = Space("GM", Owner.DEVICE, 1)
UB = Space("UB", Owner.CORE, UB_ALIGNMENT)
L1 = Space("L1", Owner.BLOCK, 32)
L0A = Space("L0A", Owner.CORE, 512)
L0B = Space("L0B", Owner.CORE, 512)
L0C = Space("L0C", Owner.CORE, 64)
BIAS = Space("Bias", Owner.CORE, 1)
SCALING = Space("Scaling", Owner.CORE, 1)
SCALE_LEFT = Space("ScaleLeft", Owner.CORE, 32)
SCALE_RIGHT = Space("ScaleRight", Owner.CORE, 32)
SSBUF = Space("SSBUF", Owner.BLOCK, 4)  # for structs; it holds no tiles

_KB = 1024
_SIZES: dict[Family, dict[Space, int]] = {
    "910B": {UB: 192 * _KB},
    "310B": {UB: 256 * _KB},
    "950": {
        UB: 248 * _KB,
        L1: 512 * _KB,
        L0A: 64 * _KB,
        L0B: 64 * _KB,
        L0C: 256 * _KB,
        BIAS: 4 * _KB,
        SCALING: 4 * _KB,
        SCALE_LEFT: 4 * _KB,
        SCALE_RIGHT: 4 * _KB,
    },
}

_BLOCK_CORES: dict[Family, tuple[CoreKind, ...]] = {
    "910B": (CoreKind.CUBE, CoreKind.VECTOR, CoreKind.VECTOR),
    "310B": (CoreKind.CUBE, CoreKind.VECTOR),
    "950": (CoreKind.CUBE, CoreKind.VECTOR, CoreKind.VECTOR),
}


@dataclass(frozen=True)
class Target:
    """One part number of a chip."""

    name: str
    family: Family
    vector_cores: int

    @property
    def sizes(self) -> Mapping[Space, int]:
        """The bytes in one copy of each on-chip memory, as far as they are documented."""
        return _SIZES[self.family]

    @property
    def ub_bytes(self) -> int:
        return self.sizes[UB]

    @property
    def block_cores(self) -> tuple[CoreKind, ...]:
        """The cores of one block, in a kernel that uses both kinds."""
        return _BLOCK_CORES[self.family]

    def blocks_at_once(self, cores: tuple[CoreKind, ...]) -> tuple[int, CoreKind]:
        """Return how many blocks of these cores run at the same time, and the kind of core that limits it."""
        if CoreKind.CUBE in cores:
            return self.vector_cores // self.block_cores.count(CoreKind.VECTOR), CoreKind.CUBE
        return self.vector_cores, CoreKind.VECTOR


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
    Target(f"Ascend{prefix}{ending}", family, cores)
    for family, cores, prefix, endings in _PARTS
    for ending in endings.split()
)


def _folded(name: str) -> str:
    # The vendor writes both 910B4-1 and 910B4_1.
    return name.lower().removeprefix("ascend").replace("-", "_")


_BY_NAME = {_folded(target.name): target for target in TARGETS}


def find_target(name: str) -> Target:
    """Look a target up in any letter case, with or without the `Ascend` prefix."""
    folded = _folded(name)
    if folded in _BY_NAME:
        return _BY_NAME[folded]
    names = [target.name for target in TARGETS]
    completions = [each for each in names if _folded(each).startswith(folded)]
    if folded and completions:
        hint = f"name one part: {', '.join(completions)}"
    else:
        hint = did_you_mean(f"Ascend{folded.upper()}", names) or f"the targets are {', '.join(names)}"
    raise error("usage", f"unknown target {name!r}", help=hint)


GRAPH_TARGET = find_target("Ascend910B1")
KERNEL_TARGET = find_target("Ascend950PR_9589")
