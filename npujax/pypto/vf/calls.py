"""What the handler of a `vf` operation receives: the call, which checks arguments and moves pointers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from npujax.diagnostics import Error
from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, U8, DType
from npujax.pypto import objects, scalars, types
from npujax.pypto.builder import Builder
from npujax.pypto.terms import Term
from npujax.pypto.vf.outermost import OutermostCall
from npujax.pypto.vf.pointers import AddressRegister, TilePointer
from npujax.pypto.vf.registers import Mask, Register

Handler = Callable[..., Any]  # `handler(call, *arguments, **keywords)`; several results are a tuple


@dataclass(frozen=True)
class Call:
    """One call of `vf.NAME`. A handler takes it first, and then the call's own arguments."""

    name: str  # without "vf."
    outermost: OutermostCall
    scope: object  # tells this call of the calling function from its others
    names: dict[str, Any]  # those of the calling function
    target: str | None  # the name being assigned; of several, the first
    previous: Any  # what a single name being assigned held before, or None

    @property
    def build(self) -> Builder:
        return self.outermost.build

    def refuse(self, code: str, problem: str, help: str | None = None) -> Error:
        """Return an error whose message starts with the operation's name, for the caller to raise."""
        return self.build.refuse(code, f"vf.{self.name} {problem}", help=help)

    # Each of these returns an argument in the form that handlers use, or refuses it.

    def register(self, given: Any, role: str = "its source") -> Register:
        if not isinstance(given, Register):
            raise self.refuse("type", f"takes a register as {role}, not {scalars.kind_of(given)}")
        return given

    def mask(self, given: Any, role: str = "its mask") -> Mask:
        if not isinstance(given, Mask):
            hint = "make one with vf.create_mask or vf.update_mask"
            raise self.refuse("type", f"takes a mask as {role}, not {scalars.kind_of(given)}", hint)
        return given

    def pointer(self, given: Any) -> TilePointer:
        if not isinstance(given, TilePointer):
            hint = "pass the tile to the register function as an argument"
            raise self.refuse("type", f"takes a tile, not {scalars.kind_of(given)}", hint)
        return given

    def source(self, given: Any, allowed: tuple[DType, ...]) -> Register:
        """Return the first source, whose label is the type of the operation and must be allowed."""
        register = self.register(given)
        if register.storage or register.dtype not in allowed:
            problem = f"takes {', '.join(map(str, allowed))}, not {register.storage or register.dtype}"
            raise self.refuse("type", problem, "vf.astype converts a register, and vf.bit_cast relabels it")
        return register

    def scalar(self, given: Any, dtype: DType) -> ir.Value:
        """Return a scalar operand, converted to the type of the lanes."""
        return self.build.convert(scalars.scalar(self.build, given, f"this operand of vf.{self.name}"), dtype)

    def elements(self, pointer: TilePointer, offset: Any) -> Term:
        """Return in elements of the tile an offset that is None, an integer, [row, column] or a register."""
        build = self.build
        if offset is None:
            return Term(build, 0)
        if isinstance(offset, tuple):
            row, column = objects.integers(build, offset, 2, "a [row, column] offset")
            return Term(build, row) * pointer.row_length + column
        if not isinstance(offset, AddressRegister):
            return Term(build, scalars.integer(build, offset, "an offset"))
        count = Term(build, offset.offset)
        if offset.itemsize >= pointer.itemsize:
            return count * (offset.itemsize // pointer.itemsize)
        ratio = pointer.itemsize // offset.itemsize
        is_whole = (count % ratio).equals(0)
        message = f"the address register holds {{}} bytes, which splits an element of {pointer.name}"
        self.outermost.require([is_whole.value], "misaligned", message, ((count * offset.itemsize).value,))
        return count // ratio

    def element_type(self, given: Any, allowed: tuple[DType, ...]) -> DType:
        """Return the type of the lanes that a `pl.DT_*` asks for."""
        dtype = objects.stored_type(self.build, given)
        storage = types.storage_of(given)
        if storage or dtype not in allowed:
            raise self.refuse("type", f"gives {', '.join(map(str, allowed))}, not {storage or dtype}")
        return dtype

    def option(self, given: Any, default: Any, role: str) -> Any:
        """Return a member of the enumeration that `default` belongs to, or `default` for None.

        A member's name stands for it, as on the vendor's page for `squeeze`.
        """
        if given is None:
            return default
        kind = type(default)
        if isinstance(given, str) and given in kind.__members__:
            return kind[given]
        return objects.member(self.build, given, kind, f"{role} of vf.{self.name}")

    def flag(self, given: Any, role: str) -> bool:
        """Return the value of an argument that must be True or False when the kernel is compiled."""
        truth = scalars.truth(self.build, given)
        if not isinstance(truth, ir.Const):
            raise self.refuse("type", f"takes a compile-time constant as {role}")
        return bool(truth.value)

    def labelled(self, register: Register, dtype: Any) -> Register:
        """Return the same bytes under the label of a `pl.DT_*`, or under their own for None."""
        if dtype is None:
            return register
        held = objects.stored_type(self.build, dtype)
        return Register(register.row, U8 if held == BOOL else held, types.storage_of(dtype))

    # The names of the calling function.

    def into(self, destination: Any) -> Call:
        """Return the call as if it assigned a name that holds this register."""
        return dataclasses.replace(self, previous=self.register(destination, "its first argument"))

    def name_of(self, value: Any) -> str | None:
        """Return the name that holds this very object, by itself or in a tuple."""
        return next((name for name, held in self.names.items() if _holds(held, value)), None)

    def is_post_update(self, pointer: TilePointer, post_update: Any) -> bool:
        """Return that argument. Warn if a loop seems to rely on the move of a pointer that has no name."""
        is_on = self.flag(post_update, "post_update")
        if is_on and self.outermost.loops and not self.name_of(pointer):
            problem = "has post_update, but its pointer is computed anew in each trip, so nothing moves"
            self.build.warn("unsupported", f"vf.{self.name} {problem}; give it a name before the loop")
        return is_on

    def advance(self, pointer: TilePointer, elements: Term | int) -> None:
        """Move the name that holds a pointer. One that was computed in the call itself has none."""
        name = self.name_of(pointer)
        if name:
            self.names[name] = _replaced(self.names[name], pointer, pointer.plus(self.build, elements))


def _holds(held: Any, value: Any) -> bool:
    if isinstance(held, tuple):
        return any(_holds(item, value) for item in held)
    return held is value


def _replaced(held: Any, old: Any, new: Any) -> Any:
    if isinstance(held, tuple):
        return scalars.tuple_like(held, [_replaced(item, old, new) for item in held])
    return new if held is old else held
