"""Stands in for the function of `torch_npu` that prepares the words of a Scaling tile."""

from typing import Any

from npujax.diagnostics import error
from npujax.pypto.cube.way_out import OFFSET_BIT, OFFSET_WIDTH, SIGN_BIT

_FACTOR_MASK = 0xFFFFE000  # the top 19 bits of a float32


def npu_trans_quant_param(scale: Any, offset: Any = None, round_mode: int = 0) -> Any:
    """Return an int64 tensor with a word for each factor and offset. Each word asks for a signed result."""
    import torch

    if round_mode:
        raise error("unsupported", "torch_npu.npu_trans_quant_param is supported only with round_mode=0")
    words = scale.float().view(torch.int32).long() & _FACTOR_MASK | 1 << SIGN_BIT
    if offset is None:
        return words
    limit = 1 << OFFSET_WIDTH - 1
    field = offset.round().clamp(-limit, limit - 1).long() % (1 << OFFSET_WIDTH)
    return words | field << OFFSET_BIT


MEMBERS = {"npu_trans_quant_param": npu_trans_quant_param}
