"""What a name can stand for besides a scalar, a tuple or a captured Python value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from npujax.ops.dtypes import I64, DType
from npujax.simt import ir, types
from npujax.simt.frontend import scalars
from npujax.simt.frontend.builder import Builder

ZERO = ir.Const(0, I64)


class Xyz(NamedTuple):
    x: ir.Value
    y: ir.Value
    z: ir.Value


@dataclass(frozen=True)
class Unusable:
    """A name that is an error to read."""

    reason: str


@dataclass(frozen=True)
class Range:
    KIND = "a range"
    start: ir.Value
    stop: ir.Value
    step: ir.Value


@dataclass(frozen=True)
class Section:
    KIND = "a section"


@dataclass(frozen=True)
class Pointer:
    KIND = "a pointer"
    allocation: ir.Allocation
    dtype: DType


@dataclass(frozen=True)
class TensorValue:
    KIND = "a tensor"
    name: str
    view: ir.View
    dynamic_axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Slot:
    """One tile of an allocation. Its valid shape changes as the kernel runs."""

    offset: int
    valid: tuple[ir.Var, ir.Var]
    mutex_ids: tuple[int, ...]


@dataclass(frozen=True)
class TileValue:
    KIND = "a tile"
    name: str
    view: ir.View
    slots: tuple[Slot, ...]  # those that it may be
    choice: ir.Value  # the one that it is


@dataclass(frozen=True)
class TileGroup:
    KIND = "a tile group"
    name: str
    view: ir.View
    slots: tuple[Slot, ...]
    cursor: ir.Var


def index_into(build: Builder, memory: TensorValue | TileValue, given: Any) -> tuple[ir.Value, ...]:
    """Type the subscript of one element, and require it to be in range on every axis."""
    shape = memory.view.shape
    parts = given if isinstance(given, tuple) else (given,)
    if len(parts) != len(shape):
        raise build.refuse("shape", f"{memory.name} has {len(shape)} axes, but got {len(parts)} indices")
    index = tuple(scalars.integer(build, part, "an index") for part in parts)
    dynamic = memory.dynamic_axes if isinstance(memory, TensorValue) else ()
    conditions: list[ir.Value] = []
    for axis, (part, size) in enumerate(zip(index, shape, strict=True)):
        conditions += build.within(build.copy(part) if axis in dynamic else part, 0, size - 1)
    message = f"{memory.name}[{', '.join(['{}'] * len(shape))}] is outside its shape {list(shape)}"
    hint = "guard the access with an `if`; the device does not check, and negative indices do not wrap"
    build.require(conditions, "out-of-bounds", message, index, hint, len(index))
    return index


def element_type(build: Builder, dtype: Any) -> DType:
    if isinstance(dtype, types.StorageType):
        raise build.refuse("unsupported", f"the storage-only type {dtype.name} is not supported")
    if not isinstance(dtype, DType):
        raise build.refuse("type", f"expected a dtype such as pl.DT_FP32, not {scalars.kind_of(dtype)}")
    return dtype


def dims_and_dtype(build: Builder, annotation: types.Tensor | types.Tile) -> tuple[list[Any], DType]:
    """The dimensions and element type in a tensor's or tile's annotation."""
    if len(annotation.items) < 2 or not isinstance(annotation.items[0], list | tuple):
        raise build.refuse("type", "write the annotation as pl.Tensor[[dimensions], dtype]")
    dims, dtype, *extras = annotation.items
    for extra in extras:
        if extra is not types.TensorLayout.ND and not isinstance(extra, types.Direction):
            raise build.refuse("unsupported", f"only the ND layout is supported, not {extra}")
    for axis, dim in enumerate(dims):
        is_rest = dim is ... and axis == len(dims) - 1
        if not (is_rest or isinstance(dim, types.Extent) or (types.is_integer(dim) and dim > 0)):
            raise build.refuse("shape", f"a dimension is a positive integer, STATIC or DYNAMIC, not {dim!r}")
    return list(dims), element_type(build, dtype)


def check_shape(build: Builder, name: str, dims: list[Any], shape: tuple[int, ...]) -> None:
    wanted = dims[:-1] + [types.Extent.STATIC] * (len(shape) - len(dims) + 1) if ... in dims else dims
    pairs = zip(wanted, shape, strict=False)
    if len(wanted) != len(shape) or any(types.is_integer(dim) and dim != size for dim, size in pairs):
        spelled = ", ".join("..." if dim is ... else str(getattr(dim, "name", dim)) for dim in dims)
        raise build.refuse("shape", f"{name} must have shape [{spelled}], but has {list(shape)}")
