"""Reads and writes of buffers, at addresses that count elements of the accessing type."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.diagnostics import Location, error
from npujax.kernel.analysis.buffers import Buffer
from npujax.ops import casts, floats
from npujax.ops.batching import anywhere
from npujax.ops.dtypes import BOOL, DType
from npujax.ops.numerics import Numerics, Path

NOWHERE = np.int32(2**31 - 1)  # the address of a lane that does not write
MANY_LANES = 8192  # from here on, a quicker recipe repays the time that it takes to compile


def scatters_in_order() -> bool:
    return jax.default_backend() == "cpu"


def sort_addresses(addresses: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The addresses in order, equal ones staying in theirs, and where each came from."""
    ordered, lanes = lax.sort((addresses, lax.iota(np.int32, addresses.size)), num_keys=1, is_stable=True)
    return ordered, lanes


def is_last(ordered: jax.Array) -> jax.Array:
    return jnp.append(ordered[:-1] != ordered[1:], True)


def take(array: jax.Array, places: jax.Array) -> jax.Array:
    # A place outside the array belongs to an inactive lane, or to a fault that is already recorded.
    return array.at[places].get(mode="clip", wrap_negative_indices=False)


def any_of(flags: jax.Array) -> jax.Array:
    if flags.size < MANY_LANES or flags.size % 16:
        return flags.any()
    # The CPU back end reduces one element at a time, but combines rows a vector at a time.
    rows = lax.optimization_barrier(flags.reshape(16, -1))  # XLA takes seconds to fold a constant here
    return lax.reduce_window(rows, False, lax.bitwise_or, (16, 1), (16, 1), "VALID").any()


def differs(a: jax.Array, b: jax.Array) -> jax.Array:
    """Whether two held values differ in any bit."""
    if jnp.issubdtype(a.dtype, jnp.floating):
        return floats.to_bits(lax.stop_gradient(a)) != floats.to_bits(lax.stop_gradient(b))
    return a != b


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def without_derivative(reason: str, at: Location, values: jax.Array) -> jax.Array:
    """The values, unless they depend on what is being differentiated."""
    return values


@without_derivative.defjvp
def _refuse_derivative(reason: str, at: Location, primals: Any, tangents: Any) -> Any:
    raise error("unsupported", reason, at)


@dataclass(frozen=True)
class Access:
    """A buffer, seen as elements of `dtype`."""

    numerics: Numerics  # never FAST: memory keeps every bit
    buffer: Buffer
    dtype: DType
    at: Location

    @property
    def cells_per_element(self) -> int:
        return self.dtype.itemsize // self.buffer.cell.itemsize

    def read(self, cells: jax.Array, addresses: jax.Array) -> jax.Array:
        return self.from_cells(take(cells, self._cell_addresses(addresses)))

    def write(self, cells: jax.Array, addresses: jax.Array, values: jax.Array) -> jax.Array:
        """Of several values for one address, the last stays."""
        if not scatters_in_order() or self.numerics.path is Path.TANGENT:
            ordered, lanes = sort_addresses(addresses)
            return self.write_last(cells, ordered, take(values, lanes))
        count = addresses.size
        if self.cells_per_element > 1 or not MANY_LANES <= count <= cells.size:
            return self._scatter(cells, addresses, values, unique=False)
        start, writes = jnp.clip(addresses[0], 0, cells.size - count), addresses != NOWHERE
        in_line = addresses == start + lax.iota(np.int32, count)
        window = jnp.where(in_line, self.to_cells(values), lax.dynamic_slice(cells, (start,), (count,)))
        # Neighbouring lanes mostly write neighbouring cells, which is one slice. If any does not, all scatter
        # after all: in a loop that runs once, because XLA would copy the whole buffer into a `cond`.
        return lax.while_loop(
            lambda state: state[0],
            lambda state: (jnp.bool_(False), self._scatter(state[1], addresses, values, unique=False)),
            (anywhere(any_of(writes & ~in_line)), lax.dynamic_update_slice(cells, window, (start,))),
        )[1]

    def write_last(self, cells: jax.Array, ordered: jax.Array, values: jax.Array) -> jax.Array:
        return self._scatter(cells, jnp.where(is_last(ordered), ordered, NOWHERE), values, unique=True)

    def _scatter(self, cells: jax.Array, addresses: jax.Array, values: jax.Array, unique: bool) -> jax.Array:
        places = cells.at[self._cell_addresses(addresses)]
        return places.set(
            self.to_cells(values), mode="drop", unique_indices=unique, wrap_negative_indices=False
        )

    def _cell_addresses(self, addresses: jax.Array) -> jax.Array:
        count = self.cells_per_element
        if count == 1:
            return addresses
        first = jnp.expand_dims(addresses, -1)
        return jnp.where(first == NOWHERE, NOWHERE, first * count + np.arange(count, dtype=np.int32))

    def from_cells(self, cells: jax.Array) -> jax.Array:
        """An element of several cells takes them from the last axis."""
        if self.dtype == self.buffer.cell:
            return cells
        bits = lax.bitcast_convert_type(cells, self.dtype.unsigned.numpy)
        if self.dtype == BOOL:
            return bits != 0
        return casts.bitcast(self.numerics, bits, self.dtype.unsigned, self.dtype, self.at)

    def to_cells(self, values: jax.Array) -> jax.Array:
        if self.dtype == self.buffer.cell:
            return values
        if self.dtype == BOOL:
            return values.astype(np.uint8)
        if self.numerics.path is Path.TANGENT and self.dtype.is_float:
            names = " and ".join(dict.fromkeys(allocation.name for allocation in self.buffer.allocations))
            reason = f"the bytes of {names} are seen as several types, so no derivative can pass through them"
            values = without_derivative(reason, self.at, values)
        bits = casts.bitcast(self.numerics, values, self.dtype, self.dtype.unsigned, self.at)
        return lax.bitcast_convert_type(bits, self.buffer.cell.numpy)
