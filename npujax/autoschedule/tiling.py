"""`Tiling`, a kernel's tile sizes and core counts, and the formula by which the compiler chooses them.

The fields are expressions of the kernel's dynamic sizes, like the tiling function that the compiler
generates. For static shapes they are integers. The compiler's tiling key is the anchor axis that it cuts.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from npujax.autoschedule.alignment import BLOCK_BITS
from npujax.autoschedule.info import KernelInfo
from npujax.autoschedule.loops import as_size
from npujax.diagnostics import error
from npujax.graph import dims
from npujax.graph.dims import Dim, Sizes

SCHEDULER_UB_BYTES = 192 * 1024 - 64  # what the compiler's scheduler assumes, whatever the target


@dataclass(frozen=True)
class Tiling:
    """A kernel has one schedule for each value that `key` takes; the other fields are its parameters."""

    tile_sizes: Sequence[Dim]
    key: Dim = 0
    parallel_cores: Dim = 1
    reduce_cores: Dim = 1
    buffer_bytes: int | None = None
    definitions: Sequence[tuple[Dim, Dim]] = ()  # symbols that the fields use, each with its expression

    def __post_init__(self) -> None:
        if not isinstance(self.tile_sizes, Iterable):
            raise error("schedule", f"tiling: tile_sizes must be a sequence, not {self.tile_sizes!r}")
        object.__setattr__(self, "tile_sizes", tuple(as_size(size, "tiling") for size in self.tile_sizes))
        for name in ("key", "parallel_cores", "reduce_cores"):
            object.__setattr__(self, name, as_size(getattr(self, name), "tiling"))

    @property
    def is_static(self) -> bool:
        fields = (self.key, self.parallel_cores, self.reduce_cores, *self.tile_sizes)
        return all(isinstance(dim, int) for dim in fields)

    def evaluated(self, sizes: Sizes) -> Tiling:
        known = dict(sizes)
        for name, expression in self.definitions:
            known[name] = dims.evaluate(expression, known)
        key, parallel, reduce, *tiles = (
            dims.evaluate(dim, known)
            for dim in (self.key, self.parallel_cores, self.reduce_cores, *self.tile_sizes)
        )
        return Tiling(tuple(tiles), key, parallel, reduce, self.buffer_bytes)

    def to_dict(self) -> dict[str, Any]:
        fields = {
            name: getattr(self, name) for name in ("key", "parallel_cores", "reduce_cores", "buffer_bytes")
        }
        return {"key": self.key, "tile_sizes": list(self.tile_sizes)} | fields

    def expressions(self) -> list[str]:
        defined = {name for name, _ in self.definitions}
        fields = {f"tile{axis}": size for axis, size in enumerate(self.tile_sizes)}
        fields |= {"key": self.key, "parallel_cores": self.parallel_cores, "reduce_cores": self.reduce_cores}
        rest = [(name, dim) for name, dim in fields.items() if dim not in defined or str(dim) != f"${name}"]
        return [f"{name} = {dim}".replace("$", "") for name, dim in (*self.definitions, *rest)]


class Definitions:
    """Names the parts of a tiling, which keeps symbolic ones short."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.items: list[tuple[Dim, Dim]] = []

    def let(self, name: str, expression: Dim) -> Dim:
        """Return a symbol that stands for `expression`, or the integer itself if it is a constant."""
        if isinstance(dims.plain(expression), int):
            return dims.plain(expression)
        symbol = dims.symbol(f"${self._prefix}{name}")  # no MLIR argument starts with $
        self.items.append((symbol, expression))
        return symbol


def buffer_bytes(info: KernelInfo) -> int:
    """Return the size of each buffer of the smallest element type, if UB is shared out evenly."""
    elements = 8 * SCHEDULER_UB_BYTES // info.smallest_bits // info.buffer_count
    return dims.align_down(elements * info.smallest_bits, BLOCK_BITS) // 8


def compiler_tiling(info: KernelInfo) -> Tiling:
    """Return the compiler's tiling.

    The inner axes stay whole for as long as they fit in a buffer. The next axis is cut, and its number is the
    key. Axes further out get a tile size of 1, before alignment.
    """
    return _compiler_tiling(info, Definitions())


def _compiler_tiling(info: KernelInfo, names: Definitions) -> Tiling:
    extents = []
    for axis, extent in enumerate(info.extents):
        unit = info.stride_alignments.get(axis)
        extents.append(names.let(f"size{axis}", dims.align_up(extent, unit) if unit else extent))
    capacity = 8 * buffer_bytes(info) // info.smallest_bits // math.prod(info.size_alignments.values())
    key = 0
    for axis in range(1, info.rank):
        key = dims.select(dims.at_most(capacity, math.prod(extents[axis:])), axis, key)
    key = names.let("key", key)
    left = max(capacity, 1)
    tiles = {}
    for axis in reversed(range(info.rank)):
        tile = dims.select(dims.equal(key, axis), dims.minimum(left, extents[axis]), extents[axis])
        tile = dims.select(dims.at_most(key, axis), tile, 1)
        for unit in (unit for aligned, unit in info.tile_alignments if aligned == axis):
            tile = dims.maximum(dims.align_down(tile, unit), 1)
        unit = info.size_alignments.get(axis)
        tile = names.let(f"units{axis}" if unit else f"tile{axis}", tile)
        tiles[axis] = names.let(f"tile{axis}", tile * unit) if unit else tile
        left = names.let(f"left{axis}", dims.floor_div(left, tile)) if axis else left
    return _with_cores(info, [tiles[axis] for axis in range(info.rank)], key, extents, names)


def forced_tiling(info: KernelInfo, tile_sizes: Sequence[int]) -> Tiling:
    """Return the tiling for the option `tile_sizes`.

    Its key is the innermost axis that is cut. Tiles that equal the compiler's own keep the compiler's key.
    """
    own = _compiler_tiling(info, Definitions("own_"))
    names = Definitions()
    key = 0
    is_own = 1
    for axis, (tile, extent) in enumerate(zip(tile_sizes, info.extents, strict=True)):
        key = dims.select(dims.at_most(extent, tile), key, axis)
        is_own = dims.select(dims.equal(own.tile_sizes[axis], tile), is_own, 0)
    forced = _with_cores(info, list(tile_sizes), dims.select(is_own, own.key, key), info.extents, names)
    needed = dims.align_up(math.prod(tile_sizes) * info.smallest_bits, BLOCK_BITS) // 8
    return dataclasses.replace(
        forced,
        buffer_bytes=max(buffer_bytes(info), needed),
        definitions=(*own.definitions, *forced.definitions),
    )


def _with_cores(
    info: KernelInfo, tiles: list[Dim], key: Dim, extents: Sequence[Dim], names: Definitions
) -> Tiling:
    """Share out the cores: to parallel axes outermost first, then to reduced axes innermost first."""
    parallel = [axis for axis in range(info.rank) if axis not in info.reduce_axes]
    left = info.block_dim
    cores = {}
    for axis in (*parallel, *reversed(info.reduce_axes)):
        wanted = dims.maximum(dims.floor_div(extents[axis], tiles[axis]), 1)
        cores[axis] = names.let(f"cores{axis}", dims.minimum(left, wanted))
        left = dims.floor_div(left, cores[axis])
    return Tiling(
        tuple(tiles),
        key,
        math.prod(cores[axis] for axis in parallel),
        math.prod(cores[axis] for axis in info.reduce_axes),
        buffer_bytes(info),
        tuple(names.items),
    )
