"""What a name can stand for besides a scalar, a tuple or a captured Python value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from npujax.kernel import ir
from npujax.kernel.placement import Placement
from npujax.ops.dtypes import BY_NAME, I64, U8, DType
from npujax.pypto import scalars, types
from npujax.pypto.builder import Builder
from npujax.pypto.strided import require_in_storage, require_not_dense
from npujax.pypto.terms import Term, dot

ZERO, ONE = ir.Const(0, I64), ir.Const(1, I64)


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
    offset: ir.Value = ZERO  # in bytes
    argument: Placement | None = None  # the view from which it comes


@dataclass(frozen=True)
class TensorValue:
    KIND = "a tensor"
    name: str
    view: ir.View  # flat, if only the run tells the sizes or strides
    sizes: tuple[ir.Value, ...]
    strides: tuple[ir.Value, ...]
    pitches: tuple[ir.Var, ...]  # the strides of loads and stores, which `set_stride` changes
    is_flat: bool = False
    is_packed: bool = False  # of FP4 pairs; all of the above counts bytes
    argument: Placement | None = None  # the view from which it comes


@dataclass(frozen=True, eq=False)
class Slot:
    """One tile of an allocation. Its valid shape changes as the kernel runs."""

    allocation: ir.Allocation
    address: int
    valid: tuple[ir.Var, ir.Var]
    mutex_ids: tuple[int, ...]


@dataclass(frozen=True)
class Part:
    """What a sub-view has of its own."""

    sizes: tuple[ir.Value, ...]
    valid: tuple[ir.Var, ir.Var]


@dataclass(frozen=True)
class TileValue:
    KIND = "a tile"
    name: str
    view: ir.View
    slots: tuple[Slot, ...]  # those that it may be
    choice: ir.Value  # the one that it is
    pad: types.TilePad | None = None
    is_packed: bool = False  # of FP4 pairs; the view counts bytes, and the valid shape elements
    part: Part | None = None

    @property
    def sizes(self) -> tuple[ir.Value, ...]:
        return self.part.sizes if self.part else tuple(ir.Const(size, I64) for size in self.view.shape)


@dataclass(frozen=True)
class TileGroup:
    KIND = "a tile group"
    tiles: TileValue  # with all of its slots
    cursor: ir.Var


def index_into(build: Builder, memory: TensorValue | TileValue, given: Any) -> tuple[ir.Value, ...]:
    """Type the subscript of one element, and require it to be in range on every axis."""
    sizes = memory.sizes
    check_has_scalars(build, memory)
    parts = given if isinstance(given, tuple) else (given,)
    if any(isinstance(part, slice) for part in parts):
        raise build.refuse("unsupported", "slices are only for sub-views of tiles in the outer kernel")
    if len(parts) != len(sizes):
        raise build.refuse("shape", f"{memory.name} has {len(sizes)} axes, but got {len(parts)} indices")
    index = tuple(scalars.integer(build, part, "an index") for part in parts)
    conditions: list[ir.Value] = []
    for part, size in zip(index, sizes, strict=True):
        if isinstance(size, ir.Const):
            conditions += build.within(part, 0, int(size.value) - 1)
        else:
            conditions += [(Term(build, part) >= 0).value, (Term(build, part) < size).value]
    shape, unknown = spelled(sizes)
    message = f"{memory.name}[{', '.join(['{}'] * len(sizes))}] is outside its shape {shape}"
    hint = "guard the access with an `if`; the device does not check, and negative indices do not wrap"
    build.require(conditions, "out-of-bounds", message, index + unknown, hint, len(index))
    if isinstance(memory, TileValue):
        return index
    require_not_dense(build, memory, memory.strides)
    place = (dot(build, index, memory.strides).value,) if memory.is_flat else index
    require_in_storage(build, memory, place)
    return place


def spelled(sizes: tuple[ir.Value, ...]) -> tuple[str, tuple[ir.Value, ...]]:
    """A list for a message, and the run-time values that fill its gaps."""
    texts = [str(size.value) if isinstance(size, ir.Const) else "{}" for size in sizes]
    return f"[{', '.join(texts)}]", tuple(size for size in sizes if isinstance(size, ir.Var))


def integers(build: Builder, given: Any, count: int, role: str) -> tuple[ir.Value, ...]:
    if not isinstance(given, tuple) or len(given) != count:
        raise build.refuse("shape", f"{role} must be a list of {count} integers")
    return tuple(build.convert(scalars.integer(build, part, f"each of {role}"), I64) for part in given)


def pick(build: Builder, choice: ir.Value, options: list[ir.Value]) -> ir.Value:
    """The option numbered `choice`, which is known to be in range."""
    if isinstance(choice, ir.Const):
        return options[int(choice.value)]
    result = options[0]
    for number, option in enumerate(options[1:], start=1):
        if option != options[0] or option.dtype.is_float:  # the two zeros are equal
            result = build.select(build.test("eq", choice, number), option, result)
    return result


def assign_chosen(build: Builder, choice: ir.Value, options: list[ir.Var], value: ir.Value) -> None:
    for number, option in enumerate(options):
        build.emit(ir.If, Term(build, choice).equals(number).value, (ir.Assign(build.at, option, value),))


def member(build: Builder, value: Any, kind: Any, role: str) -> Any:
    if not isinstance(value, kind):
        raise build.refuse("type", f"{role} must be a member of pl.{kind.__name__}")
    return value


def check_has_scalars(build: Builder, memory: TensorValue | TileValue) -> None:
    if memory.is_packed or _is_for_storage(memory.view.dtype):
        message = f"{memory.name} has a storage-only type, so its elements are no scalars"
        raise build.refuse("type", message, help="convert the tile with pl.cast")


def _is_for_storage(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 16


def stored_type(build: Builder, dtype: Any) -> DType:
    """The type in which a tensor or tile holds its elements."""
    if dtype == types.FP4:
        return U8
    if isinstance(dtype, types.StorageType):
        raise build.refuse("unsupported", f"the storage-only type {dtype.name} is not supported")
    if not isinstance(dtype, DType):
        raise build.refuse("type", f"expected a dtype such as pl.DT_FP32, not {scalars.kind_of(dtype)}")
    return BY_NAME[dtype.name]


def element_type(build: Builder, dtype: Any) -> DType:
    """The type of a scalar."""
    if _is_for_storage(stored_type(build, dtype)) or dtype == types.FP4:
        raise build.refuse("type", f"{dtype.name} is a storage-only type; no scalar has it")
    return stored_type(build, dtype)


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
    if dtype == types.FP4 and dims and types.is_integer(dims[-1]):
        if dims[-1] % 2:
            raise build.refuse("shape", "the last dimension of an FP4 tensor must be even")
        dims = [*dims[:-1], dims[-1] // 2]
    return list(dims), stored_type(build, dtype)


def check_shape(build: Builder, name: str, dims: list[Any], shape: tuple[int, ...]) -> None:
    wanted = dims[:-1] + [types.Extent.STATIC] * (len(shape) - len(dims) + 1) if ... in dims else dims
    pairs = zip(wanted, shape, strict=False)
    if len(wanted) != len(shape) or any(types.is_integer(dim) and dim != size for dim, size in pairs):
        spelled = ", ".join("..." if dim is ... else str(getattr(dim, "name", dim)) for dim in dims)
        raise build.refuse("shape", f"{name} must have shape [{spelled}], but has {list(shape)}")
