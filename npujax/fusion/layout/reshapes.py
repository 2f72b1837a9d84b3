"""Creates reshapes, and folds them with each other, with constants and with fills.

The folds are those of MLIR's canonicalisation and of the compiler's pass `canonicalize-tensor-reshape`. A
reshape that stays between two ops keeps their axes from being tiled together.
"""

import math
from collections.abc import Sequence

from npujax.fusion.layout import groups as grouping
from npujax.fusion.layout import sizes
from npujax.fusion.layout.editor import Editor, Rules, Step
from npujax.fusion.layout.groups import Extents, Groups, Refinement
from npujax.fusion.layout.sizes import COLLAPSE, CONSTANT, EXPAND, with_shape
from npujax.graph.ir import Value

RESHAPES = (EXPAND, COLLAPSE)


def collapse(editor: Editor, source: Value, groups: Groups, shape: Extents | None = None) -> Value:
    shape = grouping.coarse(source.type.shape, groups) if shape is None else shape
    return editor.add(COLLAPSE, (source,), with_shape(source.type, shape), reassociation=groups)


def expand(
    editor: Editor, source: Value, groups: Groups, shape: Extents, known: Sequence[Value] = ()
) -> Value:
    """Add an expansion. Unless the dynamic sizes are given as `known`, a group may have only one."""
    unknown = known or [
        sizes.as_value(editor, sizes.expanded_size(editor, source, axis, part))
        for axis, part in enumerate(grouping.parts(shape, groups))
        if None in part
    ]
    declared = with_shape(source.type, shape)
    return editor.add(EXPAND, (source, *unknown), declared, reassociation=groups, static_output_shape=shape)


def groups_of(step: Step) -> Groups:
    groups: Groups = step.attrs["reassociation"]
    return groups


def fine_shape(step: Step) -> Extents:
    return (step.result if step.op == EXPAND else step.source).type.shape


def is_inferable(step: Step) -> bool:
    return grouping.is_inferable(fine_shape(step), groups_of(step))


def _dynamic_scales(step: Step) -> list[int]:
    parts = grouping.parts(fine_shape(step), groups_of(step))
    return [math.prod(size or 1 for size in part) for part in parts if None in part]


def keep_dynamic_sizes(first: Step, second: Step) -> bool:
    """Whether each dynamic size comes out of two opposite reshapes as it went in."""
    return is_inferable(first) and is_inferable(second) and _dynamic_scales(first) == _dynamic_scales(second)


def refinement_across(first: Step, second: Step) -> Refinement | None:
    if not keep_dynamic_sizes(first, second):
        return None
    return grouping.common_refinement(first.source.type.shape, second.result.type.shape)


def _opposite(editor: Editor, step: Step) -> Step | None:
    return editor.made_by(step.source, COLLAPSE if step.op == EXPAND else EXPAND)


def _reshape_directly(editor: Editor, step: Step, source: Value, groups: Groups) -> bool:
    """Replace `step` by one reshape of `source`."""
    shape = step.result.type.shape
    if source.type.rank == len(shape):
        return source.type.shape == shape and editor.replace(step, source)
    if source.type.rank > len(shape):
        return editor.replace(step, collapse(editor, source, groups, shape))
    known = [] if grouping.is_inferable(shape, groups) else sizes.dynamic(sizes.sizes_of(editor, step.result))
    return editor.replace(step, expand(editor, source, groups, shape, known))


def _without_effect(editor: Editor, step: Step) -> bool:
    if step.source.type == step.result.type:
        return editor.replace(step, step.source)
    constant = editor.made_by(step.source, CONSTANT)
    if constant:
        if None not in step.result.type.shape:
            return editor.replace(step, editor.add(CONSTANT, (), step.result.type, **constant.attrs))
        return False
    first = _opposite(editor, step)
    if first is None or first.source.type != step.result.type:
        return False
    undoes = step.op == COLLAPSE and groups_of(first) == groups_of(step)
    if undoes or step.result.type.shape.count(None) < 2 or keep_dynamic_sizes(first, step):
        return editor.replace(step, first.source)
    return False


def _same_direction(editor: Editor, step: Step) -> bool:
    """Merge two expansions, or two collapses."""
    first = editor.made_by(step.source, step.op)
    if first is None:
        return False
    outer, inner = (first, step) if step.op == EXPAND else (step, first)
    return _reshape_directly(editor, step, first.source, grouping.nested(groups_of(outer), groups_of(inner)))


def _collapse_of_expand(editor: Editor, step: Step) -> bool:
    first = _opposite(editor, step)
    if first is None:
        return False
    groups = grouping.between(*sorted((groups_of(first), groups_of(step)), key=len))
    return groups is not None and _reshape_directly(editor, step, first.source, groups)


def _by_shapes(editor: Editor, step: Step) -> bool:
    """Merge two opposite reshapes if one end's shape is an expansion of the other's."""
    first = _opposite(editor, step)
    common = refinement_across(first, step) if first else None
    if first is None or common is None:
        return False
    if len(common.second) == len(common.shape):
        return _reshape_directly(editor, step, first.source, common.first)
    return len(common.first) == len(common.shape) and _reshape_directly(
        editor, step, first.source, common.second
    )


def _expand_of_collapse(editor: Editor, step: Step) -> bool:
    """Merge a collapse and the expansion after it into one reshape.

    Each group of axes must come back as it was, or else be a single axis in the shape of lower rank.
    """
    first = _opposite(editor, step)
    if first is None or not groups_of(step):
        return False
    pair = [grouping.parts(fine_shape(reshape), groups_of(reshape)) for reshape in (first, step)]
    lengths: list[int] = []
    for few, many in zip(*sorted(pair, key=lambda parts: sum(map(len, parts))), strict=True):
        if few == many and few.count(None) < 2:
            lengths += [1] * len(few)
        elif len(few) == 1:
            lengths.append(len(many))
        else:
            return False
    return _reshape_directly(editor, step, first.source, grouping.of_lengths(lengths))


def _reshape_of_fill(editor: Editor, step: Step) -> bool:
    fill = editor.made_by(step.source, "linalg.fill")
    if fill is None:
        return False
    out = editor.add(step.op, (fill.outs[0], *step.inputs[1:]), step.result.type, **step.attrs)
    return editor.replace(step, editor.add(fill.op, fill.inputs, out.type, (out,), **fill.attrs))


TRIVIAL_RULES: Rules = {op: [_without_effect] for op in RESHAPES}
FILL_RULES: Rules = {op: [_reshape_of_fill] for op in RESHAPES}
COMPOSING_RULES: Rules = {
    COLLAPSE: [_same_direction, _collapse_of_expand, _by_shapes],
    EXPAND: [_by_shapes, _same_direction, _expand_of_collapse],
}
