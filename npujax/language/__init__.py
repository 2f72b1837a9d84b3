"""The names of `pypto_pro.language`: `import npujax.language as pl`. docs/pypto.md lists what they do."""

from types import SimpleNamespace as _Namespace
from typing import Any as _Any

from npujax.ops import dtypes as _dtypes
from npujax.pypto import intrinsics as _intrinsics
from npujax.pypto import types as _types
from npujax.pypto.source import simt_function as _simt_function
from npujax.pypto.source import vector_function
from npujax.pypto.types import (
    AtomicType,
    CacheLine,
    DcciDst,
    FillPadMode,
    MemDsb,
    MemorySpace,
    PipeType,
    Ptr,
    QuantMode,
    RoundMode,
    SyncAllMode,
    SyncCoreType,
    Tensor,
    TensorLayout,
    Tile,
    TilePad,
    TileType,
    TilingKeyField,
    TLoadL2Hint,
    TStoreL2Hint,
)
from npujax.runtime.kernels.jit import jit

_of = _types.DataType.of
DT_BOOL = _of(_dtypes.BOOL)
DT_INT8, DT_INT16, DT_INT32, DT_INT64 = map(_of, (_dtypes.I8, _dtypes.I16, _dtypes.I32, _dtypes.I64))
DT_UINT8, DT_UINT16, DT_UINT32, DT_UINT64 = map(_of, (_dtypes.U8, _dtypes.U16, _dtypes.U32, _dtypes.U64))
DT_FP16, DT_BF16, DT_FP32 = map(_of, (_dtypes.F16, _dtypes.BF16, _dtypes.F32))
DT_FP8E4M3FN, DT_FP8E5M2 = map(_of, (_dtypes.F8E4M3FN, _dtypes.F8E5M2))
ND, DN, NZ = TensorLayout.ND, TensorLayout.DN, TensorLayout.NZ
STATIC, DYNAMIC = _types.Extent.STATIC, _types.Extent.DYNAMIC
Input, Output = _types.Direction.Input, _types.Direction.Output

_STORAGE_ONLY = ("INT4", "UINT4", "FP4", "FP4E2M1", "FP4E1M2", "HF4", "HF8", "FP8E8M0")


def inline(function: _Any) -> _Any:
    """Plain functions are inlined with or without it."""
    return function


def _functions(prefix: str) -> dict[str, _types.Intrinsic]:
    names = [
        name
        for name in (*_intrinsics.HANDLERS, *_intrinsics.UNSUPPORTED)
        if name.rpartition(".")[0] == prefix
    ]
    return {name.rpartition(".")[2]: _types.Intrinsic(name, name in _intrinsics.HANDLERS) for name in names}


simt = _Namespace(**_functions("simt"), function=_simt_function, launch=_types.Intrinsic("simt.launch"))
system = _Namespace(**_functions("system"))

_FROM_TABLES: dict[str, _Any] = _functions("") | {
    f"DT_{n}": _types.StorageType(f"DT_{n}") for n in _STORAGE_ONLY
}
del _FROM_TABLES["TileType"]  # a class, so that host code can make one too


def __getattr__(name: str) -> _Any:
    if name not in _FROM_TABLES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _FROM_TABLES[name]


def __dir__() -> list[str]:
    return __all__


__all__ = [
    "DN",
    "DT_BF16",
    "DT_BOOL",
    "DT_FP8E4M3FN",
    "DT_FP8E5M2",
    "DT_FP16",
    "DT_FP32",
    "DT_INT8",
    "DT_INT16",
    "DT_INT32",
    "DT_INT64",
    "DT_UINT8",
    "DT_UINT16",
    "DT_UINT32",
    "DT_UINT64",
    "DYNAMIC",
    "ND",
    "NZ",
    "STATIC",
    "AtomicType",
    "CacheLine",
    "DcciDst",
    "FillPadMode",
    "Input",
    "MemDsb",
    "MemorySpace",
    "Output",
    "PipeType",
    "Ptr",
    "QuantMode",
    "RoundMode",
    "SyncAllMode",
    "SyncCoreType",
    "TLoadL2Hint",
    "TStoreL2Hint",
    "Tensor",
    "TensorLayout",
    "Tile",
    "TilePad",
    "TileType",
    "TilingKeyField",
    "inline",
    "jit",
    "simt",
    "system",
    "vector_function",
]  # fmt: skip
__all__ += [name for name, value in _FROM_TABLES.items() if getattr(value, "supported", False)]
