"""Describes the arguments of a traced function, each by its shape and its element type."""

import inspect
import keyword
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from npujax.diagnostics import error
from npujax.ops.dtypes import BY_NAME, BY_NUMPY, DType

_TAKEN = ("min", "max", "mod", "floordiv")  # the functions in symbolic sizes


@dataclass(frozen=True)
class Spec:
    shape: tuple[int | str, ...]
    dtype: DType

    @property
    def axis_names(self) -> tuple[str, ...]:
        """The name of each axis, with "" for a static one; empty if all are static."""
        names = tuple(size if isinstance(size, str) else "" for size in self.shape)
        return names if any(names) else ()


def spec(*shape: int | str, dtype: Any = "float32") -> Spec:
    """Describe an argument: `spec("N", 4096, dtype="float16")`. Axes of one name must be equally long."""
    return Spec(tuple(map(_size, shape)), _element_type(dtype))


def as_spec(given: Any) -> Spec:
    """Return a Spec as it is, or that of anything with a `shape` and a `dtype`."""
    if isinstance(given, Spec):
        return given
    if hasattr(given, "shape") and hasattr(given, "dtype"):
        return spec(*given.shape, dtype=given.dtype)
    hint = 'write spec("N", 4096, dtype="float16")'
    raise error("usage", f"{given!r} does not describe an argument", help=hint)


def parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    """Return the names of the first `count` positional parameters, or `arg0` and so on if there are fewer."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    return names[:count] if len(names) >= count else [f"arg{number}" for number in range(count)]


def _size(size: Any) -> int | str:
    if isinstance(size, int | np.integer) and not isinstance(size, bool) and size >= 0:
        return int(size)
    is_name = isinstance(size, str) and re.fullmatch(r"[A-Za-z]\w*", size, re.ASCII)
    if is_name and not keyword.iskeyword(size) and size not in _TAKEN:
        return str(size)
    hint = 'give each axis a length or a name, as in spec("N", 4096, dtype="float16")'
    raise error("usage", f"{size!r} cannot be the size of an axis", help=hint)


def _element_type(dtype: Any) -> DType:
    """Read a name or a type of MLIR, NumPy, JAX or PyTorch. PyTorch's are known by their names."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    try:  # MLIR's names first: to NumPy, "i8" has 64 bits
        return BY_NAME[dtype] if isinstance(dtype, str) and dtype in BY_NAME else BY_NUMPY[np.dtype(dtype)]
    except (TypeError, KeyError):
        hint = f"the types are {', '.join(known.name for known in BY_NUMPY)}"
        raise error("type", f"{dtype!r} is no element type of a graph", help=hint) from None
