"""The statements that touch memory. Each trusts the `Require` that a front end has put before it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Self

from npujax.kernel.ir.statement import Effect, EffectKind, Leaf
from npujax.kernel.ir.values import Const, Region, Strips, Value, ValueMap, Var, View, pitch_of


@dataclass(frozen=True, eq=False)
class Load(Leaf):
    """Reads the element at `index` or, if parts of the index are arrays, one for each of their elements."""

    result: Var
    view: View
    index: tuple[Value, ...]
    register: str | None = None  # in register code, the name that the source gives the result

    def results(self) -> tuple[Var, ...]:
        return (self.result,)

    def operands(self) -> tuple[Value, ...]:
        return (self.view.offset, *self.index)

    def effects(self) -> tuple[Effect, ...]:
        return (Effect(EffectKind.READ, self.view),)

    def map_operands(self, change: ValueMap) -> Self:
        return replace(self, view=self.view.map_operands(change), index=tuple(map(change, self.index)))


@dataclass(frozen=True, eq=False)
class Store(Leaf):
    """Writes the elements that a `Load` with this index would read. Of equal indices, the last wins."""

    view: View
    index: tuple[Value, ...]
    value: Value
    register: str | None = None  # in register code, the name that the source gives the value

    def results(self) -> tuple[Var, ...]:
        return ()

    def operands(self) -> tuple[Value, ...]:
        return (self.view.offset, *self.index, self.value)

    def effects(self) -> tuple[Effect, ...]:
        return (Effect(EffectKind.WRITE, self.view),)

    def map_operands(self, change: ValueMap) -> Self:
        view = self.view.map_operands(change)
        return replace(self, view=view, index=tuple(map(change, self.index)), value=change(self.value))


@dataclass(frozen=True, eq=False)
class Atomic(Leaf):
    """Updates one element, and gives its old value."""

    result: Var
    op: str  # as CUDA names them: add, max, exch, cas and so on
    view: View
    index: tuple[Value, ...]
    inputs: tuple[Value, ...]

    def results(self) -> tuple[Var, ...]:
        return (self.result,)

    def operands(self) -> tuple[Value, ...]:
        return (self.view.offset, *self.index, *self.inputs)

    def effects(self) -> tuple[Effect, ...]:
        return (Effect(EffectKind.ATOMIC, self.view),)

    def map_operands(self, change: ValueMap) -> Self:
        index = tuple(map(change, self.index))
        inputs = tuple(map(change, self.inputs))
        return replace(self, view=self.view.map_operands(change), index=index, inputs=inputs)


class Direction(StrEnum):
    LOAD = auto()
    STORE = auto()
    ATOMIC_STORE = auto()  # adds to the tensor


@dataclass(frozen=True, eq=False)
class Transfer(Leaf):
    """Copies or adds between a tile and the window of a tensor that starts at the view's offset."""

    direction: Direction
    tile: Region
    tensor: View
    strides: tuple[Value, Value]  # between the window's rows, and between its columns
    # A load into UB writes whole 32-byte blocks. This is `tile` with each row or DN column rounded up to one.
    filled: Region | None = None
    padding: Const | None = None  # what the rest of the last block gets; None repeats the row's first element
    strips: Strips | None = None  # the layout of an NZ tensor; `strides` then hold within a strip
    # What a store writes, if that was computed from the tile. Then `tile` gives only the shape of the window.
    converted: Value | None = None

    def results(self) -> tuple[Var, ...]:
        return ()

    def operands(self) -> tuple[Value, ...]:
        filled = self.filled.operands() if self.filled else ()
        converted = (self.converted,) if self.converted else ()
        window = (self.tensor.offset, *self.strides, *pitch_of(self.strips))
        return (*self.tile.operands(), *window, *filled, *converted)

    def effects(self) -> tuple[Effect, ...]:
        if self.direction is Direction.LOAD:
            return (Effect(EffectKind.READ, self.tensor), Effect(EffectKind.WRITE, self.tile.view))
        kind = EffectKind.WRITE if self.direction is Direction.STORE else EffectKind.ATOMIC
        return (Effect(EffectKind.READ, self.tile.view), Effect(kind, self.tensor))

    def map_operands(self, change: ValueMap) -> Self:
        return replace(
            self,
            tile=self.tile.map_operands(change),
            tensor=self.tensor.map_operands(change),
            strides=(change(self.strides[0]), change(self.strides[1])),
            filled=self.filled and self.filled.map_operands(change),
            strips=self.strips and self.strips.map_operands(change),
            converted=self.converted and change(self.converted),
        )


@dataclass(frozen=True, eq=False)
class Fill(Leaf):
    """Sets the first `size` elements of a flat view."""

    view: View
    size: Value
    value: Value

    def results(self) -> tuple[Var, ...]:
        return ()

    def operands(self) -> tuple[Value, ...]:
        return (self.view.offset, self.size, self.value)

    def effects(self) -> tuple[Effect, ...]:
        return (Effect(EffectKind.WRITE, self.view),)

    def map_operands(self, change: ValueMap) -> Self:
        view = self.view.map_operands(change)
        return replace(self, view=view, size=change(self.size), value=change(self.value))


@dataclass(frozen=True, eq=False)
class Dump(Leaf):
    """Prints the window of a tensor or tile that starts at the view's offset."""

    title: str
    view: View
    sizes: tuple[Value, ...]
    strides: tuple[Value, ...]
    strips: Strips | None = None
    skipped: Value | None = None  # with strips: the elements of each line of the first strip to leave out

    def results(self) -> tuple[Var, ...]:
        return ()

    def operands(self) -> tuple[Value, ...]:
        skipped = (self.skipped,) if self.skipped else ()
        return (self.view.offset, *self.sizes, *self.strides, *pitch_of(self.strips), *skipped)

    def effects(self) -> tuple[Effect, ...]:
        return (Effect(EffectKind.READ, self.view),)

    def map_operands(self, change: ValueMap) -> Self:
        sizes = tuple(map(change, self.sizes))
        strides = tuple(map(change, self.strides))
        strips = self.strips and self.strips.map_operands(change)
        skipped = self.skipped and change(self.skipped)
        return replace(
            self,
            view=self.view.map_operands(change),
            sizes=sizes,
            strides=strides,
            skipped=skipped,
            strips=strips,
        )
