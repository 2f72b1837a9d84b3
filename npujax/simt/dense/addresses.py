"""Addresses of cells, and the proofs that lanes do not share one."""

from __future__ import annotations

import math
from dataclasses import dataclass

from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.sizes import ceil_div
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.indices import Axes, Axis, StaticIndex, along, union, without_serial
from npujax.simt.dense.proofs import highest, lowest
from npujax.simt.dense.slices import provably_separates

_MAX_ROWS = 8  # over which two accesses are compared


@dataclass(frozen=True)
class Address:
    """A cell of a buffer: `static_part`, plus each run-time index of `dynamic_parts` times its stride."""

    buffer: Buffer
    static_part: StaticIndex
    dynamic_parts: tuple[tuple[Array, int], ...] = ()

    @property
    def static(self) -> StaticIndex | None:
        """The whole address, or None if it depends on data."""
        return None if self.dynamic_parts else self.static_part

    @property
    def axes(self) -> Axes:
        return without_serial(union(self.static_part.axes, self.dynamic_axes))

    @property
    def dynamic_axes(self) -> Axes:
        return union(*(index.axes for index, _ in self.dynamic_parts))

    def equals(self, other: Address) -> bool:
        if self.buffer is not other.buffer or self.dynamic_parts != other.dynamic_parts:
            return False
        return self.static_part.equals(other.static_part)


Masked = tuple[Address, Condition]  # an address, with the lanes that use it


def separates(axis: Axis, first: Masked, second: Masked) -> bool:
    """Whether two active lanes that differ along `axis` provably never meet at a cell, one in each access.

    They meet if `steps * stride + rows * pitch + distance == 0`, where `steps` is how far apart they are
    along `axis`, `rows` is any integer, and `distance` is what the other terms with small strides contribute.
    """
    one, one_active = first
    other, other_active = second
    if axis.size == 1:
        return True
    if one.static is not None and one.equals(other) and provably_separates(one.static, axis):
        return True
    stride = one.static_part.strides.get(axis)
    if stride is None or other.static_part.strides.get(axis) != stride:
        return False
    reach = abs(stride) * (axis.size - 1)
    one_pitch, one_column = _pitch_and_column(one, reach)
    other_pitch, other_column = _pitch_and_column(other, reach)
    pitch = math.gcd(one_pitch, other_pitch)
    # The two meet where a number of rows makes up for the distance between their columns.
    low, high = _distances(one_column, one_active, other_column, other_active)
    rows = range(ceil_div(-high, pitch), -low // pitch + 1) if pitch else range(1)
    # The steps along `axis` must then make up for that and for the rest of the columns.
    low, high = _distances(one_column.at(axis, 0), one_active, other_column.at(axis, 0), other_active)
    if len(rows) > _MAX_ROWS:
        return False
    return not any(_has_step(low + row * pitch, high + row * pitch, abs(stride), reach) for row in rows)


def _pitch_and_column(address: Address, reach: int) -> tuple[int, StaticIndex]:
    """Describe an address as some multiple of a pitch, plus a column: the terms with steps up to `reach`."""
    row_terms = [term for term in address.static_part.terms() if term.pitch > reach]
    pitch = math.gcd(*(term.pitch for term in row_terms), *(stride for _, stride in address.dynamic_parts))
    return pitch, address.static_part - sum(row_terms, StaticIndex(0))


def _distances(
    one: StaticIndex, one_active: Condition, other: StaticIndex, other_active: Condition
) -> tuple[int, int]:
    """Return the least and the most by which `one` in an active lane may exceed `other` in another."""
    least = lowest(one, one_active.bounds) - highest(other, other_active.bounds)
    most = highest(one, one_active.bounds) - lowest(other, other_active.bounds)
    return least, most


def _has_step(low: int, high: int, stride: int, reach: int) -> bool:
    """Whether a multiple of `stride` lies from `low` to `high` that is not 0, and at most `reach` from it."""
    multiples = range(ceil_div(max(low, -reach), stride), min(high, reach) // stride + 1)
    return bool(multiples) and multiples != range(1)


def is_one_to_one(axes: Axes, address: Address, active: Condition) -> bool:
    """Whether active lanes that differ along any of `axes` provably have different cells."""
    return all(separates(axis, (address, active), (address, active)) for axis in axes)


def row_axes(address: Address, active: Condition) -> Axes:
    """Return the axes, outermost first, along which each lane's cell follows the last with no mask."""
    found: Axes = ()
    row = StaticIndex(0)
    for axis, stride in sorted(address.static_part.strides.items(), key=lambda term: abs(term[1])):
        if axis.is_serial or stride != row.high + 1 or axis in union(address.dynamic_axes, active.axes):
            break
        found = (axis, *found)
        row += along(axis) * stride
    return found
