"""Describes which axes of an op's tensors correspond, and updates the op when its axes are renumbered.

Flattening, splitting and dropping unit axes all change an op's rank. With these helpers each of them is
written once for all ops.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from npujax.fusion.layout.editor import Step
from npujax.fusion.layout.sizes import EXTRACT_SLICE, INSERT_SLICE, Size, dynamic, mixed, static
from npujax.graph.ir import Value
from npujax.graph.ops import OPS, loops
from npujax.graph.ops.row import Role
from npujax.graph.ops.sequences import SCANS
from npujax.graph.ops.slices import MARGINS, WINDOW

BROADCAST = "linalg.broadcast"
TRANSPOSE = "linalg.transpose"
REDUCE = "linalg.reduce"
FILL = "linalg.fill"
WITH_INDEX = "hfusion.reduce_with_index"
GATHER = "hfusion.gather"
CONCAT = "tensor.concat"
PAD = "tensor.pad"
INTERLEAVE = "hfusion.interleave"
DEINTERLEAVE = "hfusion.deinterleave"

UNARY = ("linalg.elemwise_unary", "hfusion.cast")  # the compiler's list, which lacks hfusion.elemwise_unary
ELEMENTWISE = (
    *UNARY,
    FILL,
    "linalg.elemwise_binary",
    *(f"hfusion.{name}" for name in ("elemwise_unary", "elemwise_binary", "compare", "select", "bitcast")),
)
# The attributes of slices and pads that have an entry for each axis, and the entries that change nothing.
LISTS = {EXTRACT_SLICE: WINDOW, INSERT_SLICE: WINDOW, PAD: MARGINS}
UNCHANGED = {"static_offsets": 0, "static_strides": 1, "static_low": 0, "static_high": 0}

_WITH_PLAIN_LOOPS = {
    name for name, op in OPS.items() if op.role not in (Role.OTHER, Role.RESHAPE) and op.indexing
}
_WITH_PLAIN_LOOPS.add(WITH_INDEX)


@dataclass(frozen=True)
class OpLoops:
    """An op as a nest of `rank` loops.

    `tensors` has an entry for each operand and then each result: the loop along each of its axes, or None for
    a scalar. A sum along each row of a matrix has (0, 1) for its input, and (0,) for its init and result.
    """

    rank: int
    tensors: tuple[tuple[int, ...] | None, ...]
    changed: frozenset[int] = frozenset()  # loops along which elements move, or sizes differ


def values_of(step: Step) -> tuple[Value, ...]:
    return step.operands + step.results


def loops_of(step: Step) -> OpLoops | None:
    """Return the op's loops; None if its axes cannot be renumbered."""
    if not step.results or not step.result.type.is_tensor:
        return None
    if step.op in (BROADCAST, TRANSPOSE, REDUCE, WITH_INDEX):
        maps = loops(step.node())
        return OpLoops(maps.rank, maps.operands + maps.results) if maps and not reads_indices(step) else None
    changed = () if step.op in _WITH_PLAIN_LOOPS else _changed_axes(step)
    if changed is None or step.body:
        return None
    rank = step.result.type.rank
    along = tuple(range(rank))
    types = [value.type for value in values_of(step)]
    return OpLoops(
        rank, tuple(along if t.is_tensor and t.rank == rank else None for t in types), frozenset(changed)
    )


def reads_indices(step: Step) -> bool:
    return step.body is not None and any(node.op == "linalg.index" for node in step.body.nodes)


def _changed_axes(step: Step) -> Sequence[int] | None:
    """Return the axes along which the op moves elements or changes sizes; None for an unknown op."""
    if step.op in (INTERLEAVE, DEINTERLEAVE):
        return ()  # merging the last axis with earlier ones keeps each pair of elements together
    if step.op in (CONCAT, GATHER):
        return [step.attrs["dim" if step.op == CONCAT else "axis"]]
    if step.op in SCANS:
        return list(step.attrs["cum_dims"])
    if step.op == PAD:
        return [
            axis
            for axis, pair in enumerate(zip(*map(step.attrs.get, MARGINS), strict=True))
            if pair != (0, 0)
        ]
    if step.op in (EXTRACT_SLICE, INSERT_SLICE):
        whole = step.source if step.op == EXTRACT_SLICE else step.result
        if step.source.type.rank != step.result.type.rank:
            return None
        windows = zip(*(step.attrs[name] for name in WINDOW), whole.type.shape, strict=True)
        return [
            axis
            for axis, (offset, size, stride, total) in enumerate(windows)
            if not total or (offset, size) != (0, total) or (stride != 1 and size != 1)
        ]
    return None


def lists_of(step: Step) -> list[list[Size]]:
    """Return the offsets, sizes and strides of a slice, or the two margins of a pad."""
    names = LISTS[step.op]
    rank = len(step.attrs[LISTS[step.op][0]])
    written = [size for name in names for size in step.attrs[name]]
    items = mixed(written, step.inputs[2 if step.op == INSERT_SLICE else 1 :])
    return [items[number * rank : (number + 1) * rank] for number in range(len(names))]


def with_lists(
    op: str, tensors_and_more: Sequence[Value], lists: Sequence[Sequence[Size]]
) -> tuple[list[Value], dict[str, Any]]:
    """Return the inputs and attributes of a slice or a pad that has these lists. It undoes `lists_of`."""
    head = list(tensors_and_more[: 2 if op == INSERT_SLICE else 1])
    inputs = head + [value for items in lists for value in dynamic(items)]
    padding = [tensors_and_more[-1]] if op == PAD else []
    return inputs + padding, dict(zip(LISTS[op], map(static, lists), strict=True))


def renumbered(step: Step, op_loops: OpLoops, new_loops: Sequence[Sequence[int]]) -> Mapping[str, Any]:
    """Return the attributes of an op, other than a slice or pad, once loop i has become `new_loops[i]`."""

    def renumber(old: Sequence[int]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(new for loop in old for new in new_loops[loop]))

    if step.op == TRANSPOSE:
        source = renumber(op_loops.tensors[0] or ())
        return {"permutation": tuple(source.index(loop) for loop in sorted(source))}
    for name in ("dimensions", "cum_dims"):
        if name in step.attrs:
            return {**step.attrs, name: renumber(sorted(step.attrs[name]))}
    if step.op in (CONCAT, GATHER):
        name = "dim" if step.op == CONCAT else "axis"
        return {**step.attrs, name: new_loops[step.attrs[name]][0]}
    return step.attrs
