"""Traces a call of register code. It sends only the integers from which the host finds its footprint."""

from __future__ import annotations

import jax.numpy as jnp

from npujax.kernel import ir
from npujax.kernel.footprints.slicing import slice_of
from npujax.simt.grid import tracing
from npujax.simt.grid.lane import Execute, Lane


def trace_call(lane: Lane, call: ir.Instruction, execute: Execute) -> None:
    """Record a call's inputs as they were at its start. The record comes last, so that a fault drops it."""
    inputs = [lane.integer(each) if each in lane.values else jnp.int32(0) for each in slice_of(call).inputs]
    execute(lane, call.body)
    tracing.integers(lane, call, inputs)


def is_skipped(lane: Lane, statement: ir.Statement) -> bool:
    """Whether it is a statement of register code that a traced run does not need."""
    return not lane.run.needs(statement) and statement in lane.run.analysis.register_calls


def observe(lane: Lane, statement: ir.Statement) -> None:
    """Record the results of a statement that the host needs, and cannot compute."""
    call = lane.run.analysis.register_calls.get(statement)
    for result in statement.results():
        if call and result in slice_of(call).observed:
            tracing.integers(lane, statement, [jnp.broadcast_to(lane.integer(result), result.shape)])
