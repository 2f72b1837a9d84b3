"""The arrays and the memory of a dense program while it is traced."""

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

from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.arrays import Encoded
from npujax.ops.evaluate import Evaluator
from npujax.simt.common.buffers import Memory
from npujax.simt.common.fences import ReadOrder, materialised
from npujax.simt.common.memory import MANY_LANES, any_of
from npujax.simt.common.run import Run
from npujax.simt.dense.conditions import Array
from npujax.simt.dense.indices import Axes, Axis, StaticIndex, aligned, without_serial
from npujax.simt.dense.partial_evaluator import DenseProgram


@dataclass
class Frame:
    """The values of one body of nodes.

    This engine does not locate faults, so a failed check is one more flag in `math.needs_exact`.
    """

    run: Run
    program: DenseProgram
    math: Evaluator
    memory: Memory
    arrays: dict[Array, Encoded]
    while_steps: jax.Array | None  # how much of `max_steps` the launches on the grid have spent, if any
    materialised: set[Array] = field(default_factory=set)
    indices: dict[Axis, jax.Array] = field(default_factory=dict)  # the current step of each serial axis
    # The start and the size of the current chunk, for each axis that `grouping` has split.
    chunks: dict[Axis, tuple[jax.Array, int]] = field(default_factory=dict)
    reads: ReadOrder = field(default_factory=ReadOrder)
    # The outputs that hold computed floats, and are searched for NaN at the end. All frames share this set.
    unchecked: set[Buffer] = field(default_factory=set)

    def nested(self) -> Frame:
        """Return a frame for the body of a loop."""
        return dataclasses.replace(
            self,
            math=self.math.nested(),
            memory=dict(self.memory),
            arrays=dict(self.arrays),
            materialised=set(self.materialised),
        )

    def shape(self, axes: Axes) -> tuple[int, ...]:
        return tuple(self.chunks[axis][1] if axis in self.chunks else axis.size for axis in axes)

    def get(self, array: Array, axes: Axes) -> Encoded:
        """Return an array's part in the current chunk, ready to broadcast against `axes`."""
        value = self.arrays[array]
        part = value.array
        for number, axis in enumerate(array.axes):
            if axis in self.chunks and part.shape[number] > self.chunks[axis][1]:
                start, size = self.chunks[axis]
                part = lax.dynamic_slice_in_dim(part, start, size, number, allow_negative_indices=False)
        return value.moved(aligned(part, array.axes, axes))

    def get_full(self, array: Array, axes: Axes) -> Encoded:
        value = self.get(array, axes)
        return value.moved(self.full(value.array, axes))

    def full(self, array: jax.Array, axes: Axes) -> jax.Array:
        return jnp.broadcast_to(array, self.shape(axes))

    def mask(self, mask: Array | None, axes: Axes) -> jax.Array:
        return jnp.ones([1] * len(axes), bool) if mask is None else self.get(mask, axes).array

    def any_active(self, mask: Array | None, axes: Axes) -> jax.Array:
        """Return where a value over `axes` matters: where any lane that shares it is active."""
        wider = tuple(sorted({*axes, *(mask.axes if mask else ())}))
        shared = tuple(number for number, axis in enumerate(wider) if axis not in axes)
        return self.mask(mask, wider).any(shared)

    def define(self, array: Array, value: Encoded) -> None:
        self.arrays[array] = value.moved(self.full(value.array, array.axes))

    def materialise(self, array: Array) -> None:
        """Have an array computed once, in its own shape."""
        if array not in self.materialised:
            self.materialised.add(array)
            self.arrays[array] = jax.tree.map(unfused, self.arrays[array])

    def needs_exact_or_fault(self) -> jax.Array:
        """Reduce the flags so far to one, with one pass for each of their shapes."""
        by_shape: dict[tuple[int, ...], list[jax.Array]] = {}
        for flags in self.math.take_flags():
            squeezed = flags.squeeze()
            by_shape.setdefault(squeezed.shape, []).append(squeezed)
        found = [any_of(unfused(any_among(group)).ravel()) for group in by_shape.values()]
        total = any_among([jnp.bool_(False), *found])
        self.math.needs_exact.append(total)
        return total

    def index(self, value: StaticIndex) -> jax.Array:
        """Return a static index as an array over those of its axes that are not serial."""
        dtype = np.int32 if value.magnitude < 2**30 else np.int64
        axes = without_serial(value.axes)
        total = jnp.full([1] * len(axes), value.base, dtype)
        for own, table in value.tables.items():
            total += aligned(self._entries(own, table.astype(dtype)), without_serial(own), axes)
        return total

    def _entries(self, axes: Axes, table: Any) -> jax.Array:
        """Return the part of a table that the current step and chunk use."""
        is_linear = len(axes) == 1 and (table == np.arange(table.size) * int(table[1])).all()
        if is_linear:
            return self._positions(axes[0]).astype(table.dtype) * table[1]
        entries = lax.optimization_barrier(jnp.asarray(table))  # or XLA would fold all that follows, slowly
        for number, axis in reversed(list(enumerate(axes))):
            if axis.is_serial:
                entries = lax.dynamic_index_in_dim(entries, self.indices[axis], number, keepdims=False)
            elif axis in self.chunks:
                entries = lax.dynamic_slice_in_dim(entries, *self.chunks[axis], number)
        return entries

    def _positions(self, axis: Axis) -> jax.Array:
        if axis.is_serial:
            return self.indices[axis]
        start, size = self.chunks.get(axis, (0, axis.size))
        return lax.iota(np.int32, size) + start


def unfused(x: jax.Array) -> jax.Array:
    """Stop XLA from fusing a large array of two or more axes into its users."""
    return x if x.size < MANY_LANES or x.ndim < 2 else materialised(x)


def any_among(flags: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(operator.or_, flags)
