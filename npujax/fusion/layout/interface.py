"""Two small passes of the compiler, for what a kernel cannot take or return as written.

`hfusion-downgrade-fp64` narrows f64 constants, which can change a result's last bit.
`hfusion-cache-io-for-return-arg` copies an argument that is returned unchanged, which takes buffers in UB.
"""

import numpy as np

from npujax.fusion.layout import reshapes, sizes
from npujax.fusion.layout.editor import Editor, Step
from npujax.fusion.layout.sizes import COLLAPSE, CONSTANT, EXPAND
from npujax.fusion.patterns import is_important
from npujax.graph.ir import Type, Value
from npujax.graph.ops.arith import constant_elements
from npujax.ops.dtypes import F32, F64

_SCALAR_F64 = Type(F64, is_tensor=False)


def narrow_f64_constants(editor: Editor) -> None:
    """Make each op that converts an f64 constant start from the nearest f32. It may then round twice."""
    for step in editor:
        if step.op != CONSTANT or step.result.type != _SCALAR_F64:
            continue
        editor.visit(step)
        with np.errstate(all="ignore"):
            nearest = constant_elements(step.node()).astype(np.float32)
        narrow = editor.add(CONSTANT, (), Type(F32, is_tensor=False), value=nearest.tobytes())
        for user in dict.fromkeys(editor.users(step.result)):
            if user.op == "arith.truncf" and user.result.type == narrow.type:
                editor.replace(user, narrow)
            elif _converts_its_inputs(user) and user.result.type.dtype != F64:
                editor.set_operands(user, [narrow if v is step.result else v for v in user.operands])


def _converts_its_inputs(step: Step) -> bool:
    is_named = "fun" in step.attrs and step.attrs["cast"] != "bitcast"
    return is_named or step.op in ("arith.truncf", "linalg.fill")


def copy_returned_arguments(editor: Editor) -> None:
    """Load and store each returned argument, in the shape in which the kernel's ops see it."""
    results = editor.end.inputs
    if all(editor.producer(value) is None for value in results) or set(results).isdisjoint(editor.args):
        return
    editor.set_operands(
        editor.end,
        [_copy(editor, v) if v.type.is_tensor and editor.producer(v) is None else v for v in results],
    )


def _copy(editor: Editor, value: Value) -> Value:
    path: list[Step] = []
    while not any(user is not editor.end and is_important(user.node()) for user in editor.users(value)):
        onward = (u for u in editor.users(value) if u.op in (EXPAND, COLLAPSE) and reshapes.is_inferable(u))
        reshape = next(onward, None)
        if reshape is None:
            break
        path.append(reshape)
        value = reshape.result
    editor.visit(editor.end)
    editor.go_after(value)
    extents = sizes.sizes_of(editor, value)
    for op in ("hfusion.load", "hfusion.store"):
        attrs = {"atomic_kind": "none"} if op == "hfusion.store" else {}
        value = editor.add(op, (value,), value.type, (sizes.empty(editor, value.type, extents),), **attrs)
    editor.visit(editor.end)
    for reshape in reversed(path):
        undo = reshapes.collapse if reshape.op == EXPAND else reshapes.expand
        value = undo(editor, value, reshapes.groups_of(reshape), reshape.source.type.shape)
    return value
