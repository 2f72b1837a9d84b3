"""The front end's values for tensors, tiles, pointers and ranges, and the checks that handlers share.

A name may also stand for a scalar (an `ir.Value`), a tuple, a struct or a captured Python value.
The `KIND` of a class is what messages call it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from npujax.kernel import ir
from npujax.kernel.placement import Placement
from npujax.ops.dtypes import I64, DType
from npujax.pypto import scalars, types
from npujax.pypto.builder import Builder
from npujax.pypto.scalars import constants
from npujax.pypto.strided import require_in_storage, require_not_dense
from npujax.pypto.terms import Term, dot
from npujax.targets import UB, CoreKind, Space

ZERO = ir.Const(0, I64)
ONE = ir.Const(1, I64)


class Xyz(NamedTuple):
    """The result of `pl.simt.thread_idx()` and the like."""

    x: ir.Value
    y: ir.Value
    z: ir.Value


@dataclass(frozen=True)
class Unusable:
    """The value of a name that it is an error to read, such as one that only one arm of an `if` sets."""

    reason: str


@dataclass(frozen=True)
class Range:
    """The result of `pl.range`. Its step is positive: one that counts down holds the negated bounds."""

    KIND = "a range"
    start: ir.Value
    stop: ir.Value
    step: ir.Value
    is_negated: bool = False


@dataclass(frozen=True)
class Section:
    KIND = "a section"
    core: CoreKind


class _Stored:
    """What pointers, tensors and tiles share: their elements may be the codes of a storage type."""

    storage: types.StorageType | None

    @property
    def is_packed(self) -> bool:
        """Whether two elements share a byte."""
        return types.is_packed(self.storage)


@dataclass(frozen=True)
class Pointer(_Stored):
    KIND = "a pointer"
    allocation: ir.Allocation
    dtype: DType
    offset: ir.Value = ZERO  # in bytes
    argument: Placement | None = None  # where its argument lies, if that is a view of larger storage
    storage: types.StorageType | None = None  # then `dtype` is u8


@dataclass(frozen=True)
class TensorValue(_Stored):
    KIND = "a tensor"
    name: str
    view: ir.View
    sizes: tuple[ir.Value, ...]
    strides: tuple[ir.Value, ...]
    pitches: tuple[ir.Var, ...]  # the strides of loads and stores, which `set_stride` changes
    is_flat: bool = False  # the sizes or strides are known only at run time, so `view` has one axis
    storage: types.StorageType | None = None  # then all of the above counts bytes
    counts_bytes: bool = False  # it is packed, but its annotation, and so its shape and offsets, count bytes
    argument: Placement | None = None  # where its argument lies, if that is a view of larger storage
    is_nz: bool = False  # transfers find its last two axes in fractals; single elements ignore that


@dataclass(frozen=True, eq=False)
class Slot:
    """One tile of an allocation. Its valid shape changes as the kernel runs."""

    allocation: ir.Allocation
    address: int
    valid: tuple[ir.Var, ir.Var]
    mutex_ids: tuple[int, ...]


@dataclass(frozen=True)
class Part:
    """The sizes and the valid shape of a sub-view, which are not those of its tile."""

    sizes: tuple[ir.Value, ...]
    valid: tuple[ir.Var, ir.Var]
    pitch: ir.Value | None = None  # that of a fractal tile, when the sub-view was taken


@dataclass(frozen=True)
class TileValue(_Stored):
    KIND = "a tile"
    name: str
    view: ir.View
    slots: tuple[Slot, ...]  # every slot that it may be at run time
    choice: ir.Value  # the index of the slot that it is
    pad: types.TilePad | None = None
    storage: types.StorageType | None = None  # then the view counts bytes, and the valid shape elements
    part: Part | None = None  # set for a sub-view
    layout: types.TensorLayout = types.TensorLayout.ND
    compact: int = 0  # as in its `TileType`

    @property
    def space(self) -> Space:
        return self.view.allocation.space

    @property
    def sizes(self) -> tuple[ir.Value, ...]:
        return self.part.sizes if self.part else constants(self.view.shape)


@dataclass(frozen=True)
class TileGroup:
    KIND = "a tile group"
    tiles: TileValue  # with all of its slots
    cursor: ir.Var  # the index of the slot that `.current()` gives


def index_into(build: Builder, memory: TensorValue | TileValue, given: Any) -> tuple[ir.Value, ...]:
    """Return the index in `memory.view` for the subscript `given`, and require it to be in range."""
    sizes = memory.sizes
    check_has_scalars(build, memory)
    if isinstance(memory, TileValue):
        _check_has_addresses(build, memory)
    parts = scalars.as_tuple(given)
    if any(isinstance(part, slice) for part in parts):
        raise build.refuse("unsupported", "slices are only for sub-views of tiles in the outer kernel")
    if len(parts) != len(sizes):
        raise build.refuse("shape", f"{memory.name} has {len(sizes)} axes, but got {len(parts)} indices")
    index = tuple(scalars.integer(build, part, "an index") for part in parts)
    conditions: list[ir.Value] = []
    for part, size in zip(index, sizes, strict=True):
        if isinstance(size, ir.Const):
            conditions += build.within(part, 0, int(size.value) - 1, high_varies=size.varies)
        else:
            conditions += [(Term(build, part) >= 0).value, (Term(build, part) < size).value]
    shape, unknown = spelled(sizes)
    blanks = ", ".join("{}" for _ in sizes)
    message = f"{memory.name}[{blanks}] is outside its shape {shape}"
    hint = "guard the access with an `if`; the device does not check, and negative indices do not wrap"
    build.require(conditions, "out-of-bounds", message, index + unknown, hint, len(index))
    if isinstance(memory, TileValue):
        return index
    require_not_dense(build, memory, memory.strides)
    place = (dot(build, index, memory.strides).value,) if memory.is_flat else index
    require_in_storage(build, memory, place)
    return place


def _check_has_addresses(build: Builder, tile: TileValue) -> None:
    """Refuse a tile whose single elements no core can reach by their index."""
    if tile.space is not UB:
        message = f"only transfers reach the elements of {tile.name}, since it is in {tile.space.name}"
        raise build.refuse("type", message, help="move or store it first")
    if build.core is not CoreKind.VECTOR:
        message = f"the Cube core cannot reach the elements of {tile.name}, which is in UB"
        raise build.refuse("syntax", message, help="put this under `with pl.section_vector():`")
    if tile.layout not in (types.TensorLayout.ND, types.TensorLayout.DN):
        message = f"an index finds the elements of ND and DN tiles, but {tile.name} is {tile.layout.name}"
        raise build.refuse("layout", message, help="pl.reinterpret it with layout=pl.ND to reach its bytes")


def spelled(sizes: tuple[ir.Value, ...]) -> tuple[str, tuple[ir.Value, ...]]:
    """Return the sizes as text with a `{}` for each run-time value, and those values."""
    texts = [str(size.value) if isinstance(size, ir.Const) else "{}" for size in sizes]
    return f"[{', '.join(texts)}]", tuple(size for size in sizes if isinstance(size, ir.Var))


def integers(build: Builder, given: Any, count: int, role: str) -> tuple[ir.Value, ...]:
    """Return `count` integers as i64, or refuse `given`. A `role` is what the message calls an argument."""
    if not isinstance(given, tuple) or len(given) != count:
        raise build.refuse("shape", f"{role} must be a list of {count} integers")
    return tuple(build.convert(scalars.integer(build, part, f"each of {role}"), I64) for part in given)


def pick(build: Builder, choice: ir.Value, options: list[ir.Value]) -> ir.Value:
    """Return the option with the index `choice`, which must be in range."""
    if isinstance(choice, ir.Const):
        return options[int(choice.value)]
    result = options[0]
    for number, option in enumerate(options[1:], start=1):
        if option != options[0] or option.dtype.is_float:  # 0.0 == -0.0, though they differ
            result = build.select(build.test("eq", choice, number), option, result)
    return result


def assign_chosen(build: Builder, choice: ir.Value, options: list[ir.Var], value: ir.Value) -> None:
    """Assign `value` to the variable with the index `choice`."""
    for number, option in enumerate(options):
        is_chosen = Term(build, choice).equals(number)
        build.emit(ir.If, is_chosen.value, (ir.Assign(build.at, option, value),))


def member(build: Builder, value: Any, kind: Any, role: str) -> Any:
    """Return `value`, or refuse it if it is not a member of the enumeration `kind`."""
    if not isinstance(value, kind):
        raise build.refuse("type", f"{role} must be a member of pl.{kind.__name__}")
    return value


def check_has_scalars(build: Builder, memory: TensorValue | TileValue) -> None:
    """Refuse a tensor or tile of a storage-only type, whose elements cannot be read or written singly."""
    if memory.storage or _is_for_storage(memory.view.dtype):
        message = f"{memory.name} has a storage-only type, so its elements are no scalars"
        raise build.refuse("type", message, help="convert the tile with pl.cast")


def _is_for_storage(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 16


def declared_type(memory: Pointer | TensorValue | TileValue) -> types.DataType | types.StorageType:
    """Return the `pl.DT_*` of the elements."""
    return memory.storage or types.DataType.of(
        memory.dtype if isinstance(memory, Pointer) else memory.view.dtype
    )


def stored_type(build: Builder, dtype: Any) -> DType:
    """Return the type in which a tensor or tile of this `pl.DT_*` stores its elements."""
    if not isinstance(dtype, DType | types.StorageType):
        raise build.refuse("type", f"expected a dtype such as pl.DT_FP32, not {scalars.kind_of(dtype)}")
    return types.held_as(dtype)


def element_type(build: Builder, dtype: Any) -> DType:
    """Return the type of a scalar of this `pl.DT_*`."""
    if _is_for_storage(stored_type(build, dtype)) or types.storage_of(dtype):
        raise build.refuse("type", f"{dtype.name} is a storage-only type; no scalar has it")
    return stored_type(build, dtype)
