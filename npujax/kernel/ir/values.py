"""What statements work on: constants, variables, and views of memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeGuard

from npujax.diagnostics import Location
from npujax.kernel.placement import Placement
from npujax.ops.dtypes import DType
from npujax.targets import Owner, Space

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Const:
    """A scalar constant."""

    value: int | float  # one that `dtype` can represent
    dtype: DType
    is_literal: bool = dataclasses.field(default=False, compare=False)  # written without a type
    # A float's value as a double, before `dtype` rounded it. Further constant expressions compute with this.
    unrounded: float | None = dataclasses.field(default=None, compare=False)
    # It stems from the size of an argument. Launches that differ only in such constants share a compilation.
    varies: bool = dataclasses.field(default=False, compare=False)

    @property
    def shape(self) -> Shape:
        return ()


@dataclass(frozen=True, eq=False)
class Var:
    """A scalar or an array that each lane holds. One statement defines it, and only `Assign` changes it."""

    dtype: DType
    shape: Shape = ()
    name: str | None = None  # for the printer


Value = Const | Var
ValueMap = Callable[[Value], Value]


@dataclass(frozen=True, eq=False)
class Allocation:
    """The bytes of a tensor argument, or of a tile or tile group in an on-chip memory.

    A tile group has a *slot* for each of its tiles. A tensor or a plain tile has one slot.
    """

    name: str
    space: Space
    dtype: DType
    slot_bytes: int
    at: Location
    shape: Shape  # the shape of one slot
    addresses: tuple[int, ...] = (0,)  # the first byte of each slot
    placements: tuple[Placement, ...] = ()  # the arguments in it, if it is the flat storage behind views
    is_resizable: bool = False  # another launch may pass a tensor of another size

    @property
    def is_on_chip(self) -> bool:
        """Whether each block or core has its own copy, at addresses that the kernel chose."""
        return self.space.owner is not Owner.DEVICE

    @property
    def has_gaps(self) -> bool:
        """Whether some argument in it skips elements of the storage."""
        return not all(placement.is_permuted for placement in self.placements)


@dataclass(frozen=True)
class View:
    """A tensor or tile. `offset` and `strides` count elements, from the allocation's lowest address."""

    allocation: Allocation
    dtype: DType
    shape: Shape
    strides: tuple[int, ...]
    offset: Value
    core: int | None = None  # the core of the block whose copy of the memory it is in, if not the lane's own

    def map_operands(self, change: ValueMap) -> View:
        return dataclasses.replace(self, offset=change(self.offset))


@dataclass(frozen=True)
class Strips:
    """A fractal layout: one axis of a matrix is cut into strips, which lie one after another.

    A *line* is a row of a strip of columns, or a column of a strip of rows. So in NZ, element (r, c) lies at
    `(c // width * pitch + r) * width + c % width`. The strides of the view hold within one strip.
    """

    axis: int  # 1 for NZ, and 0 for ZN
    width: int  # the elements in a line
    pitch: Value  # the lines from the start of one strip to that of the next

    def map_operands(self, change: ValueMap) -> Strips:
        return dataclasses.replace(self, pitch=change(self.pitch))


def is_constant(value: Value, number: int) -> bool:
    """Whether a value is known before the run to be this number."""
    return isinstance(value, Const) and value.value == number


def pitch_of(strips: Strips | None) -> tuple[Value, ...]:
    """Return the operands of a layout that may be fractal."""
    return (strips.pitch,) if strips else ()


@dataclass(frozen=True)
class Region:
    """The rows and columns of a tile that a statement touches. The view's shape bounds them."""

    view: View
    valid: tuple[Value, Value]
    name: str
    whole: Shape | None  # the tile's physical shape; None for a part of one
    strips: Strips | None = None  # then the view starts on a strip, and statements see the logical matrix

    @property
    def inner_axis(self) -> int:
        """The axis along which neighbours lie side by side in memory: 1 for ND and NZ, 0 for DN and ZN."""
        return 1 if self.view.strides[1] == 1 else 0

    def operands(self) -> tuple[Value, ...]:
        return (self.view.offset, *self.valid, *pitch_of(self.strips))

    def map_operands(self, change: ValueMap) -> Region:
        rows, columns = map(change, self.valid)
        view = self.view.map_operands(change)
        strips = self.strips and self.strips.map_operands(change)
        return dataclasses.replace(self, view=view, valid=(rows, columns), strips=strips)


def row_major(shape: Shape) -> tuple[int, ...]:
    """Return the strides of a dense array of this shape."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def derived(result: Const, *sources: object) -> Const:
    """Return a constant that was computed from `sources`, marked as varying if one of them varies."""
    varies = any(isinstance(source, Const) and source.varies for source in sources)
    return dataclasses.replace(result, varies=True) if varies else result


def is_static_size(value: Value) -> TypeGuard[Const]:
    """Whether a value is an integer constant, which an array op's rule may use as a shape."""
    return isinstance(value, Const) and value.dtype.kind in ("int", "uint")
