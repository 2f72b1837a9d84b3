"""Lists the UB buffers that a loop nest needs, with their sizes and lifetimes.

This is npujax's own account, close to the least that the nest needs. It serves source mode, forced tiles and
users' schedulers. For the compiler's own allocation, see `allocation`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

from npujax.autoschedule.info import KernelInfo
from npujax.autoschedule.nest import Compute, Fold, For, Nest, Part, Reduction, Statement, Tile
from npujax.graph import dims
from npujax.graph.dims import Sizes
from npujax.graph.ir import Node
from npujax.graph.ops import role
from npujax.graph.ops.row import Role
from npujax.memory.layout import Buffer, aligned
from npujax.targets import UB_ALIGNMENT


def tile_shape(tile: Tile | Part, sizes: Sizes) -> tuple[int, ...]:
    """Return the shape of the first tile, which is the largest."""
    whole = tile.shape if isinstance(tile, Tile) else tile.tile.shape
    extents = (dims.evaluate(size, sizes) for size in whole)
    return tuple(
        min(dims.evaluate(cut.tile, sizes), extent) if cut else extent
        for cut, extent in zip(tile.window, extents, strict=True)
    )


def buffers_of(nest: Nest, info: KernelInfo, sizes: Sizes, *, multi_buffer: bool) -> list[Buffer]:
    liveness = _Liveness(nest, info, sizes, multi_buffer)
    liveness.visit(nest.body)
    return liveness.finish()


class _Liveness:
    """Walks the nest, numbers its steps, and records where each buffer is defined and last used."""

    def __init__(self, nest: Nest, info: KernelInfo, sizes: Sizes, multi_buffer: bool) -> None:
        self._nest = nest
        self._info = info
        self._sizes = sizes
        self._multi_buffer = multi_buffer
        self._step = 0
        self._buffers: dict[Tile, Buffer] = {}
        self._last_use: dict[Tile, int] = {}
        # For each enclosing loop: its first step, and the tiles from outside it that it reads.
        self._open_loops: list[tuple[int, list[Tile]]] = []
        self._scratch: list[Buffer] = []
        self._in_place: list[tuple[Tile, list[Tile]]] = []  # a result, and the operands that it may overwrite

    def visit(self, body: Sequence[Statement]) -> None:
        for statement in body:
            if isinstance(statement, Compute):
                self._compute(statement)
            elif isinstance(statement, Fold):
                self._fold(statement)
            else:
                self._loop(statement)
            self._step += 1

    def _loop(self, statement: For | Reduction) -> None:
        self._define(statement.results, None if isinstance(statement, For) else statement.node)
        self._step += 1
        self._open_loops.append((self._step, []))
        self.visit(statement.body)
        self._use(
            statement.yields if isinstance(statement, For) else (part.tile for part in statement.inputs)
        )
        self._use([*self._open_loops.pop()[1], *statement.results])

    def _compute(self, statement: Compute) -> None:
        """Add the buffers of one op: its results, its scratch, and a second copy under `multi_buffer`."""
        node = statement.node
        parts = list(statement.operands.values())
        self._use(part.tile for part in parts)
        self._define(statement.results, node)
        result = statement.results[0]
        if role(node) is Role.REDUCE and result.in_ub:
            self._reduce(statement, [statement.operands[n] for n in range(len(statement.results))], node)
        elif role(node) is Role.BROADCAST and result.value.type.rank - 1 in node.attrs["dimensions"]:
            shape = tile_shape(result, self._sizes)[:-1]
            rows = math.prod(shape)
            if rows > 1:  # each source element is first spread over one block
                block = dataclasses.replace(
                    self._buffers[result], name=f"{result.value}.scratch", shape=shape
                )
                size = min(rows * UB_ALIGNMENT, 8 * block.padded_bytes)
                self._scratch.append(dataclasses.replace(block, logical_bytes=size, padded_bytes=size))
        elif role(node) is Role.ELEMENTWISE and result.in_ub:
            self._in_place.append(
                (result, [p.tile for p in parts if p.tile.window == result.window == p.window])
            )
        if self._multi_buffer and self._open_loops and role(node) in (Role.LOAD, Role.STORE):
            moved = result if role(node) is Role.LOAD else parts[0]
            self._scratch.append(self._buffer(moved, node, f"{result.value}.second"))

    def _fold(self, statement: Fold) -> None:
        lanes = statement.reduction.results
        node = statement.reduction.node
        self._use([*lanes, *(part.tile for part in statement.operands.values())])
        self._reduce(statement, lanes, node)

    def _reduce(self, statement: Compute | Fold, inputs: Sequence[Tile | Part], node: Node) -> None:
        """Add a reduce's buffers: its result, which may overwrite the init, and scratch of half its input."""
        self._define(statement.results, node)
        for number, (tile, result) in enumerate(zip(inputs, statement.results, strict=True), len(inputs)):
            init = statement.operands.get(number)
            self._in_place.append((result, [init.tile] if init and init.tile.window == result.window else []))
            whole = self._buffer(tile, node, f"{result.value}.scratch")
            if whole.logical_bytes > self._buffers[result].logical_bytes:
                logical = whole.logical_bytes // 2
                padded = aligned(whole.padded_bytes // 2)
                self._scratch.append(dataclasses.replace(whole, logical_bytes=logical, padded_bytes=padded))

    def _define(self, tiles: Iterable[Tile], node: Node | None) -> None:
        self._buffers.update(
            (tile, self._buffer(tile, node, tile.value.name)) for tile in tiles if tile.in_ub
        )

    def _use(self, tiles: Iterable[Tile]) -> None:
        for tile in tiles:
            if tile in self._buffers:
                self._last_use[tile] = self._step
                if self._open_loops and self._buffers[tile].first < self._open_loops[-1][0]:
                    self._open_loops[-1][1].append(tile)  # the next step of the loop reads it again

    def _buffer(self, tile: Tile | Part, node: Node | None, name: str) -> Buffer:
        value = tile.value if isinstance(tile, Tile) else tile.tile.value
        shape = tile_shape(tile, self._sizes)
        bits = value.type.dtype.bits
        places = self._info.interchange(self._nest.origins.get(value, value))
        units = (self._info.stride_alignments.get(-1 if place is None else place, 1) for place in places)
        # The outermost axis has no rows to align, and one element that stands for a whole axis is no row.
        padded = [
            dims.align_up(size, unit) if math.prod(shape[:axis]) > 1 and size >= min(unit, extent) else size
            for axis, (size, unit, extent) in enumerate(zip(shape, units, self._extents(tile), strict=True))
        ]
        logical, spread = (dims.ceil_div(math.prod(sizes) * bits, 8) for sizes in (shape, padded))
        line = node.at.line if node and node.at else None
        return Buffer(
            name, value.type.dtype.name, shape, logical, aligned(spread), self._step, self._step, line
        )

    def _extents(self, tile: Tile | Part) -> list[int]:
        return [
            dims.evaluate(size, self._sizes) for size in (tile if isinstance(tile, Tile) else tile.tile).shape
        ]

    def finish(self) -> list[Buffer]:
        """Return the buffers. An in-place result takes over the buffer of a dead operand of equal size."""
        buffers = {
            tile: dataclasses.replace(buffer, last=self._last_use.get(tile, buffer.first))
            for tile, buffer in self._buffers.items()
        }
        holders: dict[Tile, Tile] = {}  # the tile in whose buffer a result lies
        reused: dict[Tile, list[str]] = {}
        for result, operands in self._in_place:
            new = buffers[result]
            for holder in (
                holders.get(tile, tile) for tile in operands if self._last_use.get(tile) == new.first
            ):
                old = buffers[holder]
                if (old.padded_bytes, old.logical_bytes) == (new.padded_bytes, new.logical_bytes):
                    buffers[holder] = dataclasses.replace(old, last=buffers.pop(result).last)
                    holders[result] = holder
                    reused.setdefault(holder, []).append(new.name)
                    break
        named = (dataclasses.replace(b, reused_by=tuple(reused.get(tile, ()))) for tile, b in buffers.items())
        return [*named, *self._scratch]
