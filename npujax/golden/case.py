"""One case as plain data: its inputs, its two references, and what is known about each output."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from npujax.golden.bounds.bound import Bound
from npujax.golden.numbers import Array
from npujax.ops.sizes import ceil_div


@dataclass(frozen=True)
class Label:
    """How closely a faultless device can be expected to match an output."""

    kind: Literal["exact", "ulp-bounded", "order-dependent"]
    because: str = ""  # the op that makes it so
    quantised: bool = False  # integers that were rounded from floats
    moved: bool = False  # nothing but moves and casts made it
    reordered: bool = False  # which element holds what depends on the order of atomics

    def __str__(self) -> str:
        return f"{self.kind} through {self.because}" if self.because else self.kind


@dataclass(frozen=True)
class TileMap:
    """The tiles that write an output. Tile t, counted row by row along `axes`, runs on core t mod `cores`."""

    shape: tuple[int, ...]  # of the output as its kernel sees it, before any reshape
    axes: tuple[int, ...]
    sizes: tuple[int, ...]
    cores: int

    @property
    def grid(self) -> tuple[int, ...]:
        """How many tiles there are along each of `axes`."""
        return tuple(
            ceil_div(self.shape[axis], size) for axis, size in zip(self.axes, self.sizes, strict=True)
        )


@dataclass(frozen=True, eq=False)
class Input:
    name: str
    array: Array
    role: Literal["tensor", "scalar", "destination"] = "tensor"  # a destination is only written
    recipe: str | None = None  # if npujax drew it


@dataclass(frozen=True, eq=False)
class Output:
    name: str
    array: Array  # in the device's order and precision
    reference: Array | None = None  # in float64
    label: Label | None = None
    tiles: TileMap | None = None
    writers: Array | None = None  # the block and the thread of each element, stacked; -1 for none
    nonfinite: str | None = None  # where its first NaN or infinity comes from
    bound: Bound | None = None  # what rounding can explain, if that is stored


@dataclass(frozen=True, eq=False)
class Case:
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    values: Mapping[str, Array] = field(default_factory=dict)  # intermediate ones, by name
    origin: Mapping[str, Any] = field(default_factory=dict)  # the kernel, options, target, seed and UB maps
