"""The size in bytes that the compiler gives the buffer of a tile.

A static tile gets its own size, with rows padded for alignment. A dynamic one mostly gets all that the
scheduler allowed. This models `hivm-align-alloc-size`, `hivm-mark-stride-align` and `hivm-set-buffer-size`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from npujax.autoschedule.alignment import BLOCK_BITS
from npujax.autoschedule.allocation.tasks import Task
from npujax.autoschedule.allocation.tiles import Size, TileShape, is_static, real_axes
from npujax.graph.dims import align_up
from npujax.graph.ops import indexing, role
from npujax.graph.ops.row import Role
from npujax.ops.dtypes import DType
from npujax.ops.sizes import ceil_div

_Axis = tuple[Task, int]


class BufferSizes:
    def __init__(self, tasks: Sequence[Task], elements: int) -> None:
        """`elements` is how many the scheduler lets one buffer hold."""
        self._elements = elements
        self._padded = _spread([axis for task in tasks for axis in _rows_to_align(task)], tasks)
        self._units: dict[_Axis, int] = {}
        for task in tasks:
            self._units.update(_size_units(task))

    def is_strided(self, task: Task, tile: TileShape, dtype: DType) -> bool:
        """Whether rows have gaps between them, or may have, so that the tile is no flat vector."""
        axes = real_axes(tile)
        if len(axes) < 2 or (task, axes[-1]) not in self._padded:
            return False
        return not tile[axes[-1]].is_static or (tile[axes[-1]].bound or 0) * dtype.bits % BLOCK_BITS != 0

    def of(self, task: Task, tile: TileShape, dtype: DType) -> int:
        """Return the bytes of a buffer for `tile`, which has the axes of the task's own tile."""
        units = [self._units.get((task, axis), 1) for axis in range(len(tile))]
        slack = 1
        if self.is_strided(task, tile, dtype):
            last = real_axes(tile)[-1]
            if units[last] > 1 and not tile[last].is_static:
                slack = 2  # rounding twice doubles the bound that the compiler finds
            units[last] = math.lcm(units[last], BLOCK_BITS // dtype.bits)
        allowed = self._elements * dtype.bits // 8
        if any(size.bound is None for size in tile):
            return allowed
        bits = math.prod(map(_rounded_up, tile, units)) * dtype.bits * slack
        # The compiler compares a bound in bits with the allowance in bytes, so only small tiles shrink.
        return ceil_div(bits, 8) if is_static(tile) or bits <= allowed else allowed


def _rounded_up(size: Size, unit: int) -> int:
    return int(align_up(size.bound, unit)) if size.is_static else (size.bound or 0) + unit - 1


def _size_units(task: Task) -> Iterator[tuple[_Axis, int]]:
    """Yield each axis whose length a transpose or a narrowing cast rounds up, with the unit."""
    node = task.node
    source = task.operands[0] if task.operands else None
    if source is None:
        return
    dtype = node.inputs[0].type.dtype
    last = len(task.tile) - 1
    if node.op == "linalg.transpose" and node.attrs["permutation"][last] != last:
        other = node.attrs["permutation"][last]
        unit = BLOCK_BITS // dtype.bits
        lengths = (task.tile[axis] for axis in (other, last))
        has_pair = any(size.is_static and align_up(size.bound, unit) % (2 * unit) == 0 for size in lengths)
        double = unit if dtype.bits != 32 or has_pair else 2 * unit
        yield from (((source[0], other), unit), ((source[0], last), double))
        yield from (((task, other), double), ((task, last), unit))
    elif narrows_to_bytes(task):
        for axis in range(last + 1)[-2:]:
            yield from (((owner, axis), 32 if last else 1024) for owner in (source[0], task))


def narrows_to_bytes(task: Task) -> bool:
    if task.node.op != "hfusion.cast":
        return False
    source = task.node.inputs[0].type.dtype
    target = task.node.result.type.dtype
    return not (source.is_float or target.is_float) and target.bits == 8 and source.bits in (16, 32)


def _rows_to_align(task: Task) -> Iterator[_Axis]:
    """Yield the last axis of each tile that the op cannot treat as one flat vector."""
    node = task.node
    source = task.operands[0] if task.operands else None
    axes = real_axes(task.tile)
    if role(node) in (Role.LOAD, Role.STORE):
        is_flat = all(task.tile[axis].loop is None for axis in axes[1:])
    elif role(node) is Role.BROADCAST:
        is_flat = len({axis in node.attrs["dimensions"] for axis in axes}) < 2
    else:
        is_flat = role(node) not in (Role.TRANSPOSE, Role.OTHER) or len(axes) < 2
    if axes and not is_flat:
        yield task, axes[-1]
    source_axes = real_axes(source[0].tile) if source else []
    if source and role(node) in (Role.REDUCE, Role.TRANSPOSE) and len(source_axes) > 1:
        yield source[0], source_axes[-1]


def _spread(marked: list[_Axis], tasks: Sequence[Task]) -> set[_Axis]:
    """Return all axes to which the padding of `marked` spreads: tiles that meet in an op are padded alike."""
    neighbours: dict[_Axis, list[_Axis]] = defaultdict(list)
    for task in tasks:
        maps = indexing(task.node)
        for operand, loops in zip(task.operands, maps.operands if maps else (), strict=False):
            for axis, loop in enumerate(loops if operand else ()):
                if operand and maps and loop in maps.results[0]:
                    own = task, maps.results[0].index(loop)
                    neighbours[own].append((operand[0], axis))
                    neighbours[operand[0], axis].append(own)
    found = set(marked)
    while marked:
        task, axis = marked.pop()
        size = task.tile[axis]
        if size.is_static and (size.bound or 0) * task.node.results[0].type.dtype.bits % BLOCK_BITS == 0:
            continue  # it needs no padding, so it passes none on
        fresh = [other for other in neighbours[task, axis] if other not in found]
        found.update(fresh)
        marked += fresh
    return found
