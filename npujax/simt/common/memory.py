"""Reads and writes of buffers, at addresses that count elements of the accessing type."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.diagnostics import Location, error
from npujax.kernel.analysis.buffers import Buffer
from npujax.ops import casts, floats
from npujax.ops.batching import anywhere
from npujax.ops.dtypes import BOOL, DType
from npujax.ops.fences import before_update
from npujax.ops.indexing import take
from npujax.ops.intervals import cells as interval_cells
from npujax.ops.intervals.values import Interval
from npujax.ops.numerics import Numerics, Path
from npujax.ops.tangents import without_derivative

NOWHERE = np.int32(2**31 - 1)  # the address of a lane that does not write
MANY_LANES = 8192  # from this many lanes on, code that runs faster repays its longer compilation
_MOST_INTERVAL_CELLS = 2**25  # in a larger buffer, a float is stored as one end of its interval

_READ_RUNS = lax.GatherDimensionNumbers((1,), (), (0,))
_WRITE_RUNS = lax.ScatterDimensionNumbers((1,), (), (0,))


def is_cpu() -> bool:
    """Whether JAX runs on its CPU back end, the only one whose scatters apply their updates in order."""
    return jax.default_backend() == "cpu"


def sort_addresses(addresses: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the addresses, sorted stably, and the lane that each came from."""
    ordered, lanes = lax.sort((addresses, lax.iota(np.int32, addresses.size)), num_keys=1, is_stable=True)
    return ordered, lanes


def any_of(flags: jax.Array) -> jax.Array:
    """Return `flags.any()` for a flat array, more quickly."""
    if flags.size < MANY_LANES or flags.size % 16:
        return flags.any()
    # The CPU back end reduces one element at a time, but combines rows a vector at a time.
    rows = lax.optimization_barrier(flags.reshape(16, -1))  # XLA takes seconds to fold a constant here
    return lax.reduce_window(rows, False, lax.bitwise_or, (16, 1), (16, 1), "VALID").any()


def count_of(flags: jax.Array) -> jax.Array:
    """Return `flags.sum()` for a flat array, as quickly as `any_of` does its work."""
    if flags.size < MANY_LANES or flags.size % 16:
        return flags.sum(dtype=np.int32)
    rows = lax.optimization_barrier(flags.astype(np.uint8).reshape(16, -1))
    return lax.reduce_window(rows, np.uint8(0), lax.add, (16, 1), (16, 1), "VALID").sum(dtype=np.int32)


def first_true(flags: jax.Array) -> jax.Array:
    """Return the index of the first true flag in a flat array, or `NOWHERE`."""
    return jnp.where(flags, lax.iota(np.int32, flags.size), NOWHERE).min()


def differs(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return where two encoded arrays differ in any bit."""
    if jnp.issubdtype(a.dtype, jnp.floating):
        return floats.to_bits(lax.stop_gradient(a)) != floats.to_bits(lax.stop_gradient(b))
    return a != b


@dataclass(frozen=True)
class Access:
    """A buffer's cells, seen as elements of `dtype`. An element may span several cells."""

    numerics: Numerics  # never on the fast path: memory keeps every bit
    buffer: Buffer
    dtype: DType
    at: Location

    @property
    def cells_per_element(self) -> int:
        return self.dtype.itemsize // self.buffer.cell.itemsize

    @property
    def is_plain(self) -> bool:
        """Whether each cell is just one element."""
        return self.dtype == self.buffer.cell and not self._keeps_intervals

    @property
    def _keeps_intervals(self) -> bool:
        """Whether each cell holds a float's interval beside its bits, which takes 16 bytes."""
        buffer = self.buffer
        is_affordable = buffer.bytes // buffer.cell.itemsize <= _MOST_INTERVAL_CELLS
        return self.numerics.path is Path.INTERVAL and buffer.has_floats_as_bits and is_affordable

    def read(self, cells: jax.Array, addresses: jax.Array) -> jax.Array:
        return self.from_cells(take(cells, self._cell_addresses(addresses)))

    def write(self, cells: jax.Array, addresses: jax.Array, values: jax.Array) -> jax.Array:
        """Return the cells after the writes. Of several values for one address, the last stays."""
        if not is_cpu() or self.numerics.path is Path.TANGENT:
            ordered, lanes = sort_addresses(addresses)
            return self.write_sorted(cells, ordered, take(values, lanes))
        if self.cells_per_element == 1 and MANY_LANES <= addresses.size <= cells.size:
            return self._write_as_slice(cells, addresses, values)
        return self._scatter(cells, addresses, values, unique=False)

    def read_runs(self, cells: jax.Array, starts: jax.Array, length: int) -> jax.Array:
        """Return `length` elements from each address, on a new last axis. A run must end in the buffer."""
        count = self.cells_per_element
        runs = lax.gather(cells, starts.reshape(-1, 1) * count, _READ_RUNS, (length * count,), mode="clip")
        return self.elements(runs.ravel()).reshape(*starts.shape, length)

    def write_runs(self, cells: jax.Array, starts: jax.Array, runs: jax.Array) -> jax.Array:
        """Return the cells with a row of `runs` at each address. Two runs coincide, or do not overlap."""
        is_ordered = is_cpu() and self.numerics.path is not Path.TANGENT
        if not is_ordered:
            starts, lanes = sort_addresses(starts)
            starts = jnp.where(jnp.append(starts[:-1] != starts[1:], True), starts, NOWHERE)
            runs = take(runs, lanes)
        places = jnp.where(starts == NOWHERE, NOWHERE, starts * self.cells_per_element)[:, None]
        updates = self.to_cells(runs).reshape(len(runs), -1)
        return self._scatter_runs(cells, places, updates, unique=not is_ordered)

    def write_distinct_runs(
        self, cells: jax.Array, starts: jax.Array, runs: jax.Array, mask: jax.Array | None
    ) -> jax.Array:
        """Write runs that do not overlap, as `write_runs` does. Where a mask is false, the cells stay."""
        count = self.cells_per_element
        places = jnp.where(starts == NOWHERE, NOWHERE, starts * count)[:, None]
        updates = self.to_cells(runs).reshape(len(runs), -1)
        if mask is not None:
            old = lax.gather(cells, places, _READ_RUNS, updates.shape[1:], mode="clip")
            updates = jnp.where(jnp.repeat(mask, count, axis=1), updates, old)
        return self._scatter_runs(cells, places, updates, unique=True)

    def _scatter_runs(self, cells: jax.Array, places: jax.Array, runs: jax.Array, unique: bool) -> jax.Array:
        buffer = self.buffer
        is_written_as_slice = len(runs) == 1 and runs.size < cells.size
        # Only a buffer that can be read or written whole exists under another shape too.
        is_one_slot = any(allocation.slot_bytes >= buffer.bytes for allocation in buffer.allocations)
        if is_written_as_slice and (is_one_slot or not buffer.is_on_chip):
            runs = before_update(runs)
        return lax.scatter(cells, places, runs, _WRITE_RUNS, unique_indices=unique, mode="drop")

    def write_sorted(self, cells: jax.Array, ordered: jax.Array, values: jax.Array) -> jax.Array:
        """Write as `write` does, given addresses that are sorted."""
        is_last = jnp.append(ordered[:-1] != ordered[1:], True)
        return self._scatter(cells, jnp.where(is_last, ordered, NOWHERE), values, unique=True)

    def _write_as_slice(self, cells: jax.Array, addresses: jax.Array, values: jax.Array) -> jax.Array:
        """Write one slice, as neighbouring lanes mostly write neighbouring cells. If they do not, scatter."""
        count = addresses.size
        start = jnp.clip(addresses[0], 0, cells.size - count)
        is_in_line = addresses == start + lax.iota(np.int32, count)
        window = jnp.where(is_in_line, self.to_cells(values), lax.dynamic_slice(cells, (start,), (count,)))
        has_strays = anywhere(any_of((addresses != NOWHERE) & ~is_in_line))
        # A loop that runs at most once, because XLA would copy the whole buffer into a `cond`.
        _, cells = lax.while_loop(
            lambda state: state[0],
            lambda state: (jnp.bool_(False), self._scatter(state[1], addresses, values, unique=False)),
            (has_strays, lax.dynamic_update_slice(cells, before_update(window), (start,))),
        )
        return cells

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

    def elements(self, cells: jax.Array) -> jax.Array:
        """Return the elements that a flat array of cells holds."""
        count = self.cells_per_element
        return self.from_cells(cells if count == 1 else cells.reshape(-1, count))

    def from_cells(self, cells: jax.Array) -> jax.Array:
        """Return cells as elements. An element of several cells takes them from the last axis."""
        if not self._keeps_intervals:
            return self._from_bits(cells)
        values = self._from_bits(interval_cells.bits_in(cells, self.buffer.cell))
        if not self.dtype.is_float:
            return values
        by_element = cells.reshape(*values.shape, self.cells_per_element)
        is_intact = interval_cells.holds(by_element, self.dtype).all(-1)
        return jnp.where(is_intact, interval_cells.interval_in(by_element[..., 0]).encoded, values)

    def to_cells(self, values: jax.Array) -> jax.Array:
        if not self._keeps_intervals:
            return self._to_bits(values)
        cells = interval_cells.of_bits(self._to_bits(values))
        if not self.dtype.is_float:
            return cells
        x = Interval.of(values if self.cells_per_element == 1 else values[..., None])
        return interval_cells.with_interval(cells, x, self.dtype, is_sample=self.numerics.decisions.is_sample)

    def _from_bits(self, cells: jax.Array) -> jax.Array:
        if self.dtype == self.buffer.cell:
            return cells
        bits = lax.bitcast_convert_type(cells, self.dtype.unsigned.numpy)
        if self.dtype == BOOL:
            return bits != 0
        return casts.bitcast(self.numerics, bits, self.dtype.unsigned, self.dtype, self.at)

    def _to_bits(self, values: jax.Array) -> jax.Array:
        if self.dtype == self.buffer.cell:
            return values
        if self.dtype == BOOL:
            return values.astype(np.uint8)
        if self.numerics.path is Path.TANGENT and self.dtype.is_float:
            names = " and ".join(dict.fromkeys(allocation.name for allocation in self.buffer.allocations))
            reason = f"the bytes of {names} are seen as several types, so no derivative can pass through them"
            values = without_derivative(values, error("unsupported", reason, self.at))
        bits = casts.bitcast(self.numerics, values, self.dtype, self.dtype.unsigned, self.at)
        return lax.bitcast_convert_type(bits, self.buffer.cell.numpy)
