"""The compiler's folds of transposes and broadcasts, and its splitting of a transpose into swaps of two axes.

The folds belong to its canonicalisation, and the splitting to `hfusion-decompose`. Each transpose that is
left takes a buffer and constrains the alignment of tiles.
"""

from collections.abc import Sequence

from npujax.fusion.layout import groups, reshapes, sizes
from npujax.fusion.layout.axes import BROADCAST, FILL, TRANSPOSE
from npujax.fusion.layout.editor import Editor, Rules, Step
from npujax.graph.ir import Value


def transpose(editor: Editor, source: Value, permutation: Sequence[int]) -> Value:
    out = sizes.permuted_empty(editor, source, permutation)
    return editor.add(TRANSPOSE, (source,), out.type, (out,), permutation=tuple(permutation))


def swapping(rank: int, first: int, second: int) -> list[int]:
    """Return the permutation that exchanges two axes."""
    return [{first: second, second: first}.get(axis, axis) for axis in range(rank)]


def _into_same_destination(editor: Editor, step: Step, op: str, source: Value, **attrs: object) -> bool:
    return editor.replace(step, editor.add(op, (source,), step.result.type, step.outs, **attrs))


def _without_effect(editor: Editor, step: Step) -> bool:
    order = step.attrs.get("permutation", ())
    return (
        list(order) == sorted(order)
        and step.source.type == step.result.type
        and editor.replace(step, step.source)
    )


def _of_fill(editor: Editor, step: Step) -> bool:
    fill = editor.made_by(step.source, FILL)
    return fill is not None and _into_same_destination(editor, step, FILL, fill.source, **fill.attrs)


def _of_transpose(editor: Editor, step: Step) -> bool:
    first = editor.made_by(step.source, TRANSPOSE)
    if first is None:
        return False
    permutation = tuple(first.attrs["permutation"][axis] for axis in step.attrs["permutation"])
    return _into_same_destination(editor, step, TRANSPOSE, first.source, permutation=permutation)


def _of_broadcast(editor: Editor, step: Step) -> bool:
    """Transpose before the broadcast, where the tensor is smaller."""
    broadcast = editor.made_by(step.source, BROADCAST)
    if broadcast is None or editor.use_count(step.source) > 1:
        return False
    order = step.attrs["permutation"]
    added = broadcast.attrs["dimensions"]
    kept = [axis for axis in order if axis not in added]
    small = transpose(editor, broadcast.source, [sorted(kept).index(axis) for axis in kept])
    dimensions = tuple(place for place, axis in enumerate(order) if axis in added)
    return _into_same_destination(editor, step, BROADCAST, small, dimensions=dimensions)


def _of_new_unit_axis(editor: Editor, step: Step) -> bool:
    """Replace a transpose that only moves a newly added unit axis by adding it in its final place."""
    expand = editor.made_by(step.source, sizes.EXPAND)
    shape = step.source.type.shape
    if (
        expand is None
        or None in shape + step.result.type.shape
        or not 0 < expand.source.type.rank == len(shape) - 1
    ):
        return False
    units = [
        axis for group in reshapes.groups_of(expand) if len(group) > 1 for axis in group if shape[axis] == 1
    ]
    order = step.attrs["permutation"]
    others = [axis for axis in order if [axis] != units[:1]]
    if not units or others != sorted(others):
        return False
    grouped = groups.around([order.index(axis) for axis in others], len(shape))
    return editor.replace(step, reshapes.expand(editor, expand.source, grouped, step.result.type.shape))


def _into_swaps(editor: Editor, step: Step) -> bool:
    order = step.attrs["permutation"]
    if sum(place != axis for place, axis in enumerate(order)) <= 2:
        return False
    value = step.source
    targets = [order.index(axis) for axis in range(len(order))]
    for place in range(len(targets)):
        while targets[place] != place:
            target = targets[place]
            value = transpose(editor, value, swapping(len(targets), place, target))
            targets[place] = targets[target]
            targets[target] = target
    if value.type != step.result.type:
        value = editor.add("tensor.cast", (value,), step.result.type)
    return editor.replace(step, value)


TRIVIAL_RULES: Rules = {TRANSPOSE: [_without_effect]}
FILL_RULES: Rules = {TRANSPOSE: [_of_fill]}
FOLDING_RULES: Rules = {
    TRANSPOSE: [_of_transpose, _of_broadcast, _of_new_unit_axis],
    BROADCAST: [_without_effect, _of_fill],
}
SWAP_RULES: Rules = {TRANSPOSE: [_into_swaps]}
