"""Applies many atomic updates to a buffer, one after another in the order given."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops import elementwise, floats
from npujax.ops.batching import anywhere
from npujax.ops.dtypes import F32
from npujax.ops.intervals.sums import scattered_sums
from npujax.ops.numerics import Numerics, Path
from npujax.simt.grid import memory
from npujax.simt.grid.memory import MANY_LANES, NOWHERE, Access, any_of, differs, sort_addresses, take

UNROLLED = 4  # updates to an iteration; many more, and the loop would no longer count as small

Updated = tuple[jax.Array, Any]  # the new cells, and each update's old value or None

_ROWS = {"max": "maxnum", "min": "minnum"}  # the others have their row's name
_UPDATES: dict[str, Callable[..., jax.Array]] = {
    "exch": lambda old, value: value,
    "cas": lambda old, compare, value: jnp.where(differs(old, compare), old, value),
    "inc": lambda old, limit: jnp.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: jnp.where((old == 0) | (old > limit), limit, old - 1),
}
_SCATTERS = {"add": "add", "sub": "subtract", "max": "max", "min": "min"}


def is_native_sum(numerics: Numerics, access: Access, op: str, is_used: bool) -> bool:
    """Then the caller must doubt the summands and their cells: sums of numbers that are not tiny are safe."""
    is_float_sum = op in ("add", "sub") and access.dtype == access.buffer.cell == F32 and not is_used
    return is_float_sum and numerics.path is Path.FAST and memory.scatters_in_order()


def summand(numerics: Numerics, values: jax.Array) -> jax.Array:
    """NaN for what a native sum must not meet. Infinities might add up to a NaN of the back end's choice."""
    return floats.nan_where(jnp.isinf(values), numerics.on(Path.FAST).admit(values, F32), F32)


def updated(
    numerics: Numerics,
    access: Access,
    op: str,
    cells: jax.Array,
    addresses: jax.Array,
    operands: Sequence[jax.Array],
    is_used: bool,
) -> Updated:
    """An update at `NOWHERE` is left out."""
    is_plain, is_float = access.dtype == access.buffer.cell, access.dtype.is_float
    commutes = is_plain and not is_float and op in _SCATTERS and not is_used
    if commutes or is_native_sum(numerics, access, op, is_used):
        return _scattered(op, cells, addresses, *operands), None
    if numerics.path is Path.INTERVAL and is_float and is_plain and op in ("add", "sub") and not is_used:
        (terms,) = operands
        terms = elementwise.apply(numerics, "neg", access.dtype, terms) if op == "sub" else terms
        return numerics.decisions.settled(scattered_sums(cells, addresses, terms, access.dtype)), None
    if numerics.path is Path.TANGENT and is_float:
        if not is_plain or is_used or op not in ("add", "sub"):
            return _sorted(access, op, cells, addresses, operands, _by_scan)
        exact = dataclasses.replace(access, numerics=numerics.exact)
        start, summands = (numerics.without_tangent(x, access.dtype) for x in (cells, *operands))
        sums, _ = updated(numerics.exact, exact, op, start, addresses, [summands], is_used)
        return numerics.with_tangent(sums, _scattered(op, cells, addresses, *operands), access.dtype), None
    is_usual = not numerics.float64 and not numerics.chip.saturates
    is_large = addresses.size >= max(MANY_LANES, cells.size // 4)
    if is_usual and is_large and is_native_sum(numerics.on(Path.FAST), access, op, is_used):
        return _careful_sum(access, op, cells, addresses, *operands), None
    if is_plain and memory.scatters_in_order():
        return _in_turn(access, op, cells, addresses, operands)
    return _sorted(
        access, op, cells, addresses, operands, _by_scan if memory.scatters_in_order() else _by_rounds
    )


def _new_value(access: Access, op: str, old: jax.Array, *values: jax.Array) -> jax.Array:
    if op in _UPDATES:
        return _UPDATES[op](old, *values)
    return elementwise.apply(access.numerics, _ROWS.get(op, op), access.dtype, old, *values)


def _scattered(op: str, cells: jax.Array, addresses: jax.Array, values: jax.Array) -> jax.Array:
    if addresses.size == 1:  # XLA would make this a plain sum, and drop a constant `+ 0.0` from it
        addresses, values = jnp.append(addresses, NOWHERE), jnp.append(values, values)
    scatter: Callable[..., jax.Array] = getattr(cells.at[addresses], _SCATTERS[op])
    return scatter(values, mode="drop", wrap_negative_indices=False)


def _in_turn(
    access: Access, op: str, cells: jax.Array, addresses: jax.Array, operands: Sequence[jax.Array]
) -> Updated:
    """The CPU back end compiles a loop that touches only a few bytes to one native loop."""

    def one(array: jax.Array, place: Any) -> jax.Array:
        return lax.dynamic_slice(array, (place,), (1,), allow_negative_indices=False)

    def put(array: jax.Array, value: jax.Array, place: Any) -> jax.Array:
        return lax.dynamic_update_slice(array, value, (place,), allow_negative_indices=False)

    count, size = addresses.size, cells.size
    turn = UNROLLED if count >= MANY_LANES else 1
    has_spare = MANY_LANES <= count >= size  # a spare cell takes the updates at NOWHERE, and saves a test
    cells = jnp.append(cells, cells[:1]) if has_spare else cells
    padding = -count % turn
    places = jnp.pad(addresses, (0, padding), constant_values=NOWHERE).astype(np.uint32)
    operands = [jnp.pad(operand, (0, padding)) for operand in operands]

    def step(state: Any) -> Any:
        number, cells, olds = state
        for _ in range(turn):
            place, old = one(places, number), one(olds, number)
            new = _new_value(access, op, old, *(one(operand, number) for operand in operands))
            cells = put(cells, new if has_spare else jnp.where(place < size, new, old), place[0])
            # Reading the next cell only after this write lets XLA keep both arrays in place.
            number += 1
            olds = put(olds, one(cells, one(places, number)[0]), number)
        return number, cells, olds

    # At a known place this becomes a pad, which XLA shares among threads: the loop would miss the cache.
    first = lax.optimization_barrier(jnp.uint32(0))
    start = (jnp.uint32(0), cells, put(jnp.zeros(places.size + 1, cells.dtype), one(cells, places[0]), first))
    _, cells, olds = lax.while_loop(lambda state: state[0] < count, step, start)
    return cells[:size], olds[:count]


def _careful_sum(
    access: Access, op: str, cells: jax.Array, addresses: jax.Array, values: jax.Array
) -> jax.Array:
    """A run that met a NaN or a tiny float somewhere has mostly ordinary sums all the same."""
    fast = access.numerics.on(Path.FAST)
    odd_values = jnp.isnan(summand(fast, values)) & (addresses != NOWHERE)
    is_own_nan = floats.to_bits(cells) == floats.nan_bits(F32)  # which a native sum leaves as it is
    odd_cells = jnp.isnan(fast.admit(cells, F32)) & ~is_own_nan
    sums: jax.Array = lax.cond(
        anywhere(any_of(odd_values) | any_of(odd_cells)),
        lambda: _in_turn(access, op, cells, addresses, [values])[0],
        lambda: _scattered(op, cells, addresses, values),
    )
    return sums


def _sorted(
    access: Access,
    op: str,
    cells: jax.Array,
    addresses: jax.Array,
    operands: Sequence[jax.Array],
    find_olds: Callable[..., jax.Array],
) -> Updated:
    """Sorting brings the updates of a cell together."""
    ordered, lanes = sort_addresses(addresses)
    is_first = jnp.append(True, ordered[1:] != ordered[:-1]) | (ordered == NOWHERE)
    values = [take(operand, lanes) for operand in operands]
    old = find_olds(access, op, is_first, access.read(cells, ordered), *values)
    new = _new_value(access, op, old, *values)
    return access.write_last(cells, ordered, new), jnp.zeros_like(old).at[lanes].set(old, unique_indices=True)


def _by_scan(access: Access, op: str, *rows: jax.Array) -> jax.Array:
    def step(previous: jax.Array, given: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        is_first, initial, *values = given
        old = jnp.where(is_first, initial, previous)
        return _new_value(access, op, old, *values), old

    return lax.scan(step, jnp.zeros((), rows[1].dtype), rows)[1]


def _by_rounds(
    access: Access, op: str, is_first: jax.Array, initial: jax.Array, *values: jax.Array
) -> jax.Array:
    """For a GPU. Each round settles one more update of every cell."""
    positions = lax.iota(np.int32, is_first.size)
    starts = lax.cummax(jnp.where(is_first, positions, 0))
    if op in ("add", "sub") and not access.dtype.is_float:
        before = lax.cumsum(values[0]) - values[0]
        return _new_value(access, op, initial, before - take(before, starts))
    rounds = (positions - starts).max()

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        new = _new_value(access, op, state[1], *values)
        return state[0] + 1, jnp.where(is_first, initial, jnp.roll(new, 1))

    return lax.while_loop(lambda state: anywhere(state[0] < rounds), step, (jnp.int32(0), initial))[1]
