"""Loads some slices of an input directly instead of slicing its load, as the compiler's scheduler does.

It does so for slices that are unaligned or disjoint. Each then has a buffer of its own, which changes the
buffer count. This is the last step of `counted_form`.
"""

import itertools

from npujax.fusion.layout.editor import Editor, Step
from npujax.fusion.layout.sizes import empty, sizes_of
from npujax.fusion.layout.slices import starts_on_a_block
from npujax.graph.ir import Graph


def with_slices_reloaded(graph: Graph) -> Graph:
    editor = Editor(graph)
    editor.apply({"hfusion.load": [_reload]})
    return editor.graph()


def _reload(editor: Editor, load: Step) -> bool:
    slices = [user for user in editor.users(load.result) if user.op == "tensor.extract_slice"]
    if editor.use_count(load.result) < 2:
        return False
    chosen = [step for step in slices if not starts_on_a_block(step)]
    if not chosen and _are_disjoint(slices):
        chosen = slices
    for step in chosen:
        editor.visit(step)
        part = editor.add(step.op, (load.source, *step.inputs[1:]), step.result.type, **step.attrs)
        out = empty(editor, part.type, sizes_of(editor, part))
        editor.replace(step, editor.add("hfusion.load", (part,), part.type, (out,)))
    return bool(chosen)


def _are_disjoint(slices: list[Step]) -> bool:
    """Whether the slices are not all equal, and their different ranges on each axis do not overlap."""
    windows = [zip(step.attrs["static_offsets"], step.attrs["static_sizes"], strict=True) for step in slices]
    axes = [set(ranges) for ranges in zip(*windows, strict=True)]
    if any(None in pair for ranges in axes for pair in ranges):
        return False
    neighbours = [pair for ranges in axes for pair in itertools.pairwise(sorted(ranges))]
    return bool(neighbours) and all(start + size <= following for (start, size), (following, _) in neighbours)
