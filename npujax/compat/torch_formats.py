"""`torch_npu.npu_format_cast` and its kin. Of a card's own formats, only NZ is supported."""

from __future__ import annotations

import enum
import math
from typing import Any

import torch

from npujax.diagnostics import error
from npujax.runtime.nz_storage import NZ_STORAGES, NzSize


class Format(enum.IntEnum):
    NCHW = 0
    NHWC = 1
    ND = 2
    FRACTAL_NZ = 29
    NCDHW = 30


def npu_format_cast(tensor: Any, acl_format: Any) -> Any:
    """Return a copy with the same values in a format, or in that of another tensor."""
    wanted = get_npu_format(acl_format) if isinstance(acl_format, torch.Tensor) else acl_format
    if wanted not in list(Format):
        hint = "use 2 for ND, or 29 for NZ"
        raise error("unsupported", f"npu_format_cast to the format {wanted} is not supported", help=hint)
    if wanted == Format.FRACTAL_NZ:
        return in_nz(tensor)
    return tensor.new_empty(tensor.shape).copy_(tensor)


def npu_format_cast_(tensor: Any, acl_format: Any) -> Any:
    tensor.data = npu_format_cast(tensor, acl_format)
    return tensor


def get_npu_format(tensor: Any) -> Format:
    return Format.FRACTAL_NZ if tensor.untyped_storage() in NZ_STORAGES else Format.ND


def empty_with_format(size: Any, *, acl_format: Any = Format.ND, **options: Any) -> Any:
    return npu_format_cast(torch.empty(size, **options), acl_format)


def in_nz(tensor: Any) -> Any:
    """Return a copy whose storage has room for whole fractals. A vector counts as one row."""
    shape: list[int] = [1, 1, *tensor.shape]
    *batch, rows, columns = shape
    size = NzSize(math.prod(batch), rows, columns * tensor.element_size())
    flat = tensor.new_empty(math.prod(size.padded) // tensor.element_size())
    if tensor.numel():
        NZ_STORAGES[flat.untyped_storage()] = size
    return flat[: tensor.numel()].view(tensor.shape).copy_(tensor)


MEMBERS = {
    each.__name__: each
    for each in (Format, npu_format_cast, npu_format_cast_, get_npu_format, empty_with_format)
}
