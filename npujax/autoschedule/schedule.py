"""`Schedule` and its primitives, with which a scheduler says how a kernel is tiled and looped.

They mirror the primitives of the compiler's AutoSchedule. Each checks that it is legal and returns a new
schedule. A schedule only records these decisions; `interpreter` builds the loops from it.
"""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from npujax.autoschedule.flatten import flattened
from npujax.autoschedule.loops import Cut, Kind, Loop, Tiled, as_size
from npujax.diagnostics import Error, did_you_mean, error
from npujax.graph.dims import Dim, Shape
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import indexing, is_tiled, read_operands, role
from npujax.graph.ops.row import Indexing, Role
from npujax.graph.shapes import Shapes

Handle = Value | Node | str  # a value, the op that makes it, or its name such as "%sum"

_NAMES_SHOWN = 8


@dataclass(frozen=True)
class Schedule:
    """The decisions made so far for one kernel. An op that is in no loop is computed once, whole.

    Tensors start and end in GM, and ops compute in UB: `cache_read` and `cache_write` carry them across.
    """

    kernel: Graph
    shapes: Shapes
    steps: tuple[str, ...] = ()  # the primitives applied so far, as text
    loads: Mapping[Value, Node] = field(default_factory=dict)  # by the value that each copies
    stores: Mapping[Value, Node] = field(default_factory=dict)
    loops: Mapping[str, Loop] = field(default_factory=dict)
    tiled: Mapping[Node, tuple[Tiled, ...]] = field(default_factory=dict)  # each op's loops, outermost first
    fused: Mapping[str, frozenset[Node]] = field(default_factory=dict)  # the ops fused into each loop
    buffer_bytes: int | None = None
    _copies: Mapping[Value, Node] = field(default_factory=dict)  # the loads and stores, by their results

    def __str__(self) -> str:
        return "\n".join(self.steps)

    # Queries

    def op(self, handle: Handle) -> Node | None:
        """Return the op that makes a value; None for an argument."""
        value = self.value(handle)
        return self._copies.get(value) or self.kernel.producers.get(value)

    def value(self, handle: Handle) -> Value:
        return self._value("value", handle)

    def _value(self, primitive: str, handle: Handle) -> Value:
        if isinstance(handle, Value | Node):
            return handle if isinstance(handle, Value) else handle.results[0]
        named = {value.name: value for value in (*self.kernel.values(), *self._copies)}
        if not isinstance(handle, str) or handle not in named:
            hint = did_you_mean(str(handle), named)
            raise error(
                "schedule", f"{primitive}: the kernel has no value {handle!r}", self.kernel.at, help=hint
            )
        return named[handle]

    def origin(self, value: Value) -> Value:
        """Return the kernel's own value of which `value` is a cached copy, or else `value` itself."""
        while value in self._copies:
            value = self._copies[value].inputs[0]
        return value

    def shape(self, handle: Handle) -> Shape:
        return tuple(map(self.shapes.canonical, self.shapes.shape(self.origin(self.value(handle)))))

    def in_ub(self, value: Value) -> bool:
        node = self.op(value)
        return is_tiled(node) and role(node) is not Role.STORE

    def operands(self, node: Node) -> dict[int, Value]:
        """Return what an op reads, by operand number, with cached copies in place of their originals."""
        unfilled = node.attrs.get("unfilled", ()) if is_tiled(node) else ()
        read = {number: node.operands[number] for number in read_operands(node) if number not in unfilled}
        if node.results[0] in self._copies:
            return read
        copies = self.loads if is_tiled(node) else self.stores
        return {
            number: copies[value].result if value in copies and not reads_gm(node, number) else value
            for number, value in read.items()
        }

    @property
    def outputs(self) -> list[Node]:
        """All stores: those written in the kernel, and those from `cache_write`. Tiling starts from them."""
        return [*(node for node in self.kernel.nodes if role(node) is Role.STORE), *self.stores.values()]

    def stages(self) -> dict[Node, int]:
        """Return each output's stage: the length of the longest chain of stores that must finish before it.

        Only outputs of equal stage can share a loop.
        """
        depth: dict[Value, int] = {}
        for node in self.kernel.nodes:
            before = max((depth.get(value, 0) for value in self.operands(node).values()), default=0)
            depth.update(dict.fromkeys(node.results, before + 1 if role(node) is Role.STORE else before))
            depth.update((self.stores[v].result, before + 1) for v in node.results if v in self.stores)
            depth.update((self.loads[v].result, depth[v]) for v in node.results if v in self.loads)
        return {node: depth[node.result] - 1 for node in self.outputs}

    def producers(self, loop: str) -> list[Node]:
        """Return every op that can be fused into a loop: all that its ops need, back to the loads."""
        self._loop("producers", loop)
        return self._upstream(self._members(loop), self._can_fuse)

    def loops_of(self, handle: Handle) -> list[str]:
        node = self.op(handle)
        return [own.loop for own in self.tiled.get(node, ())] if node else []

    # Primitives

    def flatten(self) -> Schedule:
        """Merge all axes of an elementwise kernel into one."""
        if self.steps:
            raise self._illegal("flatten", "it must come before every other primitive")
        kernel = flattened(self.kernel)
        if kernel is None:
            raise self._illegal("flatten", "the kernel is not elementwise on tensors of one shape")
        return self._after("flatten()", kernel=kernel, shapes=self.shapes.extended(kernel))

    def cache_read(self, *handles: Handle) -> Schedule:
        """Load these GM tensors into UB; by default, every one that an op computes on."""
        wanted = [
            value
            for node in filter(is_tiled, self.kernel.nodes)
            for number, value in self.operands(node).items()
            if value.type.is_tensor and not self.in_ub(value) and not reads_gm(node, number)
        ]
        loads = self._new_copies("cache_read", "hfusion.load", handles, wanted, "no op computes on it in GM")
        return self._with_copies("cache_read", loads, loads={**self.loads, **loads})

    def cache_write(self, *handles: Handle) -> Schedule:
        """Store these UB tensors to GM; by default, all that are returned or that an untiled op reads."""
        read = [v for node in self.kernel.nodes if not is_tiled(node) for v in self.operands(node).values()]
        wanted = [v for v in (*self.kernel.results, *read) if self.in_ub(v) and v not in self.stores]
        stores = self._new_copies("cache_write", "hfusion.store", handles, wanted, "nothing needs it in GM")
        return self._with_copies("cache_write", stores, stores={**self.stores, **stores})

    def tile_using_for(self, handle: Handle, tiles: Mapping[int, Dim], names: Sequence[str]) -> Schedule:
        """Put a loop around an op for each {axis: tile size}, outermost first, inside its earlier loops."""
        node, cuts = self._cuts("tile_using_for", handle, tiles, names, reduced=False)
        loops = [(Loop(cut.name, "for", (cut,)), (axis,)) for axis, cut in zip(tiles, cuts, strict=True)]
        return self._with_loops("tile_using_for", node, loops)

    def tile_using_forall(self, handle: Handle, tiles: Mapping[int, Dim], names: Sequence[str]) -> Schedule:
        """As `tile_using_for`, but with one parallel loop over all the tiles. It takes the first name."""
        return self._with_one_loop("tile_using_forall", "forall", handle, tiles, names)

    def tile_reduction(self, handle: Handle, tiles: Mapping[int, Dim], names: Sequence[str]) -> Schedule:
        """Cut reduced axes into tiles. This fixes the order of a sum.

        Tiles are accumulated element by element, and the accumulator is reduced after the loop.
        """
        return self._with_one_loop("tile_reduction", "reduction", handle, tiles, names)

    def fuse_loops(self, first: str, *others: str) -> Schedule:
        """Make sibling loops over equal ranges into one, under the first name."""
        primitive = "fuse_loops"
        kept = self._loop("fuse_loops", first)
        for name in others:
            loop = self._loop(primitive, name)
            if "reduction" in (kept.kind, loop.kind) or name == first:
                raise self._illegal(primitive, f"{first} and {name} are not two parallel loops")
            if _range(loop) != _range(kept):
                raise self._illegal(primitive, f"the ranges differ: {kept}, and {loop}")
            if self._enclosing(name) != self._enclosing(first):
                raise self._illegal(
                    primitive, f"{first} and {name} are not siblings; fuse their outer loops first"
                )
        members = [node for name in (first, *others) for node in self._members(name)]
        needed = set(members) & set(self._upstream(members, lambda node: True))
        if needed:
            whole = min(node.results[0].name for node in needed)
            raise self._illegal(primitive, f"one of the loops needs all of {whole}, which another makes")
        return self._after(
            f"fuse_loops({', '.join((first, *others))})",
            loops={name: loop for name, loop in self.loops.items() if name not in others},
            tiled={
                node: tuple(Tiled(first, own.axes) if own.loop in others else own for own in nest)
                for node, nest in self.tiled.items()
            },
            fused=self._fused_into(first, others),
        )

    def coalesce_loops(self, outer: str, *inner: str) -> Schedule:
        """Make perfectly nested loops into one, under the outer name."""
        primitive = "coalesce_loops"
        names = [outer, *inner]
        loops = [self._loop(primitive, name) for name in names]
        if any(loop.kind == "reduction" or loop.cores != 1 for loop in loops):
            raise self._illegal(primitive, "the loops must be parallel, and not yet bound to cores")
        tiled = dict(self.tiled)
        for node in self._members(outer):
            start = self.loops_of(node).index(outer)
            nest = tiled[node]
            chosen = nest[start : start + len(names)]
            if [own.loop for own in chosen] != names or any(self.fused.get(name) for name in names[:-1]):
                raise self._illegal(primitive, f"{', '.join(names)} are not perfectly nested")
            merged = Tiled(outer, tuple(axis for own in chosen for axis in own.axes))
            tiled[node] = (*nest[:start], merged, *nest[start + len(names) :])
        loop = dataclasses.replace(loops[0], cuts=tuple(cut for loop in loops for cut in loop.cuts))
        return self._after(
            f"coalesce_loops({', '.join(names)})",
            loops={
                name: loop if name == outer else own for name, own in self.loops.items() if name not in inner
            },
            tiled=tiled,
            fused=self._fused_into(outer, inner),
        )

    def fuse_into_containing(self, loop: str, ops: Iterable[Handle] | Handle | None = None) -> Schedule:
        """Compute these ops in the loop, on just the tile that it needs; by default, all its producers."""
        self._loop("fuse_into_containing", loop)
        possible = self.producers(loop)
        chosen = [ops] if isinstance(ops, Handle) else ops
        nodes = possible if chosen is None else [self._tiled_op("fuse_into_containing", op) for op in chosen]
        not_producers = set(nodes) - set(possible)
        if not_producers:
            name = min(node.results[0].name for node in not_producers)
            raise self._illegal(
                "fuse_into_containing", f"{name} is no untiled producer of what {loop} computes"
            )
        fused = {**self.fused, loop: self.fused.get(loop, frozenset()).union(nodes)}
        return self._after(
            f"fuse_into_containing({loop}, {_names(n.results[0] for n in nodes)})", fused=fused
        )

    def set_buffer_size(self, size: int) -> Schedule:
        """Allow `size` bytes for each buffer of the kernel's smallest type, and more for wider ones."""
        if not isinstance(size, numbers.Integral) or size < 1:
            raise self._illegal("set_buffer_size", f"the size must be a positive integer, not {size!r}")
        return self._after(f"set_buffer_size({size})", buffer_bytes=int(size))

    def bind_to_cores(self, loop: str, cores: Dim) -> Schedule:
        """Give a loop's steps to the cores in turn; for a reduction, the tiles of its first axis."""
        bound = self._loop("bind_to_cores", loop)
        cores = self._size("bind_to_cores", cores)
        made = self._members(loop)[0].results
        if bound.kind == "reduction" and any(
            is_tiled(user) and role(user) is not Role.STORE for v in made for user in self.kernel.users[v]
        ):
            reason = f"cores join their parts of {made[0]} only in GM, but an op of the kernel reads it"
            raise self._illegal("bind_to_cores", reason)
        nests = ([own.loop for own in self.tiled[node]] for node in self._members(loop))
        related = {name for nest in nests for name in nest if self.loops[name].kind != "reduction"}
        if bound.cores != 1 or (bound.kind != "reduction" and any(self.loops[n].cores != 1 for n in related)):
            raise self._illegal("bind_to_cores", f"{loop}, or a loop of the same nest, is already bound")
        loops = {**self.loops, loop: dataclasses.replace(bound, cores=cores)}
        return self._after(f"bind_to_cores({loop}, {cores})", loops=loops)

    # Helpers of the primitives

    def _after(self, step: str, **changes: Any) -> Schedule:
        return dataclasses.replace(self, steps=(*self.steps, step.replace("$", "")), **changes)

    def _illegal(self, primitive: str, reason: str, node: Node | None = None) -> Error:
        return error("schedule", f"{primitive}: {reason}", (node and node.at) or self.kernel.at)

    def _new_copies(
        self, primitive: str, op: str, handles: Sequence[Handle], wanted: list[Value], reason: str
    ) -> dict[Value, Node]:
        values = [self._value(primitive, handle) for handle in handles]
        for value in set(values) - set(wanted):
            raise self._illegal(primitive, f"{value} is already cached, or {reason}", self.op(value))

        def copy(value: Value) -> Node:
            producer = self.op(value)
            result = Value(f"{value.name}.{op.partition('.')[2]}", value.type)
            at = (producer and producer.at) or self.kernel.at
            return Node(op, (value,), (), (result,), {"atomic_kind": "none"}, at)

        return {value: copy(value) for value in dict.fromkeys(values or wanted)}

    def _with_copies(self, primitive: str, new: Mapping[Value, Node], **changes: Any) -> Schedule:
        copies = {**self._copies, **{node.result: node for node in new.values()}}
        return self._after(f"{primitive}({_names(new)})", _copies=copies, **changes) if new else self

    def _tiled_op(self, primitive: str, handle: Handle) -> Node:
        node = self.op(self._value(primitive, handle))
        if node is None or not is_tiled(node):
            raise self._illegal(primitive, f"{self.value(handle)} is not computed tile by tile", node)
        return node

    def _loop(self, primitive: str, name: str) -> Loop:
        if name not in self.loops:
            raise self._illegal(primitive, f"there is no loop {name!r}; the loops are {list(self.loops)}")
        return self.loops[name]

    def _members(self, loop: str) -> list[Node]:
        """Return the ops that were tiled with this loop, as opposed to fused into it."""
        return [node for node, nest in self.tiled.items() if any(own.loop == loop for own in nest)]

    def _enclosing(self, loop: str) -> list[str]:
        nest = self.loops_of(self._members(loop)[0])
        return nest[: nest.index(loop)]

    def _can_fuse(self, node: Node) -> bool:
        own = self.tiled.get(node, ())
        return self.in_ub(node.results[0]) and all(self.loops[each.loop].kind == "reduction" for each in own)

    def _upstream(self, nodes: Iterable[Node], passes: Callable[[Node], bool]) -> list[Node]:
        """Return the direct and indirect producers of `nodes`, stopping at any that `passes` rejects."""
        found: dict[Node, None] = {}
        pending = list(nodes)
        while pending:
            for value in self.operands(pending.pop()).values():
                node = self.op(value)
                if node and node not in found and passes(node):
                    found[node] = None
                    pending.append(node)
        return list(found)

    def _fused_into(self, kept: str, merged: Sequence[str]) -> dict[str, frozenset[Node]]:
        nodes = frozenset(node for name in (kept, *merged) for node in self.fused.get(name, ()))
        return {name: own for name, own in self.fused.items() if name not in merged} | {kept: nodes}

    def _size(self, primitive: str, given: object) -> Dim:
        size = as_size(given, primitive)
        if isinstance(size, int) and size < 1:
            raise self._illegal(primitive, f"a size must be a positive integer, not {size}")
        return size

    def _cuts(
        self, primitive: str, handle: Handle, tiles: Mapping[int, Dim], names: Sequence[str], *, reduced: bool
    ) -> tuple[Node, list[Cut]]:
        """Check a request to tile an op, and return the op with a cut for each axis."""
        node = self._tiled_op(primitive, handle)
        if not isinstance(tiles, Mapping) or isinstance(names, str):
            raise self._illegal(primitive, "it takes {axis: tile size} and a list of loop names", node)
        maps = loops_of_op(node)
        own = self.tiled.get(node, ())
        value = node.results[0]
        taken = {cut.name for loop in self.loops.values() for cut in loop.cuts}
        if not tiles or len(set(names) - taken) != len(tiles) or len(names) != len(tiles):
            raise self._illegal(primitive, f"it needs axes, and a new name for each; got {list(names)}", node)
        if any(self.loops[each.loop].kind == "reduction" for each in own):
            raise self._illegal(primitive, f"the reduction of {value} is already tiled", node)
        if not reduced and any(node in fused for fused in self.fused.values()):
            raise self._illegal(
                primitive, f"{value} is already fused into a loop, which gives it its tile", node
            )
        for axis in tiles:
            if axis not in range(maps.rank) or any(axis in each.axes for each in own):
                raise self._illegal(primitive, f"{value} has no axis {axis!r} that is still whole", node)
            if (axis in maps.reduced) != reduced:
                kind = "is not reduced" if reduced else "is reduced; use tile_reduction"
                raise self._illegal(primitive, f"axis {axis} of {value} {kind}", node)
        extents = self.shape(node.inputs[0] if role(node) is Role.REDUCE else value)
        return node, [
            Cut(name, extents[axis], self._size(primitive, tiles[axis]))
            for name, axis in zip(names, tiles, strict=True)
        ]

    def _with_one_loop(
        self, primitive: str, kind: Kind, handle: Handle, tiles: Mapping[int, Dim], names: Sequence[str]
    ) -> Schedule:
        node, cuts = self._cuts(primitive, handle, tiles, names, reduced=kind == "reduction")
        return self._with_loops(primitive, node, [(Loop(names[0], kind, tuple(cuts)), tuple(tiles))])

    def _with_loops(
        self, primitive: str, node: Node, loops: Sequence[tuple[Loop, tuple[int, ...]]]
    ) -> Schedule:
        pairs = [pair for loop, axes in loops for pair in zip(axes, loop.cuts, strict=True)]
        text = ", ".join(f"{cut.name}: axis {axis} by {cut.tile}" for axis, cut in pairs)
        nest = (*self.tiled.get(node, ()), *(Tiled(loop.name, axes) for loop, axes in loops))
        return self._after(
            f"{primitive}({node.results[0]}, {text})",
            loops={**self.loops, **{loop.name: loop for loop, _ in loops}},
            tiled={**self.tiled, node: nest},
        )


def loops_of_op(node: Node) -> Indexing:
    maps = indexing(node)
    assert maps is not None
    return maps


def reads_gm(node: Node, number: int) -> bool:
    """Whether this operand is read from GM: the input of a load, or the destination of an atomic store."""
    return role(node) is Role.LOAD or (role(node) is Role.STORE and number == 1)


def _range(loop: Loop) -> tuple[Any, ...]:
    return loop.kind, loop.cores, *((cut.extent, cut.tile) for cut in loop.cuts)


def _names(values: Iterable[Value]) -> str:
    names = [value.name for value in values]
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
