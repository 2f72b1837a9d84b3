"""Rewrites one op to work on tensors with more axes, given the finer shape of one of its tensors.

This is the step by which the compiler's pass `propagate-reshape` moves a reshape across an op. `propagation`
and `reduces` decide where to take it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from npujax.fusion.layout import axes, groups, reshapes, sizes
from npujax.fusion.layout.axes import CONCAT, DEINTERLEAVE, INTERLEAVE, PAD, REDUCE, WITH_INDEX, OpLoops
from npujax.fusion.layout.editor import Editor, Step
from npujax.fusion.layout.groups import Extents, Groups
from npujax.fusion.layout.sizes import EXTRACT_SLICE, INSERT_SLICE, Size
from npujax.graph.ir import Value

SPLITTABLE = frozenset(
    {*axes.ELEMENTWISE, axes.BROADCAST, axes.TRANSPOSE, REDUCE, WITH_INDEX}
    | {CONCAT, PAD, INTERLEAVE, DEINTERLEAVE, EXTRACT_SLICE, INSERT_SLICE}
)
# Each reshape that passes can add axes, so in a long graph ranks would grow without bound.
_HIGHEST_RANK = 16


@dataclass(frozen=True)
class _Split:
    """The axes into which one loop is split."""

    part: Extents  # the sizes of the new axes
    varying: int = 0  # the axis of `part` that grows or shrinks for a tensor of another size, as in a concat
    box: tuple[tuple[int, int], ...] | None = None  # for a slice: the offset and size on each axis of `part`

    def of(self, size: int | None) -> Extents | None:
        """Return the split sizes of a tensor that has `size` along this loop; None if it cannot be split."""
        if size == groups.product(self.part):
            return self.part
        if self.box:
            return tuple(length for _, length in self.box)
        before = self.part[: self.varying]
        after = self.part[self.varying + 1 :]
        rest = groups.product(before + after)
        if rest == 1:
            return (*before, size, *after)
        return (*before, size // rest, *after) if size and rest and size % rest == 0 else None


def split(editor: Editor, step: Step, number: int, grouped: Groups, fine: Extents) -> bool:
    """Give tensor `number` of `step`, counting operands and then results, the shape `fine`.

    The operands are expanded, and the results collapsed for their users. Return False, with no op changed, if
    the op cannot be split in this way.
    """
    op_loops = axes.loops_of(step) if step.op in SPLITTABLE and groups.is_inferable(fine, grouped) else None
    along = op_loops.tensors[number] if op_loops else None
    if op_loops is None or along is None:
        return False
    splits: dict[int, _Split] = {}
    for loop, part in zip(along, groups.parts(fine, grouped), strict=True):
        if len(part) > 1:
            found = _split_of(editor, step, op_loops, loop, part, number)
            if found is None:
                return False
            splits[loop] = found
    leading = () if along else fine  # a rank-0 tensor gains unit axes, which every tensor then starts with
    if op_loops.rank + len(fine) - len(along) > _HIGHEST_RANK:
        return False
    values = axes.values_of(step)
    targets = [_target(v, loops, splits, leading) for v, loops in zip(values, op_loops.tensors, strict=True)]
    if any(
        target is None and loops is not None for target, loops in zip(targets, op_loops.tensors, strict=True)
    ):
        return False

    # The op can be split, so the graph changes from here on.
    operands = list(step.operands)
    for place, (value, target) in enumerate(zip(step.operands, targets, strict=False)):
        if target:
            editor.go_after(value)
            operands[place] = reshapes.expand(editor, value, *target)
    if step.op in axes.LISTS:
        operands, step.attrs = axes.with_lists(step.op, operands, _split_lists(step, splits, leading))
    else:
        _renumber(step, op_loops, splits, len(leading))
    editor.set_operands(step, operands)
    result_groups, shape = targets[-1] or ((), ())
    old = editor.retype(step, [sizes.with_shape(value.type, shape) for value in step.results])
    for before, after in zip(old, step.results, strict=True):
        editor.go_after(after)
        editor.substitute(before, reshapes.collapse(editor, after, result_groups, before.type.shape))
    return True


def _target(
    value: Value, along: tuple[int, ...] | None, splits: dict[int, _Split], leading: Extents
) -> tuple[Groups, Extents] | None:
    """Return the groups and the shape to which a tensor expands; None for a scalar, or if it cannot."""
    if along is None:
        return None
    lengths: list[int] = []
    shape = leading
    for loop, size in zip(along, value.type.shape, strict=True):
        part = splits[loop].of(size) if loop in splits else (size,)
        if part is None:
            return None
        lengths.append(len(part) + (0 if lengths else len(leading)))
        shape += part
    return groups.of_lengths(lengths), shape


def _renumber(step: Step, op_loops: OpLoops, splits: dict[int, _Split], leading: int) -> None:
    lengths = [len(splits[loop].part) if loop in splits else 1 for loop in range(op_loops.rank)]
    units, *new_loops = groups.of_lengths([leading, *lengths])
    if step.op == axes.TRANSPOSE and leading:
        step.attrs = {"permutation": units}
    elif step.op == CONCAT:
        axis = step.attrs["dim"]
        step.attrs = {**step.attrs, "dim": new_loops[axis][splits[axis].varying if axis in splits else 0]}
    else:
        step.attrs = axes.renumbered(step, op_loops, new_loops)


def _split_of(
    editor: Editor, step: Step, op_loops: OpLoops, loop: int, part: Extents, number: int
) -> _Split | None:
    """Return how one loop of the op is split to match `part`; None if the op does not allow it."""
    wide = [place for place, size in enumerate(part) if size != 1]
    last = len(part) - 1
    varying = wide[0] if wide else last
    if step.op in (INTERLEAVE, DEINTERLEAVE) and loop == op_loops.rank - 1:
        is_result = number >= len(step.operands)
        holds_pairs = is_result if step.op == INTERLEAVE else not is_result
        if None in part or (holds_pairs and (part[-1] or 0) % 2):
            return None
        return _Split(part, last)
    if step.op == WITH_INDEX and loop in step.attrs["dimensions"]:
        return None
    if loop not in op_loops.changed:
        return _Split(part, varying)
    if step.op == CONCAT and len(wide) != 1:
        return _joining_axis(editor, step, loop, part, first_wide=min(wide, default=0))
    boxed = _as_box(step, loop, part, number) if step.op in (EXTRACT_SLICE, INSERT_SLICE) else None
    if boxed:
        return boxed
    return _Split(part, varying) if len(wide) <= 1 else None


def _joining_axis(editor: Editor, concat: Step, loop: int, part: Extents, first_wide: int) -> _Split | None:
    """Choose which of the axes in `part` a concat joins along."""
    options = [_Split(part, place) for place in range(len(part)) if None not in part]
    found = next((o for o in options if all(o.of(value.type.shape[loop]) for value in concat.inputs)), None)
    if found and found.varying > first_wide:
        editor.cautions[concat.at] = (
            f"the compiler moves a reshape across this concat and joins along an inner axis of {list(part)}, "
            "which interleaves the inputs"
        )
        return None
    return found


def _as_box(step: Step, loop: int, part: Extents, number: int) -> _Split | None:
    """Split the whole tensor's axis so that the slice is a range on each new axis, if that is possible."""
    offset, size, stride = (items[loop] for items in axes.lists_of(step))
    is_of_slice = number == (0 if step.op == INSERT_SLICE else len(step.operands))
    total = (step.source if step.op == EXTRACT_SLICE else step.result).type.shape[loop]
    if not (isinstance(offset, int) and isinstance(size, int) and total) or None in part or size == total:
        return None
    known = [length or 0 for length in part]
    whole = _around_slice(known, total) if is_of_slice else known
    if whole is None or (stride != 1 and size != 1):
        return None
    box = []
    for place, length in enumerate(whole):
        inner = math.prod(whole[place + 1 :])
        first = offset // inner % length
        last = (offset + size - 1) // inner % length
        box.append((first, last - first + 1))
    lengths = [length for _, length in box]
    start = next((place for place, length in enumerate(lengths) if length != 1), len(box))
    is_box = math.prod(lengths) == size and lengths[start + 1 :] == whole[start + 1 :]
    return _Split(tuple(whole), box=tuple(box)) if is_box and (not is_of_slice or lengths == known) else None


def _around_slice(part: Sequence[int], total: int) -> list[int] | None:
    """Return a shape of `total` elements that keeps the inner sizes of `part`."""
    whole = list(part)
    for place in reversed(range(len(part))):
        if total % part[place]:
            whole[place] = total
            return whole if math.prod(part[:place]) == 1 else None
        total //= part[place]
    return [whole[0] * total, *whole[1:]]


def _split_lists(step: Step, splits: dict[int, _Split], leading: Extents) -> list[list[Size]]:
    """Return the offsets, sizes and strides of a slice, or the margins of a pad, on the split axes."""

    def entries(name: str, loop: int, item: Size) -> list[Size]:
        found = splits.get(loop)
        if found is None:
            return [item]
        if found.box and name != "static_strides":
            return [size if name == "static_sizes" else offset for offset, size in found.box]
        items: list[Size] = [axes.UNCHANGED.get(name, size or 0) for size in found.part]
        if not found.box and (name in axes.UNCHANGED or sum(size != 1 for size in found.part) <= 1):
            items[found.varying] = item
        return items

    lists = []
    for name, items in zip(axes.LISTS[step.op], axes.lists_of(step), strict=True):
        units: list[Size] = [axes.UNCHANGED.get(name, 1)] * len(leading)
        lists.append(
            units + [entry for loop, item in enumerate(items) for entry in entries(name, loop, item)]
        )
    return lists
