"""What a plan says of a PyPTO Pro kernel, and what the kernel does with each argument."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.copies import scale_arguments
from npujax.kernel.analysis.resources import capacity
from npujax.kernel.analysis.tile_ops import is_tile_op
from npujax.memory import layout
from npujax.pypto.definition import Variant
from npujax.pypto.parameters import Declaration
from npujax.pypto.types import FP4, HF4, is_integer, is_packed, storage_of
from npujax.runtime.kernels.engine import EngineReport
from npujax.runtime.plan import PlanEntry
from npujax.runtime.runnable import SCALE_WORDS, USES, Parameter, Use
from npujax.targets import UB, CoreKind, Pipe, Space, Target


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
    cube_memories: Mapping[str, layout.Layout]  # those that have tiles, by name
    # Called on demand, since it evaluates the kernel's indices, which may take a second.
    find_engine: Callable[[], EngineReport] = field(repr=False, compare=False)

    @cached_property
    def engine(self) -> EngineReport:
        return self.find_engine()

    @property
    def tiling(self) -> dict[str, int]:
        return {"block_dim": self.block_dim}

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "ops": dict(self.ops),
            "tiling": self.tiling,
            "launches": [asdict(launch) for launch in self.launches],
            "engine": {"name": self.engine.name, "reasons": list(self.engine.reasons)},
            **self.maps_to_dict(),
        }

    def other_memories(self) -> Mapping[str, layout.Layout]:
        return self.cube_memories

    def sections(self) -> dict[str, Sequence[str]]:
        return {
            "ops": [self.ops_text()],
            "tiling": [f"block_dim {self.block_dim}"],
            "engine": self.engine.lines(),
        }


def entry_of(
    analysis: Analysis, target: Target, blocks: int, find_engine: Callable[[], EngineReport]
) -> KernelEntry:
    launches = tuple(
        LaunchReport(statement.name, statement.threads, statement.at.line)
        for statement in analysis.statements
        if isinstance(statement, ir.Launch)
    )
    kind = _kind(analysis, has_launches=bool(launches))
    ops = Counter(filter(None, map(_op_name, analysis.statements)))
    used = {tile.space for tile in analysis.module.tiles} - {UB}
    memories = {space.name: _map_of(analysis, target, space) for space in target.sizes if space in used}
    ub = _map_of(analysis, target, UB)
    return KernelEntry(analysis.module.name, kind, ops, ub, blocks, launches, memories, find_engine)


def _kind(analysis: Analysis, *, has_launches: bool) -> str:
    """Return the units that the kernel computes on, such as "Cube+SIMD"."""
    cores = analysis.module.cores
    computes_on_tiles = any(each.pipe is Pipe.V for each in filter(is_tile_op, analysis.statements))
    units = {
        "Cube": CoreKind.CUBE in cores,
        "SIMD": CoreKind.VECTOR in cores and (computes_on_tiles or not has_launches),
        "SIMT": has_launches,
    }
    return "+".join(name for name, is_used in units.items() if is_used)


def _op_name(statement: ir.Statement) -> str | None:
    """Scalar code is left out."""
    match statement:
        case ir.Launch():
            return f"{statement.name}[{statement.threads}]"
        case ir.Instruction(body=(*_, ir.Transfer(direction=direction))):
            return direction.value
        case ir.Instruction():
            return statement.short_name
        case ir.Atomic():
            return f"atomic_{statement.op}"
        case ir.Sync(part=ir.WaitPart.STALL):
            return None
        case ir.Sync() if not statement.kind.startswith(("auto_", "stage_")):
            return statement.kind.value
    return "barrier" if isinstance(statement, ir.Barrier) else None


def _map_of(analysis: Analysis, target: Target, space: Space) -> layout.Layout:
    """Return the tiles of a memory where the author has placed them. Each is live throughout."""
    tiles = (tile for tile in analysis.module.tiles if tile.space is space)
    distinct = {(each.at, each.name, each.addresses): each for each in tiles}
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
    return layout.Layout(capacity(analysis, target, space), tuple(buffers), tuple(offsets))


def parameters(variant: Variant, analysis: Analysis | None) -> list[Parameter]:
    """Return the parameters. Only an analysis tells how a tensor is used; without one, all count as read."""
    used = uses(analysis) if analysis else {}
    scales = scale_arguments(analysis) if analysis else []
    found = []
    for number, each in enumerate(variant.declarations):
        dtype = variant.element_type(each)
        is_scale_word = number in scales and not dtype.is_float and dtype.bits >= 32
        codes = SCALE_WORDS if is_scale_word else _storage_format(variant, each)
        found.append(Parameter(each.name, dtype, _shape(each), used.get(each.name, "read"), codes=codes))
    return found


def _storage_format(variant: Variant, declaration: Declaration) -> str | None:
    """Return the name of a parameter's storage type, if it has one whose encoding is published."""
    variable = variant.definition.datatype.get(declaration.name)
    storage = storage_of(variant.constants[variable]) if variable else declaration.storage
    return storage.to_string() if storage and storage not in (FP4, HF4) else None


def _shape(declaration: Declaration) -> tuple[int | str, ...] | None:
    if declaration.kind == "scalar":
        return None
    dims = declaration.dims or (...,)
    if is_packed(declaration.storage) and is_integer(dims[-1]):
        dims = (*dims[:-1], dims[-1] // 2)  # an array holds bytes
    return tuple(int(dim) if is_integer(dim) else f"{declaration.name}.{n}" for n, dim in enumerate(dims))


_USE_OF: dict[ir.EffectKind, Use] = {
    ir.EffectKind.READ: "read",
    ir.EffectKind.ATOMIC: "accumulated",
    ir.EffectKind.WRITE: "written",
    ir.EffectKind.INVALIDATE: "written",
}


def uses(analysis: Analysis) -> dict[str, Use]:
    """Return what the kernel does with each tensor that it touches."""
    found: dict[str, set[Use]] = {}
    for statement in analysis.statements:
        for kind, view in statement.effects():
            if not view.allocation.is_on_chip:
                found.setdefault(view.allocation.name, set()).add(_USE_OF[kind])
    return {name: min(kinds, key=USES.index) for name, kinds in found.items()}
