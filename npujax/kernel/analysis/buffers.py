"""Places a kernel's tensors and tiles in buffers: one typed array for each set that shares bytes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from npujax.kernel import ir
from npujax.ops.dtypes import DType
from npujax.ops.sizes import round_up
from npujax.targets import Owner

_WIDEST_ELEMENT = 8  # bytes


@dataclass(frozen=True, eq=False)
class Buffer:
    """Allocations that overlap. An engine holds them in one flat array, whose elements are called *cells*.

    A cell has the type that all views of the buffer have. If they differ, it is an unsigned integer as narrow
    as the narrowest, and a wider element spans several cells.
    """

    allocations: tuple[ir.Allocation, ...]
    cell: DType
    has_floats_as_bits: bool  # whether some view sees floats of up to 32 bits in its integer cells

    @property
    def owner(self) -> Owner:
        return self.allocations[0].space.owner

    @property
    def is_on_chip(self) -> bool:
        return self.allocations[0].is_on_chip

    @property
    def start(self) -> int:
        return min(min(allocation.addresses) for allocation in self.allocations)

    @property
    def bytes(self) -> int:
        """The size of one copy, rounded up so that the next starts at a whole element of every type."""
        end = max(max(allocation.addresses) + allocation.slot_bytes for allocation in self.allocations)
        return round_up(end - self.start, max(self.allocations[0].space.alignment, _WIDEST_ELEMENT))


Layout = dict[ir.Allocation, Buffer]


def lay_out(module: ir.Module) -> Layout:
    """Give a buffer to each allocation that the kernel touches."""
    dtypes = _types_seen(module)
    groups: list[tuple[ir.Allocation, ...]] = []
    for allocation in dtypes:
        touching = [group for group in groups if any(overlap(allocation, other) for other in group)]
        groups = [group for group in groups if group not in touching]
        groups.append((*itertools.chain(*touching), allocation))
    layout: Layout = {}
    for group in groups:
        seen = set().union(*(dtypes[allocation] for allocation in group))
        narrowest = min(seen, key=lambda dtype: dtype.itemsize)
        cell = narrowest if len(seen) == 1 else narrowest.unsigned
        has_floats_as_bits = len(seen) > 1 and any(dtype.is_float and dtype.bits <= 32 for dtype in seen)
        layout |= dict.fromkeys(group, Buffer(group, cell, has_floats_as_bits))
    return layout


def _types_seen(module: ir.Module) -> dict[ir.Allocation, set[DType]]:
    dtypes: dict[ir.Allocation, set[DType]] = {}
    for statement in ir.walk(module.body):
        for _, view in statement.effects():
            dtypes.setdefault(view.allocation, {view.allocation.dtype}).add(view.dtype)
    for parameter in module.parameters:  # one array may have been passed as two types
        if isinstance(parameter.holds, ir.Allocation) and parameter.holds in dtypes:
            dtypes[parameter.holds].add(parameter.dtype)
    return dtypes


def written_by(body: ir.Body, layout: Layout) -> list[Buffer]:
    views = (view for statement in ir.walk(body) for view in statement.views_written())
    return list(dict.fromkeys(layout[view.allocation] for view in views))


def overlap(a: ir.Allocation, b: ir.Allocation) -> bool:
    """Whether two tiles share a byte. Tensors give False, since overlapping ones are one allocation."""
    if not a.is_on_chip or a.space != b.space:
        return False
    pairs = itertools.product(a.addresses, b.addresses)
    return any(x < y + b.slot_bytes and y < x + a.slot_bytes for x, y in pairs)
