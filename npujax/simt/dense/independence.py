"""The dependence test of loop vectorisation: whether a loop's iterations may run side by side."""

from __future__ import annotations

from npujax.simt.dense import nodes
from npujax.simt.dense.indices import Axis
from npujax.simt.dense.slices import provably_separates

_COMMUTATIVE = frozenset({"add", "sub", "max", "min", "and", "or", "xor"})  # on integers


def is_independent(body: nodes.Body, axis: Axis) -> bool:
    """Whether running a body's iterations at once along `axis` provably leaves memory as the loop would."""
    if any(isinstance(node, nodes.OnGrid) for node in nodes.walk(body)):
        return False  # the grid has no axis for iterations
    accesses = nodes.accesses(body)
    for buffer in nodes.written(body):
        own = [access for access in accesses if access.buffer is buffer]
        # A lone write or atomic lands in the order of the iterations, unless an inner loop repeats it.
        is_in_order = len(own) == 1 and own[0] in body
        if not (is_in_order or _commute(own) or _are_disjoint(own, axis)):
            return False
    return True


def _commute(accesses: list[nodes.MemoryAccess]) -> bool:
    """Whether all the accesses are the same commutative integer atomic, and none uses the old value."""
    ops = set()
    for access in accesses:
        if not isinstance(access, nodes.Update) or access.result or access.buffer.cell.is_float:
            return False
        ops.add(access.op)
    return len(ops) == 1 and ops <= _COMMUTATIVE


def _are_disjoint(accesses: list[nodes.MemoryAccess], axis: Axis) -> bool:
    """Whether each iteration provably has cells of its own, as in `x[i] += 1`."""
    first = accesses[0].address
    if first is None or not all(access.address and access.address.equals(first) for access in accesses):
        return False
    return provably_separates(first, axis)
