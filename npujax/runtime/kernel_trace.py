"""Runs a kernel on the grid with a trace, and gives what was recorded."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from npujax.diagnostics import Diagnostic
from npujax.memory.events import repeated
from npujax.ops.faults import Outcome
from npujax.runtime.quick_compilation import quickly_compiled
from npujax.simt import ir
from npujax.simt.facts import Facts
from npujax.simt.grid.lanes import Run
from npujax.simt.grid.lower import run_grid
from npujax.simt.host_tensor import HostTensor
from npujax.simt.layout import Buffer
from npujax.simt.recording import Recording

_PLACEHOLDER = 8  # elements, in place of a tensor that the compiled code does not hold


class Recorded(NamedTuple):
    recording: Recording
    faults: list[Diagnostic]  # none, or the one that ended the run
    probed: list[Diagnostic]


def record(
    run: Run, arrays: Sequence[Any], max_bytes: int, valued: frozenset[Buffer] = frozenset()
) -> Recorded:
    """Run the kernel with a trace, which has the values that are stored in `valued` too."""
    traced, compiled = _compiled(run, valued)
    facts = run.facts
    arguments = list(arrays)
    on_host: dict[Buffer, HostTensor] = {}
    for number, parameter in enumerate(facts.program.parameters):
        if isinstance(parameter.holds, ir.Allocation):
            buffer = facts.layout.get(parameter.holds)
            is_needed = buffer is not None and traced.needs(buffer)
            if buffer and is_needed and buffer in facts.oversized:
                on_host[buffer] = HostTensor(np.asarray(arrays[number], parameter.dtype.numpy))
            if not is_needed or buffer in on_host:
                arguments[number] = np.zeros(_PLACEHOLDER, parameter.dtype.numpy)
    recording = Recording(facts, run.blocks, max_bytes, on_host)
    with recording.opened() as number, jax.enable_x64(True), jax.core.eval_context():
        (_, *probes), faults, _ = jax.block_until_ready(compiled(arguments, np.int32(number)))
        assert faults is not None
        return Recorded(recording, faults.diagnostics, _probed(facts, probes))


@functools.lru_cache(maxsize=256)
def _compiled(run: Run, valued: frozenset[Buffer]) -> tuple[Run, Callable[[Sequence[Any], Any], Outcome]]:
    traced = dataclasses.replace(run, traces=True, valued=valued)
    # Most of its time goes to sending notes, so optimising it gains nothing even for a large launch.
    return traced, quickly_compiled(functools.partial(run_grid, traced))


def _probed(facts: Facts, records: Sequence[jax.Array]) -> list[Diagnostic]:
    """One fault may set off several probes in a row, so only the first for each line counts."""
    found: dict[tuple[Any, ...], Diagnostic] = {}
    for probe, numbers in zip(facts.probes.values(), records, strict=True):
        count, block, thread, *values = np.asarray(numbers).tolist()
        if count:
            finding = probe.describe(*values)
            finding = dataclasses.replace(finding, block=block, thread=thread if thread >= 0 else None)
            found.setdefault((finding.code, finding.file, finding.line), repeated(finding, count))
    return list(found.values())
