"""Replaces `x * 1` or `x + 0` of a scalar x by x itself, where all users accept a scalar.

Such an op only spreads the scalar over a tensor. The compiler removes it, so it must not count as a buffer.
"""

from npujax.fusion.layout.editor import Editor, Rules, Step
from npujax.fusion.layout.sizes import CONSTANT
from npujax.graph.ops.arith import constant_elements

_BINARY = ("linalg.elemwise_binary", "hfusion.elemwise_binary")
_NEUTRAL_OPERANDS = {"add": 0, "mul": 1}


def _as_scalar(editor: Editor, step: Step) -> bool:
    result = step.result
    neutral = _NEUTRAL_OPERANDS.get(step.attrs["fun"])
    if neutral is None or any(value.type != result.type.element for value in step.inputs):
        return False
    if any(user.op not in _BINARY or result in user.outs for user in editor.users(result)):
        return False
    for kept, other in (step.inputs, step.inputs[::-1]):
        constant = editor.made_by(other, CONSTANT)
        if constant and constant_elements(constant.node()) == neutral:
            return editor.replace(step, kept)
    return False


RULES: Rules = {"linalg.elemwise_binary": [_as_scalar]}
