"""Moves reshapes to the edges of a function, as the compiler's pass `propagate-reshape` does.

Expansions move up to the arguments and collapses down to the results. All ops between then have the same fine
axes, so they can be flattened and tiled together.
"""

from npujax.fusion.layout import axes, groups, reshapes, sizes, splitting
from npujax.fusion.layout.editor import RETURN, Editor, Rules, Step, joined
from npujax.fusion.layout.sizes import COLLAPSE, CONSTANT, EMPTY, EXPAND
from npujax.graph.ir import INDEX, Value

_EXITS = (RETURN, *reshapes.RESHAPES)


def _computed_by(editor: Editor, value: Value) -> Step | None:
    step = editor.producer(value)
    return step if step and step.op not in (EMPTY, CONSTANT) else None


def _is_at_the_end(editor: Editor, expand: Step) -> bool:
    return all(user.op in _EXITS for user in editor.users(expand.result))


def _split_like(editor: Editor, step: Step, number: int, reshape: Step) -> bool:
    return splitting.split(editor, step, number, reshapes.groups_of(reshape), reshapes.fine_shape(reshape))


def _expand_up(editor: Editor, expand: Step) -> bool:
    """Move an expansion above the op that makes its source."""
    step = _computed_by(editor, expand.source)
    if step is None or step.op == axes.FILL or _is_at_the_end(editor, expand):
        return False
    place = step.results.index(expand.source)
    is_split = _split_like(editor, step, len(step.operands) + place, expand)
    return is_split and editor.replace(expand, step.results[place])


def _collapse_down(editor: Editor, collapse: Step) -> bool:
    """Move a collapse below its user. Like the compiler, this tries only the latest user of a known kind."""
    if _computed_by(editor, collapse.source) is None:
        return False
    value = collapse.result
    step = next(
        (u for u in editor.users(value) if u.op in splitting.SPLITTABLE or u.op == "tensor.extract"), None
    )
    if step is None or (step.op == axes.WITH_INDEX and editor.use_count(step.results[1])):
        return False
    if step.op == "tensor.extract":
        return _extract_from_source(editor, step, collapse)
    if step.op == sizes.EXTRACT_SLICE and None in collapse.source.type.shape:
        return False
    number = len(step.inputs) + step.outs.index(value) if value in step.outs else step.inputs.index(value)
    if not _split_like(editor, step, number, collapse):
        return False
    if step.op in (axes.TRANSPOSE, axes.DEINTERLEAVE) and number == 0:
        _hoist(editor, step, collapse.source)
    return True


def _hoist(editor: Editor, step: Step, source: Value) -> None:
    """Move a step and the collapses of its results to just after `source`, with a new destination."""
    editor.go_after(source)
    outs = [sizes.permuted_empty(editor, source, step.attrs["permutation"]) for _ in step.outs]
    editor.set_operands(step, [source, *outs])
    for moved in (step, *(user for value in step.results for user in editor.users(value))):
        if moved is editor.cursor:
            editor.go_after(moved.result)
        else:
            editor.move(moved)


def _extract_from_source(editor: Editor, extract: Step, collapse: Step) -> bool:
    """Make a `tensor.extract` read the tensor before the collapse."""
    editor.visit(extract)
    source = collapse.source
    indices = []
    for index, group in zip(extract.inputs[1:], reshapes.groups_of(collapse), strict=True):
        inner: list[Value] = []
        rest = index
        for axis in reversed(group[1:]):
            size = sizes.as_value(editor, sizes.size_of(editor, source, axis))
            inner.insert(0, editor.add("arith.remui", (rest, size), INDEX))
            rest = editor.add("arith.divui", (rest, size), INDEX)
        indices += [rest, *inner]
    editor.set_operands(extract, [source, *(indices or [sizes.as_value(editor, 0)] * source.type.rank)])
    return True


def _swap(editor: Editor, expand: Step) -> bool:
    """Turn a collapse and then an expansion into the opposite order, so that both can move on."""
    collapse = editor.made_by(expand.source, COLLAPSE)
    if collapse is None or _computed_by(editor, collapse.source) is None or _is_at_the_end(editor, expand):
        return False
    common = _side_by_side(collapse, expand) or reshapes.refinement_across(collapse, expand)
    if common is None or not groups.is_inferable(common.shape, common.first):
        return False
    editor.go_after(expand.result)
    fine = reshapes.expand(editor, collapse.source, common.first, common.shape)
    return editor.replace(expand, reshapes.collapse(editor, fine, common.second, expand.result.type.shape))


def _side_by_side(collapse: Step, expand: Step) -> groups.Refinement | None:
    """Return the common refinement of two reshapes, if they never touch the same axis."""
    before, after = (groups.parts(reshapes.fine_shape(s), reshapes.groups_of(s)) for s in (collapse, expand))
    shape: groups.Extents = ()
    first: list[int] = []
    second: list[int] = []
    for merged, made in zip(before, after, strict=True):
        if len(merged) > 1 and len(made) > 1:
            return None
        shape += made if len(made) > 1 else merged
        first += [len(made)] * len(merged)
        second += [len(merged)] * len(made)
    return groups.Refinement(shape, groups.of_lengths(first), groups.of_lengths(second)) if shape else None


def _expand_down_at_the_end(editor: Editor, expand: Step) -> bool:
    """Move an expansion below a final unary op, instead of up through the whole graph."""

    def is_last_unary(step: Step) -> bool:
        if step.op not in axes.ELEMENTWISE or step.inputs != (expand.result,):
            return False
        out = _computed_by(editor, step.outs[0])
        is_returned = all(user.op == RETURN for user in editor.users(step.result))
        return is_returned and (out is None or out.op in reshapes.RESHAPES)

    grouped = reshapes.groups_of(expand)
    if not grouped or not reshapes.is_inferable(expand) or _computed_by(editor, expand.source) is None:
        return False
    if not all(user.op == RETURN or is_last_unary(user) for user in editor.users(expand.result)):
        return False
    step = next((user for user in editor.users(expand.result) if user.op != RETURN), None)
    if step is None or step.result.type.shape != expand.result.type.shape:
        return False
    editor.go_after(step.outs[0])
    out = reshapes.collapse(editor, step.outs[0], grouped, expand.source.type.shape)
    editor.set_operands(step, [expand.source, out])
    (old,) = editor.retype(step, [out.type])
    editor.go_after(step.result)
    editor.substitute(old, reshapes.expand(editor, step.result, grouped, old.type.shape))
    return True


RULES: Rules = joined(
    {EXPAND: [_expand_down_at_the_end]},
    reshapes.COMPOSING_RULES,
    {EXPAND: [_swap, _expand_up], COLLAPSE: [_collapse_down]},
)
