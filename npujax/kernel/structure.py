"""Says whether two modules compile to the same code, and which of their parts then correspond."""

from __future__ import annotations

import dataclasses
import functools
import struct
from collections.abc import Hashable
from typing import Any, NamedTuple

from npujax.diagnostics import Location
from npujax.kernel import ir
from npujax.ops.dtypes import DType

# The fields that change no shared code. `is_identity` matters only to seeded orders, which share none. The
# others word a diagnostic, on the host.
_IGNORED = frozenset({"message", "help", "describe", "warnings", "is_identity"})


class Structure(NamedTuple):
    key: tuple[Hashable, ...]  # equal for modules that differ only in wording and the sizes of tensors
    # The variables, labels and allocations, and the `origin` of each statement. Where two keys are equal,
    # the parts correspond in order.
    parts: tuple[object, ...]


def structure_of(module: ir.Module) -> Structure:
    key: list[Any] = []
    numbers: dict[object, int] = {}

    def add(part: Any) -> None:
        kind: Any = type(part)
        if kind in (ir.Var, ir.Label, ir.Allocation, object):  # these compare by identity
            is_new = part not in numbers
            key.append(numbers.setdefault(part, len(numbers)))
            if is_new:
                key.append(_description(part))
        elif kind is ir.Const:  # as bits, since 0.0 == -0.0
            key.append((part.dtype.name, struct.pack("d", part.value) if part.dtype.is_float else part.value))
        elif kind is tuple:
            key.append((kind, len(part)))
            for item in part:
                add(item)
        elif kind is dict:
            key.append(tuple(part.items()))
        elif _fields(kind):
            key.append(kind)
            for name in _fields(kind):
                add(getattr(part, name))
        else:
            key.append(part)

    add(module)
    return Structure(tuple(key), tuple(numbers))


@functools.cache
def _fields(kind: type) -> tuple[str, ...]:
    """Return the fields to compare one by one, or none for a type that is compared whole."""
    if not dataclasses.is_dataclass(kind) or issubclass(kind, Location | DType):
        return ()
    return tuple(field.name for field in dataclasses.fields(kind) if field.name not in _IGNORED)


def _description(part: object) -> object:
    if isinstance(part, ir.Var):
        return part.dtype.name, part.shape
    if isinstance(part, ir.Allocation):
        size = None if part.is_resizable else (part.slot_bytes, part.shape)
        return part.name, part.space, part.dtype.name, part.addresses, part.placements, size
    return type(part)
