"""The front end's values for registers and masks, and the call that each `vf` handler receives."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from npujax.diagnostics import Error
from npujax.kernel import ir
from npujax.kernel.builder import FALSE, TRUE
from npujax.ops.dtypes import BOOL, U8, DType
from npujax.pypto import objects, scalars
from npujax.pypto.builder import Builder
from npujax.pypto.types import StorageType
from npujax.pypto.vf import rows
from npujax.pypto.vf.rows import Row

REGISTER_BYTES = 256
BLOCK_BYTES = 32


def lane_count(dtype: DType) -> int:
    return REGISTER_BYTES // dtype.itemsize


@dataclass(frozen=True, eq=False)
class Register:
    """256 bytes. Their type is only a label: an operation may read them as any other."""

    KIND = "a register"
    row: Row
    dtype: DType
    storage: StorageType | None = None  # a type that the op tables lack; `dtype` is then u8
    squeezed_bytes: ir.Value | None = None  # how many bytes `squeeze` kept, if it ran with STORE_REG

    @staticmethod
    def of(value: ir.Value, storage: StorageType | None = None) -> Register:
        """Return the register that holds an array, or that repeats a scalar or a shorter array."""
        row = rows.row_of(value)
        return Register(row * (REGISTER_BYTES // len(row)), value.dtype, storage)

    @property
    def held_type(self) -> DType:
        """The type in which it can be read without taking any element's bits."""
        return rows.held_type(self.row) or self.dtype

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
        if not any(flags):
            return FALSE
        if all(flag == (TRUE, 0) for flag in flags):
            return TRUE
        return rows.read(build, flags, BOOL)


@dataclass(frozen=True)
class Call:
    """One call of `vf.NAME`. A handler takes it first, and then the call's own arguments."""

    build: Builder
    name: str  # without "vf."
    previous: Any = None  # what the name being assigned held before, or None

    def refuse(self, code: str, problem: str, help: str | None = None) -> Error:
        """Return an error whose message starts with the operation's name, for the caller to raise."""
        return self.build.refuse(code, f"vf.{self.name} {problem}", help=help)

    def register(self, given: Any, role: str = "its source") -> Register:
        if not isinstance(given, Register):
            raise self.refuse("type", f"takes a register as {role}, not {scalars.kind_of(given)}")
        return given

    def mask(self, given: Any, role: str = "its mask") -> Mask:
        if not isinstance(given, Mask):
            hint = "make one with vf.create_mask or vf.update_mask"
            raise self.refuse("type", f"takes a mask as {role}, not {scalars.kind_of(given)}", hint)
        return given

    def source(self, given: Any, allowed: tuple[DType, ...], dtype: Any = None) -> Register:
        """Return the first source, under the label `dtype` if there is one. Its type must be allowed."""
        register = self.labelled(self.register(given), dtype)
        if register.storage or register.dtype not in allowed:
            problem = f"takes {', '.join(map(str, allowed))}, not {register.storage or register.dtype}"
            raise self.refuse("type", problem, "vf.astype converts a register, and vf.bit_cast relabels it")
        return register

    def scalar(self, given: Any, dtype: DType) -> ir.Value:
        """Return a scalar operand, converted to the type of the lanes."""
        return self.build.convert(scalars.scalar(self.build, given, f"this operand of vf.{self.name}"), dtype)

    def into(self, destination: Any) -> Call:
        """Return the call as if it assigned a name that holds this register."""
        return dataclasses.replace(self, previous=self.register(destination, "its first argument"))

    def option(self, given: Any, default: Any, role: str) -> Any:
        """Return a member of the enumeration that `default` belongs to, or `default` for None."""
        if given is None:
            return default
        return objects.member(self.build, given, type(default), f"{role} of vf.{self.name}")

    def labelled(self, register: Register, dtype: Any) -> Register:
        """Return the same bytes under the label of a `pl.DT_*`, or under their own for None."""
        if dtype is None:
            return register
        if isinstance(dtype, StorageType):
            return dataclasses.replace(register, dtype=U8, storage=dtype)
        return dataclasses.replace(register, dtype=objects.stored_type(self.build, dtype), storage=None)


Handler = Callable[..., Any]  # `handler(call, *arguments, **keywords)`; several results are a tuple
