"""Applies many atomic updates to a buffer, one after another in the order given."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops import elementwise, floats
from npujax.ops.arrays import Encoded
from npujax.ops.batching import anywhere
from npujax.ops.dtypes import F32
from npujax.ops.evaluate import is_extraordinary
from npujax.ops.indexing import take
from npujax.ops.intervals.sums import scattered_sums
from npujax.ops.numerics import Numerics, Path
from npujax.simt.common import memory, rows
from npujax.simt.common.memory import MANY_LANES, NOWHERE, Access, any_of, differs, sort_addresses

UNROLLED = 4  # updates in each iteration; with many more, XLA would no longer treat the loop as small

Updated = tuple[jax.Array, Any]  # the new cells, and each update's old value or None

_ROWS = {"max": "maxnum", "min": "minnum"}  # the names in `elementwise.OPS`, where they differ
_UPDATES: dict[str, Callable[..., jax.Array]] = {
    "exch": lambda old, value: value,
    "cas": lambda old, compare, value: jnp.where(differs(old, compare), old, value),
    "inc": lambda old, limit: jnp.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: jnp.where((old == 0) | (old > limit), limit, old - 1),
}
_SUMS = ("add", "sub")
_SCATTERS = {"add": "add", "sub": "subtract", "max": "max", "min": "min"}


def is_native_sum(numerics: Numerics, access: Access, op: str, is_used: bool) -> bool:
    """Whether `updated` leaves float sums to XLA's own scatter.

    Then the caller must pass the terms and their cells to `Evaluator.require_ordinary`.
    """
    return numerics.path is Path.FAST and _can_sum_natively(access, op, is_used)


def _can_sum_natively(access: Access, op: str, is_used: bool) -> bool:
    return op in _SUMS and access.dtype == access.buffer.cell == F32 and not is_used and memory.is_cpu()


def updated(
    numerics: Numerics,
    access: Access,
    op: str,
    cells: jax.Array,
    addresses: jax.Array,
    operands: Sequence[jax.Array],
    is_used: bool,
) -> Updated:
    """Apply the updates by the quickest exact method, and leave out those at `NOWHERE`.

    `is_used` says whether the old values are needed.
    """
    dtype = access.dtype
    is_plain = access.is_plain
    is_plain_sum = is_plain and op in _SUMS and not is_used
    commutes = is_plain and not dtype.is_float and op in _SCATTERS and not is_used
    if commutes or is_native_sum(numerics, access, op, is_used):
        return _scattered(op, cells, addresses, *operands), None
    if dtype.is_float and numerics.path is Path.INTERVAL and op in _SUMS and not is_used:
        (terms,) = operands
        if op == "sub":
            terms = elementwise.apply(numerics, "neg", dtype, terms)
        return _sum_in_any_order(access, cells, addresses, terms), None
    if dtype.is_float and numerics.path is Path.TANGENT:
        if is_plain_sum:
            return _sum_with_tangent(access, op, cells, addresses, *operands), None
        return _sorted(access, op, cells, addresses, operands, _by_scan)
    if _may_try_native_sum(numerics, access, op, is_used, addresses.size, cells.size):
        (terms,) = operands
        natively = partial(_scattered, op, cells, addresses, terms)
        return _exact_sum(access, op, cells, addresses, terms, natively), None
    if not memory.is_cpu():
        return _sorted(access, op, cells, addresses, operands, _by_rounds)
    if is_plain:
        return _in_turn(access, op, cells, addresses, operands)
    return _sorted(access, op, cells, addresses, operands, _by_scan)


def added_by_rows(
    numerics: Numerics, access: Access, cells: jax.Array, starts: jax.Array, terms: jax.Array
) -> jax.Array:
    """Do as `updated` does for sums whose old values are unused, given a row of terms for each start."""
    natively = partial(rows.added, cells, starts, terms)
    if not access.dtype.is_float or is_native_sum(numerics, access, "add", is_used=False):
        return natively()
    columns = lax.iota(np.int32, terms.shape[1])
    addresses = jnp.where(starts[:, None] == NOWHERE, NOWHERE, starts[:, None] + columns[None, :]).ravel()
    if numerics.path is Path.EXACT and _may_try_native_sum(
        numerics, access, "add", False, terms.size, cells.size
    ):
        return _exact_sum(access, "add", cells, addresses, terms.ravel(), natively)
    return updated(numerics, access, "add", cells, addresses, [terms.ravel()], is_used=False)[0]


def _may_try_native_sum(
    numerics: Numerics, access: Access, op: str, is_used: bool, terms: int, cells: int
) -> bool:
    is_usual = not numerics.float64 and not numerics.chip.saturates
    return is_usual and terms >= max(MANY_LANES, cells // 4) and _can_sum_natively(access, op, is_used)


def _sum_in_any_order(access: Access, cells: jax.Array, addresses: jax.Array, terms: jax.Array) -> jax.Array:
    """Return the cells with intervals that hold each sum, whatever the order of its terms."""
    settled = access.numerics.decisions.settled
    if access.is_plain:
        return settled(scattered_sums(cells, addresses, terms, access.dtype))
    # The other cells may hold other types, so fetch the elements into a small buffer, and add there.
    ordered = jnp.sort(addresses)
    slots = jnp.searchsorted(ordered, addresses).astype(np.int32)
    active_slots = jnp.where(addresses == NOWHERE, NOWHERE, slots)
    sums = scattered_sums(access.read(cells, ordered), active_slots, terms, access.dtype)
    return access.write(cells, addresses, take(settled(sums), slots))


def _sum_with_tangent(
    access: Access, op: str, cells: jax.Array, addresses: jax.Array, terms: jax.Array
) -> jax.Array:
    """Return the exact sums, with the derivative of a plain scatter, which does not depend on the order."""
    numerics = access.numerics
    exact = dataclasses.replace(access, numerics=numerics.exact)
    exact_cells = numerics.without_tangent(cells, access.dtype)
    exact_terms = numerics.without_tangent(terms, access.dtype)
    sums, _ = updated(numerics.exact, exact, op, exact_cells, addresses, [exact_terms], is_used=False)
    return numerics.with_tangent(sums, _scattered(op, cells, addresses, terms), access.dtype)


def _new_value(access: Access, op: str, old: jax.Array, *values: jax.Array) -> jax.Array:
    if op in _UPDATES:
        return _UPDATES[op](old, *values)
    return elementwise.apply(access.numerics, _ROWS.get(op, op), access.dtype, old, *values)


def _scattered(op: str, cells: jax.Array, addresses: jax.Array, values: jax.Array) -> jax.Array:
    if addresses.size == 1:  # XLA would make this a plain sum, and drop a constant `+ 0.0` from it
        addresses = jnp.append(addresses, NOWHERE)
        values = jnp.append(values, values)
    scatter: Callable[..., jax.Array] = getattr(cells.at[addresses], _SCATTERS[op])
    return scatter(values, mode="drop", wrap_negative_indices=False)


def _in_turn(
    access: Access, op: str, cells: jax.Array, addresses: jax.Array, operands: Sequence[jax.Array]
) -> Updated:
    """Apply the updates one at a time. The CPU back end makes one native loop of such a small body."""

    def one(array: jax.Array, place: Any) -> jax.Array:
        return lax.dynamic_slice(array, (place,), (1,), allow_negative_indices=False)

    def put(array: jax.Array, value: jax.Array, place: Any) -> jax.Array:
        # A single element needs no `before_update`.
        return lax.dynamic_update_slice(array, value, (place,), allow_negative_indices=False)

    count = addresses.size
    size = cells.size
    unrolled = UNROLLED if count >= MANY_LANES else 1
    has_spare = MANY_LANES <= count >= size  # a spare cell takes the updates at NOWHERE, and saves a test
    cells = jnp.append(cells, cells[:1]) if has_spare else cells
    padding = -count % unrolled
    places = jnp.pad(addresses, (0, padding), constant_values=NOWHERE).astype(np.uint32)
    operands = [jnp.pad(operand, (0, padding)) for operand in operands]

    def step(state: Any) -> Any:
        number, cells, olds = state
        for _ in range(unrolled):
            place = one(places, number)
            old = one(olds, number)
            new = _new_value(access, op, old, *(one(operand, number) for operand in operands))
            cells = put(cells, new if has_spare else jnp.where(place < size, new, old), place[0])
            # Reading the next cell only after this write lets XLA keep both arrays in place.
            number += 1
            olds = put(olds, one(cells, one(places, number)[0]), number)
        return number, cells, olds

    # At a known place this becomes a pad, which XLA shares among threads: the loop would miss the cache.
    first = lax.optimization_barrier(jnp.uint32(0))
    olds = put(jnp.zeros(places.size + 1, cells.dtype), one(cells, places[0]), first)
    start = (jnp.uint32(0), cells, olds)
    _, cells, olds = lax.while_loop(lambda state: state[0] < count, step, start)
    return cells[:size], olds[:count]


def _exact_sum(
    access: Access,
    op: str,
    cells: jax.Array,
    addresses: jax.Array,
    values: jax.Array,
    natively: Callable[[], jax.Array],
) -> jax.Array:
    """Return the exact sums. They are XLA's own, `natively()`, unless a term or a cell is tiny.

    XLA makes other NaNs than the exact path, so each is replaced. That is right only if no cell had another.
    """

    def is_tiny(x: jax.Array) -> jax.Array:
        return is_extraordinary(Encoded(x, F32)) & jnp.isfinite(x)

    def with_own_nans() -> jax.Array:
        sums = natively()
        return floats.nan_where(floats.is_nan(sums, F32), sums, F32)

    has_other_nan = floats.is_nan(cells, F32) & (floats.to_bits(cells) != floats.nan_bits(F32))
    is_odd = any_of(is_tiny(values) & (addresses != NOWHERE)) | any_of(is_tiny(cells) | has_other_nan)
    sums: jax.Array = lax.cond(
        anywhere(is_odd), lambda: _in_turn(access, op, cells, addresses, [values])[0], with_own_nans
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
    """Apply the updates after sorting them by address. `find_olds` gives the value that each one meets."""
    ordered, lanes = sort_addresses(addresses)
    is_first = jnp.append(True, ordered[1:] != ordered[:-1]) | (ordered == NOWHERE)
    values = [take(operand, lanes) for operand in operands]
    old = find_olds(access, op, is_first, access.read(cells, ordered), *values)
    new = _new_value(access, op, old, *values)
    return access.write_sorted(cells, ordered, new), jnp.zeros_like(old).at[lanes].set(
        old, unique_indices=True
    )


def _by_scan(access: Access, op: str, *columns: jax.Array) -> jax.Array:
    def step(previous: jax.Array, given: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        is_first, initial, *values = given
        old = jnp.where(is_first, initial, previous)
        return _new_value(access, op, old, *values), old

    return lax.scan(step, jnp.zeros((), columns[1].dtype), columns)[1]


def _by_rounds(
    access: Access, op: str, is_first: jax.Array, initial: jax.Array, *values: jax.Array
) -> jax.Array:
    """Return the old values on a GPU, in rounds that each settle one more update of every cell."""
    positions = lax.iota(np.int32, is_first.size)
    starts = lax.cummax(jnp.where(is_first, positions, 0))
    if op in _SUMS and not access.dtype.is_float:
        before = lax.cumsum(values[0]) - values[0]
        return _new_value(access, op, initial, before - take(before, starts))
    rounds = (positions - starts).max()

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        new = _new_value(access, op, state[1], *values)
        return state[0] + 1, jnp.where(is_first, initial, jnp.roll(new, 1))

    return lax.while_loop(lambda state: anywhere(state[0] < rounds), step, (jnp.int32(0), initial))[1]
