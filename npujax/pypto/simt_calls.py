"""What a call or launch of a SIMT function requires of its arguments and its block."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from npujax.kernel import ir
from npujax.pypto import scalars, tensors, types
from npujax.pypto.builder import Builder
from npujax.pypto.choices import Choice
from npujax.pypto.groups import Group
from npujax.pypto.objects import TensorValue, TileValue
from npujax.pypto.source import SimtFunction

MAX_THREADS = 2048


def argument(build: Builder, name: str, role: str, value: Any) -> Any:
    """Return an argument as the SIMT function sees it, under its parameter's `name`, or refuse it."""
    if isinstance(value, Group):
        return value
    if isinstance(value, Choice):  # its options keep their names, which may be all that tells them apart
        options = (argument(build, getattr(each, "name", name), role, each) for each in value.options)
        return Choice(tuple(options), value.index)
    if isinstance(value, TileValue):
        if value.part or value.view.strides[1] != 1:
            raise build.refuse("type", f"{role} is a sub-view or a DN column; SIMT code takes whole ND tiles")
        return dataclasses.replace(value, name=name)
    if not isinstance(value, TensorValue):
        return scalars.as_stored(build, scalars.scalar(build, value, f"{role}, being no tensor or tile,"))
    if value.is_nz:
        raise build.refuse("type", f"{role} is an NZ tensor; SIMT code takes ND tensors")
    if value.is_flat or any(isinstance(size, ir.Var) for size in value.sizes):
        message = f"{role} has a DYNAMIC dimension, which SIMT code cannot take; use pl.STATIC"
        raise build.refuse("shape", message)
    view = dataclasses.replace(value.view, strides=ir.row_major(value.view.shape))
    if view != value.view:
        tensors.require_inside(build, view, value.sizes, scalars.constants(view.strides), "a view")
        build.warn("unsupported", f"SIMT code ignores the strides of {role}, and indexes it row by row")
    return dataclasses.replace(value, name=name, view=view)


def check_is_simt(build: Builder, function: Any) -> None:
    if not isinstance(function, SimtFunction):
        raise build.refuse("type", f"only a SIMT entry can be launched, not {scalars.kind_of(function)}")
    if not function.is_simt:
        message = f"{function.source.name} is a register function, which is called without brackets"
        raise build.refuse("syntax", message, help='for a SIMT function, pass mode="simt"')


def block_shape(build: Builder, function: SimtFunction, extents: Any) -> tuple[int, ...]:
    """Return the three extents of the block in `function[extents]`, or refuse them."""
    name = function.source.name
    limit = function.max_threads
    if limit is None:
        raise build.refuse("syntax", f"{name} has no max_threads, so it is a callee and cannot be launched")
    if not types.is_integer(limit) or not 1 <= limit <= MAX_THREADS:
        message = f"max_threads of {name} must be an integer in 1..{MAX_THREADS}, not {limit!r}"
        raise build.refuse("launch", message)
    shape = [scalars.constant(build, size, "each extent of a block") for size in scalars.as_tuple(extents)]
    if not 1 <= len(shape) <= 3 or min(shape) < 1:
        raise build.refuse("launch", f"a block has one to three positive extents, not {shape}")
    threads = math.prod(shape)
    if threads > limit:
        raise build.refuse("launch", f"{threads} threads are more than {name}'s max_threads of {limit}")
    return (*shape, 1, 1)[:3]
