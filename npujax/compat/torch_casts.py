"""`torch_npu.npu_dtype_cast`, which also knows HF8. torch holds a tensor of that type as bytes."""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy as np

from npujax.diagnostics import error
from npujax.ops.modes import Rounding

ExtraType = Enum("ExtraType", "hifloat8")


def npu_dtype_cast(tensor: Any, dtype: Any, input_dtype: Any = None) -> Any:
    """Return the tensor in another type. `input_dtype` says that its bytes are HF8."""
    import torch

    from npujax.ops import codes

    if input_dtype is ExtraType.hifloat8:
        values = codes.VALUES["hf8"][tensor.view(torch.uint8).cpu().numpy()]
        tensor = torch.tensor(values, dtype=torch.float32, device=tensor.device)
    elif input_dtype not in (None, tensor.dtype):
        raise error("unsupported", f"npu_dtype_cast with input_dtype={input_dtype} is not supported")
    if dtype is not ExtraType.hifloat8:
        return tensor.to(dtype)
    values = tensor.detach().cpu().double().numpy()
    found = codes.rounded_codes(values, "hf8", Rounding.ROUND, saturates=False)
    return torch.tensor(found.astype(np.uint8), device=tensor.device)


MEMBERS = {"npu_dtype_cast": npu_dtype_cast, "hifloat8": ExtraType.hifloat8}
