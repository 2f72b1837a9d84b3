"""The compiler's rewrites of concats and pads, which add and move ops and so change a kernel's buffers.

The tables at the end follow its passes: NORMAL_FORM_RULES `normalize-tensor-ops`, SINKING_RULES
`trickle-concat-down` and `bubble-pad-up`, and ALIGNING_RULES `normalize-last-dim-unaligned-tensor-op`.
"""

from collections.abc import Iterable
from typing import Any

from npujax.fusion.layout import axes, sizes, slices
from npujax.fusion.layout.axes import BROADCAST, CONCAT, FILL, INTERLEAVE, PAD
from npujax.fusion.layout.editor import Editor, Rules, Step
from npujax.fusion.layout.sizes import EMPTY, EXTRACT_SLICE, INSERT_SLICE, with_shape
from npujax.fusion.layout.transposes import swapping, transpose
from npujax.graph.ir import Graph, Value
from npujax.graph.passes import with_marks_applied

_ALIGNMENT = 32  # in elements, whatever their width
_MARKED = "is_marked"


def without_marks(graph: Graph) -> Graph:
    """Drop `annotation.mark` ops, but flag a marked concat: to the compiler a mark is one more user."""
    marked = {node.inputs[0] for node in graph.nodes if node.op == "annotation.mark" and node.inputs}
    nodes = [
        node.replace(attrs={**node.attrs, _MARKED: True})
        if node.op == CONCAT and node.result in marked
        else node
        for node in graph.nodes
    ]
    return with_marks_applied(graph.replace(nodes=tuple(nodes))) if marked else graph


def _are_aligned(lengths: Iterable[int | None]) -> bool:
    return all(length is not None and length % _ALIGNMENT == 0 for length in lengths)


def _is_along_last_axis(concat: Step) -> bool:
    return bool(concat.attrs["dim"] == concat.result.type.rank - 1)


def _static_lists(step: Step) -> list[tuple[int, ...]] | None:
    lists = [step.attrs[name] for name in axes.LISTS[step.op]]
    return None if step.body or any(None in items for items in lists) else lists


def _replace_by_pad(
    editor: Editor, pad: Step, source: Value, low: Iterable[int], high: Iterable[int]
) -> bool:
    inputs, attrs = axes.with_lists(PAD, [source, pad.inputs[-1]], [list(low), list(high)])
    return editor.replace(pad, editor.add(PAD, inputs, pad.result.type, **attrs))


def _without_effect(editor: Editor, step: Step) -> bool:
    if step.source.type != step.result.type:
        return False
    if step.op == CONCAT:
        is_identity = len(step.inputs) == 1
    else:
        margins = _static_lists(step)
        is_identity = margins is not None and not any(map(any, margins))
    return is_identity and editor.replace(step, step.source)


def _pad_of_fill(editor: Editor, pad: Step) -> bool:
    fill = editor.made_by(pad.source, FILL)
    if fill is None or pad.body or fill.source is not pad.inputs[-1] or None in pad.result.type.shape:
        return False
    out = editor.add(EMPTY, (), pad.result.type)
    return editor.replace(pad, editor.add(FILL, fill.inputs, out.type, (out,), **fill.attrs))


def _pad_of_padding(editor: Editor, pad: Step) -> bool:
    """Merge a pad with a pad or an insertion before it that surrounds a tensor with the same value."""
    inner = editor.made_by(pad.source, PAD, INSERT_SLICE)
    margins = _static_lists(pad)
    lists = _static_lists(inner) if inner else None
    if inner is None or margins is None or lists is None:
        return False
    if inner.op == PAD:
        around = inner.inputs[-1]
        low, high = lists
    else:
        fill = editor.made_by(inner.inputs[1], FILL)
        low, lengths, strides = lists
        shape = inner.result.type.shape
        if fill is None or set(strides) != {1} or None in shape or inner.source.type.shape != lengths:
            return False
        around = fill.source
        high = tuple((s or 0) - a - b for s, a, b in zip(shape, low, lengths, strict=True))
    if around is not pad.inputs[-1] or min((*low, *high), default=0) < 0:
        return False
    totals = ([a + b for a, b in zip(*pair, strict=True)] for pair in zip(margins, (low, high), strict=True))
    return _replace_by_pad(editor, pad, inner.source, *totals)


def _pad_that_cuts(editor: Editor, pad: Step) -> bool:
    """Turn a pad with only negative high margins into a slice."""
    margins = _static_lists(pad)
    shape = pad.result.type.shape
    if margins is None or None in shape or any(margins[0]) or not any(margins[1]) or max(margins[1]) > 0:
        return False
    window = ((0,) * len(shape), sizes.mixed(shape, ()), (1,) * len(shape))
    return editor.replace(pad, slices.extract(editor, pad.source, window))


def _concat_as_interleave(editor: Editor, concat: Step) -> bool:
    if not _is_along_last_axis(concat) or [value.type.shape[-1] for value in concat.inputs] != [1, 1]:
        return False
    return editor.replace(concat, editor.add(INTERLEAVE, concat.inputs, concat.result.type))


def _only_user(editor: Editor, step: Step, *ops: str) -> Step | None:
    if _MARKED in step.attrs:
        return None
    user = next(editor.users(step.result))
    return (
        user if editor.use_count(step.result) == 1 and user.op in ops and user.source is step.result else None
    )


def _concat_below_unary(editor: Editor, concat: Step) -> bool:
    """Apply a unary op to each input of an unaligned concat, and concatenate afterwards."""
    user = _only_user(editor, concat, *axes.UNARY)
    if (
        user is None
        or not _is_along_last_axis(concat)
        or _are_aligned(v.type.shape[-1] for v in concat.inputs)
    ):
        return False
    inputs = []
    for value in concat.inputs:
        declared = with_shape(user.result.type, value.type.shape)
        out = sizes.empty(editor, declared, sizes.sizes_of(editor, value))
        inputs.append(Value(user.result.name, declared))
        editor.insert(Step(user.op, (value,), (out,), (inputs[-1],), user.attrs, user.at))
    return editor.replace(user, editor.add(CONCAT, inputs, user.result.type, **concat.attrs))


def _concat_below_slice(editor: Editor, concat: Step) -> bool:
    """Slice each input of a concat, and concatenate afterwards."""
    user = _only_user(editor, concat, EXTRACT_SLICE)
    axis = concat.attrs["dim"]
    lengths = [value.type.shape[axis] for value in concat.inputs]
    if user is None or None in lengths or user.result.type.rank != concat.result.type.rank:
        return False
    window = axes.lists_of(user)
    offset, count, stride = (items[axis] for items in window)
    if (
        not (isinstance(offset, int) and isinstance(count, int) and isinstance(stride, int))
        or min(count, stride) < 1
    ):
        return False
    if len(user.inputs) > 1:
        editor.cursor = user
    inputs = []
    for value, length in zip(concat.inputs, lengths, strict=True):
        taken = min(count, len(range(offset, length or 0, stride)))
        if taken:
            inputs.append(slices.extract(editor, value, slices.with_entry(window, axis, offset, taken)))
        offset = offset + taken * stride - (length or 0)
        count = count - taken
    return editor.replace(user, editor.add(CONCAT, inputs, user.result.type, dim=axis))


def _along_first_axis(editor: Editor, step: Step) -> bool:
    """Transpose around a concat or pad that would put data at an unaligned place in the last axis."""
    declared = step.result.type
    margins = _static_lists(step) if step.op == PAD else None
    if step.op == CONCAT:
        if not _is_along_last_axis(step) or _are_aligned(value.type.shape[-1] for value in step.inputs[:-1]):
            return False
    elif margins is None or _are_aligned(margins[0][-1:]):
        return False
    tensors = list(step.inputs[:1] if margins else step.inputs)
    shape = declared.shape
    if declared.rank == 1:  # a vector has no other axis, so it becomes a row first
        tensors = [_as_row(editor, value) for value in tensors]
        shape = (1, *shape)
        margins = margins and [(0, *items) for items in margins]
    order = swapping(len(shape), 0, len(shape) - 1)
    inputs = [transpose(editor, value, order) for value in tensors]
    attrs: dict[str, Any] = {"dim": 0}
    if margins:
        turned = [[items[axis] for axis in order] for items in margins]
        inputs, attrs = axes.with_lists(PAD, [*inputs, step.inputs[-1]], turned)
    joined = editor.add(step.op, inputs, with_shape(declared, [shape[axis] for axis in order]), **attrs)
    result = transpose(editor, joined, order)
    if declared.rank == 1:
        result = slices.extract(editor, result, [[0, 0], sizes.sizes_of(editor, result), [1, 1]], declared)
    return editor.replace(step, result)


def _warn_of_early_padding(editor: Editor, pad: Step) -> bool:
    """Warn where the compiler would move a pad above a unary op. This rule never rewrites."""
    if editor.made_by(pad.source, *axes.UNARY) and not _are_aligned(pad.attrs["static_low"][-1:]):
        editor.cautions[pad.at] = "the compiler pads before the unary op, which then changes the padding too"
    return False


def _as_row(editor: Editor, vector: Value) -> Value:
    """Return a vector as a matrix of one row."""
    declared = with_shape(vector.type, (1, *vector.type.shape))
    out = sizes.empty(editor, declared, [1, *sizes.sizes_of(editor, vector)])
    return editor.add(BROADCAST, (vector,), declared, (out,), dimensions=(0,))


TRIVIAL_RULES: Rules = {CONCAT: [_without_effect], PAD: [_without_effect]}
FILL_RULES: Rules = {PAD: [_pad_of_fill]}
NORMAL_FORM_RULES: Rules = {
    PAD: [_pad_of_padding, _pad_that_cuts],
    CONCAT: [_concat_as_interleave],
}
SINKING_RULES: Rules = {CONCAT: [_concat_below_unary, _concat_below_slice], PAD: [_warn_of_early_padding]}
ALIGNING_RULES: Rules = {CONCAT: [_along_first_axis], PAD: [_along_first_axis]}
