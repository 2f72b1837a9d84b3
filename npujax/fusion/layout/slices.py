"""Moves slices above the ops that make their source, as the compiler's pass `bubble-up-extract-slice` does.

Those ops then compute only the slice, so their tiles and buffers shrink. MLIR's folds of slices are here too.
"""

import functools
from collections.abc import Sequence

from npujax.fusion.layout import axes, reshapes, sizes
from npujax.fusion.layout.axes import CONCAT, FILL
from npujax.fusion.layout.editor import Editor, Rules, Step, joined
from npujax.fusion.layout.sizes import CONSTANT, EXTRACT_SLICE, INSERT_SLICE, Size
from npujax.graph.ir import Graph, Type, Value
from npujax.graph.ops import loops, read_operands
from npujax.graph.ops.arith import constant_elements
from npujax.graph.passes import is_structured
from npujax.targets import UB_ALIGNMENT


def extract(
    editor: Editor, source: Value, window: Sequence[Sequence[Size]], declared: Type | None = None
) -> Value:
    """Add a slice of `source`. `window` holds the offsets, the sizes and the strides."""
    inputs, attrs = axes.with_lists(EXTRACT_SLICE, [source], window)
    shape = declared.shape if declared else sizes.static(window[1])
    return editor.add(EXTRACT_SLICE, inputs, sizes.with_shape(source.type, shape), **attrs)


def with_entry(window: Sequence[Sequence[Size]], axis: int, *entries: Size) -> list[list[Size]]:
    """Return a window with another offset on one axis, and if given, another size and stride."""
    lists = [list(items) for items in window]
    for items, entry in zip(lists, entries, strict=False):
        items[axis] = entry
    return lists


def starts_on_a_block(step: Step) -> bool:
    """Whether the slice starts on a 32-byte boundary, counting over any trailing axes of the source."""
    source = step.source.type
    stride = 1
    start = 0
    for offset, size in zip(reversed(step.attrs["static_offsets"]), reversed(source.shape), strict=True):
        if offset is None or size is None:
            return False
        start = start + offset * stride
        stride = stride * size
        if start * (source.dtype.bits // 8) % UB_ALIGNMENT:
            return False
    return True


def _is_plain(step: Step) -> bool:
    return step.source.type.rank == step.result.type.rank and set(step.attrs["static_strides"]) <= {1}


def _move_up(editor: Editor, step: Step, *, copies: bool) -> bool:
    """Compute the slice's producer on slices of its operands. With `copies`, even if it has other users."""
    producer = editor.producer(step.source)
    if producer is None or len(producer.outs) != 1 or not _is_plain(step):
        return False
    if editor.use_count(step.source) > 1 and (not copies or starts_on_a_block(step)):
        return False
    node = producer.node()
    maps = loops(node) if is_structured(node) else None
    if maps is None or axes.reads_indices(producer):
        return False
    offsets, lengths, _ = axes.lists_of(step)
    cuts = dict(zip(maps.results[0], zip(offsets, lengths, strict=True), strict=True))
    in_place = producer.op in (axes.BROADCAST, axes.REDUCE) and len(step.inputs) == 1
    if in_place:
        editor.cursor = producer

    def sliced(value: Value, along: tuple[int, ...]) -> Value:
        if not along:
            return value
        pairs = [cuts.get(loop) or (0, sizes.size_of(editor, value, axis)) for axis, loop in enumerate(along)]
        return extract(editor, value, [*zip(*pairs, strict=True), [1] * len(along)])

    *inputs, out = map(sliced, producer.operands, maps.operands)
    if in_place:
        editor.go_after(step.source)
    return _replace_by_copy(editor, step, producer, inputs, out)


def _replace_by_copy(editor: Editor, step: Step, producer: Step, inputs: Sequence[Value], out: Value) -> bool:
    result = Value(step.result.name, step.result.type)
    editor.insert(
        Step(producer.op, tuple(inputs), (out,), (result,), producer.attrs, producer.at, producer.body)
    )
    return editor.replace(step, result)


def _move_above_cheap_op(editor: Editor, step: Step) -> bool:
    """Move a slice above a fill or a unary op whose users are all slices."""
    producer = editor.made_by(step.source, FILL, *axes.UNARY)
    if producer is None or any(user.op != EXTRACT_SLICE for user in editor.users(step.source)):
        return False
    is_fill = producer.op == FILL
    declared = step.result.type
    fits = (
        set(step.attrs["static_strides"]) <= {1}
        if is_fill
        else producer.source.type.shape == step.source.type.shape
    )
    if not fits or None in declared.shape or read_operands(producer.node()) != (0,):
        return False
    out = editor.add(sizes.EMPTY, (), declared)
    source = producer.source if is_fill else extract(editor, producer.source, axes.lists_of(step), declared)
    return _replace_by_copy(editor, step, producer, [source], out)


def _is_whole(step: Step) -> bool:
    shape = step.result.type.shape
    written = [step.attrs[name] for name in axes.LISTS[step.op]]
    is_static = step.source.type == step.result.type and None not in shape
    return is_static and written == [(0,) * len(shape), shape, (1,) * len(shape)]


def _without_effect(editor: Editor, step: Step) -> bool:
    if _is_whole(step):
        return editor.replace(step, step.source)
    if step.op == INSERT_SLICE:
        part = editor.made_by(step.source, EXTRACT_SLICE)
        if part and part.source is step.inputs[1] and axes.lists_of(part) == axes.lists_of(step):
            return editor.replace(step, part.source)
        return False
    insert = editor.made_by(step.source, INSERT_SLICE)
    if insert and insert.source.type == step.result.type and axes.lists_of(insert) == axes.lists_of(step):
        return editor.replace(step, insert.source)
    constant = editor.made_by(step.source, CONSTANT)
    if constant and None not in step.result.type.shape and not constant_elements(constant.node()).ndim:
        return editor.replace(step, editor.add(CONSTANT, (), step.result.type, **constant.attrs))
    return False


def _from_one_input(editor: Editor, step: Step) -> bool:
    """Make a slice that lies within one input of a concat read that input."""
    concat = editor.made_by(step.source, CONCAT)
    if concat is None or not _is_plain(step):
        return False
    window = axes.lists_of(step)
    axis = concat.attrs["dim"]
    offset, size, _ = (items[axis] for items in window)
    lengths = [value.type.shape[axis] for value in concat.inputs]
    if not isinstance(offset, int) or not isinstance(size, int) or None in lengths:
        return False
    for value, length in zip(concat.inputs, lengths, strict=True):
        if 0 <= offset <= (length or 0) - size:
            return editor.replace(
                step, extract(editor, value, with_entry(window, axis, offset), step.result.type)
            )
        offset -= length or 0
    return False


TRIVIAL_RULES: Rules = {EXTRACT_SLICE: [_without_effect], INSERT_SLICE: [_without_effect]}
CONCAT_RULES: Rules = {EXTRACT_SLICE: [_from_one_input]}

_FOLDS = joined(TRIVIAL_RULES, reshapes.TRIVIAL_RULES, sizes.DIM_RULES, sizes.EMPTY_RULES)
MOVING_RULES = joined(sizes.EMPTY_RULES, {EXTRACT_SLICE: [functools.partial(_move_up, copies=False)]})
_COPYING_RULES = joined(
    _FOLDS, {EXTRACT_SLICE: [functools.partial(_move_up, copies=True), _move_above_cheap_op]}
)


def with_slices_moved_up(graph: Graph) -> Graph:
    """Run the pass as the scheduler does: for an unaligned slice it also copies a shared producer."""
    if not any(node.op in _FOLDS for node in graph.nodes):
        return graph
    editor = Editor(graph)
    editor.apply(_COPYING_RULES)
    return editor.graph()
