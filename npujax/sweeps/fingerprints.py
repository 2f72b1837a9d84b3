"""Tells one version of a user's function from another, so that a sweep does not resume across a change."""

import contextlib
import enum
import functools
import hashlib
import inspect
import numbers
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from npujax.ops.dtypes import DType
from npujax.simt.source import Source

_CONSTANTS = (numbers.Number, str, bytes, np.generic, np.dtype, enum.Enum, DType, type(None))


def code_of(function: Any) -> str:
    """Its code, the constants and arrays that it names, and the same of functions that it names or wraps.

    A list or dict is left out, since it may be a log or a cache.
    """
    return repr(list(_parts(function, set())))


def _parts(value: Any, seen: set[Any]) -> Iterator[object]:
    if isinstance(value, _CONSTANTS):
        yield value
    elif isinstance(value, np.ndarray):
        yield value.shape, value.dtype, hashlib.blake2b(value.tobytes()).digest()
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        yield from _parts(value.co_consts, seen)
    elif isinstance(value, tuple):
        yield [list(_parts(each, seen)) for each in value]
    elif isinstance(value, functools.partial):
        yield from _parts((value.func, value.args, *value.keywords.items()), seen)
    elif isinstance(value, FunctionType):
        if value not in seen:
            seen.add(value)
            yield from _parts((value.__code__, value.__defaults__, *_named(value)), seen)
    elif isinstance(source := inspect.getattr_static(value, "source", None), Source):
        yield from _parts(source._function, seen)
    elif inspect.ismethod(value):
        yield from _parts((value.__func__, *getattr(value.__self__, "__dict__", {}).items()), seen)
    elif callable(value):
        kind = value if isinstance(value, type) else type(value)
        yield getattr(value, "__name__", kind.__qualname__)
        with contextlib.suppress(OSError, TypeError):
            yield inspect.getsource(kind)
        if wrapped := getattr(value, "__wrapped__", None):
            yield from _parts(wrapped, seen)


def _named(function: FunctionType) -> Iterator[Any]:
    yield from (function.__kwdefaults__ or {}).items()
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it was never set
            yield cell.cell_contents
    for name in _names(function.__code__):
        value = function.__globals__.get(name)
        if not isinstance(value, FunctionType) or value.__globals__ is function.__globals__:
            yield value


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()
