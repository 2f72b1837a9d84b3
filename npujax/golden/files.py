"""Reads and writes one array as `.npy`."""

from pathlib import Path
from typing import Any

import numpy as np

from npujax.diagnostics import error
from npujax.ops.dtypes import DType

Array = np.ndarray[Any, Any]

_NATIVE = ("float16", "float32", "float64")


def read_array(path: Path, dtype: DType) -> Array:
    """NumPy saves bfloat16 and the 8-bit floats as bare bytes; `dtype` says what such a file holds."""
    try:
        array: Array = np.lib.format.open_memmap(path, "r")
    except OSError as problem:
        raise error("file", f"cannot read it: {problem.strerror}", file=str(path)) from None
    except ValueError as problem:
        raise error("file", f"this is no whole .npy array: {problem}", file=str(path)) from None
    if array.dtype.kind == "V" and dtype.is_float and dtype.numpy.name not in _NATIVE:
        array = array.view(dtype.numpy) if array.itemsize == dtype.itemsize else array
    return np.array(array, order="C")


def write_array(path: Path, array: Array) -> None:
    is_native = array.dtype.kind != "f" or array.dtype.name in _NATIVE
    np.save(path, array if is_native else array.view(f"V{array.itemsize}"), allow_pickle=False)
