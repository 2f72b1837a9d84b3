"""One value for the several that meet after a branch, around a loop, or at the end of a call.

Scalars get a variable. A tile, pointer or struct is a *handle*: it gets variables that say which one it is.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import I64, DType
from npujax.pypto import scalars, tiles
from npujax.pypto.aggregates import Struct
from npujax.pypto.builder import Builder
from npujax.pypto.objects import Pointer, TileValue, Unusable, pick

Handle = TileValue | Pointer | Struct
Common = Callable[[DType, DType], DType | None]


def like(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return type(model)(*items) if hasattr(model, "_fields") else tuple(items)


def arithmetic_type(a: DType, b: DType) -> DType:
    return a if a == b else scalars.promoted(a, b)


def joined(options: Sequence[Any], common: Common, what: str) -> Any:
    """A value that can stand for each option, once `assign` has set its variables; or an `Unusable`."""
    first = options[0]
    if all(option is first for option in options):
        return first
    if isinstance(first, tuple) and all(type(x) is type(first) and len(x) == len(first) for x in options):
        items = [joined(group, common, what) for group in zip(*options, strict=True)]
        return next((item for item in items if isinstance(item, Unusable)), like(first, items))
    if all(isinstance(option, ir.Value) for option in options):
        dtype = first.dtype
        for option in options:
            dtype = dtype and common(dtype, option.dtype)
        if dtype:
            return ir.Var(dtype)
    elif handle := common_handle(options):
        return handle
    mismatch = Unusable(f"{what} give {' and '.join(map(scalars.kind_of, options))}, which do not agree")
    return next((option for option in options if isinstance(option, Unusable)), mismatch)


def common_handle(options: Sequence[Any]) -> Handle | None:
    first = options[0]
    if not isinstance(first, Handle) or any(_form(option) != _form(first) for option in options):
        return None
    if isinstance(first, Pointer):
        return dataclasses.replace(first, offset=ir.Var(I64))
    members = tuple(dict.fromkeys(each for option in options for each in members_of(option)))
    if isinstance(first, Struct):
        return Struct(first.name, members, ir.Var(I64))
    if any(option.part for option in options):
        return None
    tile = tiles.among(first, members)
    return dataclasses.replace(
        tile, view=dataclasses.replace(tile.view, offset=ir.Var(I64)), choice=ir.Var(I64)
    )


def _form(value: Any) -> Any:
    match value:
        case Pointer():
            return value.allocation, value.dtype
        case TileValue():
            return value.view.dtype, value.view.shape, value.view.strides, value.pad, value.is_packed
        case Struct():
            fields = value.records[0].fields.items()
            return {name: [v.dtype for v in x] if isinstance(x, tuple) else x.dtype for name, x in fields}
    return None


def members_of(handle: Handle) -> tuple[Any, ...]:
    return (
        () if isinstance(handle, Pointer) else handle.records if isinstance(handle, Struct) else handle.slots
    )


def _variables(handle: Handle) -> tuple[ir.Value, ...]:
    if isinstance(handle, TileValue):
        return handle.choice, handle.view.offset
    return (handle.offset if isinstance(handle, Pointer) else handle.choice,)


def assign(build: Builder, target: Any, value: Any, kind: type[ir.Statement] = ir.Assign) -> None:
    if target is value or isinstance(target, Unusable):
        return
    if isinstance(target, tuple):
        for pair in zip(target, value, strict=True):
            assign(build, *pair, kind=kind)
    elif isinstance(target, ir.Var):
        build.emit(kind, target, build.convert(value, target.dtype))
    else:
        if not isinstance(target, Pointer):
            numbers = [members_of(target).index(each) for each in members_of(value)]
            choice = pick(build, value.choice, [ir.Const(number, I64) for number in numbers])
            is_tile = isinstance(target, TileValue)
            value = (
                tiles.chosen(build, target, choice) if is_tile else dataclasses.replace(target, choice=choice)
            )
        assign(build, _variables(target), _variables(value), kind)


def declare(build: Builder, target: Any, model: Any) -> None:
    """Define the variables that `joined` made, of which `model` was one option, before any loop sets them."""
    if isinstance(target, tuple) and target is not model:
        for pair in zip(target, model, strict=True):
            declare(build, *pair)
    elif target is not model:
        for variable in (target,) if isinstance(target, ir.Var) else _variables(target):
            build.emit(ir.Let, variable, ir.Const(0, variable.dtype))


def can_copy(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(can_copy, value))
    return isinstance(value, ir.Value) or common_handle([value]) is not None


def blank(value: Any) -> Any:
    """Like `joined`, for one option, but with new variables throughout."""
    if isinstance(value, tuple):
        return like(value, [blank(item) for item in value])
    return ir.Var(value.dtype) if isinstance(value, ir.Value) else common_handle([value])


def renewed(value: Any) -> Any:
    """`blank` for the parts that vary at run time and can be copied."""
    if isinstance(value, tuple):
        return like(value, [renewed(item) for item in value])
    return blank(value) if can_copy(value) and not isinstance(value, ir.Const) else value


def copied(build: Builder, value: Any, model: Any = None) -> Any:
    """The same scalars or handle in new variables, which can also hold all that `model` can."""
    result = blank(value if model is None else model)
    assign(build, result, value, ir.Let)
    return result
