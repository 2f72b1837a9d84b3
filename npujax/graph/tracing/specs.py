"""The shape and type of one argument of a traced function."""

import keyword
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from npujax.diagnostics import error
from npujax.ops.dtypes import BY_NAME, BY_NUMPY, DType

_TAKEN = ("min", "max", "mod", "floordiv")  # by JAX's expressions of sizes


@dataclass(frozen=True)
class Spec:
    shape: tuple[int | str, ...]
    dtype: DType


def spec(*shape: int | str, dtype: Any = "float32") -> Spec:
    """Describe an argument: `spec("N", 4096, dtype="float16")`. Axes of one name must be equally long."""
    return Spec(tuple(map(_size, shape)), _element_type(dtype))


def _size(size: Any) -> int | str:
    if isinstance(size, int | np.integer) and not isinstance(size, bool) and size >= 0:
        return int(size)
    is_name = isinstance(size, str) and re.fullmatch(r"[A-Za-z]\w*", size, re.ASCII)
    if is_name and not keyword.iskeyword(size) and size not in _TAKEN:
        return str(size)
    hint = 'give each axis a length or a name, as in spec("N", 4096, dtype="float16")'
    raise error("usage", f"{size!r} cannot be the size of an axis", help=hint)


def _element_type(dtype: Any) -> DType:
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    try:  # MLIR's names first: to NumPy, "i8" has 64 bits
        return BY_NAME[dtype] if isinstance(dtype, str) and dtype in BY_NAME else BY_NUMPY[np.dtype(dtype)]
    except (TypeError, KeyError):
        hint = f"the types are {', '.join(known.name for known in BY_NUMPY)}"
        raise error("type", f"{dtype!r} is no element type of a graph", help=hint) from None
