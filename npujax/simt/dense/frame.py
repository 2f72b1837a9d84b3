"""The arrays and the memory of a dense program while it is traced.

A *flag* says that a run's results cannot be used: it needs the exact path, or a check has failed. A flag
waits in `Frame.lane_flags`, in `math.needs_exact`, in a loop's state, or as a NaN in a tensor that
`keep_nans`. From there it must reach `needs_exact_or_fault`, or the search of the results at the end.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.arrays import Encoded
from npujax.ops.evaluate import Evaluator
from npujax.ops.fences import materialised
from npujax.ops.numerics import Path
from npujax.simt.common.buffers import Memory
from npujax.simt.common.memory import any_of
from npujax.simt.common.read_order import ReadOrder
from npujax.simt.common.run import Run
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.indices import (
    Axes,
    Axis,
    StaticIndex,
    Table,
    aligned,
    points,
    shape_of,
    union,
    without_serial,
)
from npujax.simt.dense.program import DenseProgram

_FEWEST_MATERIALISED = 1024  # elements
_MAX_BROADCAST = 16  # flags that are smaller than a store by more than this are cheaper to reduce alone


class LaneFlags(NamedTuple):
    """Flags that are still in the lanes that raised them, so that a store can take them along."""

    array: jax.Array  # it broadcasts against `axes`
    axes: Axes
    active: Condition  # none is set elsewhere


class Spent(NamedTuple):
    """What a run has used of `max_steps`."""

    on_grid: jax.Array | None  # the steps of the launches on the grid, if there are any
    trips: list[jax.Array]  # the most iterations so far of each of `Frame.counted`


@dataclass
class Frame:
    """The values of one body of nodes.

    This engine does not locate faults, so a failed check is one more flag, like a need for the exact path.
    """

    run: Run
    program: DenseProgram
    math: Evaluator
    memory: Memory
    arrays: dict[Array, Encoded]
    counted: tuple[ir.Label, ...]  # the loops whose iterations are counted as they run
    spent: Spent
    may_fold_flags: bool  # whether a flag may wait in a stored NaN: no loop needs it to stop
    carried_shapes: dict[Buffer, tuple[int, ...]] = field(default_factory=dict)  # by the loop around the body
    old_memory: Memory = field(default_factory=dict)  # as it was before the last `Retried`
    materialised: set[Array] = field(default_factory=set)
    positional: set[Array] = field(default_factory=set)  # computed from constants and static indices alone
    indices: dict[Axis, jax.Array] = field(default_factory=dict)  # the current step of each serial axis
    conditions: dict[Condition, jax.Array] = field(default_factory=dict)  # each over its own axes
    lane_flags: list[LaneFlags] = field(default_factory=list)
    reads: ReadOrder = field(default_factory=ReadOrder)
    # The outputs that hold computed floats, and are searched for NaN at the end. All frames share this set.
    unchecked: set[Buffer] = field(default_factory=set)

    @property
    def is_tangent(self) -> bool:
        return self.run.numerics.path is Path.TANGENT

    def nested(self) -> Frame:
        """Return a frame for the body of a loop."""
        return dataclasses.replace(
            self,
            math=self.math.nested(),
            memory=dict(self.memory),
            arrays=dict(self.arrays),
            materialised=set(self.materialised),
            conditions={},
            lane_flags=[],
        )

    def get(self, array: Array, axes: Axes) -> Encoded:
        """Return an array, ready to broadcast against `axes`."""
        value = self.arrays[array]
        return value.moved(aligned(value.array, array.axes, axes))

    def get_full(self, array: Array, axes: Axes) -> Encoded:
        value = self.get(array, axes)
        return value.moved(full(value.array, axes))

    def holds(self, condition: Condition, axes: Axes) -> jax.Array:
        """Return a condition as an array that broadcasts against `axes`."""
        own = without_serial(condition.axes)
        if condition not in self.conditions:
            parts = [self.index(bound, own) <= 0 for bound in condition.bounds]
            parts += (self.get(flag, own).array for flag in condition.flags)
            parts += (~self.holds(excluded, own) for excluded in condition.excluded)
            self.conditions[condition] = functools.reduce(operator.and_, parts) if parts else jnp.bool_(True)
        return aligned(self.conditions[condition], own, axes)

    def any_active(self, active: Condition, axes: Axes) -> jax.Array:
        """Return where a value over `axes` matters: where any lane that shares it is active."""
        wider = tuple(sorted({*axes, *without_serial(active.axes)}))
        shared = tuple(number for number, axis in enumerate(wider) if axis not in axes)
        holds = self.holds(active, wider)
        return holds.any(shared) if shared else holds

    def define(self, array: Array, value: Encoded) -> None:
        self.arrays[array] = value.moved(full(value.array, array.axes))

    def materialise(self, array: Array, fewest: int = _FEWEST_MATERIALISED) -> None:
        """Have an array computed once, in its own shape, unless it is so small that a fence costs more."""
        if array not in self.materialised and points(array.axes) >= fewest:
            self.materialised.add(array)
            self.arrays[array] = jax.tree.map(materialised, self.arrays[array])

    def take_flags(self) -> list[jax.Array]:
        """Return all flags so far, and forget them."""
        flags = [each.array for each in self.lane_flags]
        self.lane_flags = []
        return flags + self.math.take_flags()

    def take_lane_flags(self, axes: Axes, active: Condition) -> jax.Array | None:
        """Return and forget the flags that have about these axes, and are set only in active lanes."""
        taken = []
        kept = []
        for each in self.lane_flags:
            fits = set(each.axes) <= set(axes) and each.active.implies(active)
            if fits and _MAX_BROADCAST * points(each.axes) >= points(axes):
                taken.append(aligned(full(each.array, each.axes), each.axes, axes))
            else:
                kept.append(each)
        self.lane_flags = kept
        return any_among(taken) if taken else None

    def needs_exact_or_fault(self) -> jax.Array:
        """Reduce the flags so far to one, with one pass for each of their shapes."""
        by_shape: dict[tuple[int, ...], list[jax.Array]] = {}
        for flags in self.take_flags():
            squeezed = flags.squeeze()
            by_shape.setdefault(squeezed.shape, []).append(squeezed)
        found = [any_of(any_among(group).ravel()) for group in by_shape.values()]
        total = any_among([jnp.bool_(False), *found])
        self.math.needs_exact.append(total)
        return total

    def index(self, value: StaticIndex, axes: Axes = ()) -> jax.Array:
        """Return a static index at the current steps, as an array that broadcasts against `axes`."""
        dtype = np.int32 if value.magnitude < 2**30 else np.int64
        total = jnp.full([1] * len(axes), value.base, dtype)
        for axis, stride in sorted(value.strides.items(), key=lambda term: not term[0].is_serial):
            positions = self.indices[axis] if axis.is_serial else lax.iota(np.int32, axis.size)
            total += aligned(positions.astype(dtype) * dtype(stride), without_serial((axis,)), axes)
        for own, table in value.tables.items():
            total += aligned(self._entries(own, table.astype(dtype)), without_serial(own), axes)
        return total

    def _entries(self, axes: Axes, table: Table) -> jax.Array:
        """Return the part of a table that the current steps use."""
        entries = lax.optimization_barrier(jnp.asarray(table))  # or XLA would fold all that follows, slowly
        for number, axis in reversed(list(enumerate(axes))):
            if axis.is_serial:
                entries = lax.dynamic_index_in_dim(entries, self.indices[axis], number, keepdims=False)
        return entries


def full(array: jax.Array, axes: Axes) -> jax.Array:
    return jnp.broadcast_to(array, shape_of(axes))


def transposed(array: jax.Array, axes: Axes, wanted: Axes) -> jax.Array:
    return array.transpose([axes.index(axis) for axis in wanted])


def in_order(array: jax.Array, order: Axes) -> jax.Array:
    """Return an array over `union(order)` in full, with its axes in this order."""
    axes = union(order)
    return transposed(full(array, axes), axes, order)


def any_among(flags: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(operator.or_, flags)
