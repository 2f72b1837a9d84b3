"""What the benchmark knows of a kernel: its arguments, its variants, its NumPy script and its Warp peer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

Outputs = dict[str, np.ndarray]


class Grid(NamedTuple):
    blocks: int
    threads: int


# Each pair has a round grid and one that is not.
LARGE_GRIDS = (Grid(64, 1024), Grid(56, 768))
SMALL_GRIDS = (Grid(32, 256), Grid(33, 384))
TILE_BLOCKS = (64, 56)


def covering_grids(items: int) -> list[Grid]:
    """Return two grids that have a thread for each item."""
    return [Grid(math.ceil(items / threads), threads) for threads in (1024, 768)]


class Variant(NamedTuple):
    """One spelling of a kernel, on one grid."""

    spelling: str
    grid: str
    kernel: Any
    blocks: int


def simt_variants(outer: Callable[[Any, int], Any], *spellings: tuple[Any, Sequence[Grid]]) -> list[Variant]:
    """Return each SIMT function on each of its grids. `outer(function, threads)` makes the outer kernel."""
    return [
        Variant(function.source.name, f"{blocks}x{threads}", outer(function, threads), blocks)
        for function, grids in spellings
        for blocks, threads in grids
    ]


def tile_variants(*kernels: Any) -> list[Variant]:
    return [Variant(each.__name__, str(blocks), each, blocks) for each in kernels for blocks in TILE_BLOCKS]


class Peer(NamedTuple):
    """The same work for Warp. Its parameters are given the arguments of the same names."""

    define: Callable[[ModuleType], Callable[..., None]]  # is given `warp`, which may not be installed
    threads: int
    tolerance: float = 1e-5  # relative and absolute: Warp adds in its own order, and has its own `exp`
    tile_threads: int | None = None  # for a kernel that uses Warp's tiles


@dataclass(frozen=True)
class Case:
    arguments: dict[str, Any]  # in the kernel's order
    variants: list[Variant]
    script: Callable[..., Outputs]  # takes the kernel's arguments, and works in float64 if given that
    peer: Peer
    varied: str | None = None  # the float input that is given NaNs, and differentiated
    tolerance: float = 0  # relative; only for a library function, which may round the other way near a tie

    @property
    def tensors(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, np.ndarray)}


MakeCase = Callable[[np.random.Generator, int], Case]  # from a generator and a scale
