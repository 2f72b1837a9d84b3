"""Merges adjacent axes that no op tells apart, as the compiler's pass `hfusion-flatten-ops` does.

The scheduler tiles the merged axes, so this changes tile sizes and the order of sums.

Axes that ops tie together form a class. Two classes merge if they are neighbours in every tensor that has
either. Arguments, constants, empty tensors and reshapes keep their shapes, and are reshaped for their users.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from npujax.fusion.layout import axes, groups, reshapes, sizes
from npujax.fusion.layout.axes import OpLoops
from npujax.fusion.layout.editor import RETURN, Editor, Step
from npujax.fusion.layout.groups import Groups
from npujax.fusion.layout.sizes import CONSTANT, DIM, EMPTY, Size
from npujax.graph.ir import INDEX, Value

EXTRACT = "tensor.extract"

_BOUNDARIES = (EMPTY, CONSTANT, DIM, RETURN, *reshapes.RESHAPES)


class _TiedAxes:
    """The axes of all tensors, numbered, in a union-find."""

    def __init__(self) -> None:
        self.axes: dict[Value, range] = {}
        self._parents: list[int] = []
        self.changed: list[int] = []  # the axes along which an op moves elements or changes the size
        self.cut_after: list[int] = []  # the axes that must not merge with the next one

    def of(self, value: Value) -> range:
        if value not in self.axes:
            self.axes[value] = range(len(self._parents), len(self._parents) + value.type.rank)
            self._parents += self.axes[value]
        return self.axes[value]

    def find(self, axis: int) -> int:
        parents = self._parents
        while parents[axis] != axis:
            parents[axis] = parents[parents[axis]]
            axis = parents[axis]
        return axis

    def tie(self, step: Step, op_loops: OpLoops) -> None:
        first: dict[int, int] = {}
        tensors = [
            (value, along)
            for value, along in zip(axes.values_of(step), op_loops.tensors, strict=True)
            if along
        ]
        for value, along in tensors:
            for axis, loop in zip(self.of(value), along, strict=True):
                self._parents[self.find(axis)] = self.find(first.setdefault(loop, axis))
        self.changed += [first[loop] for loop in op_loops.changed]
        # Classes alone would not show that two loops are not always neighbours, if a tensor has one twice.
        follower = _sole_neighbours({along for _, along in tensors})
        self.cut_after += [axis for loop, axis in first.items() if loop not in follower]


def _sole_neighbours(rows: Iterable[tuple[int, ...]]) -> dict[int, int]:
    """Return {a: b} for the items where a is always followed by b, and b always preceded by a.

    Inside, -1 stands for the end of a row, and for an item with several different neighbours.
    """
    pairs = {pair for row in rows for pair in itertools.pairwise((-1, *row, -1))}
    after: dict[int, int] = {}
    before: dict[int, int] = {}
    for left, right in pairs:
        after[left] = -1 if left in after else right
        before[right] = -1 if right in before else left
    return {left: right for left, right in after.items() if -1 not in (left, right) and before[right] == left}


@dataclass(frozen=True)
class _Merges:
    """Which axes of which tensors are merged."""

    groups: dict[Value, Groups]  # for each tensor that loses axes, the groups of axes that merge
    rows: dict[Value, tuple[int, ...]]  # for each tensor, the class of each axis
    measures: dict[int, tuple[Value, int]]  # by class, an argument's axis from which to read its size


def _find_merges(editor: Editor, loops_by_step: dict[Step, OpLoops | None]) -> _Merges:
    classes = _TiedAxes()
    for step, op_loops in loops_by_step.items():
        if op_loops:
            classes.tie(step, op_loops)
            continue
        for value in axes.values_of(step):
            numbers = classes.of(value)
            if step.op not in (*_BOUNDARIES, EXTRACT):  # an unknown op keeps all its axes apart
                classes.cut_after += numbers
    rows = {value: tuple(map(classes.find, classes.of(value))) for value in (*editor.args, *classes.axes)}
    follower = _sole_neighbours(set(rows.values()))  # for each class, the next one if the two may merge
    for axis in classes.cut_after:
        follower.pop(classes.find(axis), None)
    extents = {pair for value, row in rows.items() for pair in zip(row, value.type.shape, strict=True)}
    changed = set(map(classes.find, classes.changed))
    wide = changed | {axis for axis, size in extents if size != 1}
    unknown = {axis for axis, size in extents if size is None}
    for start in follower.keys() - follower.values():
        _cut_chain(follower, start, changed, wide, unknown)

    def grouped(row: tuple[int, ...]) -> Groups:
        return groups.around(
            [0, *(n + 1 for n, axis in enumerate(row[:-1]) if axis not in follower)], len(row)
        )

    merged = {row: grouped(row) for row in set(rows.values()) if not follower.keys().isdisjoint(row)}
    paired = {
        rows[step.result][-1] for step in loops_by_step if step.op in (axes.INTERLEAVE, axes.DEINTERLEAVE)
    }
    places = {axis: (arg, n) for arg in reversed(editor.args) for n, axis in enumerate(rows[arg])}
    measures = {axis: places[axis] for axis in places.keys() - changed - paired}
    return _Merges({value: merged[row] for value, row in rows.items() if row in merged}, rows, measures)


def _cut_chain(
    follower: dict[int, int], start: int, changed: set[int], wide: set[int], unknown: set[int]
) -> None:
    """Break a chain of classes that could merge, by removing links from `follower`.

    A `changed` class, such as one that is sliced, may merge only with classes that are not `wide`, which have
    size 1. A merged axis may hold at most one `unknown` class, which has a dynamic size.
    """
    chain = [start]
    while chain[-1] in follower:
        chain.append(follower[chain[-1]])
    begin = 0
    for place, axis in enumerate(chain):
        if axis in changed and not wide.isdisjoint(chain[begin:place]):
            follower.pop(chain[place - 1], None)
        if axis in changed and not wide.isdisjoint(chain[place + 1 :]):
            del follower[axis]
            begin = place + 1
    has_dynamic = False
    for before, axis in itertools.pairwise([-1, *chain]):
        has_dynamic &= before in follower
        if has_dynamic and axis in unknown:
            del follower[before]
        has_dynamic |= axis in unknown


def _at_risk_in_the_compiler(loops_by_step: dict[Step, OpLoops | None], merges: _Merges) -> Iterator[Step]:
    """Yield the slices and concats that the compiler's own flattening may get wrong.

    It keeps one record of a tensor's changed axes, and each slice of the tensor overwrites that record.
    """
    # An elementwise op's result shares the record of its first tensor operand.
    record_owners: dict[Value, Value] = {}
    records: dict[Value, set[int]] = {}
    changing: dict[Step, frozenset[int]] = {}
    for step, op_loops in loops_by_step.items():
        if op_loops and step.op in axes.ELEMENTWISE:
            first = next(value for value in step.operands if value.type.rank == op_loops.rank)
            record_owners[step.result] = record_owners.get(first, first)
        elif op_loops and op_loops.changed:
            whole = step.source if step.op == sizes.EXTRACT_SLICE else step.result
            records[record_owners.get(whole, whole)] = {merges.rows[whole][axis] for axis in op_loops.changed}
            changing[step] = op_loops.changed
    recorded = set().union(*records.values())
    for step, changed in changing.items():
        row = merges.rows[step.result]
        for axis in (axis for axis in changed if row[axis] not in recorded):
            is_merged = step.op == axes.CONCAT and axis > 0 and row[axis - 1] not in recorded
            if is_merged or ("static_offsets" in step.attrs and step.attrs["static_offsets"][axis] != 0):
                yield step


def flatten(editor: Editor) -> None:
    """Collapse the tensors that enter, rewrite each op on the merged axes, and expand those that leave."""
    if editor.has("func.call"):
        return
    loops_by_step = {step: axes.loops_of(step) for step in (*editor, editor.end)}
    merges = _find_merges(editor, loops_by_step)
    for step in _at_risk_in_the_compiler(loops_by_step, merges):
        editor.cautions[step.at] = (
            "a later slice changes another axis of this tensor, and the compiler's flattening "
            f"may then lose the {'axis' if step.op == axes.CONCAT else 'offset'} of this {step.op}"
        )
    flat: dict[Value, Value] = {}
    for value, grouped in merges.groups.items():
        producer = editor.producer(value)
        if producer is None or loops_by_step[producer] is None:
            editor.visit(producer or editor.end)
            editor.go_after(value)
            flat[value] = reshapes.collapse(editor, value, grouped)
    originals: dict[Value, Value] = {}
    for step, op_loops in loops_by_step.items():
        if merges.groups.keys().isdisjoint(axes.values_of(step)):
            continue
        editor.visit(step)
        if op_loops:
            _flatten_operands(editor, step, op_loops, merges, flat)
            originals |= _flatten_results(editor, step, merges)
            continue
        source = step.source if step.op == EXTRACT else None
        restored = {v: _restored(editor, v, originals[v], merges) for v in step.operands if v in originals}
        editor.set_operands(step, [restored.get(value, value) for value in step.operands])
        if source:
            editor.set_operands(
                step, [flat.get(source, source), *_flat_indices(editor, step, merges.groups[source])]
            )


def _flatten_operands(
    editor: Editor, step: Step, op_loops: OpLoops, merges: _Merges, flat: dict[Value, Value]
) -> None:
    joined = {
        along[axis]
        for value, along in zip(axes.values_of(step), op_loops.tensors, strict=True)
        for group in merges.groups.get(value, ())
        for axis in group[1:]
        if along
    }
    operands = [flat.get(value, value) for value in step.operands]
    grouped = groups.around([loop for loop in range(op_loops.rank) if loop not in joined], op_loops.rank)
    if step.op in axes.LISTS:
        operands, step.attrs = axes.with_lists(
            step.op, operands, _flat_lists(editor, step, op_loops, grouped)
        )
    elif step.op not in axes.ELEMENTWISE:
        step.attrs = axes.renumbered(step, op_loops, [[n] for n, group in enumerate(grouped) for _ in group])
    editor.set_operands(step, operands)


def _flatten_results(editor: Editor, step: Step, merges: _Merges) -> dict[Value, Value]:
    """Give the step flattened results, and return the old result for each new one."""
    grouped = merges.groups.get(step.result)
    if grouped is None:
        return {}
    shape = groups.coarse(step.result.type.shape, grouped)
    old = editor.retype(step, [sizes.with_shape(value.type, shape) for value in step.results])
    for before, after in zip(old, step.results, strict=True):
        editor.substitute(before, after)
        merges.groups[after] = grouped
    return dict(zip(step.results, old, strict=True))


def _restored(editor: Editor, value: Value, original: Value, merges: _Merges) -> Value:
    """Expand a flattened value to its original shape, for a user that is not flattened."""
    shape = original.type.shape
    user = editor.cursor
    places = [
        merges.measures.get(axis) for axis, size in zip(merges.rows[original], shape, strict=True) if not size
    ]
    known = []
    if all(places):
        for argument, axis in filter(None, places):
            editor.go_after(argument)
            known.append(sizes.as_value(editor, sizes.size_of(editor, argument, axis)))
    editor.cursor = user
    return reshapes.expand(editor, value, merges.groups[original], shape, known)


def _flat_lists(editor: Editor, step: Step, op_loops: OpLoops, grouped: Groups) -> list[list[Size]]:
    def merged(name: str, items: list[Size], group: tuple[int, ...]) -> Size:
        changed = op_loops.changed.intersection(group)
        if changed:
            return items[min(changed)]
        if name in axes.UNCHANGED:
            return axes.UNCHANGED[name]
        return sizes.product(editor, [items[axis] for axis in group])

    lists = zip(axes.LISTS[step.op], axes.lists_of(step), strict=True)
    return [[merged(name, items, group) for group in grouped] for name, items in lists]


def _flat_indices(editor: Editor, step: Step, grouped: Groups) -> list[Value]:
    """Return the indices of a `tensor.extract` into its flattened source."""
    indices = []
    for first, *others in grouped:
        index = step.inputs[1 + first]
        for axis in others:
            size = sizes.as_value(editor, sizes.size_of(editor, step.source, axis))
            index = editor.add("arith.muli", (index, size), INDEX)
            index = editor.add("arith.addi", (index, step.inputs[1 + axis]), INDEX)
        indices.append(index)
    return indices
