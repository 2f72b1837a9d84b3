"""Reads `pl.Tensor[...]`, `pl.Tile[...]` and `pl.DT_*` annotations, and checks values against them."""

from __future__ import annotations

from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import DType
from npujax.pypto import scalars, types
from npujax.pypto.builder import Builder
from npujax.pypto.choices import Choice
from npujax.pypto.objects import Pointer, TensorValue, TileValue, declared_type, stored_type


def dims_and_dtype(build: Builder, annotation: types.Tensor | types.Tile) -> tuple[list[Any], DType]:
    """Return the dimensions and the element type in an annotation."""
    if len(annotation.items) < 2 or not isinstance(annotation.items[0], list | tuple):
        raise build.refuse("type", "write the annotation as pl.Tensor[[dimensions], dtype]")
    dims, dtype, *extras = annotation.items
    for extra in extras:
        if extra not in (types.TensorLayout.ND, types.TensorLayout.NZ, *types.Direction):
            raise build.refuse("unsupported", f"a tensor's layout is ND or NZ, not {extra}")
    if types.TensorLayout.NZ in extras and len(dims) < 2 and ... not in dims:
        raise build.refuse("shape", "an NZ tensor needs two axes or more")
    for axis, dim in enumerate(dims):
        is_final_ellipsis = dim is ... and axis == len(dims) - 1
        is_size = types.is_integer(dim) and dim > 0
        if not (is_size or isinstance(dim, types.Extent) or is_final_ellipsis):
            raise build.refuse("shape", f"a dimension is a positive integer, STATIC or DYNAMIC, not {dim!r}")
    return list(dims), stored_type(build, dtype)


def check_shape(
    build: Builder, name: str, dims: list[Any], shape: tuple[int, ...], storage: types.StorageType | None
) -> None:
    """Refuse a shape that does not match the annotated `dims`. A final `...` matches any further axes.

    The last of `dims` of a 4-bit type may count bytes, as `shape` does, or elements: revisions differ.
    """
    if types.is_packed(storage) and dims and shape and dims[-1] == 2 * shape[-1]:
        dims = [*dims[:-1], shape[-1]]
    if ... in dims:
        wanted = dims[:-1]
        has_rank = len(shape) >= len(wanted)
    else:
        wanted = dims
        has_rank = len(shape) == len(wanted)
    pairs = zip(wanted, shape, strict=False)
    if not has_rank or any(types.is_integer(dim) and dim != size for dim, size in pairs):
        spelled = ", ".join("..." if dim is ... else str(getattr(dim, "name", dim)) for dim in dims)
        raise build.refuse("shape", f"{name} must have shape [{spelled}], but has {list(shape)}")


def check_annotation(build: Builder, name: str, annotation: Any, value: Any) -> None:
    """Refuse a value that does not match its annotation. An annotation never converts a value."""
    if isinstance(value, Choice):
        for option in value.options:
            check_annotation(build, name, annotation, option)
    elif isinstance(annotation, types.Tensor | types.Tile):
        _check_memory(build, name, annotation, value)
    elif isinstance(annotation, DType):
        if not isinstance(value, ir.Value) or value.dtype.is_float != annotation.is_float:
            raise build.refuse("type", f"{name} is annotated {annotation}, but is {scalars.kind_of(value)}")
    elif isinstance(annotation, types.Ptr):
        if not isinstance(value, Pointer) or (declared_type(value),) != annotation.items:
            raise build.refuse("type", f"{name} is not the pointer that its annotation describes")
    elif annotation is not None:
        raise build.refuse("type", f"the annotation of {name} must be a pl.Tensor or a pl.DT_* type")


def _check_memory(build: Builder, name: str, annotation: types.Tensor | types.Tile, value: Any) -> None:
    dims, dtype = dims_and_dtype(build, annotation)
    kind = TensorValue if isinstance(annotation, types.Tensor) else TileValue
    if not isinstance(value, kind) or value.view.dtype != dtype:
        given = scalars.kind_of(value)
        if isinstance(value, TensorValue | TileValue):
            given += f" of {value.view.dtype}"
        raise build.refuse("type", f"{name} must be {kind.KIND} of {dtype}, but is {given}")
    is_sized_at_run_time = isinstance(value, TensorValue) and value.is_flat
    if not is_sized_at_run_time:
        check_shape(build, name, dims, value.view.shape, value.storage)
