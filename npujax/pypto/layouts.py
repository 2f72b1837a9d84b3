"""Where the elements of a `TileType` lie: its memory, its layout, and the shape and strides that follow.

A fractal layout cuts a matrix into *strips*, which lie one after another. NZ has strips of columns, each 32
bytes wide, and ZN is the NZ of the transpose. ZZ and NN hold the scales of MX products. No kernel can observe
the order inside their 32-byte fractals, so they are strips of 16 rows and of 16 columns.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from npujax import targets
from npujax.ops.dtypes import DType
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.objects import stored_type
from npujax.pypto.types import FP8E8M0, MemorySpace, TensorLayout, TileType, is_integer, is_packed
from npujax.targets import L0A, L0C, L1, Space

BLOCK_BYTES = 32  # the unit in which transfers move data
FRACTAL_LINES = 16  # the rows of an NZ fractal, and the columns of a ZN one

ND = TensorLayout.ND
DN = TensorLayout.DN
NZ = TensorLayout.NZ
ZN = TensorLayout.ZN
ZZ = TensorLayout.ZZ
NN = TensorLayout.NN
FOR_SCALES = frozenset({ZZ, NN})


class _Memory(NamedTuple):
    space: Space
    layouts: tuple[TensorLayout, ...]  # the default first


_MEMORIES = {
    MemorySpace.Vec: _Memory(targets.UB, (ND, DN, NZ, ZN)),
    MemorySpace.Mat: _Memory(L1, (NZ, ZN)),  # and more for some types: see `_layout`
    MemorySpace.Left: _Memory(L0A, (NZ, ZZ)),
    MemorySpace.Right: _Memory(targets.L0B, (ZN,)),
    MemorySpace.Acc: _Memory(L0C, (NZ,)),
    MemorySpace.Bias: _Memory(targets.BIAS, (ND,)),
    MemorySpace.Scaling: _Memory(targets.SCALING, (ND,)),
    MemorySpace.ScaleLeft: _Memory(targets.SCALE_LEFT, (ZZ,)),
    MemorySpace.ScaleRight: _Memory(targets.SCALE_RIGHT, (NN,)),
}
MEMORY_SPACES = {memory.space: name for name, memory in _MEMORIES.items()}


class Geometry(NamedTuple):
    """How a tile is stored. Its shape and strides count stored elements, which are pairs for FP4."""

    space: Space
    layout: TensorLayout
    dtype: DType
    shape: tuple[int, int]
    strides: tuple[int, int]  # within a strip, if the layout is fractal

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def is_fractal(layout: TensorLayout) -> bool:
    return layout not in (ND, DN)


def inner_axis(layout: TensorLayout) -> int:
    """Return the axis along which neighbours lie side by side. A fractal layout cuts that into strips."""
    return 1 if layout in (ND, NZ, NN) else 0


def fractal_lines(layout: TensorLayout) -> int:
    """Return how many lines of a strip make one fractal."""
    return 2 if layout in FOR_SCALES else FRACTAL_LINES


def integer_pair(build: Builder, given: Any, role: str) -> tuple[int, int]:
    if not isinstance(given, list | tuple) or len(given) != 2 or not all(map(is_integer, given)):
        raise build.refuse("shape", f"{role} must be two integers, not {given!r}")
    return int(given[0]), int(given[1])


def geometry(build: Builder, kind: Any) -> Geometry:
    """Check a `TileType`, and return how its tiles are stored."""
    if not isinstance(kind, TileType):
        raise build.refuse("type", f"expected a pl.TileType, not {scalars.kind_of(kind)}")
    if kind.target_memory not in _MEMORIES:
        raise build.refuse("type", f"a tile lies in an on-chip pl.MemorySpace, not in {kind.target_memory}")
    if kind.compact not in (None, 0, 1, 2):
        raise build.refuse("type", f"compact must be None, 0, 1 or 2, not {kind.compact!r}")
    shape = list(integer_pair(build, kind.shape, "a tile's shape"))
    if min(shape) < 1:
        raise build.refuse("shape", f"a tile's shape must be positive, not {shape}")
    space = _MEMORIES[kind.target_memory].space
    dtype = stored_type(build, kind.dtype)
    layout = _layout(build, kind, dtype)
    axis = inner_axis(layout)
    if is_packed(kind.dtype):
        if layout is DN or shape[axis] % 2:
            raise build.refuse("shape", "a tile of a 4-bit type cannot be DN, and its lines hold whole bytes")
        shape[axis] //= 2
    width = _strip_width(space, layout, dtype)
    _require_whole_blocks(build, shape[axis], axis, width, dtype)
    step = width if is_fractal(layout) else shape[axis]
    return Geometry(space, layout, dtype, (shape[0], shape[1]), (step, 1) if axis else (1, step))


def _layout(build: Builder, kind: TileType, dtype: DType) -> TensorLayout:
    """Return the layout of a type, and refuse one that its memory cannot have."""
    space, allowed = _MEMORIES[kind.target_memory]
    rows, columns = kind.shape
    if kind.layout is None:
        return DN if space is targets.UB and columns == 1 else allowed[0]
    if space is L1 and kind.dtype == FP8E8M0:
        allowed += (ZZ, NN)
    if space is L1 and (dtype.itemsize == 8 or rows == 1):
        allowed += (ND,)
    if kind.layout not in allowed:
        names = " or ".join(layout.name for layout in allowed)
        given = getattr(kind.layout, "name", repr(kind.layout))
        message = f"this tile in pl.MemorySpace.{kind.target_memory.name} must be {names}, not {given}"
        raise build.refuse("type", message, help="leave the layout out to get the default")
    return NZ if space is L0A else kind.layout  # ZZ is an older chip's name for what the Cube reads there


def _strip_width(space: Space, layout: TensorLayout, dtype: DType) -> int:
    """Return the elements across a strip, or those in a block of a layout that has no strips."""
    if space is L0C or layout in FOR_SCALES:
        return FRACTAL_LINES
    return BLOCK_BYTES // dtype.itemsize


def _require_whole_blocks(build: Builder, length: int, axis: int, width: int, dtype: DType) -> None:
    if length % width:
        line = "row" if axis else "column"
        size = f"{length * dtype.itemsize} bytes, not a multiple of {width * dtype.itemsize}"
        hint = "pad the shape, and narrow it with pl.set_validshape"
        raise build.refuse("misaligned", f"a {line} of tile {build.target_name} has {size}", help=hint)
