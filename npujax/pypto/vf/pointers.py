"""What a tile is inside a register function: a pointer with an element type. Also what helps to address."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, U8, U16, U32, U64, DType
from npujax.pypto import objects, scalars
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ZERO, TileValue
from npujax.pypto.terms import Term
from npujax.pypto.types import TensorLayout
from npujax.pypto.vf.reach import Reach
from npujax.pypto.vf.registers import Register
from npujax.pypto.vf.rows import Row
from npujax.targets import KERNEL_TARGET, UB

UNSIGNED = {dtype.itemsize: dtype for dtype in (U8, U16, U32, U64)}  # by width


@dataclass(frozen=True, eq=False)
class TilePointer:
    """An address in UB. Each name holds an object of its own, since post-update moves only that name."""

    KIND = "a tile"
    tile: TileValue  # as the outer kernel passed it
    view: ir.View  # all the bytes of the tile's slot, along one axis
    position: ir.Value  # in elements of the view, from its start

    @property
    def name(self) -> str:
        return self.tile.name

    @property
    def itemsize(self) -> int:
        return self.view.dtype.itemsize

    @property
    def row_length(self) -> int:
        """The physical `shape[1]` of its tile, which a sub-view keeps."""
        view = self.tile.view
        if not self.tile.part:
            return view.shape[1]
        return view.strides[0] if self.tile.layout is TensorLayout.ND else view.allocation.shape[1]

    def register_of(self, row: Row) -> Register:
        """Return these bytes under the label of its elements."""
        return Register(row, self.view.dtype, self.tile.storage)

    def plus(self, build: Builder, elements: Term | ir.Value | int) -> TilePointer:
        moved = Term(build, elements) if self.position == ZERO else Term(build, self.position) + elements
        return dataclasses.replace(self, position=moved.value)

    def narrowed(self, build: Builder, width: int) -> TilePointer:
        """Return the same address as a pointer to elements of at most `width` bytes."""
        if width >= self.itemsize:
            return self
        ratio = self.itemsize // width
        offset = (Term(build, self.view.offset) * ratio).value
        view = _flat(self.view.allocation, UNSIGNED[width], self.view.shape[0] * ratio, offset)
        return TilePointer(self.tile, view, (Term(build, self.position) * ratio).value)

    def address(self, build: Builder) -> Term:
        """Return its byte in UB."""
        element = Term(build, self.position) + self.view.offset
        return element * self.itemsize + min(self.view.allocation.addresses)


@dataclass(frozen=True, eq=False)
class AddressRegister:
    KIND = "an address register"
    offset: ir.Value  # in elements of `itemsize` bytes
    itemsize: int


@dataclass(frozen=True)
class UnalignedRegister:
    """Both variables hold an address in UB, or a negative number for none."""

    KIND = "an unaligned register"
    next_load: ir.Var  # where the next load may start
    store_end: ir.Var  # the end of what was stored since the last flush


def pointer_to(build: Builder, tile: TileValue) -> TilePointer:
    """Return the pointer to the first element of a tile or sub-view."""
    allocation = tile.view.allocation
    dtype = U8 if tile.view.dtype == BOOL else tile.view.dtype
    start = tile.view.offset
    position: ir.Value = ZERO
    if tile.part:
        lowest = min(allocation.addresses)
        starts = scalars.constants((slot.address - lowest) // dtype.itemsize for slot in tile.slots)
        start = objects.pick(build, tile.choice, list(starts))
        position = (Term(build, tile.view.offset) - start).value
    view = _flat(allocation, dtype, allocation.slot_bytes // dtype.itemsize, start)
    if build.reach is Reach.UB:  # an allocation that overlaps all tiles puts them in one buffer
        size = KERNEL_TARGET.ub_bytes
        all_of_ub = ir.Allocation(tile.name, UB, dtype, size, allocation.at, (1, size // dtype.itemsize))
        view = dataclasses.replace(view, allocation=all_of_ub, offset=offset_in(build, view, all_of_ub))
    return TilePointer(tile, view, position)


def _flat(allocation: ir.Allocation, dtype: DType, size: int, offset: ir.Value) -> ir.View:
    return ir.View(allocation, dtype, (size,), (1,), offset)


def offset_in(build: Builder, view: ir.View, allocation: ir.Allocation) -> ir.Value:
    """Return the offset that a view has in another allocation, which covers it."""
    distance = min(view.allocation.addresses) - min(allocation.addresses)
    return (Term(build, view.offset) + distance // view.dtype.itemsize).value
