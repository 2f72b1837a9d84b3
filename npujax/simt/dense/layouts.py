"""Chooses the axes over which a launch, or a vectorised loop, is evaluated.

The aim is that every spelling of a kernel ends up over the same axes: those of its tensors, at their exact
lengths. The search evaluates the body, sees from the nodes which changes of `lanes` would help, and evaluates
it again. A change stays only if no node is left with a retired axis, so a poor guess costs only time.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from npujax.simt.dense import nodes
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.indices import Axis, StaticIndex, divides_by_terms, points
from npujax.simt.dense.lanes import Change, Lanes, place_in_memory
from npujax.simt.dense.operands import inputs_of, parts_of, without_unused
from npujax.simt.dense.proofs import Bounds, effective_range
from npujax.simt.dense.state import NeedsMemory, State, Unsuitable, is_element
from npujax.simt.dense.values import Division

MAX_ATTEMPTS = 16  # evaluations of one body

Evaluate = Callable[[State], None]  # follows the body


def evaluations(entry: State, evaluate: Evaluate) -> list[State]:
    """Return the states after a body that starts in `entry`, one for each set of axes that works.

    The last is the best. Each runs one iteration alike, but they may interleave those of inner loops
    differently. The body must change no variable outside it.
    """
    found = [_evaluated(entry, entry.lanes, evaluate, is_trial=True)]
    if entry.is_trial:  # nested searches would multiply
        return found
    proposals = _proposals(found[-1])
    for _ in range(MAX_ATTEMPTS):
        lanes = next(proposals, None)
        if lanes is None:
            break
        attempt = _attempted(entry, lanes, evaluate, is_trial=True)
        if attempt:
            found.append(attempt)
            proposals = _proposals(attempt)
    final = _attempted(entry, found[-1].lanes, evaluate, is_trial=False)
    return [*found, final] if final else found


def _evaluated(entry: State, lanes: Lanes, evaluate: Evaluate, *, is_trial: bool) -> State:
    state = entry.over(lanes)
    state.is_trial = is_trial
    state.divisions = []
    evaluate(state)
    state.body = list(without_unused(tuple(state.body), set()))
    entry.divisions += state.divisions
    return state


def _attempted(entry: State, lanes: Lanes, evaluate: Evaluate, *, is_trial: bool) -> State | None:
    """Return the state after the body, or None if it cannot run over these lanes."""
    try:
        state = _evaluated(entry, lanes, evaluate, is_trial=is_trial)
    except (Unsuitable, NeedsMemory):
        return None
    retired = {axis for change in lanes.changes[len(entry.lanes.changes) :] for axis in change.old}
    for node in nodes.walk(tuple(state.body)):
        for part in parts_of(node):
            if not retired.isdisjoint((part,) if isinstance(part, Axis) else part.axes):
                return None
    return state


@dataclass(frozen=True)
class _Usage:
    """What a body does with the axes of its lanes."""

    lanes: Lanes
    indices: list[StaticIndex]
    bounds: list[StaticIndex]
    divisions: list[Division]  # those that must go on dividing by terms
    effects: Sequence[Bounds]  # for each node with an effect, the bounds of its active lanes
    pinned: frozenset[Axis]  # the axes that cannot be merged or trimmed

    def over(self, lanes: Lanes) -> _Usage:
        """Return the usage after the last change of `lanes`."""
        change = lanes.changes[-1]
        bounds = (change.bound(bound) for bound in self.bounds)
        return dataclasses.replace(
            self,
            lanes=lanes,
            indices=[change.index(index) for index in self.indices],
            bounds=[bound for bound in bounds if bound.high > 0],
            divisions=[each._replace(dividend=change.index(each.dividend)) for each in self.divisions],
            effects=[[change.bound(bound) for bound in effect] for effect in self.effects],
        )

    def has_taken(self, change: Change) -> bool:
        """Whether nothing is left that needs the old axes of a change."""
        has_old_axes = any(axis in change.old for index in self.indices + self.bounds for axis in index.axes)
        return not has_old_axes and all(divides_by_terms(*division) for division in self.divisions)


def _usage(state: State) -> _Usage:
    body = tuple(state.body)
    parts = {part for node in nodes.walk(body) for part in parts_of(node)}
    conditions = [part for part in parts if isinstance(part, Condition)]
    pinned = {axis for array in inputs_of(body) for axis in array.axes}
    pinned |= {node.threads for node in nodes.walk(body) if isinstance(node, nodes.InWarp)}
    return _Usage(
        state.lanes,
        indices=[
            part for node in nodes.walk(body) for part in parts_of(node) if isinstance(part, StaticIndex)
        ],
        bounds=list({part for each in conditions for part in each.parts() if not isinstance(part, Array)}),
        divisions=[division for division in state.divisions if divides_by_terms(*division)],
        effects=nodes.effect_bounds(body),
        pinned=frozenset(pinned),
    )


def _proposals(state: State) -> Iterator[Lanes]:
    """Yield changed lanes that may suit the body better, the likeliest first."""
    usage = _usage(state)
    distinct = {(each.divisor, *each.dividend.strides.items()): each for each in state.divisions}
    for division in distinct.values():
        if not divides_by_terms(*division):
            yield from _splits(usage, division)
    seen = [usage.lanes.order]
    for may_reorder in (True, False):
        lanes = _trimmed_and_merged(usage, may_reorder=may_reorder).lanes
        shape = tuple(axis._replace(number=0) for axis in lanes.order)
        if lanes is not usage.lanes and shape not in seen:
            seen.append(shape)
            yield lanes
    yield from _reorderings(state, usage)


def _reorderings(state: State, usage: _Usage) -> Iterator[Lanes]:
    """Yield the lanes with an axis moved to where the largest store has it in memory."""
    writes = [node for node in nodes.accesses(tuple(state.body)) if isinstance(node, nodes.Write)]
    if not writes:
        return
    address = max(writes, key=lambda write: points(write.axes)).address.static_part
    # The axes of a tile's elements stay last.
    own_axes = [axis for axis in address.strides if not (axis.is_serial or is_element(axis))]
    strides = {axis: abs(address.strides[axis]) for axis in own_axes}
    in_memory = sorted(strides, key=lambda axis: -strides[axis])
    for axis in reversed([axis for axis in _free_axes(usage) if axis in strides]):
        outer_in_memory = set(in_memory[: in_memory.index(axis)])
        outer_in_arrays = {each for each in strides if each < axis}
        if outer_in_memory != outer_in_arrays:
            others = StaticIndex(0, strides).at(axis, 0)
            yield usage.lanes.moved(axis, place_in_memory(others, strides[axis]))


def _splits(usage: _Usage, division: Division) -> Iterator[Lanes]:
    """Yield lanes over which a division needs no table: first by a split alone, then after merging."""
    as_it_is = dataclasses.replace(usage, indices=[division.dividend], bounds=[], divisions=[])
    for merged in (as_it_is, _trimmed_and_merged(as_it_is, may_reorder=True, keeps_start=True)):
        (dividend,) = merged.indices
        for axis, stride in dividend.strides.items():
            size, remainder = divmod(division.divisor, abs(stride))
            may_round_up = merged is not as_it_is or len(dividend.strides) == 1
            if remainder or axis not in merged.lanes.order or not 1 < size < axis.size:
                continue
            if may_round_up or axis.size % size == 0:
                lanes = merged.lanes.split(axis, size)
                if divides_by_terms(lanes.changes[-1].index(dividend), division.divisor):
                    yield lanes


def _trimmed_and_merged(usage: _Usage, *, may_reorder: bool, keeps_start: bool = False) -> _Usage:
    """Return the usage after every trim and merge that it allows."""
    for lanes in itertools.chain(_trims(usage, keeps_start), _merges(usage, may_reorder)):
        changed = usage.over(lanes)
        if changed.has_taken(lanes.changes[-1]):
            return _trimmed_and_merged(changed, may_reorder=may_reorder, keeps_start=keeps_start)
    return usage


def _free_axes(usage: _Usage) -> list[Axis]:
    return [axis for axis in usage.lanes.axes if axis not in usage.pinned]


def _trims(usage: _Usage, keeps_start: bool) -> Iterator[Lanes]:
    """Yield the lanes without the ends of an axis at which nothing takes effect."""
    for axis in _free_axes(usage):
        effective = effective_range(axis, usage.effects)
        kept = range(effective.stop) if keeps_start else effective
        if len(kept) < axis.size:
            yield usage.lanes.trimmed(axis, kept)


def _merges(usage: _Usage, may_reorder: bool) -> Iterator[Lanes]:
    """Yield the lanes with two axes merged that some index steps along as one, the innermost first."""
    for inner, outer in itertools.permutations(reversed(_free_axes(usage)), 2):
        strides = (index.strides for index in usage.indices if inner in index.strides)
        are_nested = any(each.get(outer) == each[inner] * inner.size for each in strides)
        if are_nested and (may_reorder or usage.lanes.follows(outer, inner)):
            yield usage.lanes.merged(outer, inner)
