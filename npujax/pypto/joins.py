"""Merges the values that meet after a branch, around a loop, or at the end of a call.

The IR has no phi nodes. A merged scalar gets a new variable, which each path assigns. A tile, pointer or
struct is a *handle*: a merged one lists its *members*, and gets variables that say which of them it is.
Tensors, and whatever else no handle can cover, merge into a `choices.Choice`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import I64, DType
from npujax.pypto import choices, scalars, tiles
from npujax.pypto.aggregates import Struct
from npujax.pypto.builder import Builder
from npujax.pypto.choices import Choice
from npujax.pypto.objects import Pointer, TensorValue, TileGroup, TileValue, Unusable, declared_type, pick
from npujax.pypto.scalars import tuple_like

Handle = TileValue | Pointer | Struct
CommonType = Callable[[DType, DType], DType | None]  # None if the two types cannot be merged


def same_type(a: DType, b: DType) -> DType | None:
    return a if a == b else None


def arithmetic_type(a: DType, b: DType) -> DType:
    return a if a == b else scalars.promoted(a, b)


def joined(options: Sequence[Any], common_type: CommonType, what: str, name: str | None = None) -> Any:
    """Return a value that `assign` can set to any of the options, or an `Unusable` if they do not agree.

    `what` describes the options for the message, and `name` is the variable's name in the source.
    """
    first = options[0]
    if all(option is first for option in options):
        return first
    if isinstance(first, tuple) and all(type(x) is type(first) and len(x) == len(first) for x in options):
        items = [joined(group, common_type, what, name) for group in zip(*options, strict=True)]
        return _first_unusable(items) or tuple_like(first, items)
    if all(isinstance(option, ir.Value) for option in options):
        result: Any = _joined_scalar(options, common_type, name)
    else:
        result = joined_handle(options) or _joined_choice(options)
    if result is not None:
        return result
    kinds = " and ".join(map(scalars.kind_of, options))
    reason = f"{what} give {kinds}, which do not agree"
    if not any(isinstance(option, ir.Value) for option in options):
        reason += "; only scalars, structs, pointers, tensors, tiles or tile groups of one type can be chosen"
    return _first_unusable(options) or Unusable(reason)


def _first_unusable(values: Sequence[Any]) -> Unusable | None:
    return next((value for value in values if isinstance(value, Unusable)), None)


def _joined_scalar(options: Sequence[ir.Value], common_type: CommonType, name: str | None) -> ir.Var | None:
    dtype = options[0].dtype
    for option in options:
        common = common_type(dtype, option.dtype)
        if common is None:
            return None
        dtype = common
    return ir.Var(dtype, name=name)


def joined_handle(options: Sequence[Any]) -> Handle | None:
    """Return a handle with new variables that can be any of the options, or None if there is none."""
    first = options[0]
    if not isinstance(first, Handle) or any(_type_of(option) != _type_of(first) for option in options):
        return None
    if isinstance(first, Pointer):
        return dataclasses.replace(first, offset=ir.Var(I64))
    members = tuple(dict.fromkeys(member for option in options for member in members_of(option)))
    if isinstance(first, Struct):
        return Struct(first.name, members, ir.Var(I64))
    if any(option.part for option in options):
        return None
    tile = tiles.with_slots(first, members)
    view = dataclasses.replace(tile.view, offset=ir.Var(I64))
    return dataclasses.replace(tile, view=view, choice=ir.Var(I64))


def _joined_choice(values: Sequence[Any]) -> Choice | None:
    """Return a choice that can be any of the values, or None if they are not of one type."""
    options = [option for value in values for option in choices.options_of(value)]
    types = [_option_type(option) for option in options]
    if types[0] is None or any(each != types[0] for each in types):
        return None
    return choices.among(options)


def _option_type(value: Any) -> Any:
    """Return what the options of a choice must have in common, or None if it cannot be one."""
    match value:
        case Pointer():
            return Pointer, declared_type(value)
        case TensorValue():
            return TensorValue, declared_type(value), len(value.sizes)
        case TileValue():
            return TileValue, _type_of(value)
        case TileGroup():
            return TileGroup, _type_of(value.tiles)
    return None


def _type_of(value: Any) -> Any:
    """Return what two handles must have in common to be merged."""
    match value:
        case Pointer():
            return value.allocation, value.dtype, value.storage
        case TileValue():
            place = (value.space, value.layout, value.compact)
            return place, value.view.dtype, value.view.shape, value.view.strides, value.pad, value.storage
        case Struct():
            fields = value.records[0].fields.items()
            return {name: [v.dtype for v in x] if isinstance(x, tuple) else x.dtype for name, x in fields}
    return None


def members_of(handle: Handle) -> tuple[Any, ...]:
    """Return the slots that a tile may be, or the records that a struct may be."""
    if isinstance(handle, TileValue):
        return handle.slots
    if isinstance(handle, Struct):
        return handle.records
    return ()


def _variables(handle: Handle | Choice) -> tuple[ir.Value, ...]:
    """Return the values that say, at run time, what the handle refers to."""
    if isinstance(handle, Choice):
        return handle.variables
    if isinstance(handle, TileValue):
        return (handle.choice, handle.view.offset)
    if isinstance(handle, Struct):
        return (handle.choice,)
    return (handle.offset,)


def is_known_only_at_run_time(value: Any) -> bool:
    """Whether it is a handle or a choice whose variables decide what it refers to."""
    return isinstance(value, Handle | Choice) and any(isinstance(x, ir.Var) for x in _variables(value))


def assign(build: Builder, target: Any, value: Any, kind: type[ir.Statement] = ir.Assign) -> None:
    """Emit a statement of this kind for each variable of `target`, so that it stands for `value`."""
    if target is value or isinstance(target, Unusable):
        return
    if isinstance(target, tuple):
        for target_item, item in zip(target, value, strict=True):
            assign(build, target_item, item, kind)
    elif isinstance(target, ir.Var):
        build.emit(kind, target, build.convert(value, target.dtype))
    elif isinstance(target, Choice):
        assign(build, target.variables, choices.values_for(build, target, value), kind)
    else:
        assign(build, _variables(target), _variables(_renumbered(build, target, value)), kind)


def _renumbered(build: Builder, target: Handle, value: Any) -> Handle:
    """Return the handle `value` as a choice among the members of `target`."""
    if isinstance(target, Pointer):
        return value
    numbers = [members_of(target).index(member) for member in members_of(value)]
    choice = pick(build, value.choice, [ir.Const(number, I64) for number in numbers])
    if isinstance(target, TileValue):
        return tiles.with_choice(build, target, choice)
    return dataclasses.replace(target, choice=choice)


def declare(build: Builder, target: Any, option: Any) -> None:
    """Define as zero the variables of `target` that it does not share with `option`, one of its values."""
    if target is option:
        return
    if isinstance(target, tuple):
        for target_item, item in zip(target, option, strict=True):
            declare(build, target_item, item)
        return
    variables = (target,) if isinstance(target, ir.Var) else _variables(target)
    for variable in variables:
        build.emit(ir.Let, variable, ir.Const(0, variable.dtype))


def can_copy(value: Any) -> bool:
    """Whether variables can hold the value."""
    if isinstance(value, tuple):
        return all(map(can_copy, value))
    return isinstance(value, ir.Value) or joined_handle([value]) is not None


def _unset_like(value: Any, name: str | None = None) -> Any:
    """Return a value of the same type, whose variables are all new and not yet set."""
    if isinstance(value, tuple):
        return tuple_like(value, [_unset_like(item, name) for item in value])
    if isinstance(value, ir.Value):
        return ir.Var(value.dtype, name=name)
    return joined_handle([value])


def with_new_variables(value: Any) -> Any:
    """Return the value with new, unset variables in each part that is not a constant and can be copied."""
    if isinstance(value, tuple):
        return tuple_like(value, [with_new_variables(item) for item in value])
    if can_copy(value) and not isinstance(value, ir.Const):
        return _unset_like(value)
    return value


def copied(build: Builder, value: Any, name: str, like: Any = None) -> Any:
    """Return a copy in new variables. Given the handle `like`, the copy can be any of its members."""
    result = _unset_like(value if like is None else like, name)
    assign(build, result, value, ir.Let)
    return result
