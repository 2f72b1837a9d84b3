"""What a plan says of a PyPTO Pro kernel, and what the kernel does with each argument."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.resources import ub_capacity
from npujax.memory import layout
from npujax.pypto.definition import Variant
from npujax.pypto.kernel import Declaration
from npujax.pypto.types import is_integer
from npujax.runtime.plan import PlanEntry
from npujax.runtime.runnable import Parameter, Use
from npujax.targets import Target


@dataclass(frozen=True)
class LaunchReport:
    """One launch of a SIMT function."""

    name: str
    threads: int
    line: int


@dataclass(frozen=True)
class KernelEntry(PlanEntry):
    block_dim: int
    launches: tuple[LaunchReport, ...]

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "ops": dict(self.ops),
            "tiling": {"block_dim": self.block_dim},
            "launches": [asdict(launch) for launch in self.launches],
            "ub": self.ub.to_dict(),
        }

    def sections(self) -> dict[str, Sequence[str]]:
        return {"ops": [self.ops_text()], "tiling": [f"block_dim {self.block_dim}"]}


def entry_of(analysis: Analysis, target: Target, blocks: int) -> KernelEntry:
    launches = tuple(
        LaunchReport(statement.name, statement.threads, statement.at.line)
        for statement in analysis.statements
        if isinstance(statement, ir.Launch)
    )
    computes_on_tiles = any(isinstance(statement, ir.TileApply) for statement in analysis.statements)
    if not launches:
        kind = "SIMD"
    elif computes_on_tiles:
        kind = "SIMD+SIMT"
    else:
        kind = "SIMT"
    ops = Counter(filter(None, map(_op_name, analysis.statements)))
    return KernelEntry(analysis.module.name, kind, ops, _ub_map(analysis, target), blocks, launches)


def _op_name(statement: ir.Statement) -> str | None:
    """Scalar code is left out."""
    match statement:
        case ir.Launch():
            return f"{statement.name}[{statement.threads}]"
        case ir.Transfer():
            return statement.direction.value
        case ir.TileApply():
            return statement.name
        case ir.Atomic():
            return f"atomic_{statement.op}"
        case ir.Fill():
            return "init_output"
        case ir.Sync() if not statement.kind.startswith("auto_"):
            return statement.kind.value
    return "barrier" if isinstance(statement, ir.Barrier) else None


def _ub_map(analysis: Analysis, target: Target) -> layout.Layout:
    """Return the tiles where the author has placed them. Each is live throughout."""
    distinct = {(each.at, each.name, each.addresses): each for each in analysis.module.tiles}
    buffers = []
    offsets = []
    for tile in distinct.values():
        logical = math.prod(tile.shape) * tile.dtype.itemsize
        for slot, address in enumerate(tile.addresses):
            name = f"{tile.name}[{slot}]" if len(tile.addresses) > 1 else tile.name
            padded = layout.aligned(tile.slot_bytes)
            buffers.append(
                layout.Buffer(name, tile.dtype.name, tile.shape, logical, padded, 0, 0, tile.at.line)
            )
            offsets.append(address)
    return layout.Layout(ub_capacity(analysis, target), tuple(buffers), tuple(offsets))


def parameters(variant: Variant, analysis: Analysis | None) -> list[Parameter]:
    """Return the parameters. Only an analysis tells how a tensor is used; without one, all count as read."""
    used = uses(analysis) if analysis else {}
    return [
        Parameter(each.name, variant.element_type(each), _shape(each), used.get(each.name, "read"))
        for each in variant.declarations
    ]


def _shape(declaration: Declaration) -> tuple[int | str, ...] | None:
    if declaration.kind == "scalar":
        return None
    dims = declaration.dims or (...,)
    return tuple(int(dim) if is_integer(dim) else f"{declaration.name}.{n}" for n, dim in enumerate(dims))


def uses(analysis: Analysis) -> dict[str, Use]:
    found: dict[str, set[Use]] = {}
    for statement in analysis.statements:
        is_atomic = isinstance(statement, ir.Atomic) or getattr(statement, "direction", "") == "atomic_store"
        accesses: list[tuple[ir.View, Use]] = [(view, "read") for view in statement.views_read()]
        accesses += [(view, "written") for view in statement.views_written()]
        for view, use in accesses:
            if not view.allocation.is_on_chip:
                found.setdefault(view.allocation.name, set()).add("accumulated" if is_atomic else use)
    order: tuple[Use, ...] = ("read", "accumulated", "written")
    return {name: min(kinds, key=order.index) for name, kinds in found.items()}
