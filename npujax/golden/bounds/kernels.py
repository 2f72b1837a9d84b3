"""Runs a PyPTO Pro kernel on intervals, on the grid."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from npujax.golden.bounds.bound import Bound, Ends
from npujax.golden.bounds.ends import ends_of
from npujax.golden.bounds.runs import bounds_of
from npujax.golden.kernel_labels import labels
from npujax.golden.numbers import Array
from npujax.kernel.analysis import Analysis
from npujax.ops.faults import NO_FAULT
from npujax.ops.intervals.choices import Choice
from npujax.ops.numerics import Numerics
from npujax.runtime.kernels.function import KernelOptions, run_settings
from npujax.simt.common.run import Run
from npujax.simt.grid.lower import run_grid


def kernel_bounds(analysis: Analysis, options: KernelOptions, arrays: Sequence[Array]) -> list[Bound] | None:
    """Return a bound for each output, or None if the kernel has no floats or faults on intervals."""
    if not _has_floats(analysis):
        return None
    launch = run_settings(analysis, dataclasses.replace(options, contract=False))

    def run(number: int, is_sample: bool) -> Ends | None:
        with jax.enable_x64(True), jax.core.eval_context():
            ends, site = _compiled(launch)(np.int32(number), is_sample, list(arrays))
        return ends if site == NO_FAULT else None

    return bounds_of(run, arrays, lambda: [label.quantised for label in labels(analysis)])


def _has_floats(analysis: Analysis) -> bool:
    for statement in analysis.statements:
        views = statement.views_read() + statement.views_written()
        dtypes = [view.dtype for view in views] + [variable.dtype for variable in statement.results()]
        if any(dtype.is_float for dtype in dtypes):
            return True
    return False


@functools.lru_cache(maxsize=32)
def _compiled(launch: Run) -> Callable[..., tuple[Ends, jax.Array]]:
    @functools.partial(jax.jit, static_argnums=1)
    def compiled(number: jax.Array, is_sample: bool, arrays: Sequence[jax.Array]) -> tuple[Ends, jax.Array]:
        choice = Choice(number, is_sample)
        numerics = Numerics.on_intervals(launch.numerics.chip, choice)
        results, faults, _ = run_grid(dataclasses.replace(launch, numerics=numerics), arrays)
        assert faults is not None
        return ends_of(results, [output.dtype for output in launch.analysis.outputs], choice), faults.site

    return compiled
