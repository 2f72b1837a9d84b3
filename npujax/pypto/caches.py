"""`pl.system.dcci`, which changes no result here. The checker needs to know which lines it writes back."""

from __future__ import annotations

from typing import Any

from npujax.kernel import ir
from npujax.memory.events import SyncKind
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ZERO, TensorValue, TileValue, integers, member
from npujax.pypto.tensors import make_ptr
from npujax.pypto.terms import Term, dot
from npujax.pypto.types import CacheLine, DcciDst
from npujax.targets import CACHE_LINE_BYTES


def dcci(
    build: Builder,
    target: Any,
    offset: Any = None,
    *,
    cache_line: Any = CacheLine.ENTIRE_DATA_CACHE,
    dst: Any = DcciDst.AUTO,
) -> None:
    """`offset` is an index for each axis of a tensor, or a number of elements."""
    scope = member(build, dst, DcciDst, "dst")
    is_whole = member(build, cache_line, CacheLine, "cache_line") is CacheLine.ENTIRE_DATA_CACHE
    is_tile = isinstance(target, TileValue)
    if scope is DcciDst.CACHELINE_UB or (is_tile and (scope is DcciDst.AUTO or not is_whole)):
        return
    if is_whole:
        build.emit(ir.Sync, SyncKind.DCCI)
        return
    pointer = make_ptr(build, target)
    if isinstance(target, TensorValue) and isinstance(offset, tuple):
        elements = dot(build, integers(build, offset, len(target.strides), "the offset"), target.strides)
    else:
        elements = Term(build, ZERO if offset is None else scalars.integer(build, offset, "the offset"))
    line = (elements * pointer.dtype.itemsize + pointer.offset) // CACHE_LINE_BYTES
    build.emit(ir.Sync, SyncKind.DCCI, (), (line.value,), pointer.allocation)
