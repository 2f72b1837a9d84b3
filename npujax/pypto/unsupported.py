"""Stands in for a name of PyPTO that npujax lacks, so that it is refused only where it is used."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

from npujax.diagnostics import Error, Location, error
from npujax.pypto.types import Ptr, Tensor, Tile, TileType


class Unsupported:
    """A missing module, function, class or enumeration, or something that was made from one.

    A file may import it, take its members, make an instance and decorate a function with it. Each of those
    gives another `Unsupported`, so the file's other kernels still run. Any other call is refused.
    """

    def __init__(self, spelled: str, hint: str | None = None, is_callable: bool = True) -> None:
        self._spelled = spelled
        self._hint = hint
        self._is_callable = is_callable

    def __repr__(self) -> str:
        return self._spelled

    def __getattr__(self, name: str) -> Unsupported:
        if name.startswith("_"):
            raise AttributeError(name)
        return Unsupported(f"{self._spelled}.{name}", self._hint, self._is_callable)

    def __getitem__(self, items: Any) -> Unsupported:
        return self

    def _refuse(self, *operands: Any) -> Any:
        raise refusal(self)

    __bool__ = __iter__ = __index__ = __float__ = __enter__ = __exit__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __rfloordiv__ = _refuse

    def __call__(self, *arguments: Any, **keywords: Any) -> Unsupported:
        is_class = self._spelled.rpartition(".")[2][:1].isupper()
        is_decorating = len(arguments) == 1 and inspect.isfunction(arguments[0])
        if not self._is_callable or not (is_class or is_decorating):
            raise refusal(self)
        return Unsupported(self._spelled, self._hint, is_callable=False)


def refusal(missing: Unsupported, at: Location | None = None) -> Error:
    """Return the error for a use. This is no method, since each public attribute stands for PyPTO's."""
    return error("unsupported", f"{missing!r} is not supported", at, help=missing._hint)


def check_is_supported(value: Any, at: Location) -> None:
    """Refuse an `Unsupported`, or an annotation or a tile type that holds one."""
    parts: Any = ()
    match value:
        case Unsupported():
            raise refusal(value, at)
        case Tensor() | Tile() | Ptr():
            parts = value.items
        case TileType():
            parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    for part in parts:
        check_is_supported(part, at)
