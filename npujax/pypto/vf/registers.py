"""The front end's values for registers and masks."""

from __future__ import annotations

import math
from dataclasses import dataclass

from npujax.kernel import ir
from npujax.kernel.builder import FALSE
from npujax.ops.dtypes import BOOL, DType
from npujax.pypto.builder import Builder
from npujax.pypto.types import StorageType
from npujax.pypto.vf import rows
from npujax.pypto.vf.rows import Row

REGISTER_BYTES = 256
BLOCK_BYTES = 32
BLOCKS = REGISTER_BYTES // BLOCK_BYTES
ZEROS = rows.zeros(REGISTER_BYTES)


def lane_count(dtype: DType) -> int:
    return REGISTER_BYTES // dtype.itemsize


@dataclass(frozen=True, eq=False)
class Register:
    """256 bytes. Their type is only a label: an operation may read them as any other."""

    KIND = "a register"
    row: Row
    dtype: DType
    storage: StorageType | None = None  # a type that the op tables lack; `dtype` is then u8

    @staticmethod
    def of(value: ir.Value, storage: StorageType | None = None) -> Register:
        """Return the register that holds an array, or that repeats a scalar or a shorter array."""
        row = rows.row_of(value)
        return Register(row * (REGISTER_BYTES // len(row)), value.dtype, storage)

    @property
    def held_type(self) -> DType:
        """The type in which it can be read without taking any element's bits."""
        return rows.held_type(self.row) or self.dtype

    @property
    def type_to_move(self) -> DType:
        """A type as wide as the label in which whole lanes can be moved. Floats stay floats."""
        held = self.held_type
        return held if held.itemsize == self.dtype.itemsize else self.dtype

    def with_row(self, row: Row) -> Register:
        """Return other bytes under the same label."""
        return Register(row, self.dtype, self.storage)

    def read(self, build: Builder, dtype: DType | None = None) -> ir.Value:
        """Return all lanes as an array of `dtype`, which by default is the label."""
        return rows.read(build, self.row, dtype or self.dtype)

    def operand(self, build: Builder, dtype: DType | None = None) -> ir.Value:
        """Return what `read` does, or one element if all lanes are known to be the same."""
        return rows.operand(build, self.row, dtype or self.dtype)


@dataclass(frozen=True, eq=False)
class Mask:
    """256 bits, one for each byte of a register. A lane of `width` bytes obeys the bit of its first byte."""

    KIND = "a mask"
    row: Row
    made_for: int = 4  # the bytes of the lanes that it was made for; this is only a default for `dtype=`

    @staticmethod
    def of(flags: ir.Value, width: int) -> Mask:
        """Return the mask with these booleans for lanes of `width` bytes. A scalar serves for every lane."""
        row = rows.spread(rows.row_of(flags), 1, width)
        return Mask(row * (REGISTER_BYTES // len(row)), width)

    def with_row(self, row: Row) -> Mask:
        return Mask(row, self.made_for)

    def with_flags(self, flags: ir.Value, width: int) -> Mask:
        """Return what `of` does, for the lanes that this mask was made for."""
        return self.with_row(Mask.of(flags, width).row)

    @property
    def width(self) -> int:
        """The widest lanes, up to 8 bytes, whose flags are all the bits that may be set."""
        return math.gcd(8, *(number for number, place in enumerate(self.row) if place))

    def read(self, build: Builder, width: int) -> ir.Value:
        """Return an array with a boolean for each lane of `width` bytes."""
        return rows.read(build, self.row[::width], BOOL)

    def active(self, build: Builder, width: int, first_byte: int = 0) -> ir.Value:
        """Return the bit of one byte in each lane: TRUE or FALSE if all are known to be so, else an array."""
        flags = self.row[first_byte::width]
        return rows.read_flags(build, flags) if any(flags) else FALSE
