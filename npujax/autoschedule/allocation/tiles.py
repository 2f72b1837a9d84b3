"""The shape of a tile as the compiler knows it when it allocates UB.

For each axis it knows an exact size, an upper bound or nothing. The sizes of buffers and of scratch memory
depend on which.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from npujax.graph.ir import Value


@dataclass(frozen=True, eq=False)
class TaskLoop:
    """A loop of the compiler's nest. Only its place in the nest matters here."""

    parent: TaskLoop | None

    @property
    def depth(self) -> int:
        return 1 + (self.parent.depth if self.parent else 0)


@dataclass(frozen=True)
class Size:
    """One axis of a tile."""

    bound: int | None  # an upper bound on the size; None if the compiler finds none
    is_static: bool  # whether the size is exactly `bound` in every iteration
    loop: TaskLoop | None = None  # the loop that moves the tile along this axis; None if it is not cut

    @property
    def is_one(self) -> bool:
        return self.is_static and self.bound == 1


TileShape = tuple[Size, ...]
ONE = Size(1, is_static=True)


def whole(value: Value) -> TileShape:
    return tuple(Size(size, size is not None) for size in value.type.shape)


def innermost(loops: Sequence[TaskLoop | None]) -> TaskLoop | None:
    return max(filter(None, loops), key=lambda loop: loop.depth, default=None)


def is_static(tile: TileShape) -> bool:
    return all(size.is_static for size in tile)


def is_point(tile: TileShape) -> bool:
    return all(size.is_one for size in tile)


def real_axes(tile: TileShape) -> list[int]:
    """Return the axes that are left when the compiler drops those of size 1."""
    return [axis for axis, size in enumerate(tile) if not size.is_one]


def flattened(tile: TileShape, special: Sequence[int], is_strided: bool) -> tuple[TileShape, list[int]]:
    """Merge neighbouring axes that are both `special` or both not. Return the tile and its special axes.

    The special axes are those that the op reduces or broadcasts. If `is_strided`, rows have gaps between
    them, so the last axis merges with no other.
    """
    axes = real_axes(tile)
    sizes: list[Size] = []
    kinds: list[bool] = []
    for axis in axes:
        size = tile[axis]
        if kinds[-1:] == [axis in special] and not (is_strided and axis == axes[-1]):
            outer = sizes.pop()
            bound = None if outer.bound is None or size.bound is None else outer.bound * size.bound
            sizes.append(Size(bound, outer.is_static and size.is_static))
        else:
            sizes.append(size)
            kinds.append(axis in special)
    return tuple(sizes), [axis for axis, is_special in enumerate(kinds) if is_special]
