"""Emits conversions between numbers and the codes of a storage type. Each code is a u8, even of 4 bits."""

from __future__ import annotations

from npujax.kernel import ir
from npujax.ops.dtypes import U8, DType
from npujax.ops.modes import Rounding
from npujax.pypto.builder import Builder
from npujax.pypto.types import FP4, HF4, StorageType


def encode(
    build: Builder, value: ir.Value, storage: StorageType, rounding: Rounding, *, saturates: bool
) -> ir.Var:
    """Return the code of each element. If it `saturates`, NaN gives 0. FP4 and E8M0 always clamp."""
    result = ir.Var(U8, value.shape)
    format = _format(build, storage)
    return build.call("encode", [value], result, format=format, rounding=rounding, saturates=saturates)


def decode(build: Builder, codes: ir.Value, storage: StorageType, dtype: DType) -> ir.Var:
    """Return the numbers that codes stand for, in a type that holds them all."""
    return build.call(
        "decode", [codes], ir.Var(dtype, codes.shape), format=_format(build, storage), dtype=dtype
    )


def pack(build: Builder, codes: ir.Value, axis: int) -> ir.Var:
    """Return each two 4-bit codes along an axis as one byte."""
    shape = tuple(size // 2 if number == axis else size for number, size in enumerate(codes.shape))
    return build.call("pack_nibbles", [codes], ir.Var(U8, shape), axis=axis)


def unpack(build: Builder, pairs: ir.Value, axis: int) -> ir.Var:
    """Return each byte as two 4-bit codes along an axis, the low half first."""
    shape = tuple(size * 2 if number == axis else size for number, size in enumerate(pairs.shape))
    return build.call("unpack_nibbles", [pairs], ir.Var(U8, shape), axis=axis)


def _format(build: Builder, storage: StorageType) -> str:
    if storage in (FP4, HF4):
        message = f"no encoding is published for pl.{storage.name}, so it can be moved but not converted"
        raise build.refuse("unsupported", message, help="use pl.DT_FP4E2M1 or pl.DT_FP4E1M2")
    return storage.to_string()
