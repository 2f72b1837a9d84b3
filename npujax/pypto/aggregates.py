"""Structs, arrays of structs, and tuples with named fields."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from npujax.diagnostics import did_you_mean
from npujax.kernel import ir
from npujax.ops.dtypes import I64
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ZERO, assign_chosen, pick
from npujax.pypto.terms import Term


@dataclass(frozen=True, eq=False)
class Record:
    """The variables of one struct."""

    fields: dict[str, ir.Var | tuple[ir.Var, ...]]


@dataclass(frozen=True)
class Struct:
    KIND = "a struct"
    name: str
    records: tuple[Record, ...]  # every record that it may be at run time
    choice: ir.Value  # the index of the record that it is


@dataclass(frozen=True)
class StructArray:
    KIND = "a struct array"
    name: str
    records: tuple[Record, ...]


@dataclass(frozen=True)
class StructField:
    """A scalar or list field of a struct."""

    KIND = "a list field"
    name: str
    options: tuple[ir.Var, ...]  # the field's variables in each record that the struct may be, in turn
    choice: ir.Value  # the index of the record
    length: int | None  # None for a scalar

    def read(self, build: Builder, index: Any = ZERO) -> ir.Value:
        return build.copy(pick(build, self._position(build, index), list(self.options)))

    def write(self, build: Builder, index: Any, value: Any) -> None:
        converted = build.convert(scalars.scalar(build, value, f"field {self.name}"), self.options[0].dtype)
        assign_chosen(build, self._position(build, index), list(self.options), converted)

    def _position(self, build: Builder, index: Any) -> ir.Value:
        """Return the place in `options` of the item `index` of the chosen record."""
        length = self.length or 1
        number = checked_index(build, self.name, index, length)
        return (Term(build, self.choice) * length + number).value


@dataclass(frozen=True)
class Tiling:
    KIND = "a tiling struct"
    fields: dict[str, Any]


def checked_index(build: Builder, name: str, index: Any, count: int) -> ir.Value:
    """Return the index as an i64, and require it to lie in 0..count - 1."""
    number = build.convert(scalars.integer(build, index, "an index"), I64)
    message = f"{name}[{{}}] is outside its {count} items"
    build.require(build.within(number, 0, count - 1), "out-of-bounds", message, (number,), index_rank=1)
    return number


def field(build: Builder, owner: Struct, name: str) -> StructField:
    known = owner.records[0].fields
    if name not in known:
        raise build.refuse("type", f"struct {owner.name} has no field {name}", help=did_you_mean(name, known))
    options = tuple(each for record in owner.records for each in scalars.as_tuple(record.fields[name]))
    first = known[name]
    length = len(first) if isinstance(first, tuple) else None
    return StructField(name, options, owner.choice, length)


def set_field(build: Builder, owner: Any, name: str, value: Any) -> None:
    if not isinstance(owner, Struct):
        message = f"only the fields of a pl.struct can be set, not of {scalars.kind_of(owner)}"
        raise build.refuse("type", message)
    target = field(build, owner, name)
    if target.length is None:
        target.write(build, ZERO, value)
        return
    items = _read_list(build, value)
    if not isinstance(items, tuple) or len(items) != target.length:
        raise build.refuse("type", f"field {name} takes a list of {target.length} scalars")
    for number, item in enumerate(items):
        target.write(build, ir.Const(number, I64), item)


def _read_list(build: Builder, value: Any) -> Any:
    """Return the items of a struct's list field as a tuple, and any other value as it is."""
    if isinstance(value, StructField):
        return tuple(value.read(build, ir.Const(number, I64)) for number in range(value.length or 0))
    return value


def _record(build: Builder, name: Any, fields: dict[str, Any]) -> Record:
    if not isinstance(name, str) or not fields:
        raise build.refuse("type", 'a struct takes a name and fields, as in pl.struct("Name", count=0)')
    variables: dict[str, ir.Var | tuple[ir.Var, ...]] = {}
    for key, given in fields.items():
        value = _read_list(build, given)
        items = [scalars.scalar(build, item, f"field {key}") for item in scalars.as_tuple(value)]
        if len({item.dtype for item in items}) != 1:
            raise build.refuse("type", f"the list in field {key} must have items, all of one type")
        made = tuple(map(build.persistent_copy, items))
        variables[key] = made if isinstance(value, tuple) else made[0]
    return Record(variables)


def struct(build: Builder, name: Any, /, **fields: Any) -> Struct:
    return Struct(name, (_record(build, name, fields),), ZERO)


def struct_array(build: Builder, size: Any, name: Any, /, **fields: Any) -> StructArray:
    count = scalars.constant(build, size, "the size of a struct array")
    if count < 1:
        raise build.refuse("shape", f"the size of a struct array must be positive, not {count}")
    return StructArray(name, tuple(_record(build, name, fields) for _ in range(count)))


def make_tuple(build: Builder, /, **fields: Any) -> tuple[Any, ...]:
    if any(name.startswith("_") for name in fields):
        raise build.refuse("unsupported", "the name of a tuple's field cannot start with an underscore")
    return _tuple_type(tuple(fields))(*fields.values())


@functools.cache
def _tuple_type(names: tuple[str, ...]) -> Any:
    """Return the named tuple type with these fields. It is cached, so that the arms of a branch agree."""
    return collections.namedtuple("tuple", names)


HANDLERS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (struct, struct_array, make_tuple)}
