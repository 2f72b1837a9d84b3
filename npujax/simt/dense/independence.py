"""The dependence tests: whether lanes may run in another order, and leave memory as it would have been."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial

from npujax.simt.dense import nodes
from npujax.simt.dense.addresses import is_one_to_one, separates
from npujax.simt.dense.conditions import NEVER
from npujax.simt.dense.indices import Axes, Axis, union, without_serial

_MAX_PAIRS = 1024  # of accesses to one buffer that are compared


def may_vectorise(body: nodes.Body, iterations: Axis) -> bool:
    """Whether a body that runs all iterations of a loop at once does as the loop would."""
    return _is_independent(body, partial(_axes_over, iterations), is_in_order=lambda _: True)


def are_independent(body: nodes.Body, iterations: Axis) -> bool:
    """Whether a loop's iterations may run in any order. If so, any other body made from it may vectorise."""
    return _is_independent(body, partial(_axes_over, iterations), is_in_order=lambda _: False)


def _axes_over(iterations: Axis, access: nodes.MemoryAccess) -> Axes:
    return tuple(axis for axis in access.order if iterations.place in axis.sources)


def may_chunk(body: nodes.Body, axis: Axis) -> bool:
    """Whether a body may run whole for one part of an axis after another."""

    def is_in_order(access: nodes.MemoryAccess) -> bool:
        outer_axes = access.order[: access.order.index(axis)]
        return is_one_to_one(outer_axes, access.address, access.active)

    changes = (access for access in nodes.accesses(body) if not isinstance(access, nodes.Read))
    if not all(axis in access.order for access in changes):
        return False  # each chunk would repeat it
    return _is_independent(body, lambda _: (axis,), is_in_order)


def may_redo(body: nodes.Body, axis: Axis) -> bool:
    """Whether any part of an axis can be undone and run again, after the whole body has run."""
    accesses = nodes.accesses(body)
    for buffer in nodes.written(body):
        own = [access for access in accesses if access.buffer is buffer]
        changes = (access for access in own if not isinstance(access, nodes.Read))
        if not all(
            isinstance(each, nodes.Write) and each in body and each.address.static for each in changes
        ):
            return False
        if not _are_disjoint(own, lambda _: (axis,)):
            return False
    return not nodes.has_fallback(body)


def _is_independent(
    body: nodes.Body,
    axes_of: Callable[[nodes.MemoryAccess], Axes],
    is_in_order: Callable[[nodes.MemoryAccess], bool],
) -> bool:
    """Whether each written buffer has a lone access in order, commuting atomics, or cells for each index."""
    if nodes.has_fallback(body):
        return False  # no node says what the grid does
    accesses = nodes.accesses(body)
    for buffer in nodes.written(body):
        own = [access for access in accesses if access.buffer is buffer]
        # The lanes of a lone write or atomic keep their order, unless an inner loop repeats it.
        is_lone = len(own) == 1 and own[0] in body and is_in_order(own[0])
        if not (is_lone or _commute(own) or _are_disjoint(own, axes_of)):
            return False
    return True


def _commute(accesses: list[nodes.MemoryAccess]) -> bool:
    """Whether all the accesses are the same commutative integer atomic, and none uses the old value."""
    ops = {each.op if isinstance(each, nodes.Update) and each.commutes else None for each in accesses}
    return len(ops) == 1 and None not in ops


def _are_disjoint(accesses: list[nodes.MemoryAccess], axes_of: Callable[[nodes.MemoryAccess], Axes]) -> bool:
    """Whether lanes that differ along these axes provably have cells of their own, as in `x[i] += 1`."""
    axes = axes_of(accesses[0])
    changes = [access for access in accesses if not isinstance(access, nodes.Read)]
    if any(axes_of(access) != axes for access in accesses) or len(changes) * len(accesses) > _MAX_PAIRS:
        return False
    return all(_separates(axes, change, access) for change in changes for access in accesses)


def _separates(axes: Axes, first: nodes.MemoryAccess, second: nodes.MemoryAccess) -> bool:
    return all(
        separates(axis, (first.address, first.active), (second.address, second.active)) for axis in axes
    )


def meet_only_in_a_lane(first: nodes.MemoryAccess, second: nodes.MemoryAccess) -> bool:
    """Whether, in the same step of each loop, no cell of one access belongs to another lane in the other."""
    one = first.address.static_part
    other = second.address.static_part
    if first.order != second.order or any(axis.is_serial for axis in (one - other).axes):
        return False
    axes = union(first.order, first.address.axes, second.address.axes)
    return _separates(axes, _without_steps(first), _without_steps(second))


def _without_steps(access: nodes.MemoryAccess) -> nodes.MemoryAccess:
    """Return an access without the terms of its address that only depend on the steps of loops."""
    static_part = access.address.static_part
    for term in static_part.terms():
        if not without_serial(term.axes):
            static_part -= term
    return dataclasses.replace(access, address=dataclasses.replace(access.address, static_part=static_part))


def never_meet(first: nodes.MemoryAccess, second: nodes.MemoryAccess) -> bool:
    """Whether two accesses to a buffer, in the same step of each loop, provably share no cell."""
    one = first.address.static
    other = second.address.static
    if one is None or other is None:
        return False
    if one.high < other.low or other.high < one.low:
        return True
    distance = one - other
    differ_in_a_lane = distance.low > 0 or distance.high < 0 or (first.active & second.active) is NEVER
    return differ_in_a_lane and meet_only_in_a_lane(first, second)
