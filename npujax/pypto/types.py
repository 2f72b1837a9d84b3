"""The types and enumerations that kernels are written with."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from types import ModuleType
from typing import Any

from npujax.diagnostics import error
from npujax.ops.dtypes import BY_NAME, U8, DType, Kind

RoundMode = Enum("RoundMode", "CAST_NONE CAST_RINT CAST_ROUND CAST_FLOOR CAST_CEIL CAST_TRUNC CAST_ODD")
MemorySpace = Enum("MemorySpace", "DDR Vec Mat Left Right Acc Bias Scaling ScaleLeft ScaleRight")
PipeType = Enum("PipeType", "MTE1 MTE2 MTE3 M V S FIX ALL")
TensorLayout = Enum("TensorLayout", "ND DN NZ ZN ZZ NN")
TilePad = Enum("TilePad", "null zero max min")
SyncCoreType = Enum("SyncCoreType", "AIV_ONLY AIC_ONLY MIX")
SyncAllMode = Enum("SyncAllMode", "HARD SOFT")
CrossCoreSyncMode = Enum("CrossCoreSyncMode", "INTER_BLOCK INTER_SUBBLOCK INTRA_BLOCK UNICAST_BLOCK")
ReluPreMode = Enum("ReluPreMode", "NormalRelu")
AccPhase = Enum("AccPhase", "Unspecified Partial Final")
STPhase = Enum("STPhase", "Unspecified Partial Final")
AtomicType = Enum("AtomicType", "AtomicNone AtomicAdd")
AccToVecMode = Enum("AccToVecMode", "SingleModeVec0 SingleModeVec1 DualModeSplitM DualModeSplitN")
FillPadMode = Enum("FillPadMode", "NORMAL EXPAND INPLACE")
QuantMode = Enum("QuantMode", "SYM ASYM")
CacheLine = Enum("CacheLine", "SINGLE_CACHE_LINE ENTIRE_DATA_CACHE")
DcciDst = Enum("DcciDst", "AUTO CACHELINE_ALL CACHELINE_UB CACHELINE_OUT CACHELINE_ATOMIC")
MemDsb = Enum("MemDsb", "ALL DDR UB SEQ")
TLoadL2Hint = Enum(
    "TLoadL2Hint",
    "NormalFirstVictim NormalLastVictim NormalPersistent NotAllocKeep NotAllocClean NotAllocDrop",
)
TStoreL2Hint = Enum("TStoreL2Hint", "NormalFirstVictim NormalLastVictim NormalPersistent NotAllocClean")
Direction = Enum("Direction", "Input Output")
Extent = Enum("Extent", "STATIC DYNAMIC")


class NpuArch(Enum):
    DAV_3510 = "3510"


class _CallableInt(int):
    """An integer that can also be called: `DType` has as attributes what PyPTO has as methods."""

    def __call__(self) -> int:
        return int(self)


class _TypeQueries:
    """The methods that every `pl.DT_*` has."""

    kind: Kind
    bits: int

    @property
    def is_float(self) -> Any:
        return _CallableInt(self.kind == "float")

    def get_bit(self) -> int:
        return int(self.bits)

    def is_int(self) -> bool:
        return self.kind in ("int", "uint")

    def is_signed_int(self) -> bool:
        return self.kind == "int"

    def is_unsigned_int(self) -> bool:
        return self.kind == "uint"

    is_signed = is_signed_int
    is_unsigned = is_unsigned_int


@dataclass(frozen=True)
class StorageType(_TypeQueries):
    """A `pl.DT_*` that the op tables do not have. Its elements are held as u8, and 4-bit ones in pairs."""

    name: str
    kind: Kind
    bits: int
    c_type: str = "unknown"

    def __repr__(self) -> str:
        return self.to_string()

    @property
    def is_packed(self) -> bool:
        """Whether two elements share a byte. The first is in the low half."""
        return self.bits == 4

    def to_string(self) -> str:
        return self.name.removeprefix("DT_").lower()

    def to_c_type_string(self) -> str:
        return self.c_type


INT4 = StorageType("DT_INT4", "int", _CallableInt(4))
UINT4 = StorageType("DT_UINT4", "uint", _CallableInt(4))
FP4 = StorageType("DT_FP4", "float", _CallableInt(4))
HF4 = StorageType("DT_HF4", "float", _CallableInt(4))
FP4E2M1 = StorageType("DT_FP4E2M1", "float", _CallableInt(4), "float4_e2m1x2_t")
FP4E1M2 = StorageType("DT_FP4E1M2", "float", _CallableInt(4), "float4_e1m2x2_t")
HF8 = StorageType("DT_HF8", "float", _CallableInt(8), "hifloat8_t")
FP8E8M0 = StorageType("DT_FP8E8M0", "float", _CallableInt(8), "float8_e8m0_t")
STORAGE_TYPES = (INT4, UINT4, FP4, HF4, FP4E2M1, FP4E1M2, HF8, FP8E8M0)

ElementType = DType | StorageType


def storage_of(dtype: object) -> StorageType | None:
    """Return a `pl.DT_*` if it is a storage type, and else None."""
    return dtype if isinstance(dtype, StorageType) else None


def held_as(dtype: DType | StorageType) -> DType:
    """Return the type of the op tables in which elements of a `pl.DT_*` are held."""
    return U8 if isinstance(dtype, StorageType) else BY_NAME[dtype.name]


def is_packed(dtype: object) -> bool:
    """Whether this is a `pl.DT_*` of four bits."""
    return isinstance(dtype, StorageType) and dtype.is_packed


class WithMembers(type):
    """The metaclass of `DataType`, through which the stand-ins refuse a member that npujax lacks."""


class DataType(_TypeQueries, DType, metaclass=WithMembers):
    """A `pl.DT_*`. It equals the `DType` of the same name, and adds PyPTO's methods."""

    @classmethod
    def of(cls, dtype: DType) -> DataType:
        """Return the `pl.DT_*` for a type of the op tables."""
        fields: dict[str, Any] = {
            field.name: getattr(dtype, field.name) for field in dataclasses.fields(dtype)
        }
        fields["bits"] = _CallableInt(8 * dtype.itemsize)
        return cls(**fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DType) and other.name == self.name

    __hash__ = DType.__hash__

    def to_string(self) -> str:
        return self.numpy.name.replace("float8_", "fp8").replace("bfloat", "bf").replace("float", "fp")

    __str__ = to_string

    def __format__(self, spec: str) -> str:
        """Return the short name, which npujax's messages use for every type."""
        return format(self.name, spec)

    def to_c_type_string(self) -> str:
        irregular = {"f16": "half", "f32": "float", "i1": "bool", "f8E4M3FN": "float8_e4m3_t"}
        return irregular.get(self.name, f"{self.numpy.name}_t")


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


class _Subscripted:
    """An annotation that keeps its subscripts. They are checked later, when an error can name the line."""

    def __init__(self, *items: Any, shape: Any = None, dtype: Any = None, layout: Any = None) -> None:
        self.items = tuple(item for item in (*items, shape, dtype, layout) if item is not None)

    def __class_getitem__(cls, items: Any) -> Any:
        return cls(*items) if isinstance(items, tuple) else cls(items)


class Tensor(_Subscripted):
    """`Tensor[[dims], dtype]`, then optionally a layout and a direction: a tensor in global memory."""


class Scalar:
    """`Scalar[dtype]`, which says what the bare `dtype` says."""

    def __class_getitem__(cls, dtype: Any) -> Any:
        return dtype


class Tile(_Subscripted):
    """`Tile[[rows, columns], dtype]`: the annotation of a variable or, in older releases, of a parameter."""


class Ptr(_Subscripted):
    """`Ptr[dtype]`: a bare address in global memory, for `make_tensor`."""


@dataclass(frozen=True)
class TileType:
    """The shape and element type of a tile. It allocates nothing."""

    shape: Sequence[int]
    dtype: DType | StorageType
    target_memory: MemorySpace = MemorySpace.Vec
    valid_shape: Sequence[int] | None = None
    layout: TensorLayout | None = None
    fractal: int | None = None
    pad: TilePad | int | None = None
    compact: int | None = None


@dataclass(frozen=True)
class TilingKeyField:
    """One field of a tiling key: a compile-time constant that the launch picks from `values`."""

    bits: int
    values: Sequence[int]


@dataclass(frozen=True)
class Intrinsic:
    """A `pl` function. The front end gives it meaning; Python cannot call it."""

    name: str

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise error("usage", f"pl.{self.name} can only be called inside a kernel")


def namespace(name: str, members: dict[str, Any]) -> Any:
    """Return `pl.<name>`, as a module with these members."""
    module = ModuleType(f"npujax.language.{name}")
    vars(module).update(members)
    return module
