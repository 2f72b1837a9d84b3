"""A run-time choice among values that no variables can tell apart, such as two tensors.

Each use of a `Choice` becomes a branch, with one arm for each of its options.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import I64
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ZERO, Pointer, TensorValue, TileGroup, TileValue, pick

Option = Pointer | TensorValue | TileValue | TileGroup


@dataclasses.dataclass(frozen=True)
class Choice:
    """Its options have variables of their own, since those of an arm of a branch end with that arm."""

    KIND = "a run-time choice"
    options: tuple[Option, ...]
    index: ir.Value

    @property
    def variables(self) -> tuple[ir.Value, ...]:
        return (self.index, *(variable for option in self.options for variable in _variables(option)))


def options_of(value: Any) -> tuple[Any, ...]:
    return value.options if isinstance(value, Choice) else (value,)


def among(options: Sequence[Option]) -> Choice:
    """Return a choice that can be any of these options. Its variables are new, and not yet set."""
    distinct = {_fixed_part(option): option for option in options}
    unset = (_with_variables(option, lambda old: ir.Var(old.dtype)) for option in distinct.values())
    return Choice(tuple(unset), ir.Var(I64))


def values_for(build: Builder, target: Choice, value: Choice | Option) -> tuple[ir.Value, ...]:
    """Return the values that the variables of `target` must have for it to stand for `value`."""
    given = {_fixed_part(option): option for option in options_of(value)}
    known = [_fixed_part(option) for option in target.options]
    numbers: list[ir.Value] = [ir.Const(known.index(part), I64) for part in given]
    result = [pick(build, value.index if isinstance(value, Choice) else ZERO, numbers)]
    for part, option in zip(known, target.options, strict=True):
        if part in given:
            result += _variables(given[part])
        else:  # the index never picks this option, so any values will do
            result += [ir.Const(0, variable.dtype) for variable in _variables(option)]
    return tuple(result)


def _with_variables(option: Option, change: Callable[[ir.Var], Any]) -> Option:
    """Return the option with its variables changed, but for those that last as long as the kernel."""

    def changed(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(changed, value))
        return change(value) if isinstance(value, ir.Var) else value

    if isinstance(option, TileGroup):
        return option
    if isinstance(option, Pointer):
        return dataclasses.replace(option, offset=changed(option.offset))
    view = option.view.map_operands(changed)
    if isinstance(option, TensorValue):
        sizes = changed(option.sizes)
        return dataclasses.replace(option, view=view, sizes=sizes, strides=changed(option.strides))
    part = option.part
    if part:
        part = dataclasses.replace(part, sizes=changed(part.sizes), pitch=changed(part.pitch))
    return dataclasses.replace(option, view=view, choice=changed(option.choice), part=part)


def _fixed_part(option: Option) -> Option:
    """Return the option without its variables, by which it is found again in another choice."""
    return _with_variables(option, lambda variable: None)


def _variables(option: Option) -> list[ir.Value]:
    found: list[ir.Value] = []
    _with_variables(option, found.append)
    return found
