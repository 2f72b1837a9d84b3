"""Models the compiler's passes `hfusion-decompose` and `hfusion-normalize-slice-ops`.

The first splits `isfinite` and narrows the indices of gathers. The second turns slices of stride 2 into
(de)interleaves and insertions into concats. The new ops fuse and take buffers differently.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from npujax.fusion.layout.editor import Step
from npujax.fusion.normalize.rewriting import RuleSet, rewritten
from npujax.fusion.normalize.terms import Site, Term
from npujax.graph.ir import INDEX, Graph, Node, Type, Value
from npujax.graph.ops.slices import WINDOW, kept_axes, mixed
from npujax.ops.dtypes import I32, I64

Size = int | Value


def _finite(site: Site) -> Term:
    tests = [site.plain(f"hfusion.{name}", site.inputs, site.node.result.type) for name in ("isinf", "isnan")]
    return ~(tests[0] | tests[1])


def _gather_by_narrow_indices(site: Site) -> list[Term] | None:
    source, indices = site.inputs
    return site.clone([source, indices.to(I32)]) if indices.dtype == I64 else None


_DECOMPOSING = RuleSet(("hfusion.isfinite", _finite), ("hfusion.gather", _gather_by_narrow_indices))


def decompose(graph: Graph) -> Graph:
    """Run `hfusion-decompose`, without its scalar loops for histograms and gathers: they change no value."""
    return rewritten(graph, _DECOMPOSING) if _DECOMPOSING.concern(graph) else graph


def _channel(node: Node, part: Type, whole: Type) -> int | None:
    """Return 0 or 1 if the slice takes every second element of the last axis from there on; else None."""
    offsets, sizes, strides = (node.attrs[name] for name in WINDOW)
    if not whole.rank or kept_axes(node)[: whole.rank - 1] != tuple(range(whole.rank - 1)):
        return None
    *leading, last = (*part.shape, 1)[: whole.rank]
    if tuple(leading) != whole.shape[:-1] or last is None or whole.shape[-1] != 2 * last:
        return None
    # Dynamic sizes that only look alike would make the rewrite take other elements.
    if any(offset != 0 for offset in offsets[:-1]) or any(stride != 1 for stride in strides[:-1]):
        return None
    is_alternating = strides[-1] == 2 or (sizes[-1] == 1 and node.op == "tensor.extract_slice")
    return offsets[-1] if is_alternating and offsets[-1] in (0, 1) else None


def _with_unit_axis(part: Type) -> tuple[Type, tuple[tuple[int, ...], ...]]:
    """Return `part` with a last axis of size 1, and the groups of the reshape between the two."""
    groups = tuple((axis,) if axis < part.rank - 1 else (axis, axis + 1) for axis in range(part.rank))
    return replace(part, shape=(*part.shape, 1)), groups


def _deinterleave(site: Site) -> Term | None:
    whole = site.inputs[0]
    part = site.node.result.type
    channel = _channel(site.node, part, whole.type)
    if channel is None:
        return None
    if part.rank == whole.type.rank:
        return site.plain("hfusion.deinterleave", [whole], part, channelIndex=channel)
    column_type, groups = _with_unit_axis(part)
    column = site.plain("hfusion.deinterleave", [whole], column_type, channelIndex=channel)
    return site.plain("tensor.collapse_shape", [column], part, reassociation=groups)


def _interleave(site: Site) -> Term | None:
    whole = site.term(site.node.result)
    channels: dict[int, Term] = {}
    while len(channels) < 2:
        insert: Step | None = whole.made_by("tensor.insert_slice")
        channel = _channel(insert.node(), insert.source.type, whole.type) if insert else None
        if insert is None or channel is None or channel in channels:
            return None
        part, whole = map(site.term, insert.inputs[:2])
        if part.type.rank < whole.type.rank:
            column_type, groups = _with_unit_axis(part.type)
            sizes = [site.term(site.dim(part.value, i)) for i, n in enumerate(part.type.shape) if n is None]
            attrs = {"reassociation": groups, "static_output_shape": column_type.shape}
            part = site.plain("tensor.expand_shape", [part, *sizes], column_type, **attrs)
        channels[channel] = part
    return site.plain("hfusion.interleave", [channels[0], channels[1]], whole.type)


def _concat(site: Site) -> Term | None:
    """Turn an insertion along one axis into a concat of what is before it, itself, and what is after it."""
    node = site.node
    part, whole = site.inputs[:2]
    offsets, sizes, strides = mixed(node, WINDOW, node.inputs)
    if set(strides) != {1} or set(sizes) == {1} or part.type.rank != whole.type.rank:
        return None
    cut = [axis for axis, size in enumerate(whole.type.shape) if (offsets[axis], sizes[axis]) != (0, size)]
    if len(cut) != 1:
        return None
    (axis,) = cut
    end = _combined(site, "add", offsets[axis], sizes[axis])
    extent = whole.type.shape[axis]
    rest = _combined(site, "sub", site.dim(whole.value, axis) if extent is None else extent, end)

    def kept_part(offset: Size, size: Size) -> list[Term]:
        window = [
            [*items[:axis], item, *items[axis + 1 :]] for items, item in ((offsets, offset), (sizes, size))
        ]
        return [_slice(whole, [*window, strides])] if size != 0 else []

    parts = [*kept_part(0, offsets[axis]), part, *kept_part(end, rest)]
    joined = site.plain("tensor.concat", parts, whole.type, dim=axis)
    site.add("annotation.mark", [joined.value], [])
    return joined


def _combined(site: Site, operation: str, a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return a + b if operation == "add" else a - b
    operands = [site.constant(size, INDEX) if isinstance(size, int) else size for size in (a, b)]
    return site.add(f"arith.{operation}i", operands, [INDEX])[0]


def _slice(whole: Term, window: Sequence[Sequence[Size]]) -> Term:
    site = whole.site
    static = [tuple(size if isinstance(size, int) else None for size in items) for items in window]
    dynamic = [site.term(size) for items in window for size in items if isinstance(size, Value)]
    attrs = dict(zip(WINDOW, static, strict=True))
    return site.plain(
        "tensor.extract_slice", [whole, *dynamic], replace(whole.type, shape=static[1]), **attrs
    )


_SLICING = RuleSet(
    ("tensor.extract_slice", _deinterleave),
    ("tensor.insert_slice", _interleave),
    ("tensor.insert_slice", _concat),
)


def normalize_slice_ops(graph: Graph) -> Graph:
    return rewritten(graph, _SLICING) if _SLICING.concern(graph) else graph
