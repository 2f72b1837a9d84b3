"""The parameters of an outer kernel: as annotated, as given in a launch, and as its code sees them."""

from __future__ import annotations

import dataclasses
import math
import re
from dataclasses import dataclass
from typing import Any, Literal

from npujax.diagnostics import Location
from npujax.kernel import ir
from npujax.kernel.placement import Placement
from npujax.ops.dtypes import BOOL, F32, I64, DType
from npujax.pypto import types
from npujax.pypto.annotations import check_shape, dims_and_dtype
from npujax.pypto.builder import Builder
from npujax.pypto.objects import Pointer, TensorValue, element_type, stored_type
from npujax.pypto.source import Source
from npujax.targets import GM

MAX_BYTES = 2**46  # of one tensor, so that sums of offsets stay within 64 bits
MAX_FIELD_LENGTH = 2048

_FIELD_TYPES = {"int": I64, "float": F32, "bool": BOOL}


@dataclass(frozen=True)
class Declaration:
    """A parameter of an outer kernel, as annotated, or a `struct.field` of its tiling struct."""

    name: str
    kind: Literal["scalar", "tensor", "pointer"]
    dtype: DType
    at: Location
    dims: tuple[Any, ...] = ()
    storage: types.StorageType | None = None  # then `dtype` is u8
    is_nz: bool = False
    is_untyped: bool = False  # it is a pointer that takes a tensor of any type

    def of_type(self, dtype: DType | types.StorageType) -> Declaration:
        """Return it for a launch whose `datatype` gives it this type. A pointer keeps its own."""
        if self.kind == "pointer":
            return dataclasses.replace(self, is_untyped=True)
        return dataclasses.replace(self, dtype=types.held_as(dtype), storage=types.storage_of(dtype))

    @property
    def is_resizable(self) -> bool:
        """Whether it takes tensors of more than one shape."""
        return self.kind == "pointer" or not all(map(types.is_integer, self.dims))


@dataclass(frozen=True)
class Argument:
    """What a specialisation depends on in one argument."""

    dtype: DType
    shape: tuple[int, ...]
    same_as: int | None = None  # an earlier argument that is the same memory
    placement: Placement | None = None  # then `dtype` and `shape` are those of the storage around it

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def declarations(source: Source, constants: dict[str, Any]) -> tuple[Declaration, ...]:
    """Return the kernel's parameters as annotated. A tiling struct gives one for each of its fields."""
    found = []
    for parameter in source.parameters:
        name = parameter.arg
        build = Builder(source.locate(parameter))
        annotation = source.annotation(name, parameter.annotation, constants)
        if isinstance(annotation, types.Tensor):
            dims, dtype = dims_and_dtype(build, annotation)
            storage = types.storage_of(annotation.items[1])
            is_nz = types.TensorLayout.NZ in annotation.items[2:]
            found.append(Declaration(name, "tensor", dtype, build.at, tuple(dims), storage, is_nz))
        elif isinstance(annotation, types.Ptr) and len(annotation.items) == 1:
            dtype = stored_type(build, annotation.items[0])
            storage = types.storage_of(annotation.items[0])
            is_to_bytes = dtype.itemsize == 1
            found.append(
                Declaration(name, "pointer", dtype, build.at, storage=storage, is_untyped=is_to_bytes)
            )
        elif isinstance(annotation, DType | types.StorageType):
            found.append(Declaration(name, "scalar", element_type(build, annotation), build.at))
        elif isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
            if parameter is not source.parameters[-1]:
                raise build.refuse("type", f"the tiling struct {name} must be the last parameter")
            for field in dataclasses.fields(annotation):
                found.append(_tiling_field(build, f"{name}.{field.name}", field.type))
        else:
            raise build.refuse("type", f"annotate {name} with pl.Tensor[...], pl.Ptr[...] or a pl.DT_* type")
    return tuple(found)


def _tiling_field(build: Builder, name: str, annotation: Any) -> Declaration:
    spelling = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    found = re.fullmatch(r"(?P<type>int|float|bool)(?:\[(?P<length>\d+)\])?", spelling.strip("'\""))
    if not found or not 1 <= int(found["length"] or 1) <= MAX_FIELD_LENGTH:
        allowed = f"int, float, bool, or one of them with a literal length of 1 to {MAX_FIELD_LENGTH}"
        raise build.refuse("type", f"{name} must be {allowed}, not {annotation}")
    dtype = _FIELD_TYPES[found["type"]]
    if found["length"]:
        return Declaration(name, "tensor", dtype, build.at, (int(found["length"]),))
    return Declaration(name, "scalar", dtype, build.at)


def check_argument(declaration: Declaration, argument: Argument) -> None:
    """Refuse an argument that is too large or not of the annotated shape. Only a pointer may be empty."""
    name = declaration.name
    build = Builder(declaration.at)
    if argument.bytes > MAX_BYTES:
        message = f"{name} has {argument.bytes:,} bytes; a tensor may have 64 TiB at most"
        raise build.refuse("limit", message, help="this limit cannot be raised")
    if not argument.bytes and declaration.kind != "pointer":
        raise build.refuse("shape", f"{name} is empty; every dimension must be positive")
    if declaration.kind == "tensor":
        check_shape(build, name, list(declaration.dims), argument.shape, declaration.storage)
        if not argument.shape:
            raise build.refuse("shape", f"{name} must have at least one axis")


def ir_parameters(
    declared: tuple[Declaration, ...], arguments: tuple[Argument, ...]
) -> tuple[ir.Parameter, ...]:
    """Return the module's parameters. Arguments that are the same memory hold one allocation."""
    parameters: list[ir.Parameter] = []
    for number, (declaration, argument) in enumerate(zip(declared, arguments, strict=True)):
        shared = None if argument.same_as is None else parameters[argument.same_as].holds
        holds: ir.Var | ir.Allocation
        if declaration.kind == "scalar":
            holds = ir.Var(declaration.dtype, name=declaration.name)
        elif isinstance(shared, ir.Allocation):
            holds = shared
        else:
            holds = _allocation(declaration, number, arguments)
        parameters.append(
            ir.Parameter(declaration.name, argument.dtype, declaration.at, holds, argument.shape)
        )
    return tuple(parameters)


def _allocation(declaration: Declaration, number: int, arguments: tuple[Argument, ...]) -> ir.Allocation:
    """Return the memory of the argument `number`, and of the later ones that share it."""
    argument = arguments[number]
    sharing = [argument, *(other for other in arguments if other.same_as == number)]
    placements = tuple(each.placement for each in sharing if each.placement)
    name = declaration.name
    if placements:
        name = f"storage({', '.join(each.name for each in placements)})"
    return ir.Allocation(
        name,
        GM,
        argument.dtype,
        argument.bytes,
        declaration.at,
        argument.shape,
        placements=placements,
        is_resizable=declaration.is_resizable and argument.bytes > 0,
    )


def pointer_or_tensor(
    build: Builder, declaration: Declaration, allocation: ir.Allocation, argument: Argument
) -> Pointer | TensorValue:
    """Return the value that a parameter's name has in the kernel. A DYNAMIC size becomes a variable."""
    placement = argument.placement
    first_byte = placement.offset if placement else 0
    if declaration.kind == "pointer":
        return Pointer(
            allocation, declaration.dtype, ir.Const(first_byte, I64), placement, declaration.storage
        )
    shape = placement.shape if placement else argument.shape
    offset = ir.Const(first_byte // declaration.dtype.itemsize, I64)
    dynamic = tuple(axis for axis, dim in enumerate(declaration.dims) if dim is types.Extent.DYNAMIC)
    view = ir.View(allocation, declaration.dtype, shape, ir.row_major(shape), offset)
    fixed = {axis for axis, dim in enumerate(declaration.dims) if types.is_integer(dim)}
    given = [ir.Const(size, I64, varies=axis not in fixed) for axis, size in enumerate(shape)]
    strides = tuple(
        ir.derived(ir.Const(stride, I64), *given[axis + 1 :]) for axis, stride in enumerate(view.strides)
    )
    pitches = tuple(map(build.persistent_copy, strides))
    sizes = tuple(build.copy(size) if axis in dynamic else size for axis, size in enumerate(given))
    storage = declaration.storage
    counts_bytes = types.is_packed(storage) and declaration.dims[-1] == shape[-1]
    return TensorValue(
        declaration.name,
        view,
        sizes,
        strides,
        pitches,
        storage=storage,
        counts_bytes=counts_bytes,
        argument=placement,
        is_nz=declaration.is_nz,
    )
