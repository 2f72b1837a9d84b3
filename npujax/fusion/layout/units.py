"""Drops axes of size 1 from broadcasts, reduces, transposes and pads, by reshaping around them."""

from npujax.fusion.layout import axes, groups, reshapes, sizes
from npujax.fusion.layout.axes import BROADCAST, PAD, REDUCE, TRANSPOSE
from npujax.fusion.layout.editor import Editor, Rules, Step
from npujax.graph.ir import Value


def _drop_unit_axes(editor: Editor, step: Step) -> bool:
    values = axes.values_of(step)
    if not any(1 in value.type.shape for value in values) or (nest := axes.nest_of(step)) is None:
        return False
    kept = set(nest.changed)
    for value, along in zip(values, nest.tensors, strict=True):
        kept.update(loop for loop, size in zip(along or (), value.type.shape, strict=False) if size != 1)
    if len(kept) == nest.rank:
        return False
    order = sorted(kept)

    def grouped(along: tuple[int, ...]) -> groups.Groups:
        return groups.around([axis for axis, loop in enumerate(along) if loop in kept], len(along))

    def narrowed(value: Value, along: tuple[int, ...] | None) -> Value:
        return reshapes.collapse(editor, value, grouped(along)) if along and set(along) - kept else value

    operands = [narrowed(value, along) for value, along in zip(step.operands, nest.tensors, strict=False)]
    inputs, outs = operands[: len(step.inputs)], operands[len(step.inputs) :]
    if step.op == PAD:
        inputs, lists = axes.with_lists(
            PAD, inputs, [[m[axis] for axis in order] for m in axes.lists_of(step)]
        )
        attrs = lists
    else:
        new_loops = [[order.index(loop)] if loop in kept else [] for loop in range(nest.rank)]
        attrs = dict(axes.renumbered(step, nest, new_loops))
    result_groups, shape = grouped(nest.tensors[-1] or ()), step.result.type.shape
    narrow = groups.coarse(shape, result_groups)
    results = tuple(Value(value.name, sizes.with_shape(value.type, narrow)) for value in step.results)
    editor.insert(Step(step.op, tuple(inputs), tuple(outs), results, attrs, step.at, step.body))
    if narrow != shape:
        results = tuple(reshapes.expand(editor, value, result_groups, shape) for value in results)
    return editor.replace(step, *results)


RULES: Rules = {op: [_drop_unit_axes] for op in (BROADCAST, REDUCE, TRANSPOSE, PAD)}
