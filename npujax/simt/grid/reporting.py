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
    if fails.ndim and not lane.run.is_fast:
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
    first = first_true(lane.across(fails))
    words = [jnp.stack(_core_and_thread(lane, first))]
    for value in values:
        # Taken once for each word: XLA fails to compile one element that goes to two places of a stack.
        twice = take(lane.across(jnp.asarray(value)), jnp.full(2, first)).astype(np.int64)
        words.append((twice >> np.array([0, 32])).astype(np.int32))
    analysis = lane.run.analysis
    words.append(jnp.zeros(analysis.detail_count - 2 * len(words), np.int32))
    lane.pending.checks.append(Check(first, analysis.site(statement, kind), jnp.concatenate(words)))


def probe(lane: Lane, statement: ir.Probe) -> None:
    """Count the active lanes, and keep the values of the lowest."""
    everyones = lane.across(lane.active)
    first = first_true(everyones)
    values = [take(lane.across(lane.integer(value)), first) for value in statement.values]
    numbers = [everyones.sum(), *_core_and_thread(lane, first), *values]
    record = jnp.stack([number.astype(np.int64) for number in numbers])
    number = lane.run.analysis.numbers[statement]
    lane.pending.probes.append(ProbeHit(number, len(lane.pending.checks), record))


def _core_and_thread(lane: Lane, number: jax.Array) -> list[jax.Array]:
    """Return where the lane with this number lies. Outside a launch, the thread is -1."""
    thread = jnp.int32(-1) if lane.thread is None else number % lane.threads
    return [number // lane.threads, thread]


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
    site = lane.status.site
    details = lane.status.details
    passed = jnp.int32(0)
    if checks:
        # If each check asked whether the one before had failed, XLA would copy that chain into each, and
        # compile in quadratic time: see tests/simt/test_long_kernels.py.
        failed = jnp.stack([check.first for check in checks]) != NOWHERE
        passed = jnp.where(failed, lax.iota(np.int32, len(checks)), len(checks)).min()
    passed = jnp.where(site == NO_FAULT, passed, -1)
    for number, check in enumerate(checks):  # XLA's CPU back end crashes on a `take` here
        site = jnp.where(passed == number, np.int32(check.site), site)
        details = jnp.where(passed == number, check.details, details)
    lane.update(site=site, details=details)
    return passed
