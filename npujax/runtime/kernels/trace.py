"""Runs a kernel on the grid with a trace, and gives what was recorded."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from npujax.diagnostics import Diagnostic
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.buffers import Buffer
from npujax.memory.findings import repeated
from npujax.runtime.kernels.templates import Instance
from npujax.runtime.quick_compilation import QuicklyCompiled
from npujax.simt.common.run import Run
from npujax.simt.grid.lower import run_grid
from npujax.simt.host_tensor import HostTensor
from npujax.simt.recording import Recording

_PLACEHOLDER = 8  # elements, in place of a tensor that the compiled code does not hold


class Recorded(NamedTuple):
    recording: Recording
    faults: list[Diagnostic]  # none, or the one that ended the run
    probed: list[Diagnostic]


def record(
    run: Run,
    arrays: Sequence[Any],
    instance: Instance | None,
    max_bytes: int,
    valued: frozenset[Buffer] = frozenset(),
) -> Recorded:
    """Run the kernel with a trace, which has the values that are stored in `valued` too.

    Given an `instance`, the code is that of its template, and the record is still that of `run`.
    """
    traced, compiled = _compiled_for(run, instance, valued)
    arguments, on_host = _arguments(traced, arrays, instance)
    counterparts = instance.counterparts if instance else {}
    recording = Recording(run.analysis, run.blocks, max_bytes, on_host, counterparts, traced.blocks)
    with recording.opened() as number, jax.enable_x64(True), jax.core.eval_context():
        (_, *probes), faults, _ = jax.block_until_ready(compiled(arguments, np.int32(number)))
        assert faults is not None
        if instance and instance.may_have_stopped_early(int(faults.site)):
            return record(run, arrays, None, max_bytes, valued)
        own_faults = instance.own_faults(faults) if instance else faults
        return Recorded(recording, own_faults.diagnostics, _probed(traced.analysis, probes, instance))


def compile_ahead(run: Run, arrays: Sequence[Any], instance: Instance | None) -> None:
    """Compile what `record` will run, and run nothing."""
    traced, compiled = _compiled_for(run, instance, frozenset())
    with jax.enable_x64(True), jax.core.eval_context():
        compiled.compiled_for(_arguments(traced, arrays, instance)[0], np.int32(0))


def _arguments(
    traced: Run, arrays: Sequence[Any], instance: Instance | None
) -> tuple[list[Any], dict[Buffer, HostTensor]]:
    """Return the arrays that the compiled code takes, and the tensors that stay on the host."""
    analysis = traced.analysis
    arguments = [*arrays, *(instance.constants if instance else ())]
    on_host: dict[Buffer, HostTensor] = {}
    for number, parameter in enumerate(analysis.module.parameters):
        if isinstance(parameter.holds, ir.Allocation):
            buffer = analysis.layout.get(parameter.holds)
            is_needed = buffer is not None and traced.needs(buffer)
            if buffer and is_needed and buffer in analysis.oversized:
                on_host[buffer] = HostTensor(np.asarray(arrays[number], parameter.dtype.numpy))
            if not is_needed or buffer in on_host:
                arguments[number] = np.zeros(_PLACEHOLDER, parameter.dtype.numpy)
            elif instance:
                arguments[number] = instance.padded(number, arrays[number])
    return arguments, on_host


def _compiled_for(
    run: Run, instance: Instance | None, valued: frozenset[Buffer]
) -> tuple[Run, QuicklyCompiled]:
    if instance is None:
        return _compiled(run, valued)
    layout = instance.shared.analysis.layout
    own_layout = run.analysis.layout
    shared = (buffer for each, buffer in layout.items() if own_layout[instance.counterparts[each]] in valued)
    return _compiled(instance.shared, frozenset(shared))


@functools.lru_cache(maxsize=256)
def _compiled(run: Run, valued: frozenset[Buffer]) -> tuple[Run, QuicklyCompiled]:
    traced = dataclasses.replace(run, traces=True, valued=valued)
    # Most of its time goes to sending notes, so optimising it gains nothing even for a large launch.
    return traced, QuicklyCompiled(functools.partial(run_grid, traced))


def _probed(analysis: Analysis, records: Sequence[jax.Array], instance: Instance | None) -> list[Diagnostic]:
    """One fault may set off several probes in a row, so only the first for each line counts."""
    found: dict[tuple[Any, ...], Diagnostic] = {}
    for probe, numbers in zip(analysis.probes.values(), records, strict=True):
        count, block, thread, *values = np.asarray(numbers).tolist()
        if count:
            own_probe = instance.own_statement(probe) if instance else probe
            finding = own_probe.describe(*values)
            finding = dataclasses.replace(finding, block=block, thread=thread if thread >= 0 else None)
            found.setdefault((finding.code, finding.file, finding.line), repeated(finding, count))
    return list(found.values())
