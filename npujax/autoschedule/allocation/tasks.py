"""Finds which tile of which op each of the compiler's loops computes. One such tile is a `Task`.

This is the first step of the model of UB allocation. It does not reuse npujax's own loop nest, because the
compiler's has other buffers: it merges equal tiles and hoists ops out of loops.

Tiles are requested from the stores upwards. Each op lands in the innermost loop that changes it, so what two
loops need is computed twice, and what no loop changes is computed once, before them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from npujax.autoschedule.allocation.tiles import Size, TaskLoop, TileShape, innermost, whole
from npujax.autoschedule.info import KernelInfo
from npujax.graph.dims import Dim
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import behind_reshapes, indexing, role
from npujax.graph.ops.row import Role
from npujax.graph.ops.slices import RESIZING, kept_axes

_REDUCES = ("linalg.reduce", "hfusion.reduce_with_index")


@dataclass(eq=False)
class Task:
    """One op on one tile."""

    node: Node
    tile: TileShape
    operands: list[TaskResult | None]  # None for an operand that is not in UB
    loop: TaskLoop | None
    reduction: TaskLoop | None = None  # the loop that feeds a split reduce
    reduced_tile: TileShape = ()  # a reduce's input, or the accumulator of a split one
    users: list[Task] = field(default_factory=list)

    @property
    def accumulates_in(self) -> TaskLoop | None:
        """The loop in which a split reduce accumulates: `reduction`, unless that runs only once."""
        return self.reduction if any(size.loop is self.reduction for size in self.reduced_tile) else self.loop

    @property
    def accumulator_loop(self) -> TaskLoop | None:
        """The loop in which a split reduce fills its accumulator: the innermost that changes its shape."""
        return innermost([size.loop for size in self.tile if not size.is_static])


TaskResult = tuple[Task, int]  # a task, and the number of one of its results


def find_tasks(info: KernelInfo, tile_sizes: Sequence[Dim], key: int) -> list[Task]:
    """Return the tasks, depth first from the stores. A symbolic tile size is known only at run time."""
    cuts = _Cuts(info, tile_sizes, key)
    graph = info.counted
    tasks = _merged_tasks(graph, _requested_tiles(graph, cuts))
    returned = (graph.producers.get(behind_reshapes(graph, value)) for value in graph.results)
    stores = {task.node: task for task in tasks if role(task.node) is Role.STORE}
    roots = [stores[node] for node in returned if node in stores]
    # The compiler merges the loops along a split axis in reverse order of the results.
    merged = [task for task in roots if task.loop in cuts.output_loops.values()]
    roots = [merged.pop() if task.loop in cuts.output_loops.values() else task for task in roots]
    ordered = _depth_first([*roots, *stores.values()])
    for task in ordered:
        for producer, _ in filter(None, task.operands):
            producer.users.append(task)
    return ordered


def _requested_tiles(graph: Graph, cuts: _Cuts) -> dict[Node, dict[TileShape, Any]]:
    """Map each op and each tile needed of it to (its operands' tiles, the loop of a split reduce)."""
    wanted: dict[Node, dict[TileShape, Any]] = defaultdict(dict)
    for node in reversed(graph.nodes):
        if role(node) is Role.STORE:
            wanted[node].setdefault(cuts.of_store(node))
        for tile in wanted[node]:
            tiles, reduction = cuts.of_operands(node, tile)
            tiles = [cuts.as_made(*pair) for pair in zip(node.operands, tiles, strict=True)]
            wanted[node][tile] = tiles, reduction
            for value, part in zip(node.operands, tiles, strict=True):
                if part is not None and value in graph.producers:
                    wanted[graph.producers[value]].setdefault(part)
    return wanted


def _merged_tasks(graph: Graph, wanted: dict[Node, dict[TileShape, Any]]) -> list[Task]:
    """Return a task for each requested tile, and only one for those that the compiler merges."""
    tasks: dict[Any, Task] = {}
    made: dict[tuple[Value, TileShape | None], TaskResult] = {}
    for node in graph.nodes:
        for tile, (tiles, reduction) in wanted[node].items():
            operands = [made.get(pair) for pair in zip(node.operands, tiles, strict=True)]
            task = _task(node, tile, operands, tiles, reduction)
            if task:
                task = tasks.setdefault(_identity(task), task)
                made.update(((value, tile), (task, number)) for number, value in enumerate(node.results))
    return list(tasks.values())


def _depth_first(roots: list[Task]) -> list[Task]:
    done: dict[Task, None] = {}
    pending = roots[::-1]
    while pending:
        task = pending[-1]
        missing = [part[0] for part in task.operands if part and part[0] not in done]
        if missing:
            pending += reversed(missing)
        else:
            done.setdefault(pending.pop())
    return list(done)


def _task(
    node: Node,
    tile: TileShape,
    operands: list[TaskResult | None],
    tiles: list[TileShape | None],
    reduction: TaskLoop | None,
) -> Task | None:
    """Return the task for one tile of an op, in its loop; None if the op touches nothing in UB."""
    moves = role(node) in (Role.LOAD, Role.STORE) or node.op in ("hfusion.arange", "tensor.pad")
    makes = role(node) is Role.ELEMENTWISE and node.results[0].type.is_tensor
    if not (any(operands) or moves or makes):
        return None
    if reduction:
        return Task(node, tile, operands, reduction.parent, reduction, tiles[0] or ())
    loops = [size.loop for size in tile if moves or not size.is_static]
    loops += [producer.loop for producer, _ in filter(None, operands)]
    return Task(node, tile, operands, innermost(loops), None, tiles[0] or () if node.op in _REDUCES else ())


def _identity(task: Task) -> Any:
    """Return a key that is equal for tasks that the compiler merges.

    A static tile's position matters only to transfers and to ops that slice or join.
    """
    node = task.node
    placed = role(node) in (Role.LOAD, Role.STORE) or node.op in (*RESIZING, "tensor.extract_slice")
    sizes = tuple(size if placed or not size.is_static else size.bound for size in task.tile)
    op = (node.inputs, node.result.type.dtype) if node.op == "linalg.fill" else node
    return op, sizes, tuple(task.operands)


class _Cuts:
    """Decides how the loops for one tiling key cut each op's tensors into tiles."""

    def __init__(self, info: KernelInfo, tile_sizes: Sequence[Dim], key: int) -> None:
        self._info = info
        self._key = key
        self._tile_sizes = [size if isinstance(size, int) else None for size in tile_sizes]
        for axis in range(min(key, len(tile_sizes))):
            if axis not in info.size_alignments:
                self._tile_sizes[axis] = 1
        self._reduced = _with_same_class(info, set(info.reduce_axes))
        reduces = [node for node in info.counted.nodes if node.op == "linalg.reduce"]
        self._is_split = any(self._split_axes(node) for node in reduces)
        self._parallel = TaskLoop(None)
        self.output_loops = {parent: TaskLoop(parent) for parent in (None, self._parallel)}

    def of_store(self, node: Node) -> TileShape:
        places = self._info.interchange(node.result)
        tile = whole(node.result)
        parallel = {a: p for a, p in enumerate(places) if p is not None and p not in self._reduced}
        tile = self._cut(tile, parallel, self._parallel, on_cores=True)
        rest = {a: p for a, p in enumerate(places) if p in self._reduced and self._is_split}
        return self._cut(tile, rest, self.output_loops[self._parallel if parallel else None])

    def of_operands(self, node: Node, tile: TileShape) -> tuple[list[TileShape | None], TaskLoop | None]:
        """Return the tile of each operand that the op needs for `tile`, and the loop of a split reduce."""
        if node.op in _REDUCES:
            return self._of_reduce(node, tile)
        if node.op == "tensor.dim" or role(node) is Role.EMPTY:
            return [None] * len(node.operands), None
        maps = indexing(node)
        if maps:
            sizes = dict(zip(maps.results[0], tile, strict=True))
            tiles: list[TileShape | None] = [
                tuple(sizes.get(loop, size) for loop, size in zip(loops, whole(value), strict=True))
                for value, loops in zip(node.operands, maps.operands, strict=True)
            ]
            if role(node) in (Role.LOAD, Role.STORE):
                tiles[-1] = None
            return tiles, None
        if node.op == "tensor.extract_slice":
            sizes = dict(zip(kept_axes(node), tile, strict=True))
            source = tuple(sizes.get(axis, Size(1, True)) for axis in range(node.inputs[0].type.rank))
            return [source, *map(whole, node.operands[1:])], None
        if node.op in RESIZING:
            return [tuple(_resized(tile, node, value)) for value in node.operands], None
        return [whole(value) for value in node.operands], None

    def as_made(self, value: Value, tile: TileShape | None) -> TileShape | None:
        """Return the tile in which `value` is computed, given the one that is needed.

        A reduce, or a tensor that is only a destination, is cut by the parallel loop alone.
        """
        graph = self._info.counted
        node = graph.producers.get(value)
        if tile is None or node is None:
            return tile
        if node.op not in _REDUCES and any(value in user.inputs for user in graph.users[value]):
            return tile
        pairs = zip(tile, whole(value), strict=True)
        return tuple(size if size.loop is self._parallel else full for size, full in pairs)

    def _of_reduce(self, node: Node, tile: TileShape) -> tuple[list[TileShape | None], TaskLoop | None]:
        kept = iter(tile)
        axes = node.attrs["dimensions"]
        source = tuple(size if a in axes else next(kept) for a, size in enumerate(whole(node.inputs[0])))
        split = self._split_axes(node)
        loop = None
        if split:
            loop = TaskLoop(innermost([size.loop for size in tile]))
            source = self._cut(source, split, loop)
        return [*[source] * len(node.inputs), *[tile] * len(node.outs)], loop

    def _split_axes(self, node: Node) -> dict[int, int]:
        places = self._info.interchange(node.inputs[0])
        axes = node.attrs["dimensions"] if node.op == "linalg.reduce" else ()
        reduced = {axis: places[axis] for axis in axes}
        return {axis: place for axis, place in reduced.items() if place is not None and place <= self._key}

    def _cut(
        self, tile: TileShape, places: dict[int, int], loop: TaskLoop, on_cores: bool = False
    ) -> TileShape:
        """Return `tile` with the axes in `places` cut by `loop`.

        A size is static if all tiles have it and the compiler knows the loop's range. Loops of one iteration
        vanish. The outermost that stays is spread over the cores, which hides its range from the compiler.
        """
        sizes = list(tile)
        steps = {axis: self._tile_sizes[place] for axis, place in places.items()}
        single = {a for a, step in steps.items() if step and step >= (tile[a].bound or step + 1)}
        hidden = (
            min(places.keys() - single or places, key=places.__getitem__, default=None) if on_cores else None
        )
        for axis, step in steps.items():
            extent = tile[axis].bound
            if axis in single and axis != hidden:
                continue
            is_even = axis != hidden and step is not None and extent is not None and extent % step == 0
            sizes[axis] = Size(step, is_even or step == 1, loop)
        return tuple(sizes)


def _resized(tile: TileShape, node: Node, operand: Value) -> Iterator[Size]:
    for size, before, after in zip(tile, whole(operand), whole(node.results[0]), strict=False):
        if before == after and before.is_static:
            yield size
        elif size.loop is None:
            yield before
        else:
            yield Size(size.bound if node.op == "tensor.pad" else None, False, size.loop)


def _with_same_class(info: KernelInfo, axes: set[int]) -> set[int]:
    """Return `axes` and the other anchor axes of their classes.

    If a tensor has two axes of one class, as a square matrix can, that class has two anchor axes.
    """
    pairs: set[frozenset[int | None]] = set()
    for node in info.counted.nodes:
        maps = indexing(node)
        if maps:
            places: dict[int, set[int | None]] = defaultdict(set)
            for value, loops in zip(node.operands, maps.operands, strict=True):
                for loop, place in zip(loops, info.interchange(value), strict=True):
                    places[loop].add(place)
            pairs.update(map(frozenset, places.values()))
    for _ in range(info.rank):
        axes = axes | {place for pair in pairs if pair & axes for place in pair if place is not None}
    return axes
