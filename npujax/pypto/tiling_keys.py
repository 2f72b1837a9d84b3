"""A tiling key: a class whose `TilingKeyField`s are compile-time constants that each launch chooses."""

from __future__ import annotations

import numbers
from typing import Any

from npujax.diagnostics import Location, error
from npujax.pypto.types import TilingKeyField, is_integer

_KEY_BITS = 64


class _Key(tuple[int, ...]):
    """The argument of a tiling key's `is_valid`: a tuple that also has each value under its field's name."""

    def __new__(cls, fields: dict[str, int]) -> _Key:
        key = super().__new__(cls, fields.values())
        vars(key).update(fields)
        return key

    def __getitem__(self, index: Any) -> Any:
        return vars(self)[index] if isinstance(index, str) else super().__getitem__(index)


def _fields(schema: type | None) -> dict[str, TilingKeyField]:
    """Return the fields in the order of their definition, with the inherited ones first."""
    classes = reversed(schema.__mro__) if schema else ()
    attributes = {name: value for each in classes for name, value in vars(each).items()}
    return {name: value for name, value in attributes.items() if isinstance(value, TilingKeyField)}


def check_schema(schema: Any) -> None:
    """Refuse a `tiling_key` of `pl.jit` that no launch could satisfy, or whose values do not fit its bits."""
    if not isinstance(schema, type) or not _fields(schema):
        raise error("usage", f"tiling_key must be a class of TilingKeyField attributes, not {schema!r}")
    for name, field in _fields(schema).items():
        subject = f"field {name} of the tiling key {schema.__name__}"
        if not is_integer(field.bits) or field.bits < 1:
            raise error("usage", f"{subject} needs a positive number of bits, not {field.bits!r}")
        values = list(field.values)
        if not all(map(is_integer, values)) or not 1 <= len(set(values)) == len(values) <= 2**field.bits:
            raise error("usage", f"{subject} needs 1 to {2**field.bits} distinct integers, not {values}")
    bits = sum(field.bits for field in _fields(schema).values())
    if bits > _KEY_BITS:
        raise error("usage", f"the tiling key {schema.__name__} has {bits} bits, but at most {_KEY_BITS} fit")


def check_key(schema: type | None, key: dict[str, Any], kernel: str, at: Location) -> None:
    """Refuse the values that a launch of a kernel gives for its tiling key, unless the schema allows them."""
    fields = _fields(schema)
    if key.keys() != fields.keys():
        message = f"{kernel} takes a tiling key with the fields {list(fields)}, but got {list(key)}"
        raise error("usage", message, at)
    for name, field in fields.items():
        if key[name] not in field.values or not isinstance(key[name], numbers.Integral):
            raise error("usage", f"{kernel} takes {name} from {list(field.values)}, not {key[name]!r}", at)
    in_order = _Key({name: key[name] for name in fields})
    if schema and hasattr(schema, "is_valid") and not schema().is_valid(in_order):
        raise error("usage", f"{kernel} does not accept the tiling key {key}: is_valid refuses it", at)
