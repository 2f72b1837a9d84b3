"""Gathers what lanes report: faults, the need for the exact path, probes and trace records.

Reports wait in `Lane.pending`, and `flush` moves them into the `Status` or to the host in one go. One
reduction for many checks compiles and runs much faster than one for each.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

from npujax.kernel import ir
from npujax.kernel.analysis.faults import Fault
from npujax.ops.faults import NO_FAULT
from npujax.ops.indexing import take
from npujax.simt.common.memory import NOWHERE, first_true
from npujax.simt.grid.host_memory import as_words
from npujax.simt.grid.lane import Check, Lane, Pending, ProbeHit
from npujax.simt.recording import receive


def require(lane: Lane, statement: ir.Require) -> None:
    if not lane.run.can_fault:
        return
    fails = lane.active_elements & ~lane.integer(statement.condition)
    values = [lane.get(value).array for value in statement.values]
    if any(each.ndim for each in (fails, *values)) and not lane.run.is_fast:
        fails, *values = (array.ravel() for array in jnp.broadcast_arrays(fails, *values))
        first = first_true(fails)
        values = [take(value, first) for value in values]
        fails = first != NOWHERE
    fault(lane, statement, Fault.OWN, fails, *values)


def fault(lane: Lane, statement: ir.Statement, kind: Fault, fails: jax.Array, *values: Any) -> None:
    """Report the lowest lane that fails, with its values, unless an earlier statement has failed."""
    if not lane.run.can_fault:
        return
    if lane.run.is_fast:
        lane.math.needs_exact.append(fails)
        return
    lane.pending.checks.append(Check(fails, lane.run.analysis.site(statement, kind), values))


def probe(lane: Lane, statement: ir.Probe) -> None:
    """Count the active lanes, and keep the values of the lowest."""
    active, *own = jnp.broadcast_arrays(lane.active_elements, *map(lane.integer, statement.values))
    if active.ndim:
        own = [take(value.ravel(), first_true(active.ravel())) for value in own]
    everyones = lane.across(active.any())
    first = first_true(everyones)
    values = [take(lane.across(value), first) for value in own]
    numbers = [everyones.sum(), *_core_and_thread(lane, first), *values]
    record = jnp.stack([number.astype(np.int64) for number in numbers])
    number = lane.run.analysis.numbers[statement]
    lane.pending.probes.append(ProbeHit(number, len(lane.pending.checks), record))


def _core_and_thread(lane: Lane, number: jax.Array) -> list[jax.Array]:
    """Return where the lane with this number lies. Outside a launch, the thread is -1."""
    thread = jnp.int32(-1) if lane.thread is None else number % lane.threads
    place = number // lane.threads
    return [place if len(lane.cores) == lane.run.cores else take(jnp.asarray(lane.cores), place), thread]


def flush(lane: Lane) -> None:
    """Leave nothing pending. A loop or a launch can carry only the `Status`."""
    flush_needs_exact(lane)
    pending = lane.pending
    if not (pending.checks or pending.records or pending.probes):
        return
    passed = flush_checks(lane)
    lane.pending = Pending()
    for number, checks_before, record in pending.probes:
        known = lane.status.probes[number]
        merged = jnp.where(known[0] > 0, known.at[0].add(record[0]), record)
        lane.update(probes=lane.status.probes | {number: jnp.where(passed >= checks_before, merged, known)})
    if pending.records:
        dtype = lane.run.record_type
        headers, payloads = zip(*pending.records, strict=True)
        start = jnp.stack([lane.status.recording, passed]).astype(dtype)
        words = as_words(lax.concatenate([start, *payloads], 0))
        deliver = functools.partial(receive, headers, dtype)
        lane.update(recording=io_callback(deliver, jax.ShapeDtypeStruct((), np.int32), words))


def flush_needs_exact(lane: Lane) -> None:
    flags = [flag.any() for flag in lane.math.take_flags()]
    if flags:
        needs_exact = lane.anyone(functools.reduce(operator.or_, reversed(flags)))
        lane.update(site=jnp.where(needs_exact, np.int32(0), lane.status.site))


def flush_checks(lane: Lane) -> jax.Array:
    """Record the first check that failed. Return how many passed before it, or -1 after an earlier fault."""
    checks = lane.pending.checks
    lane.pending.checks = []
    status = lane.status
    had_no_fault = status.site == NO_FAULT
    if not checks:
        return jnp.where(had_no_fault, np.int32(0), np.int32(-1))
    # Each lane finds its own first failure. So all checks share two reductions, which compile slowly.
    own_passed: Any = np.int32(len(checks))
    for number, check in reversed(list(enumerate(checks))):
        own_passed = lax.select(check.fails, np.int32(number), own_passed)
    everyones = lane.across(own_passed)
    passed = everyones.min()
    first = first_true(everyones == passed)
    site: Any = np.int32(NO_FAULT)
    shown: list[Any] = [np.int64(0) for _ in range(max(len(check.values) for check in checks))]
    for number, check in enumerate(checks):  # XLA's CPU back end crashes on a `take` here
        is_reported = lax.eq(passed, np.int32(number))
        site = lax.select(is_reported, np.int32(check.site), site)
        for place, value in enumerate(check.values):
            shown[place] = lax.select(is_reported, lax.convert_element_type(value, np.int64), shown[place])
    words = [jnp.stack(_core_and_thread(lane, first))]
    for value in shown:
        # Taken once for each word: XLA fails to compile one element that goes to two places of a stack.
        twice = take(lane.across(value), jnp.full(2, first))
        words.append((twice >> np.array([0, 32])).astype(np.int32))
    words.append(jnp.zeros(status.details.size - 2 * len(words), np.int32))
    is_new = had_no_fault & (site != NO_FAULT)
    lane.update(
        site=jnp.where(is_new, site, status.site),
        details=jnp.where(is_new, jnp.concatenate(words), status.details),
    )
    return jnp.where(had_no_fault, passed, -1)
