"""Runs a kernel on the grid with a trace, and gives what was recorded."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax.diagnostics import Diagnostic
from npujax.ops.faults import Outcome
from npujax.simt import ir
from npujax.simt.grid.lanes import Run
from npujax.simt.grid.lower import run_grid
from npujax.simt.recording import Recording


def record(run: Run, arrays: Sequence[Any], max_bytes: int) -> tuple[Recording, list[Diagnostic]]:
    """Return the recording of one run, and its fault if it has one."""
    recording = Recording(run.facts, run.blocks, max_bytes)
    with recording.opened() as number, jax.enable_x64(True), jax.core.eval_context():
        outcome = jax.block_until_ready(_compiled(run)(arrays, np.int32(number)))
        return recording, outcome.faults.diagnostics


@functools.lru_cache(maxsize=256)
def _compiled(run: Run) -> Callable[[Sequence[Any], Any], Outcome]:
    traced = dataclasses.replace(run, traces=True)
    tiles_can_fault = any(isinstance(s, ir.TileApply) and s.fault for s in run.facts.statements)

    @jax.jit
    def compiled(arrays: Sequence[Any], recording: Any) -> Outcome:
        if not run.facts.loaded and not tiles_can_fault:  # then `jit` need not copy the tensors in
            arrays = [jnp.zeros(x.shape, x.dtype) if x.ndim else x for x in arrays]
        return run_grid(traced, arrays, recording)

    return compiled
