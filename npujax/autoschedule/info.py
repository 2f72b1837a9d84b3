"""`KernelInfo`, the analysis of a kernel that a scheduler receives before it chooses a tiling.

It gathers what the compiler works out at that point: the axes (see `anchor`), the buffer count and the
alignments.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from npujax.autoschedule import alignment
from npujax.autoschedule.anchor import Anchor, Tie, find_anchor, positions_in
from npujax.autoschedule.buffer_count import buffer_count, structured_tensors
from npujax.autoschedule.counted import counted_form
from npujax.diagnostics import error
from npujax.graph import dims
from npujax.graph.dims import Dim, Shape
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import is_tiled, role
from npujax.graph.ops.row import Role
from npujax.graph.shapes import Shapes
from npujax.options import Options

Info = TypeVar("Info", bound="KernelInfo")

_ATOMICS = {
    **dict.fromkeys(("arith.addf", "arith.addi"), "add"),
    **dict.fromkeys(("arith.maximumf", "arith.maxnumf", "arith.maxsi"), "max"),
    **dict.fromkeys(("arith.minimumf", "arith.minnumf", "arith.minsi"), "min"),
}


@dataclass(frozen=True)
class KernelInfo:
    """The analysis of one kernel. Axis numbers are those of the anchor, which `anchor` explains."""

    kernel: Graph
    counted: Graph  # the kernel as the compiler analyses it, with loads and stores: see `counted_form`
    extents: Shape  # the size of each anchor axis
    positions: Mapping[Value, tuple[int | None, ...]]  # the anchor axis of each axis of each tensor
    reduce_axes: tuple[int, ...]
    smallest_bits: int  # the width of the narrowest element type
    buffer_count: int  # the compiler's estimate of the buffers live at once, in units of that type
    stride_alignments: Mapping[int, int]  # by axis, the multiple of elements to which rows are padded
    size_alignments: Mapping[int, int]  # by axis, the number of which a tile size must be a multiple
    block_dim: int  # the number of cores
    atomic_store: str | None  # how cores combine their parts, if the reduce may spread over them

    @property
    def rank(self) -> int:
        return len(self.extents)

    @property
    def tile_alignments(self) -> list[tuple[int, int]]:
        return [*self.size_alignments.items(), *self.stride_alignments.items()]

    @property
    def reduces(self) -> list[Node]:
        """The reduces that can be tiled: those that combine with a single op."""
        return [node for node in self.kernel.nodes if role(node) is Role.REDUCE and is_tiled(node)]

    def interchange(self, value: Value) -> tuple[int | None, ...]:
        """Return the anchor axis of each axis of a tensor, or None for an axis that the anchor lacks."""
        if not isinstance(value, Value):
            raise error(
                "schedule", f"interchange: it takes a Value, not {value!r}", help="see Schedule.value"
            )
        return self.positions.get(value, (None,) * value.type.rank)

    def common_axes(self, value: Value) -> tuple[bool, ...]:
        """Return for each anchor axis whether the tensor has it."""
        return tuple(axis in self.interchange(value) for axis in range(self.rank))

    def extended(self, subclass: type[Info], **more: Any) -> Info:
        """Return a copy as an instance of `subclass`, a dataclass whose added fields `more` gives."""
        return subclass(
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(self)}, **more
        )


def collect_info(kernel: Graph, shapes: Shapes, options: Options) -> KernelInfo:
    counted = counted_form(kernel)
    if any(None in value.type.shape for value in counted.values()):
        shapes = shapes.extended(_measurable(kernel, counted))
    anchor = find_anchor(counted, _equal_empties(counted, shapes) if options.symbol_analysis else iter(()))
    smallest_bits = min((value.type.dtype.bits for value in structured_tensors(counted)), default=32)
    reduces = [node for node in counted.nodes if node.op == "linalg.reduce"]
    # If reduces have different axes, the compiler goes by only one reduce. This takes the last.
    places = [anchor.positions[n.inputs[0]][axis] for n in reduces[-1:] for axis in n.attrs["dimensions"]]
    return KernelInfo(
        kernel,
        counted,
        _extents(anchor, shapes, counted),
        positions_in(kernel, counted, anchor),
        tuple(sorted(place for place in places if place is not None)),
        smallest_bits,
        buffer_count(counted, options),
        alignment.stride_alignments(counted, anchor, smallest_bits),
        alignment.size_alignments(counted, anchor, smallest_bits),
        options.block_dim or options.chip.vector_cores,
        None if options.deterministic else atomic_store(counted),
    )


def _measurable(kernel: Graph, counted: Graph) -> Graph:
    """Return `counted` without its uses of the added output arguments, whose shapes are unknown."""
    added = set(counted.args[len(kernel.args) :])
    nodes = (node if added.isdisjoint(node.outs) else node.replace(outs=()) for node in counted.nodes)
    return counted.replace(nodes=tuple(nodes))


def _extents(anchor: Anchor, shapes: Shapes, counted: Graph) -> Shape:
    def extent(static: int, axes: tuple[tuple[Value, int], ...]) -> Dim:
        sizes = dict.fromkeys(shapes.canonical(shapes.shape(value)[axis]) for value, axis in axes)
        return functools.reduce(dims.maximum, sizes, static)

    return tuple(map(extent, anchor.static_sizes, anchor.dynamic_axes))


def _equal_empties(graph: Graph, shapes: Shapes) -> Iterator[Tie]:
    """Tie the axes of empty tensors that have equal symbolic sizes, as `symbol_analysis` does."""
    first: dict[Any, Value] = {}
    for value in (node.result for node in graph.nodes if role(node) is Role.EMPTY):
        if None in value.type.shape:
            twin = first.setdefault((value.type, *map(shapes.canonical, shapes.shape(value))), value)
            yield from (((twin, axis), (value, axis), True) for axis in range(value.type.rank))


def atomic_store(graph: Graph) -> str | None:
    """Return "add", "max" or "min" if cores could combine their parts of the only reduce in its store.

    `graph` comes from `counted_form`.
    """
    reduces = [node for node in graph.nodes if node.op == "linalg.reduce"]
    if len(reduces) != 1 or len(reduces[0].results) != 1:
        return None
    users = graph.users[reduces[0].result]
    only_stored = len(users) == 1 and role(users[0]) is Role.STORE
    return _ATOMICS.get("".join(reduces[0].attrs["combiners"])) if only_stored else None
