"""`torch_npu.npu_dtype_cast`, which also knows the storage types. torch holds a tensor of those as bytes."""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy as np

from npujax.diagnostics import error
from npujax.ops.modes import Rounding
from npujax.pypto import types


class ExtraType(Enum):
    """The types that `torch_npu` adds to those of torch."""

    hifloat8 = types.HF8
    float8_e8m0fnu = types.FP8E8M0
    float4_e2m1fn_x2 = types.FP4E2M1
    float4_e1m2fn_x2 = types.FP4E1M2


_ROUNDINGS = {types.HF8: Rounding.ROUND, types.FP8E8M0: Rounding.TRUNC}  # FP4 rounds to even


def npu_dtype_cast(tensor: Any, dtype: Any, input_dtype: Any = None) -> Any:
    """Return the tensor in another type. `input_dtype` says that its bytes are those of an `ExtraType`."""
    import torch

    if isinstance(input_dtype, ExtraType):
        numbers = _decoded(tensor.view(torch.uint8).cpu().numpy(), input_dtype.value)
        tensor = torch.tensor(numbers, dtype=torch.float32, device=tensor.device)
    elif input_dtype not in (None, tensor.dtype):
        raise error("unsupported", f"npu_dtype_cast with input_dtype={input_dtype} is not supported")
    if not isinstance(dtype, ExtraType):
        return tensor.to(dtype)
    return torch.tensor(_encoded(tensor.detach().cpu().double().numpy(), dtype.value), device=tensor.device)


def _decoded(stored: Any, storage: types.StorageType) -> Any:
    from npujax.ops.codes import VALUES

    if storage.is_packed:
        stored = np.stack([stored & 15, stored >> 4], -1).reshape(*stored.shape[:-1], -1)
    return VALUES[storage.to_string()][stored]


def _encoded(numbers: Any, storage: types.StorageType) -> Any:
    from npujax.ops.codes import rounded_codes

    rounding = _ROUNDINGS.get(storage, Rounding.RINT)
    codes = rounded_codes(numbers, storage.to_string(), rounding, saturates=False).astype(np.uint8)
    if not storage.is_packed:
        return codes
    if not codes.ndim or codes.shape[-1] % 2:
        message = f"npu_dtype_cast to {storage} needs an even last axis, but the shape is {list(codes.shape)}"
        raise error("shape", message, help="pad it: two elements share a byte")
    return codes[..., 0::2] | codes[..., 1::2] << 4


MEMBERS = {"npu_dtype_cast": npu_dtype_cast, **ExtraType.__members__}
