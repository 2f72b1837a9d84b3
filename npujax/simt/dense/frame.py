"""The arrays, the memory and the alarms of a plan while it is traced."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops.dtypes import DType
from npujax.simt.dense.conditions import Array
from npujax.simt.dense.known import Axes, Axis, Known, aligned, union
from npujax.simt.dense.planner import Plan
from npujax.simt.grid.buffers import Memory
from npujax.simt.grid.fences import Reads, fenced
from npujax.simt.grid.lanes import Run
from npujax.simt.grid.memory import MANY_LANES, any_of


@dataclass
class Frame:
    run: Run
    plan: Plan
    memory: Memory
    arrays: dict[Array, jax.Array]
    settled: set[Array] = field(default_factory=set)
    indices: dict[Axis, jax.Array] = field(default_factory=dict)  # of the serial axes
    pieces: dict[Axis, tuple[jax.Array, int]] = field(default_factory=dict)  # start and size, if not whole
    reads: Reads = field(default_factory=Reads)
    alarms: list[jax.Array] = field(default_factory=list)  # a fault or, on the fast path, a doubt

    def nested(self) -> Frame:
        return dataclasses.replace(
            self, memory=dict(self.memory), arrays=dict(self.arrays), settled=set(self.settled), alarms=[]
        )

    def shape(self, axes: Axes) -> tuple[int, ...]:
        return tuple(self.pieces[axis][1] if axis in self.pieces else axis.size for axis in axes)

    def stored(self, array: Array, axes: Axes) -> jax.Array:
        """For moving only, ready to broadcast against `axes`."""
        held = self.arrays[array]
        for number, axis in enumerate(array.axes):
            if axis in self.pieces and held.shape[number] > self.pieces[axis][1]:
                held = lax.dynamic_slice_in_dim(
                    held, *self.pieces[axis], number, allow_negative_indices=False
                )
        return aligned(held, array.axes, axes)

    def get(self, array: Array, axes: Axes) -> jax.Array:
        """To compute with."""
        stored = self.stored(array, axes)
        return self.run.numerics.admit(stored, array.dtype) if array.is_stored else stored

    def full(self, held: jax.Array, axes: Axes) -> jax.Array:
        return jnp.broadcast_to(held, self.shape(axes))

    def mask(self, mask: Array | None, axes: Axes) -> jax.Array:
        return jnp.ones([1] * len(axes), bool) if mask is None else self.stored(mask, axes)

    def counts(self, mask: Array | None, axes: Axes) -> jax.Array:
        """Where a value over `axes` matters: any lane that shares it is active."""
        wider = union(axes, mask.axes if mask else ())
        return self.mask(mask, wider).any(tuple(n for n, axis in enumerate(wider) if axis not in axes))

    def define(self, array: Array, held: jax.Array) -> None:
        self.arrays[array] = self.full(held, array.axes)

    def settle(self, array: Array) -> None:
        """Have it computed once, in its own shape."""
        if array not in self.settled:
            self.settled.add(array)
            self.arrays[array] = apart(self.arrays[array])

    def settle_shape(self, array: Array) -> None:
        if array in self.plan.shaped:
            self.settle(array)

    def doubt(self, held: jax.Array, dtype: DType, where: jax.Array) -> None:
        doubts = self.run.numerics.doubts(held, dtype)
        if doubts is not None:
            self.alarms.append(doubts & where)

    def is_alarmed(self) -> jax.Array:
        """Reduce the alarms so far, once for each of their shapes."""
        by_shape: dict[tuple[int, ...], list[jax.Array]] = {}
        for flags in self.alarms:
            by_shape.setdefault(tuple(size for size in flags.shape if size != 1), []).append(flags.squeeze())
        found = [any_of(apart(any_among(group)).ravel()) for group in by_shape.values()]
        self.alarms = [any_among([jnp.bool_(False), *found])]
        return self.alarms[0]

    def known(self, value: Known) -> jax.Array:
        """Over its axes that are not serial."""
        dtype = np.int32 if value.magnitude < 2**30 else np.int64
        axes = tuple(axis for axis in value.axes if not axis.is_serial)
        total = jnp.full([1] * len(axes), value.base, dtype)
        for own, table in value.terms.items():
            wide = tuple(axis for axis in own if not axis.is_serial)
            total += aligned(self._entries(own, table.astype(dtype)), wide, axes)
        return total

    def _entries(self, axes: Axes, table: Any) -> jax.Array:
        if len(axes) == 1 and (table == np.arange(table.size) * int(table[1])).all():
            return self._positions(axes[0]).astype(table.dtype) * table[1]
        entries = lax.optimization_barrier(jnp.asarray(table))  # or XLA would fold all that follows, slowly
        for number, axis in reversed(list(enumerate(axes))):
            if axis.is_serial:
                entries = lax.dynamic_index_in_dim(entries, self.indices[axis], number, keepdims=False)
            elif axis in self.pieces:
                entries = lax.dynamic_slice_in_dim(entries, *self.pieces[axis], number)
        return entries

    def _positions(self, axis: Axis) -> jax.Array:
        if axis.is_serial:
            return self.indices[axis]
        start, size = self.pieces.get(axis, (0, axis.size))
        return lax.iota(np.int32, size) + start


def apart(x: jax.Array) -> jax.Array:
    """`fenced`, if fusing would be slow."""
    return x if x.size < MANY_LANES or x.ndim < 2 else fenced(x)


def any_among(flags: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(operator.or_, flags)
