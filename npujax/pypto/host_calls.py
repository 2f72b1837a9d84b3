"""Calls that Python itself can make while a kernel is read, such as one that works out an address."""

from __future__ import annotations

import inspect
import math
import numbers
from enum import Enum
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import DType
from npujax.pypto.scalars import exact_value
from npujax.pypto.types import DataType, TileType

_PURE_BUILTINS = (int, float, bool, sum, round, divmod, pow)


def constant_result(function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """The result, if all arguments are constants and the call needs nothing of a kernel. Otherwise None.

    A plain function counts only if it gives integers or types: on floats, PyPTO's rules are not Python's.
    """
    is_plain = inspect.isfunction(function)
    is_known = (
        any(function is known for known in _PURE_BUILTINS)
        or getattr(function, "__self__", None) is math
        or isinstance(getattr(function, "__self__", None), DataType)
        or (callable(function) and isinstance(function, int))  # `bits` and `is_float` of a dtype
    )
    if not (is_plain or is_known) or not _is_constant((*arguments, *keywords.values())):
        return None
    try:
        result = function(*map(_plain, arguments), **{name: _plain(x) for name, x in keywords.items()})
    except Exception:  # reading it as kernel code will name the line
        return None
    return result if is_known or _is_exact(result) else None


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    if isinstance(value, ir.Const):
        return value.is_literal or value.dtype.name in ("i1", "i64")
    return isinstance(value, str | Enum | DType | TileType | None)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return exact_value(value) if isinstance(value, ir.Const) else value


def _is_exact(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_exact, value))
    return isinstance(value, numbers.Integral | str | Enum | DType | TileType)
