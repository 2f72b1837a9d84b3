"""Runs a PyPTO Pro kernel on intervals, on the grid."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from npujax.golden.bounds.bound import Bound, Ends
from npujax.golden.bounds.ends import ends_of
from npujax.golden.bounds.runs import bounds_of
from npujax.golden.kernel_labels import labels
from npujax.golden.numbers import Array
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.ops.faults import NO_FAULT
from npujax.ops.intervals.choices import Choice
from npujax.ops.numerics import Numerics
from npujax.runtime.kernels.function import KernelOptions, run_settings
from npujax.runtime.kernels.shared_code import CompiledOnce
from npujax.runtime.kernels.templates import Instance
from npujax.simt.common.run import Run
from npujax.simt.grid.lower import run_grid

_NAMES_AN_OP = ir.Apply | ir.Call | ir.Atomic | ir.WarpReduce


def kernel_bounds(
    analysis: Analysis,
    options: KernelOptions,
    arrays: Sequence[Array],
    instances: Callable[[Run], Iterable[Instance]] = lambda _: (),
) -> list[Bound] | None:
    """Return a bound for each output, or None if the kernel has no floats or faults on intervals.

    `instances` gives the ways to make a run on code that other shapes share.
    """
    if not any(map(_has_floats, analysis.statements)):
        return None
    launch = run_settings(analysis, dataclasses.replace(options, contract=False))

    @functools.cache
    def shared(is_sample: bool) -> tuple[Instance, list[Any]] | None:
        """Return shared code that gives the same bounds, with its arguments, if there is any."""
        alike = (each for each in instances(launch) if _makes_same_choices(each, is_sample))
        instance = next(alike, None)
        return (instance, instance.arguments(arrays)) if instance else None

    def run(number: int, is_sample: bool) -> Ends | None:
        fitted = shared(is_sample)
        if fitted:
            instance, arguments = fitted
            ends, site = _compiled(instance.shared, is_sample)(np.int32(number), *arguments)
            if site == NO_FAULT:
                return ends._replace(lows=instance.trimmed(ends.lows), highs=instance.trimmed(ends.highs))
            if not instance.may_have_stopped_early(int(site)):
                return None
        ends, site = _compiled(launch, is_sample)(np.int32(number), *arrays)
        return ends if site == NO_FAULT else None

    with jax.enable_x64(True), jax.core.eval_context():
        return bounds_of(run, arrays, lambda: [label.quantised for label in labels(analysis)])


def _has_floats(statement: ir.Statement) -> bool:
    """Whether a statement gives a float, or touches memory that holds floats."""
    views = statement.views_read() + statement.views_written()
    dtypes = [view.dtype for view in views] + [variable.dtype for variable in statement.results()]
    return any(dtype.is_float for dtype in dtypes)


def _float_work(analysis: Analysis) -> list[tuple[Any, ...]]:
    """Return what each statement that involves a float does, in order."""
    work = []
    for statement in analysis.statements:
        if _has_floats(statement) or any(operand.dtype.is_float for operand in statement.operands()):
            op = statement.op if isinstance(statement, _NAMES_AN_OP) else None
            work.append((type(statement), op, *(result.dtype for result in statement.results())))
    return work


def _makes_same_choices(instance: Instance, is_sample: bool) -> bool:
    """Whether the statements that only other shapes reach leave the bounds as they are.

    The kinds of statement decide how many runs are made, and a sample run numbers the statements too.
    """
    own = _float_work(instance.own.analysis)
    shared = _float_work(instance.shared.analysis)
    return own == shared if is_sample else set(own) == set(shared)


@functools.lru_cache(maxsize=64)
def _compiled(launch: Run, is_sample: bool) -> Callable[..., tuple[Ends, jax.Array]]:
    @jax.jit
    def compiled(number: jax.Array, *arrays: jax.Array) -> tuple[Ends, jax.Array]:
        choice = Choice(number, is_sample)
        numerics = Numerics.on_intervals(launch.numerics.chip, choice)
        results, faults, _ = run_grid(dataclasses.replace(launch, numerics=numerics), arrays)
        assert faults is not None
        return ends_of(results, [output.dtype for output in launch.analysis.outputs], choice), faults.site

    return CompiledOnce(compiled)
