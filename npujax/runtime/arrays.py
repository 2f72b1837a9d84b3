"""Checks that a caller's arguments have exactly the declared types. Nothing is converted in silence."""

import numbers
import sys
from typing import Any

import ml_dtypes
import numpy as np

from npujax.diagnostics import Location, error
from npujax.ops.dtypes import BOOL, BY_NUMPY, F64, I8, U8, DType, nearest_float


def is_traced(value: object) -> bool:
    jax = sys.modules.get("jax")  # planning must not load JAX; if nothing has, there are no tracers
    return jax is not None and isinstance(value, jax.core.Tracer)


def tensor_argument(
    value: Any, dtype: DType, name: str, at: Location | None, *, float64: bool = False
) -> Any:
    """Return a NumPy or JAX array of `dtype`, or of float64 for a float in float64 mode.

    An integer array of the same width and the other signedness is read as its bits. So are bytes that
    stand for FP8 numbers, and E8M0 scales, which are held as bytes.
    """
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise error("type", f"{name} is a masked array", at, help="pass its .filled()")
    try:
        array = value if hasattr(value, "__array_namespace__") or is_traced(value) else np.asarray(value)
    except ValueError as problem:
        raise error("type", f"{name} is no array: {problem}", at) from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    given = BY_NUMPY.get(array.dtype)
    if given == dtype or (float64 and dtype.is_float and given == F64):
        return array
    if given is not None and {given.kind, dtype.kind} == {"int", "uint"} and given.bits == dtype.bits:
        return array.view(dtype.numpy)
    are_fp8_codes = given in (I8, U8) and dtype.is_float and dtype.bits == 8
    if are_fp8_codes or (dtype == U8 and array.dtype == ml_dtypes.float8_e8m0fnu):
        return array.view(dtype.numpy)
    hint = f"convert it with .astype({dtype.numpy.name!r})"
    if array.dtype in (ml_dtypes.float4_e2m1fn, ml_dtypes.int4, ml_dtypes.uint4):
        hint = "pack two to a byte: with c = x.view('uint8') & 15, pass c[..., ::2] | c[..., 1::2] << 4"
    if dtype.bits == 64 and given is not None and given.bits == 32 and not isinstance(array, np.ndarray):
        hint = (
            "JAX narrows 64-bit arrays unless 64-bit types are on: "
            "pass a NumPy array outside jit, or work under `with jax.enable_x64(True):`"
        )
    raise error("type", f"{name} must be {dtype.numpy.name}, but is {array.dtype.name}", at, help=hint)


def scalar_argument(
    value: Any, dtype: DType, name: str, at: Location | None, *, float64: bool = False
) -> Any:
    """Return a rank-0 array of `dtype`. A Python number is converted, if `dtype` has such a value."""
    if is_traced(value) and value.weak_type and value.dtype != dtype.numpy and not float64:
        # `jit` has already rounded this Python number to 32 bits, so it could differ from an eager call.
        hint = f"pass a NumPy {dtype.numpy.name} scalar, or close over the number"
        raise error(
            "type", f"{name} must be {dtype.numpy.name}, but JAX made it {value.dtype}", at, help=hint
        )
    if not isinstance(value, numbers.Real | np.bool_) or getattr(value, "dtype", None) == dtype.numpy:
        array = tensor_argument(value, dtype, name, at, float64=float64)
        if array.shape:
            raise error("shape", f"{name} is a scalar, but got an array of shape {array.shape}", at)
        return array
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise error("type", f"{name} does not fit in {dtype.bits} bits", at)
    if dtype.is_float:
        return np.asarray(value, np.float64) if float64 else nearest_float(float(value), dtype)
    if not isinstance(value, numbers.Integral | np.bool_):
        raise error("type", f"{name} must be an integer, but is {value!r}", at)
    number = int(value)
    least = 0 if dtype == BOOL else dtype.signed.limits[0]  # either signedness is read as its bits
    if not least <= number < 1 << dtype.bits:
        raise error("type", f"{name} is {number}, which does not fit in {dtype.bits} bits", at)
    return np.asarray(number % (1 << dtype.bits), dtype.unsigned.numpy).view(dtype.numpy)
