"""Reads and writes one array: as `.npy`, as `.pt`, or as bare little-endian bytes."""

import io
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npujax.diagnostics import Error, error, optional_module, reading
from npujax.golden.numbers import Array, dtype_of
from npujax.ops.dtypes import BOOL, DTYPES, DType
from npujax.runtime.host import as_numpy

Shape = Sequence[int | None]  # None is a size that the file may decide

# What TTK calls a file: its role, its index, its type and, for a raw golden, its shape.
TTK_NAME = re.compile(
    r"(?P<role>input|scalar|golden)_(?P<index>\d+)_(?P<dtype>[a-z][a-z0-9]*(?:_[a-z0-9]+)*)"
    r"(?:__shape_(?P<shape>scalar|\d+(?:x\d+)*))?\.(?:bin|npy|pt)"
)
_BY_NUMPY_NAME = {dtype.numpy.name: dtype for dtype in DTYPES}
_NATIVE = ("float16", "float32", "float64")
_RAW = (".bin", ".raw", ".dat", ".data", "")
_HEADERS = {b"\x93NUMPY": ".npy", b"PK\x03\x04\x00\x00": ".pt"}


def read_array(path: Path, dtype: DType | None = None, shape: Shape | None = None) -> Array:
    """Return the array in a file, mapped and not read where it can be.

    `dtype` and `shape` tell what bare bytes hold. A file that says so itself is returned as it is.
    """
    named_dtype, named_shape = described_by_name(path)
    dtype = named_dtype or dtype
    shape = shape if named_shape is None else named_shape
    with reading(str(path)):
        if path.suffix.lower() in (".pt", ".pth"):
            return _as_rank(_read_torch(path), shape)
        if path.suffix.lower() == ".npy":
            return _as_rank(_read_npy(path, dtype), shape)
        if path.suffix.lower() in _RAW:
            return _read_raw(path, dtype, shape)
    raise _bad(path, "expected a file that ends in .npy, .pt or .bin")


def _as_rank(array: Array, shape: Shape | None) -> Array:
    """Return one element in the shape () or (1,), whichever is wanted. TTK stores rank 0 as (1,)."""
    if shape is not None and {array.shape, tuple(shape)} == {(), (1,)}:
        return array.reshape((1,) * len(shape))
    return array


def lacks_shape(path: Path) -> bool:
    return path.suffix.lower() in _RAW and described_by_name(path)[1] is None


def read_exactly(path: Path, dtype: DType, shape: Sequence[int]) -> Array:
    return conforming(read_array(path, dtype, shape), dtype, shape, file=str(path))


def conforming(array: Array, dtype: DType, shape: Sequence[int], file: str | None = None) -> Array:
    """Return the array if it has this type and shape, or raise an error.

    MLIR's integers have no sign, so one of the other signedness is read as its bits.
    """
    array = _as_rank(array, shape)
    if {array.dtype.kind, dtype.numpy.kind} == {"i", "u"} and array.itemsize == dtype.itemsize:
        array = array.view(dtype.numpy)
    if array.dtype != dtype.numpy or array.shape != tuple(shape):
        message = (
            f"expected {dtype.numpy.name} of shape {tuple(shape)}, "
            f"but found {array.dtype.name} of shape {array.shape}"
        )
        raise error("type" if array.dtype != dtype.numpy else "shape", message, file=file)
    return array


def described_by_name(path: Path) -> tuple[DType | None, tuple[int, ...] | None]:
    """Return the type and the shape that a TTK file's name states, each None if it does not."""
    named = TTK_NAME.fullmatch(path.name)
    if not named:
        return None, None
    dtype = _BY_NUMPY_NAME.get(named["dtype"])
    if not named["shape"]:
        return dtype, None
    sizes = [] if named["shape"] == "scalar" else named["shape"].split("x")
    return dtype, tuple(map(int, sizes))


def write_array(path: Path, array: Array) -> None:
    """Write the array in the format that the path's suffix names."""
    dtype = dtype_of(array)
    array = np.asarray(array, order="C")
    with path.open("wb") as file:
        if path.suffix == ".npy":  # NumPy has no name for bfloat16 and the 8-bit floats
            named = array.view(f"V{array.itemsize}") if _is_foreign(dtype) else array
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(named))
        if path.suffix == ".pt":
            torch = need_torch()
            same_bits = torch.from_numpy(array.view(dtype.signed.numpy).copy())
            packed = io.BytesIO()
            torch.save(same_bits.view(getattr(torch, dtype.numpy.name)), packed)
            file.write(packed.getbuffer())  # torch would turn a full disk's OSError into a RuntimeError
        else:  # `tofile`, which `np.save` also uses, does not always report a full disk
            file.write(array.reshape(-1).view(np.uint8).data)


def need_torch() -> Any:
    return optional_module("torch", "a .pt file")


def _bad(path: Path, message: str, help: str | None = None) -> Error:
    return error("file", message, file=str(path), help=help)


def _is_foreign(dtype: DType) -> bool:
    """Whether NumPy itself lacks the type, as it does bfloat16."""
    return dtype.is_float and dtype.numpy.name not in _NATIVE


def _read_npy(path: Path, dtype: DType | None) -> Array:
    try:
        with path.open("rb") as file:
            is_old = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
            shape, is_fortran, stored = read(file)
            start = file.tell()
    except OSError:
        raise
    except Exception as problem:  # NumPy passes on whatever parsing a damaged header raises
        raise _bad(path, f"expected a .npy header, but found none that is whole: {problem}") from None
    if stored.kind == "V" and dtype and _is_foreign(dtype) and stored.itemsize == dtype.itemsize:
        stored = dtype.numpy
    if stored.name not in _BY_NUMPY_NAME or min(shape, default=0) < 0:
        expected = dtype.numpy.name if dtype else "real numbers"
        hint = "name its type with --dtype" if stored.kind == "V" and not dtype else None
        raise _bad(path, f"expected {expected}, but found {stored.name} of shape {shape}", hint)
    array = _mapped(path, stored, shape[::-1] if is_fortran else shape, start)
    array = array.T if is_fortran else array
    return array if stored.isnative else array.astype(stored.newbyteorder("="))


def _read_raw(path: Path, dtype: DType | None, shape: Shape | None) -> Array:
    if path.is_dir():
        raise _bad(path, "expected a file, but found a folder")
    size = path.stat().st_size
    if dtype is None:
        raise _bad(path, "a raw file does not say what type it holds", "name it with --dtype")
    shape = (None,) if shape is None else shape
    row = dtype.itemsize * math.prod(each for each in shape if each is not None)
    if None in shape:
        if list(shape).count(None) > 1:
            raise _bad(path, "a raw file does not say what shape it holds", "give it with --shape")
        if row and size % row:
            raise _bad(path, f"expected a multiple of {row:,} bytes, but found {size:,}")
    with path.open("rb") as file:
        suffix = _HEADERS.get(file.read(6))
    if suffix and (size != row or None in shape):
        raise _bad(path, f"expected bare bytes, but found a {suffix} file", f"rename it to end in {suffix}")
    rows = size // max(row, 1)
    return _mapped(path, dtype.numpy, tuple(rows if each is None else each for each in shape), 0)


def _mapped(path: Path, stored: np.dtype[Any], shape: tuple[int, ...], start: int) -> Array:
    expected = math.prod(shape) * stored.itemsize
    found = path.stat().st_size - start
    if found != expected:
        message = f"expected {expected:,} bytes for {stored.name} of shape {shape}, but found {found:,}"
        raise _bad(path, message)
    if expected < 1 << 20:  # a mapping holds a file descriptor, and cannot be empty
        raw = np.fromfile(path, np.uint8, offset=start)
    else:
        raw = np.asarray(np.memmap(path, np.uint8, "r", start))
    if stored == BOOL.numpy and raw.size and raw.max() > 1:
        raise _bad(path, f"expected booleans as bytes of 0 or 1, but found {raw.max()}")
    return raw.view(stored).reshape(shape)


def _read_torch(path: Path) -> Array:
    torch = need_torch()
    with path.open("rb") as file:
        try:
            loaded = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as problem:  # a damaged archive raises errors of many kinds
            found = f"it is damaged, or holds other objects ({type(problem).__name__})"
            raise _bad(path, f"expected a tensor saved by torch.save, but {found}") from None
    while isinstance(loaded, list | tuple | dict) and len(loaded) == 1:
        (loaded,) = loaded.values() if isinstance(loaded, dict) else loaded
    if not isinstance(loaded, torch.Tensor):
        raise _bad(path, f"expected one tensor, but found a {type(loaded).__name__}")
    return as_numpy(loaded, str(path), None)
