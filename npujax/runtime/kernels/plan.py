"""What is known of a PyPTO Pro kernel without running it: its plan, and what it does with each argument."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.resources import ub_capacity
from npujax.memory import layout
from npujax.pypto.definition import Variant
from npujax.pypto.kernel import Declaration
from npujax.pypto.types import is_integer
from npujax.runtime.parameters import Parameter, Use
from npujax.targets import Target


def plan_facts(analysis: Analysis, target: Target, mode: str, blocks: int) -> dict[str, Any]:
    program = analysis.module
    launches = [
        {"name": statement.name, "threads": statement.threads, "line": statement.at.line}
        for statement in analysis.statements
        if isinstance(statement, ir.Launch)
    ]
    computes_on_tiles = any(isinstance(statement, ir.TileApply) for statement in analysis.statements)
    kernel = {
        "name": program.name,
        "kind": ("SIMD+SIMT" if computes_on_tiles else "SIMT") if launches else "SIMD",
        "ops": dict(Counter(filter(None, map(_op_name, analysis.statements)))),
        "tiling": {"block_dim": blocks},
        "launches": launches,
        "ub": _ub_map(analysis, target).to_dict(),
    }
    return {"entry": program.name, "target": target.name, "mode": mode, "kernels": [kernel]}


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
    """The author has placed the tiles, and each is live throughout."""
    buffers, offsets = [], []
    for tile in {(each.at, each.name, each.addresses): each for each in analysis.module.tiles}.values():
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
    """Only a specialisation tells how a tensor is used; without one, all count as read."""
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
