"""The types and enumerations that kernels are written with."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from npujax.diagnostics import error
from npujax.ops.dtypes import DType

RoundMode = Enum("RoundMode", "CAST_NONE CAST_RINT CAST_ROUND CAST_FLOOR CAST_CEIL CAST_TRUNC CAST_ODD")
MemorySpace = Enum("MemorySpace", "DDR Vec Mat Left Right Acc Bias Scaling ScaleLeft ScaleRight")
PipeType = Enum("PipeType", "MTE1 MTE2 MTE3 M V S FIX ALL")
TensorLayout = Enum("TensorLayout", "ND DN NZ ZN ZZ NN")
TilePad = Enum("TilePad", "null zero max min")
SyncCoreType = Enum("SyncCoreType", "AIV_ONLY AIC_ONLY MIX")
Direction = Enum("Direction", "Input Output")
Extent = Enum("Extent", "STATIC DYNAMIC")


class NpuArch(Enum):
    DAV_3510 = "3510"


@dataclass(frozen=True)
class StorageType:
    """An element type that exists upstream for storage only, and that npujax does not hold."""

    name: str


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


class _Subscripted:
    """`Tensor[a, b]` means `Tensor(a, b)`. The items are checked where the kernel is read, with its line."""

    def __init__(self, *items: Any) -> None:
        self.items = items

    def __class_getitem__(cls, items: Any) -> Any:
        return cls(*items) if isinstance(items, tuple) else cls(items)


class Tensor(_Subscripted):
    """`Tensor[[dims], dtype]`, then optionally a layout and a direction: a tensor in global memory."""


class Tile(_Subscripted):
    """`Tile[[rows, columns], dtype]`: the older annotation of a tile parameter."""


class Ptr(_Subscripted):
    """`Ptr[dtype]`: a bare address in global memory, for `make_tensor`."""


@dataclass(frozen=True)
class TileType:
    """The shape and element type of a tile. It allocates nothing."""

    shape: Sequence[int]
    dtype: DType
    target_memory: MemorySpace = MemorySpace.Vec
    valid_shape: Sequence[int] | None = None
    layout: TensorLayout | None = None
    fractal: int | None = None
    pad: TilePad | None = None
    compact: int | None = None


@dataclass(frozen=True)
class TilingKeyField:
    """One field of a tiling key: a compile-time constant that the launch picks from `values`."""

    bits: int
    values: Sequence[int]


@dataclass(frozen=True)
class Intrinsic:
    """A `pl` function. The front end gives it meaning; Python cannot call it."""

    name: str
    supported: bool = True

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not self.supported:
            raise error("unsupported", f"pl.{self.name} is not supported")
        raise error("usage", f"pl.{self.name} can only be called inside a kernel")
