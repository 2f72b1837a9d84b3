"""What a call or launch of a SIMT function requires of its arguments and its block."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import DType
from npujax.pypto import scalars, tensors, types
from npujax.pypto.builder import Builder
from npujax.pypto.objects import TensorValue, TileValue, check_shape, dims_and_dtype
from npujax.pypto.source import SimtFunction

MAX_THREADS = 2048


def check_annotation(build: Builder, name: str, annotation: Any, value: Any) -> None:
    """Annotations check and never convert."""
    if isinstance(annotation, types.Tensor | types.Tile):
        dims, dtype = dims_and_dtype(build, annotation)
        kind = TensorValue if isinstance(annotation, types.Tensor) else TileValue
        if not isinstance(value, kind) or value.view.dtype != dtype:
            given = (
                f"{value.KIND} of {value.view.dtype}" if hasattr(value, "view") else scalars.kind_of(value)
            )
            raise build.refuse("type", f"{name} must be {kind.KIND} of {dtype}, but is {given}")
        if not getattr(value, "is_flat", False):
            check_shape(build, name, dims, value.view.shape)
    elif isinstance(annotation, DType):
        if not isinstance(value, ir.Value) or value.dtype.is_float != annotation.is_float:
            raise build.refuse("type", f"{name} is annotated {annotation}, but is {scalars.kind_of(value)}")
    elif annotation is not None:
        raise build.refuse("type", f"the annotation of {name} must be a pl.Tensor or a pl.DT_* type")


def argument(build: Builder, name: str, role: str, value: Any) -> Any:
    if isinstance(value, TileValue):
        if value.part or value.view.strides[1] != 1:
            raise build.refuse("type", f"{role} is a sub-view or a DN column; SIMT code takes whole ND tiles")
        return dataclasses.replace(value, name=name)
    if not isinstance(value, TensorValue):
        return scalars.fitted(build, scalars.scalar(build, value, f"{role}, being no tensor or tile,"))
    if value.is_flat or any(isinstance(size, ir.Var) for size in value.sizes):
        raise build.refuse(
            "shape", f"{role} has a DYNAMIC dimension, which SIMT code cannot take; use pl.STATIC"
        )
    view = dataclasses.replace(value.view, strides=ir.row_major(value.view.shape))
    if view != value.view:
        strides = tuple(ir.Const(stride, value.sizes[0].dtype) for stride in view.strides)
        tensors.require_inside(build, view, value.sizes, strides, "a view")
        build.warn("unsupported", f"SIMT code ignores the strides of {role}, and indexes it row by row")
    return dataclasses.replace(value, name=name, view=view)


def check_is_simt(build: Builder, function: Any) -> None:
    if not isinstance(function, SimtFunction):
        raise build.refuse("type", f"only a SIMT entry can be launched, not {scalars.kind_of(function)}")
    if not function.is_simt:
        message = f"{function.source.name} is a SIMD register function; those are not supported"
        raise build.refuse("unsupported", message, help='for a SIMT function, pass mode="simt"')


def block_shape(build: Builder, function: SimtFunction, extents: Any) -> tuple[int, ...]:
    name, limit = function.source.name, function.max_threads
    if limit is None:
        raise build.refuse("syntax", f"{name} has no max_threads, so it is a callee and cannot be launched")
    if not types.is_integer(limit) or not 1 <= limit <= MAX_THREADS:
        raise build.refuse(
            "launch", f"max_threads of {name} must be an integer in 1..{MAX_THREADS}, not {limit!r}"
        )
    given = extents if isinstance(extents, tuple) else (extents,)
    shape = [scalars.constant(build, extent, "each extent of a block") for extent in given]
    if not 1 <= len(shape) <= 3 or min(shape) < 1:
        raise build.refuse("launch", f"a block has one to three positive extents, not {shape}")
    if math.prod(shape) > limit:
        raise build.refuse(
            "launch", f"{math.prod(shape)} threads are more than {name}'s max_threads of {limit}"
        )
    return (*shape, 1, 1)[:3]
