"""Element types as plain data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

Kind = Literal["float", "int", "uint", "bool"]


@dataclass(frozen=True)
class DType:
    name: str
    kind: Kind
    bits: int
    numpy: np.dtype[Any]
    fraction_bits: int = 0  # floats only: the stored part of the significand
    has_infinity: bool = True  # floats only

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def bias(self) -> int:
        return (1 << (self.bits - self.fraction_bits - 2)) - 1

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        low = -(1 << (self.bits - 1)) if self.kind == "int" else 0
        return low, low + (1 << self.bits) - 1

    @property
    def signed(self) -> DType:
        """The signed integer type that fills the same bytes."""
        return BY_NAME[f"i{8 * self.itemsize}"]

    @property
    def unsigned(self) -> DType:
        """The unsigned integer type that fills the same bytes."""
        return BY_NAME[f"u{8 * self.itemsize}"]


BOOL = DType("i1", "bool", 1, np.dtype(np.bool_))
I8, I16, I32, I64 = (DType(f"i{n}", "int", n, np.dtype(f"int{n}")) for n in (8, 16, 32, 64))
U8, U16, U32, U64 = (DType(f"u{n}", "uint", n, np.dtype(f"uint{n}")) for n in (8, 16, 32, 64))
F8E4M3FN = DType("f8E4M3FN", "float", 8, np.dtype(ml_dtypes.float8_e4m3fn), 3, has_infinity=False)
F8E5M2 = DType("f8E5M2", "float", 8, np.dtype(ml_dtypes.float8_e5m2), 2)
F16 = DType("f16", "float", 16, np.dtype(np.float16), 10)
BF16 = DType("bf16", "float", 16, np.dtype(ml_dtypes.bfloat16), 7)
F32 = DType("f32", "float", 32, np.dtype(np.float32), 23)
F64 = DType("f64", "float", 64, np.dtype(np.float64), 52)

DTYPES = (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F8E4M3FN, F8E5M2, F16, BF16, F32, F64)
BY_NAME = {dtype.name: dtype for dtype in DTYPES}
BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES}


def nearest_float(value: float, dtype: DType) -> np.ndarray[Any, Any]:
    """Round a Python float once, ties to even. ml_dtypes alone would round twice, through float32."""
    if math.isfinite(value) and dtype.bits < 64:
        last_place = max(math.frexp(value)[1] - 1, 1 - dtype.bias) - dtype.fraction_bits
        in_last_places = round(math.ldexp(value, -last_place))
        value = math.copysign(in_last_places * 2.0**last_place, value)
    with np.errstate(over="ignore"):
        return np.asarray(value, np.float64).astype(dtype.numpy)
