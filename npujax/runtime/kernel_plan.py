"""What is known of a PyPTO Pro kernel without running it: its plan, and what it does with each argument."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from npujax.memory import layout
from npujax.runtime.parameters import Parameter, Use
from npujax.simt import ir
from npujax.simt.definition import Variant
from npujax.simt.facts import Facts
from npujax.simt.frontend.kernel import Declaration
from npujax.simt.resources import ub_capacity
from npujax.simt.types import is_integer
from npujax.targets import Target


def plan_facts(facts: Facts, target: Target, mode: str, blocks: int) -> dict[str, Any]:
    program = facts.program
    launches = [
        {"name": statement.name, "threads": statement.threads, "line": statement.at.line}
        for statement in facts.statements
        if isinstance(statement, ir.Launch)
    ]
    computes_on_tiles = any(isinstance(statement, ir.TileApply) for statement in facts.statements)
    kernel = {
        "name": program.name,
        "kind": ("SIMD+SIMT" if computes_on_tiles else "SIMT") if launches else "SIMD",
        "ops": dict(Counter(filter(None, map(_op_name, facts.statements)))),
        "tiling": {"block_dim": blocks},
        "launches": launches,
        "ub": _ub_map(facts, target).to_dict(),
    }
    return {"entry": program.name, "target": target.name, "mode": mode, "kernels": [kernel]}


def _op_name(statement: ir.Statement) -> str | None:
    """Scalar code is left out."""
    match statement:
        case ir.Launch():
            return f"{statement.name}[{statement.threads}]"
        case ir.Transfer():
            return statement.direction
        case ir.TileApply():
            return statement.name
        case ir.Atomic():
            return f"atomic_{statement.op}"
        case ir.Fill():
            return "init_output"
        case ir.Sync() if not statement.name.startswith("auto_"):
            return statement.name
    return "barrier" if isinstance(statement, ir.Barrier) else None


def _ub_map(facts: Facts, target: Target) -> layout.Layout:
    """The author has placed the tiles, and each is live throughout."""
    buffers, offsets = [], []
    for tile in {(each.at, each.name, each.addresses): each for each in facts.program.tiles}.values():
        logical = math.prod(tile.shape) * tile.dtype.itemsize
        for slot, address in enumerate(tile.addresses):
            name = f"{tile.name}[{slot}]" if len(tile.addresses) > 1 else tile.name
            padded = layout.aligned(tile.slot_bytes)
            buffers.append(
                layout.Buffer(name, tile.dtype.name, tile.shape, logical, padded, 0, 0, tile.at.line)
            )
            offsets.append(address)
    return layout.Layout(ub_capacity(facts, target), tuple(buffers), tuple(offsets))


def parameters(variant: Variant, facts: Facts | None) -> list[Parameter]:
    """Only a specialisation tells how a tensor is used; without one, all count as read."""
    used = uses(facts) if facts else {}
    return [
        Parameter(each.name, variant.element_type(each), _shape(each), used.get(each.name, "read"))
        for each in variant.declarations
    ]


def _shape(declaration: Declaration) -> tuple[int | str, ...] | None:
    if declaration.kind == "scalar":
        return None
    dims = declaration.dims or (...,)
    return tuple(int(dim) if is_integer(dim) else f"{declaration.name}.{n}" for n, dim in enumerate(dims))


def uses(facts: Facts) -> dict[str, Use]:
    found: dict[str, set[Use]] = {}
    for statement in facts.statements:
        is_atomic = isinstance(statement, ir.Atomic) or getattr(statement, "direction", "") == "atomic_store"
        accesses: list[tuple[ir.View, Use]] = [(view, "read") for view in ir.views_read(statement)]
        accesses += [(view, "written") for view in ir.views_written(statement)]
        for view, use in accesses:
            if view.allocation.space == "GM":
                found.setdefault(view.allocation.name, set()).add("accumulated" if is_atomic else use)
    order: tuple[Use, ...] = ("read", "accumulated", "written")
    return {name: min(kinds, key=order.index) for name, kinds in found.items()}
