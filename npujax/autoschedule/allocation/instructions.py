"""Turns tasks into instructions on buffers, as the compiler does when it lowers a tiled kernel to HIVM.

This is the input of the modelled PlanMemory pass. It computes no values: it only says which buffers each
instruction reads, writes and needs as scratch, and which results may overwrite an input.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from npujax.autoschedule.alignment import BLOCK_BITS
from npujax.autoschedule.allocation import scratch
from npujax.autoschedule.allocation.ordering import Phase, in_loops
from npujax.autoschedule.allocation.program import Block, Buffer, Instruction, Unit
from npujax.autoschedule.allocation.sizes import BufferSizes, narrows_to_bytes
from npujax.autoschedule.allocation.tasks import Task, TaskResult
from npujax.autoschedule.allocation.tiles import (
    ONE,
    Size,
    TaskLoop,
    TileShape,
    flattened,
    is_point,
    is_static,
    real_axes,
)
from npujax.graph.ir import Graph, Node
from npujax.graph.ops import is_view, role
from npujax.graph.ops.arith import constant_elements
from npujax.graph.ops.row import Role
from npujax.ops.dtypes import F16, I8, DType

_ALWAYS_IN_PLACE = {"add", "sub", "mul", "max_signed", "min_signed", "maxf", "minf", "vand", "vor"}
# The functions that can broadcast an operand themselves, along any one axis or only along the last.
_SPREAD_ANY_AXIS = _ALWAYS_IN_PLACE | {"div"}
_SPREAD_LAST_AXIS = _SPREAD_ANY_AXIS | {"vnot", "abs", "log", "relu", "exp", "rsqrt", "sqrt"}
# The functions that the scalar unit computes when the tile is a single element.
_ON_SCALARS = {"add", "sub", "mul", "abs", "sqrt", "max_signed", "min_signed", "maxf", "minf"}


def instructions(tasks: Sequence[Task], graph: Graph, elements: int, multi_buffer: bool) -> Block:
    """Return the program for these tasks. `elements` is how many the scheduler lets one buffer hold."""
    return _Writer(tasks, graph, BufferSizes(tasks, elements), multi_buffer).block(None)


def _function(node: Node) -> str | None:
    return node.attrs.get("fun") if role(node) is Role.ELEMENTWISE else None


def _added_axes(broadcast: Task) -> list[int]:
    """Return the axes longer than 1 that a broadcast or a fill adds."""
    added = broadcast.node.attrs.get("dimensions", range(len(broadcast.tile)))
    return [axis for axis in added if not broadcast.tile[axis].is_one]


def _is_of_scalar(broadcast: Task) -> bool:
    """Whether a broadcast's source is a single element, so that it adds every axis longer than 1."""
    return set(real_axes(broadcast.tile)) <= set(_added_axes(broadcast))


def _outs(task: Task) -> list[TaskResult | None]:
    return task.operands[len(task.node.inputs) :]


def _inlines_broadcast(user: Task, producer: Task) -> bool:
    """Whether `user` does the broadcast or fill of `producer` itself, which then needs no buffer."""
    function = _function(user.node)
    if producer.node.op not in ("linalg.broadcast", "linalg.fill") or (producer, 0) in _outs(user):
        return False
    if function is None:
        return (
            user.node.op == "hfusion.select" and _is_of_scalar(producer) and user.operands[0] != (producer, 0)
        )
    if _is_of_scalar(producer):
        return len(user.node.inputs) == 2
    axes = _added_axes(producer)
    if len(axes) != 1 or producer.node.result.type.dtype.bits in (1, 64):
        return False
    return function in (_SPREAD_LAST_AXIS if axes[0] == real_axes(producer.tile)[-1] else _SPREAD_ANY_AXIS)


def _compares_one_by_one(node: Node) -> bool:
    """Whether this is an integer comparison that the scalar unit does, element by element."""
    if node.op != "hfusion.compare":
        return False
    dtype = node.inputs[0].type.dtype
    if dtype.is_float or dtype.bits == 64:
        return False
    return dtype.bits != 32 or node.attrs["compare_fn"] not in ("veq", "vne")


def _is_loaded_in_parts(task: Task) -> bool:
    """Whether this is a concat between loads and stores. The loads then write into its buffer."""
    if task.node.op != "tensor.concat" or any(role(user.node) is not Role.STORE for user in task.users):
        return False
    return all(part and role(part[0].node) is Role.LOAD and part[0].users == [task] for part in task.operands)


class _Writer:
    """Walks the work of each loop in order, and emits the instructions for each kind of op."""

    def __init__(self, tasks: Sequence[Task], graph: Graph, sizes: BufferSizes, multi_buffer: bool) -> None:
        self._work = in_loops(tasks)
        self._graph = graph
        self._sizes = sizes
        self._multi_buffer = multi_buffer
        self._buffers: dict[TaskResult, Buffer] = {}
        self._reloads: dict[Task, Buffer] = {}
        self._fills: dict[Any, Buffer] = {}
        self._fill_users = Counter(k for t in tasks if t.reduction for k in self._accumulator_keys(t))
        self._accumulators: dict[Task, list[tuple[Buffer, Buffer]]] = {}
        self._reductions = {task.reduction: task for task in tasks if task.reduction}
        self._steps: list[Instruction | Block] = []

    def block(self, loop: TaskLoop | None) -> Block:
        outer = self._steps
        self._steps = []
        for work in self._work.get(loop, ()):
            if isinstance(work, TaskLoop):
                if work in self._reductions:
                    self._enter_reduction(self._reductions[work])
                inner = self.block(work)
                self._steps.append(inner)
            else:
                self._phase(work)
        block = Block(self._steps)
        self._steps = outer
        return block

    def _phase(self, phase: Phase) -> None:
        """Emit the instructions of one phase of a task."""
        task = phase.task
        node = phase.task.node
        if phase.name == "start":
            self._fill_accumulators(task)
        elif phase.name == "accumulate":
            if task not in self._accumulators:
                self._enter_reduction(task)
            for operand, (_, working) in zip(task.operands, self._accumulators[task], strict=False):
                self._emit(Unit.VECTOR, [*self._buffers_of([operand]), working], [working])
        elif phase.name == "write back":
            self._emit(Unit.DMA, [self._reloads[task]], [])
        elif role(node) is Role.LOAD:
            self._load(task)
        elif role(node) is Role.STORE:
            self._store(task)
        elif role(node) is Role.BROADCAST:
            self._broadcast(task)
        elif task.reduced_tile:
            self._reduce(task)
        elif not node.results[0].type.is_tensor:
            self._emit(Unit.SCALAR, self._buffers_of(task.operands), [])
        elif is_view(node) or node.op == "hfusion.bitcast":
            self._buffers.update(((task, 0), buffer) for buffer in self._buffers_of(task.operands[:1]))
        elif node.op == "linalg.fill":
            self._fill(task)
        elif role(node) is Role.ELEMENTWISE:
            self._elementwise(task)
        elif not _is_loaded_in_parts(task):
            self._move(task)

    def _emit(self, unit: Unit, reads: Sequence[Buffer], writes: Sequence[Buffer], **more: Any) -> None:
        self._steps.append(Instruction(unit, tuple(reads), tuple(writes), **more))

    def _buffers_of(self, operands: Sequence[TaskResult | None]) -> list[Buffer]:
        return [self._buffers[part] for part in operands if part in self._buffers]

    def _new(self, task: Task, what: str, size: int, copies: int = 1) -> Buffer:
        name = f"{what} {task.node.results[0].name}".strip()
        return Buffer(name, size, copies)

    def _result(self, task: Task, number: int = 0) -> Buffer:
        dtype = task.node.results[number].type.dtype
        if task.node.op == "hfusion.compare" and task.node.inputs[0].type.dtype.bits == 64:
            dtype = I8  # the scalar unit compares these, and writes a byte for each
        size = self._sizes.of(task, task.tile, dtype)
        moved = role(task.node) is Role.LOAD or any(role(user.node) is Role.STORE for user in task.users)
        copies = 2 if self._multi_buffer and moved and task.loop else 1
        self._buffers[task, number] = self._new(task, "", size, copies)
        return self._buffers[task, number]

    def _destination(self, task: Task, number: int) -> Buffer:
        """Return the buffer of the op's destination, if that exists and has no later use; else a new one."""
        out = _outs(task)[number] if task.node.outs else None
        if out and out in self._buffers and out[0].users[-1] is task and out[0].loop is task.loop:
            self._buffers[task, number] = self._buffers[out]
            return self._buffers[out]
        return self._result(task, number)

    def _is_vector(self, task: Task, part: TaskResult) -> bool:
        """Whether the task reads this operand as a tile in UB, and not as a scalar."""
        if _inlines_broadcast(task, part[0]) and _added_axes(part[0]):
            return not _is_of_scalar(part[0])
        return part in self._buffers

    def _scratch(self, task: Task, elements: int, dtype: DType) -> tuple[Buffer, ...]:
        return (self._new(task, "scratch for", elements * dtype.bits // 8),) if elements else ()

    def _load(self, task: Task) -> None:
        owner = task.users[0] if task.users and _is_loaded_in_parts(task.users[0]) else task
        self._emit(Unit.DMA, [], [self._buffers.get((owner, 0)) or self._result(owner)])

    def _store(self, task: Task) -> None:
        """Emit a store. In a loop, the compiler also reads the stored tile back and stores it once more."""
        self._emit(Unit.DMA, self._buffers_of(task.operands), [])
        if task.loop:
            size = self._sizes.of(task, task.tile, task.node.result.type.dtype)
            self._reloads[task] = self._new(task, "copy of", size, 2 if self._multi_buffer else 1)
            self._emit(Unit.DMA, [], [self._reloads[task]])

    def _fill(self, task: Task) -> None:
        """Emit a fill, unless all its users inline it or it is only the identity of reduces."""
        source = self._graph.producers.get(task.node.inputs[0])
        number = float(constant_elements(source)) if source and role(source) is Role.CONSTANT else None
        only_inits = all(user.reduced_tile and (task, 0) not in user.operands[:1] for user in task.users)
        if _added_axes(task) and all(_inlines_broadcast(user, task) for user in task.users):
            return
        if not (only_inits and number in (0, 1, float("inf"), float("-inf"))):
            self._emit(Unit.SCALAR if is_point(task.tile) else Unit.VECTOR, [], [self._result(task)])

    def _elementwise(self, task: Task) -> None:
        """Emit an elementwise op. `full` are its whole-tile inputs, and `spread` its inlined broadcasts."""
        function = _function(task.node)
        inputs = task.operands[: len(task.node.inputs)]
        vectors = [part for part in inputs if part and self._is_vector(task, part)]
        spread = [part[0] for part in vectors if _inlines_broadcast(task, part[0]) and _added_axes(part[0])]
        full = self._buffers_of([part for part in vectors if part[0] not in spread])
        reads = self._buffers_of([broadcast.operands[0] for broadcast in spread])
        scalars = len(inputs) - len(vectors)
        result = self._destination(task, 0)
        if (function == "div" and inputs[0] not in vectors) or (len(inputs) == 2 and not vectors):
            full.append(self._new(task, "spread scalar of", result.size))
            self._emit(Unit.VECTOR, [], full[-1:])
            scalars -= 1
        if function == "rec":  # the result is filled with ones, and then divided in place
            self._emit(Unit.VECTOR, [], [result])
        if _compares_one_by_one(task.node):
            # The scalar unit writes a byte for each element. These are cast to f16 and compared with zeros.
            flags, halves, zeros = (
                self._new(task, "part of", self._sizes.of(task, task.tile, d)) for d in (I8, F16, F16)
            )
            self._emit(Unit.SCALAR, full, [flags])
            self._emit(Unit.VECTOR, [flags], [halves])
            self._emit(Unit.VECTOR, [], [zeros])
            self._emit(Unit.VECTOR, [halves, zeros], [result])
            return
        extra = self._scratch_of_elementwise(task, spread, scalars, full, result)
        unit = Unit.SCALAR if is_point(task.tile) and function in _ON_SCALARS else Unit.VECTOR
        in_place = unit is Unit.VECTOR and self._works_in_place(task, bool(extra))
        self._emit(unit, reads + full, [result], scratch=extra, may_overwrite=tuple(full) if in_place else ())

    def _scratch_of_elementwise(
        self, task: Task, spread: list[Task], scalars: int, full: list[Buffer], result: Buffer
    ) -> tuple[Buffer, ...]:
        node = task.node
        dtype = task.node.results[0].type.dtype
        if narrows_to_bytes(task):
            return (self._new(task, "scratch for", 2 * sum(buffer.size for buffer in full)),)
        if node.op == "hfusion.cast" and node.inputs[0].type.dtype.bits == 1:
            return self._scratch(task, 3 * BLOCK_BITS // dtype.bits, dtype)
        if node.op == "hfusion.select":
            return self._scratch(
                task, scratch.for_select(dtype, scalars, 8 * result.size // dtype.bits), dtype
            )
        elements = BLOCK_BITS // dtype.bits if scalars and _function(node) == "div" else 0
        for broadcast in spread:
            strided = self._sizes.is_strided(task, task.tile, dtype)
            tile, axes = flattened(task.tile, _added_axes(broadcast), strided)
            if axes == [len(tile) - 1]:
                rows = tile[-2] if len(tile) > 1 else None
                elements += scratch.for_inline_broadcast(rows, dtype, 8 * result.size // dtype.bits)
        return self._scratch(task, elements, dtype)

    def _works_in_place(self, task: Task, has_scratch: bool) -> bool:
        node = task.node
        if _function(node):
            return True
        if has_scratch or node.attrs.get("round_mode") == "truncwithoverflow":
            return False
        source = node.inputs[0].type.dtype
        target = node.results[0].type.dtype
        if node.op != "hfusion.cast" or source.bits == target.bits:
            return True
        tiles = ((task, target), *((part[0], source) for part in task.operands[:1] if part))
        is_flat = not any(self._sizes.is_strided(owner, task.tile, dtype) for owner, dtype in tiles)
        return source.bits > target.bits and is_flat

    def _broadcast(self, task: Task) -> None:
        """Emit a broadcast, one axis at a time from the innermost, unless all its users inline it."""
        sources = self._buffers_of(task.operands[:1])
        dtype = task.node.result.type.dtype
        added = _added_axes(task)
        if not added:
            self._buffers.update(((task, 0), buffer) for buffer in sources)
            return
        if _is_of_scalar(task):
            self._emit(Unit.SCALAR, sources, [])
        if all(_inlines_broadcast(user, task) for user in task.users):
            return
        result = self._result(task)
        tile, axes = flattened(task.tile, added, self._sizes.is_strided(task, task.tile, dtype))
        is_aligned = tile[-1].is_static
        for axis in reversed(axes):
            part = tuple(ONE if a < axis and a in axes else size for a, size in enumerate(tile))
            size = self._sizes.of(task, part, dtype)
            target = result if axis == axes[0] else self._new(task, "part of", size)
            capacities = [8 * buffer.size // dtype.bits for buffer in (*sources, target)]
            is_first_of_scalar = axis == axes[-1] and _is_of_scalar(task)
            elements = (
                0
                if is_first_of_scalar
                else scratch.for_broadcast(part, axis, dtype, capacities[0], capacities[-1], is_aligned)
            )
            self._emit(Unit.VECTOR, sources, [target], scratch=self._scratch(task, elements, dtype))
            sources = [target]

    def _move(self, task: Task) -> None:
        """Emit an op that only rearranges elements, such as a transpose or a pad."""
        node = task.node
        dtype = task.node.results[0].type.dtype
        extra: tuple[Buffer, ...] = ()
        if node.op == "hfusion.interleave":
            extra = self._scratch(task, scratch.for_interleave(task.tile[-1], dtype), dtype)
        elif node.op == "tensor.pad" and task.loop:  # a tile of nothing but padding has a buffer of its own
            extra = (self._new(task, "padding of", self._sizes.of(task, task.tile, dtype)),)
        results = [self._result(task, number) for number in range(len(node.results))]
        self._emit(Unit.VECTOR, self._buffers_of(task.operands), results, scratch=extra)

    def _accumulator_tile(self, task: Task) -> TileShape:
        """Return the accumulator's shape. Along a split axis it has the full size, even for the last tile."""
        return tuple(
            Size(size.bound, size.bound is not None) if size.loop is task.reduction else size
            for size in task.reduced_tile
        )

    def _accumulator_keys(self, task: Task) -> list[Any]:
        """Return a key for each accumulator. The compiler fills those with equal keys only once."""
        tile = tuple(size.bound if size.is_static else size for size in self._accumulator_tile(task))
        pairs = zip(task.node.results, task.node.attrs.get("combiners", ()), strict=False)
        return [(tile, value.type.dtype, combiner) for value, combiner in pairs]

    def _fill_accumulators(self, task: Task) -> None:
        owner = task.operands[0][0] if task.operands[0] else task
        for key in self._accumulator_keys(task):
            if key not in self._fills:
                size = self._sizes.of(owner, self._accumulator_tile(task), key[1])
                self._fills[key] = self._new(task, "accumulator of", size)
                self._emit(Unit.VECTOR, [], [self._fills[key]])

    def _enter_reduction(self, task: Task) -> None:
        """Choose the (final, working) buffer of each accumulator before its loop.

        The loop works on a copy if the filled buffer is needed again, or if it accumulates into a slice of
        it.
        """
        self._accumulators[task] = []
        split = tuple(size for size in task.reduced_tile if size.loop is task.reduction)
        on_a_slice = bool(split) and is_static(split) and not is_static(task.reduced_tile)
        for key in self._accumulator_keys(task):
            self._fill_users[key] -= 1
            filled = self._fills[key]
            is_shared = self._fill_users[key] > 0 or task.accumulator_loop is not task.loop
            working = self._copy(task, filled) if is_shared or on_a_slice else filled
            final = working
            if on_a_slice:
                final = self._copy(task, filled) if is_shared else filled
            self._accumulators[task].append((final, working))

    def _copy(self, task: Task, buffer: Buffer) -> Buffer:
        copy = self._new(task, "copy of the accumulator of", buffer.size)
        self._emit(Unit.VECTOR, [buffer], [copy])
        return copy

    def _reduce(self, task: Task) -> None:
        node = task.node
        tile = self._accumulator_tile(task) if task.reduction else task.reduced_tile
        sources = self._buffers_of(task.operands[: len(node.inputs)])
        if task.reduction:
            sources = [final for final, _ in self._accumulators[task]]
            for final, working in self._accumulators[task]:
                if final is not working:
                    self._emit(Unit.VECTOR, [working], [final])
        if node.op == "hfusion.reduce_with_index":
            self._emit(Unit.VECTOR, sources, [self._result(task, n) for n in range(len(node.results))])
            return
        for number, source in enumerate(sources):
            self._reduce_one(task, number, source, tile)

    def _reduce_one(self, task: Task, number: int, source: Buffer, tile: TileShape) -> None:
        node = task.node
        dtype = task.node.results[number].type.dtype
        axes = [axis for axis in sorted(node.attrs["dimensions"]) if not tile[axis].is_one]
        combiner = (node.attrs.get("combiners") or ("",) * len(node.results))[number]
        part = task.operands[number]
        is_strided = part is not None and self._sizes.is_strided(part[0], tile, dtype)
        for axis in axes:  # one at a time, each into a buffer as large as its input's
            if axis != axes[-1]:
                target = self._new(task, "part of", source.size)
            else:
                target = self._destination(task, number)
            flat, (place,) = flattened(tile, [axis], is_strided)
            elements = scratch.for_reduce(flat, place, dtype, combiner, 8 * source.size // dtype.bits)
            self._emit(Unit.VECTOR, [source], [target], scratch=self._scratch(task, elements, dtype))
            source = target
            tile = (*tile[:axis], ONE, *tile[axis + 1 :])
        self._buffers[task, number] = source
