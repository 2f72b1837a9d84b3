"""Whether the iterations of a loop, side by side along an axis, leave memory as they would in turn."""

from __future__ import annotations

from npujax.simt.dense import nodes
from npujax.simt.dense.indices import Axis
from npujax.simt.dense.slices import separates

_COMMUTATIVE = frozenset({"add", "sub", "max", "min", "and", "or", "xor"})  # on integers


def is_independent(body: nodes.Body, axis: Axis) -> bool:
    if any(isinstance(node, nodes.OnGrid) for node in nodes.walk(body)):
        return False
    touches = [node for node in nodes.walk(body) if isinstance(node, nodes.Touch)]
    for buffer in nodes.written(body):
        own = [touch for touch in touches if touch.buffer is buffer]
        # A lone write or atomic lands in the order of the iterations, unless an inner loop repeats it.
        is_in_order = len(own) == 1 and own[0] in body
        if not (is_in_order or _commute(own) or _keep_apart(own, axis)):
            return False
    return True


def _commute(touches: list[nodes.Touch]) -> bool:
    ops = {touch.op if isinstance(touch, nodes.Update) and not touch.result else None for touch in touches}
    return len(ops) == 1 and ops <= _COMMUTATIVE and not touches[0].buffer.cell.is_float


def _keep_apart(touches: list[nodes.Touch], axis: Axis) -> bool:
    """Each iteration has cells of its own, as in `x[i] += 1`."""
    first = touches[0].address
    if first is None or not all(touch.address and touch.address.equals(first) for touch in touches):
        return False
    return separates(first, axis)
