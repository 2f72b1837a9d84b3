"""Places a kernel's tensors and tiles in buffers: one typed array for each set that shares bytes."""

from __future__ import annotations

from dataclasses import dataclass

from npujax.kernel import ir
from npujax.ops.dtypes import DType
from npujax.targets import UB_ALIGNMENT


@dataclass(frozen=True, eq=False)
class Buffer:
    """`cell` is the type of every view or, where types alias, an unsigned type as narrow as the narrowest."""

    allocations: tuple[ir.Allocation, ...]
    cell: DType

    @property
    def per_block(self) -> bool:
        return self.allocations[0].is_on_chip

    @property
    def start(self) -> int:
        return min(min(allocation.addresses) for allocation in self.allocations)

    @property
    def bytes(self) -> int:
        """Rounded up, so that each block's copy starts at a whole element of every type."""
        span = max(max(a.addresses) + a.slot_bytes for a in self.allocations) - self.start
        return span + -span % UB_ALIGNMENT


Layout = dict[ir.Allocation, Buffer]


def lay_out(program: ir.Module) -> Layout:
    """Give a buffer to each allocation that the kernel touches."""
    dtypes: dict[ir.Allocation, set[DType]] = {}
    for statement in ir.walk(program.body):
        for view in statement.views_read() + statement.views_written():
            dtypes.setdefault(view.allocation, {view.allocation.dtype}).add(view.dtype)
    for parameter in program.parameters:  # one array may have been passed as two types
        if isinstance(parameter.holds, ir.Allocation) and parameter.holds in dtypes:
            dtypes[parameter.holds].add(parameter.dtype)
    groups: list[tuple[ir.Allocation, ...]] = []
    for allocation in dtypes:
        touching = [group for group in groups if any(overlap(allocation, other) for other in group)]
        groups = [group for group in groups if group not in touching]
        groups.append((*(other for group in touching for other in group), allocation))
    layout: Layout = {}
    for group in groups:
        seen = set().union(*(dtypes[allocation] for allocation in group))
        narrowest = min(seen, key=lambda dtype: dtype.itemsize)
        layout |= dict.fromkeys(group, Buffer(group, narrowest if len(seen) == 1 else narrowest.unsigned))
    return layout


def written_by(body: ir.Body, layout: Layout) -> list[Buffer]:
    views = (view for statement in ir.walk(body) for view in statement.views_written())
    return list(dict.fromkeys(layout[view.allocation] for view in views))


def overlap(a: ir.Allocation, b: ir.Allocation) -> bool:
    pairs = ((x, y) for x in a.addresses for y in b.addresses)
    share_bytes = any(x < y + b.slot_bytes and y < x + a.slot_bytes for x, y in pairs)
    return a.is_on_chip and a.space == b.space and share_bytes
