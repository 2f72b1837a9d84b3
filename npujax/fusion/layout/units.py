"""Drops axes of size 1 from broadcasts, reduces, transposes and pads, by reshaping around them.

This models the compiler's pass `linalg-fold-unit-extent-dims`. It changes the rank that the scheduler sees.
"""

from npujax.fusion.layout import axes, groups, reshapes, sizes
from npujax.fusion.layout.axes import BROADCAST, PAD, REDUCE, TRANSPOSE
from npujax.fusion.layout.editor import Editor, Rules, Step
from npujax.graph.ir import Value


def _drop_unit_axes(editor: Editor, step: Step) -> bool:
    """Collapse the operands, apply the op without its loops of length 1, and expand the results."""
    values = axes.values_of(step)
    op_loops = axes.loops_of(step) if any(1 in value.type.shape for value in values) else None
    if op_loops is None:
        return False
    kept = set(op_loops.changed)  # the loops that stay
    for value, along in zip(values, op_loops.tensors, strict=True):
        kept.update(loop for loop, size in zip(along or (), value.type.shape, strict=False) if size != 1)
    if len(kept) == op_loops.rank:
        return False
    order = sorted(kept)

    def grouped(along: tuple[int, ...]) -> groups.Groups:
        return groups.around([axis for axis, loop in enumerate(along) if loop in kept], len(along))

    def narrowed(value: Value, along: tuple[int, ...] | None) -> Value:
        return reshapes.collapse(editor, value, grouped(along)) if along and set(along) - kept else value

    operands = [narrowed(value, along) for value, along in zip(step.operands, op_loops.tensors, strict=False)]
    inputs = operands[: len(step.inputs)]
    outs = operands[len(step.inputs) :]
    if step.op == PAD:
        margins = [[widths[axis] for axis in order] for widths in axes.lists_of(step)]
        inputs, attrs = axes.with_lists(PAD, inputs, margins)
    else:
        new_loops = [[order.index(loop)] if loop in kept else [] for loop in range(op_loops.rank)]
        attrs = dict(axes.renumbered(step, op_loops, new_loops))
    result_groups = grouped(op_loops.tensors[-1] or ())
    shape = step.result.type.shape
    narrow = groups.coarse(shape, result_groups)
    results = tuple(Value(value.name, sizes.with_shape(value.type, narrow)) for value in step.results)
    editor.insert(Step(step.op, tuple(inputs), tuple(outs), results, attrs, step.at, step.body))
    if narrow != shape:
        results = tuple(reshapes.expand(editor, value, result_groups, shape) for value in results)
    return editor.replace(step, *results)


RULES: Rules = {op: [_drop_unit_axes] for op in (BROADCAST, REDUCE, TRANSPOSE, PAD)}
