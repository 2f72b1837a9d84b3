"""Merges independent reduces of one shape, as the compiler's pass `hfusion-compose-multi-reduce` does.

The merged reduce has several inputs that are live at once, which changes the buffer count and the tiling. A
reduce over no axis, left when unit axes are dropped, becomes an elementwise op.
"""

from collections import Counter

import numpy as np

from npujax.fusion.grouping import set_bits
from npujax.fusion.layout import groups, sizes, splitting
from npujax.fusion.layout.axes import REDUCE
from npujax.fusion.layout.editor import Editor, Rules, Step
from npujax.fusion.layout.groups import Groups
from npujax.fusion.normalize.naming import FUNCTIONS
from npujax.graph.ir import Value
from npujax.graph.ops.elementwise import HFUSION_BINARY

_UNFILLED = "unfilled_init"  # marks an op from `_as_elementwise` until `supply_starts`
_STARTS = {"add": 0, "vxor": 0, "mul": 1}  # the others, such as max, can start from x: max(x, x) is x


def _as_elementwise(editor: Editor, step: Step) -> bool:
    """Replace a reduce over no axis by an op that combines each element with its init."""
    if step.attrs["dimensions"] or step.body:
        return False
    results = []
    for combiner, x, init in zip(step.attrs["combiners"], step.inputs, step.outs, strict=True):
        fun = FUNCTIONS[combiner]
        op = "hfusion.elemwise_binary" if fun in HFUSION_BINARY else "linalg.elemwise_binary"
        mark = {_UNFILLED: True} if _is_unfilled(editor, init) else {}
        out = sizes.empty(editor, init.type, sizes.sizes_of(editor, init))
        results.append(editor.add(op, (init, x), out.type, (out,), fun=fun, cast="cast_signed", **mark))
    return editor.replace(step, *results)


def _is_unfilled(editor: Editor, value: Value) -> bool:
    while reshape := editor.made_by(value, sizes.EXPAND, sizes.COLLAPSE):
        value = reshape.source
    return editor.made_by(value, sizes.EMPTY) is not None


def supply_starts(editor: Editor) -> None:
    """Replace each unfilled init from `_as_elementwise` by the identity.

    This runs last. Any earlier, the op would fold away, whereas the compiler keeps and counts it.
    """
    for step in editor:
        if _UNFILLED in step.attrs:
            editor.visit(step)
            start = x = step.inputs[1]
            if step.attrs["fun"] in _STARTS:
                element = np.asarray(_STARTS[step.attrs["fun"]]).astype(x.type.dtype.numpy)
                start = editor.add(sizes.CONSTANT, (), x.type.element, value=element.tobytes())
            step.attrs = {name: value for name, value in step.attrs.items() if name != _UNFILLED}
            editor.set_operands(step, [start, x, *step.outs])


def merge_siblings(editor: Editor) -> None:
    families = [family for family in _families(editor) if len(family) > 1] if editor.has(REDUCE) else []
    for family in families:
        _merge(editor, family)
    if families:
        _restore_order(editor)


def _families(editor: Editor) -> list[list[Step]]:
    """Return the *families*: the sets of reduces that merge into one.

    Each reduce joins the first family whose shape it fits, and on whose results it does not depend. A set of
    families is a bit mask over their numbers.
    """
    families: list[list[Step]] = []
    finest: list[Step] = []  # each family's reduce with the most axes
    awaited: list[int] = []  # the families that each family depends on
    behind: dict[Value, int] = {}  # the families that a value is computed from
    for step in editor:
        mask = 0
        for value in step.operands:
            mask |= behind.get(value, 0)
        if step.op == REDUCE and not step.body and all(None not in v.type.shape for v in step.operands):
            mask = _closed(mask, awaited)
            free = set_bits(~mask & ((1 << len(families)) - 1))
            number = next(
                (n for n in free if _expansion(*sorted((step, finest[n]), key=_rank))), len(families)
            )
            if number == len(families):
                families.append([])
                finest.append(step)
                awaited.append(mask)
            elif mask & ~awaited[number]:
                awaited = [m | mask if n == number or m >> number & 1 else m for n, m in enumerate(awaited)]
            family = families[number]
            if family and _rank(step) > _rank(family[0]):
                family[0], family[-1] = family[-1], family[0]  # the compiler's order of inputs
            family.append(step)
            finest[number] = max(finest[number], step, key=_rank)
            mask |= 1 << number
        behind.update(dict.fromkeys(step.results, mask))
    return families


def _rank(reduce: Step) -> int:
    return reduce.source.type.rank


def _closed(mask: int, awaited: list[int]) -> int:
    """Return the families in `mask` and all that they depend on."""
    closed = 0
    while mask & ~closed:
        latest = (mask & ~closed).bit_length() - 1
        closed |= 1 << latest | awaited[latest]
    return closed


def _expansion(step: Step, first: Step) -> Groups | None:
    """Return how the input of `step` expands to that of `first`, if they then reduce the same axes."""
    common = groups.common_refinement(step.source.type.shape, first.source.type.shape)
    if common is None or len(common.second) != len(common.shape):
        return None
    reduced = [axis for coarse in step.attrs["dimensions"] for axis in common.first[coarse]]
    return common.first if sorted(reduced) == sorted(first.attrs["dimensions"]) else None


def _merge(editor: Editor, family: list[Step]) -> None:
    first = max(family, key=_rank)
    shape = first.source.type.shape
    for step in family:
        grouped = _expansion(step, first) if step.source.type.shape != shape else None
        if grouped:
            editor.visit(step)
            splitting.split(editor, step, 0, grouped, shape)
    family = [step for step in family if step.source.type.shape == shape]
    inputs = tuple(value for step in family for value in step.inputs)
    outs = tuple(value for step in family for value in step.outs)
    renewed = {value: Value(value.name, value.type) for step in family for value in step.results}
    attrs = {**first.attrs, "combiners": tuple(name for step in family for name in step.attrs["combiners"])}
    editor.go_after(first.result)
    editor.insert(Step(REDUCE, inputs, outs, tuple(renewed.values()), attrs, first.at))
    for step in family:
        editor.replace(step, *(renewed[value] for value in step.results))


def _restore_order(editor: Editor) -> None:
    """Sort the steps as MLIR does: in repeated sweeps that take each step whose operands are ready."""
    places = {step: place for place, step in enumerate(editor)}
    waiting = Counter({step: sum(editor.producer(v) is not None for v in step.operands) for step in places})
    sweeps = dict.fromkeys(places, 0)
    ready = [step for step in places if not waiting[step]]
    for step in ready:
        for user in (user for value in step.results for user in editor.users(value) if user in places):
            delay = 1 if places[user] < places[step] else 0
            sweeps[user] = max(sweeps[user], sweeps[step] + delay)
            waiting[user] -= 1
            if not waiting[user]:
                ready.append(user)
    editor.visit(editor.end)
    for step in sorted(places, key=sweeps.__getitem__):
        editor.move(step)


NO_AXIS_RULES: Rules = {REDUCE: [_as_elementwise]}
