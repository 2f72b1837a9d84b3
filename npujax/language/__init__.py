"""The names of `pypto_pro.language`: `import npujax.language as pl`. docs/pypto.md lists what they do."""

from typing import Any as _Any

from npujax.ops import dtypes as _dtypes
from npujax.pypto import intrinsics as _intrinsics
from npujax.pypto import types as _types
from npujax.pypto.pipeline import marks as _marks
from npujax.pypto.source import simt_function as _simt_function
from npujax.pypto.source import vector_function
from npujax.pypto.types import (
    AccPhase,
    AccToVecMode,
    AtomicType,
    CacheLine,
    CrossCoreSyncMode,
    DataType,
    DcciDst,
    FillPadMode,
    MemDsb,
    MemorySpace,
    PipeType,
    Ptr,
    QuantMode,
    ReluPreMode,
    RoundMode,
    Scalar,
    STPhase,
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
from npujax.pypto.unsupported import Unsupported as _Unsupported
from npujax.pypto.vf.enums import (
    BinType,
    CastLayout,
    DataCopyMode,
    DuplicatePos,
    HistType,
    IndexOrder,
    LoadDist,
    MaskPattern,
    MaskWidth,
    MemBarMode,
    MergeMode,
    PackPart,
    SaturateMode,
    SaturationFlagMode,
    SqueezeMode,
    StoreDist,
    VFRoundMode,
)
from npujax.pypto.vf.namespace import Vf
from npujax.runtime.kernels.jit import jit

_of = _types.DataType.of
DT_BOOL = _of(_dtypes.BOOL)
DT_INT8 = _of(_dtypes.I8)
DT_INT16 = _of(_dtypes.I16)
DT_INT32 = _of(_dtypes.I32)
DT_INT64 = _of(_dtypes.I64)
DT_UINT8 = _of(_dtypes.U8)
DT_UINT16 = _of(_dtypes.U16)
DT_UINT32 = _of(_dtypes.U32)
DT_UINT64 = _of(_dtypes.U64)
DT_FP16 = _of(_dtypes.F16)
DT_BF16 = _of(_dtypes.BF16)
DT_FP32 = _of(_dtypes.F32)
DT_FP8E4M3FN = _of(_dtypes.F8E4M3FN)
DT_FP8E5M2 = _of(_dtypes.F8E5M2)

ND = TensorLayout.ND
DN = TensorLayout.DN
NZ = TensorLayout.NZ
ZN = TensorLayout.ZN
ZZ = TensorLayout.ZZ
NN = TensorLayout.NN
STATIC = _types.Extent.STATIC
DYNAMIC = _types.Extent.DYNAMIC
Input = _types.Direction.Input
Output = _types.Direction.Output


def inline(function: _Any) -> _Any:
    """Return the function as it is: plain functions are inlined with or without this decorator."""
    return function


def _functions(prefix: str) -> dict[str, _Any]:
    """Return the functions of `pl.<prefix>` by name, or those of `pl` itself if the prefix is empty."""
    found: dict[str, _Any] = {}
    for full_name in (*_intrinsics.HANDLERS, *_intrinsics.UNSUPPORTED):
        namespace, _, name = full_name.rpartition(".")
        if namespace == prefix and full_name in _intrinsics.HANDLERS:
            found[name] = _types.Intrinsic(full_name)
        elif namespace == prefix:
            found[name] = _Unsupported(f"pl.{full_name}")
    return found


_OLDER_SIMT = {"function": _simt_function, "launch": _types.Intrinsic("simt.launch")}
simt = _types.namespace("simt", _functions("simt") | _OLDER_SIMT)
pipeline = _types.namespace("pipeline", {"PipelineConfig": _marks.PipelineConfig, "stage": _marks.stage})
system = _types.namespace("system", _functions("system"))

Layout = TensorLayout  # as the newest revisions call it
for _name, _missing in _functions("Layout").items():
    setattr(Layout, _name, _missing)

_STORAGE_TYPES = {each.name: each for each in _types.STORAGE_TYPES}
# `pl.DT_FP32` is also `pl.DataType.FP32`, and so on.
_ALL_TYPES = {name: value for name, value in globals().items() if name.startswith("DT_")} | _STORAGE_TYPES
for _name, _dtype in (_ALL_TYPES | {"DT_INDEX": DT_INT64}).items():
    setattr(DataType, _name.removeprefix("DT_"), _dtype)

_FROM_TABLES: dict[str, _Any] = _functions("") | _STORAGE_TYPES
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
    "NN",
    "NZ",
    "STATIC",
    "ZN",
    "ZZ",
    "AccPhase",
    "AccToVecMode",
    "AtomicType",
    "BinType",
    "CacheLine",
    "CastLayout",
    "CrossCoreSyncMode",
    "DataCopyMode",
    "DataType",
    "DcciDst",
    "DuplicatePos",
    "FillPadMode",
    "HistType",
    "IndexOrder",
    "Input",
    "Layout",
    "LoadDist",
    "MaskPattern",
    "MaskWidth",
    "MemBarMode",
    "MemDsb",
    "MemorySpace",
    "MergeMode",
    "Output",
    "PackPart",
    "PipeType",
    "Ptr",
    "QuantMode",
    "ReluPreMode",
    "RoundMode",
    "STPhase",
    "SaturateMode",
    "SaturationFlagMode",
    "Scalar",
    "SqueezeMode",
    "StoreDist",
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
    "VFRoundMode",
    "Vf",
    "inline",
    "jit",
    "pipeline",
    "simt",
    "system",
    "vector_function",
]  # fmt: skip
__all__ += list(_STORAGE_TYPES)
__all__ += [name for name, value in _FROM_TABLES.items() if isinstance(value, _types.Intrinsic)]
