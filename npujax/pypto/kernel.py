"""Reads an outer kernel for one choice of shapes and compile-time constants."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from npujax.diagnostics import Diagnostic, Location, warning
from npujax.kernel import ir
from npujax.kernel.passes.linking import link
from npujax.kernel.placement import Placement
from npujax.ops.dtypes import BOOL, F32, I64, DType
from npujax.options import Options
from npujax.pypto import types
from npujax.pypto.aggregates import Tiling
from npujax.pypto.annotations import check_shape, dims_and_dtype
from npujax.pypto.builder import Builder
from npujax.pypto.cores import SECTIONS, block_cores
from npujax.pypto.host_launch import HostLaunch, read_host_launch
from npujax.pypto.inlining import FunctionReader
from npujax.pypto.null_pointers import with_null_faults
from npujax.pypto.objects import Pointer, TensorValue, element_type, stored_type
from npujax.pypto.pipeline.marks import PipelineConfig
from npujax.pypto.pipeline.schedule import pipelined
from npujax.pypto.source import Source
from npujax.pypto.statements import UnforeseenSection
from npujax.pypto.vf.reach import Reach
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


def read_kernel(
    source: Source,
    constants: dict[str, Any],
    declared: tuple[Declaration, ...],
    arguments: tuple[Argument, ...],
    auto_mutex: bool,
    pipeline: PipelineConfig | None,
    limits: Options,
    reach: Reach = Reach.TILE,
    host_launch: HostLaunch | None = None,
) -> ir.Module:
    """Return the IR of an outer kernel for these constants and arguments."""
    parameters = _parameters(declared, arguments)
    # Only a reading finds the sections of helpers, and shows which ones a constant condition leaves out.
    sections = {kind for name, kind in SECTIONS.items() if name in source.names_used}
    while True:
        cores = block_cores(sections)
        builders = [
            Builder(source.at, auto_mutex, limits, kind, cores, reach) for kind in dict.fromkeys(cores)
        ]
        try:
            bound = zip(declared, arguments, parameters, strict=True)
            _read_programs(builders, source, constants, bound, host_launch)
        except UnforeseenSection:
            sections = sections.union(*(build.sections_met for build in builders))
            continue
        sections = set().union(*(build.sections_met for build in builders))
        if block_cores(sections) == cores:
            return _module(source, parameters, builders, pipeline)


def _parameters(
    declared: tuple[Declaration, ...], arguments: tuple[Argument, ...]
) -> tuple[ir.Parameter, ...]:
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


def _read_programs(
    builders: list[Builder],
    source: Source,
    constants: dict[str, Any],
    parameters: Iterable[tuple[Declaration, Argument, ir.Parameter]],
    host_launch: HostLaunch | None,
) -> None:
    """Read the source into each builder in turn."""
    parameters = list(parameters)
    first = builders[0]
    for build in builders:
        if build is not first:
            build.earlier_tiles = first.tiles
            build.auto_ranges = first.auto_ranges
        reader = FunctionReader(build, source, constants)
        for declaration, argument, parameter in parameters:
            value: Any = parameter.holds
            if isinstance(value, ir.Allocation):
                value = _pointer_or_tensor(build, declaration, value, argument)
            struct, _, field = parameter.name.rpartition(".")
            if struct:
                reader.names.setdefault(struct, Tiling({})).fields[field] = value
                build.read_only.add(parameter.name)
            else:
                reader.names[parameter.name] = value
        if host_launch:
            read_host_launch(reader, host_launch)
        else:
            reader.read()


def _module(
    source: Source,
    parameters: tuple[ir.Parameter, ...],
    builders: list[Builder],
    pipeline: PipelineConfig | None,
) -> ir.Module:
    first = builders[0]
    programs = {build.core: (*build.prologue, *build.statements) for build in builders}
    if any(0 in parameter.shape for parameter in parameters):
        programs = {core: with_null_faults(body) for core, body in programs.items()}
    tiles = dict.fromkeys(tile for build in builders for tile in build.tiles)
    warnings = dict.fromkeys(found for build in builders for found in build.warnings)
    if pipeline:
        groups = [group for build in builders for group in build.shared_groups]
        programs, about_pipeline = pipelined(programs, groups, pipeline, source.at)
        warnings |= dict.fromkeys(about_pipeline)
    return ir.Module(
        source.name,
        source.at,
        parameters,
        tuple(tiles),
        link(programs, source.at),
        tuple(first.auto_ranges),
        (*warnings, *_changed_constants(source)),
        first.cores,
    )


def _changed_constants(source: Source) -> list[Diagnostic]:
    """Return a warning for each captured object that changed after the kernel was defined.

    PyPTO copies the variables but not what they refer to, so a card may see the newer contents.
    """
    hint = "a card may use the new contents; give it its final value before the definition"
    messages = (
        f"{name} changed between the definition of {source.name} and its first use; the old contents are used"
        for name in source.changed_names
    )
    return [warning("changed-constant", message, source.at, help=hint) for message in messages]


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


def _pointer_or_tensor(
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
