"""Evaluates calls of Python functions on constants while a kernel is read, such as one for an address."""

from __future__ import annotations

import inspect
import math
import numbers
from enum import Enum
from types import MethodType
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import DType
from npujax.pypto.scalars import exact_value
from npujax.pypto.types import DataType, StorageType, TileType

_PURE_BUILTINS = (int, float, bool, sum, round, divmod, pow)


class _Items(tuple[Any, ...]):
    """A list or a tuple of a kernel. The front end does not know which it was, so it equals both."""

    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def constant_result(function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """Return the result of the call, or None if it has run-time arguments or must be read as kernel code.

    A user's function must not give floats, as PyPTO's rules for those are not Python's.
    """
    is_users = inspect.isfunction(function) or is_users_method(function)
    is_pure = (
        any(function is known for known in _PURE_BUILTINS)
        or getattr(function, "__self__", None) is math
        or isinstance(getattr(function, "__self__", None), DataType | StorageType)
        or (callable(function) and isinstance(function, int))  # `bits` and `is_float` of a dtype
    )
    if not (is_users or is_pure) or not _is_constant((*arguments, *keywords.values())):
        return None
    python_keywords = {name: python_value(value) for name, value in keywords.items()}
    try:
        result = function(*map(python_value, arguments), **python_keywords)
    except Exception:  # reading it as kernel code will name the line
        return None
    return result if is_pure or _has_no_floats(result) else None


def is_users_method(function: Any) -> bool:
    """Whether it is a method, written in Python, of an object that kernel code has captured."""
    return inspect.ismethod(function) and not isinstance(function.__self__, DataType | StorageType)


def without_cache(function: Any) -> Any:
    """Return the function or method that `functools.cache` has wrapped, and any other as it is."""
    if inspect.ismethod(function):
        return MethodType(without_cache(function.__func__), function.__self__)
    return function.__wrapped__ if hasattr(function, "cache_clear") else function


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    if isinstance(value, ir.Const):
        return value.is_literal or value.dtype.name in ("i1", "i64")
    return isinstance(value, str | Enum | DType | StorageType | TileType | None)


def python_value(value: Any) -> Any:
    """Return a value of the front end with Python's numbers in place of its constants."""
    if isinstance(value, tuple):
        return _Items(map(python_value, value))
    return exact_value(value) if isinstance(value, ir.Const) else value


def _has_no_floats(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_has_no_floats, value))
    return isinstance(value, numbers.Integral | str | Enum | DType | StorageType | TileType)
