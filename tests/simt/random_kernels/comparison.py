"""Runs a case on the grid engine and on the dense engine, and says how they differ."""

import contextlib
import functools
from typing import NamedTuple

import jax
import numpy as np
import pytest

import npujax
from npujax.ops.numerics import Numerics
from npujax.simt import selection
from tests.simt.build import shrink_cache, simt_kernel
from tests.simt.random_kernels.cases import Case, random_case
from tests.support import assert_same_bits, unoptimised_xla


class Launched(NamedTuple):
    results: dict[str, np.ndarray]
    faults: list[str]
    gradients: dict[str, np.ndarray]  # empty unless the case asks for them


class Comparison(NamedTuple):
    case: Case
    has_fault: bool
    difference: str | None  # the first one

    def __str__(self):
        return f"{self.case}\n{self.difference or 'no difference'}"


def _function(case):
    """The kernel is made anew each time, so no compiled program is reused."""
    kernel = simt_kernel(case.body, case.threads, case.functions, case.ub, n=np.int32(0), **case.tensors)
    return npujax.as_function(kernel, case.blocks, **case.options)


def _launches(case, is_traced):
    function = npujax.with_faults(_function(case))
    if is_traced:
        function = jax.jit(function)
    launches = []
    for count in case.counts:
        results, faults = function(np.int32(count), *case.tensors.values())
        found = [
            f"{each.code} at line {each.line}, block {each.block}, thread {each.thread}: {each.message}"
            for each in faults.diagnostics
        ]
        wants_gradients = "gradients" in case.features and count == max(case.counts) and not found
        gradients = _gradients(case, function, count) if wants_gradients else {}
        launches.append(Launched(jax.tree.map(np.asarray, dict(results)), found, gradients))
    return launches


def _gradients(case, function, count):
    """Return the gradient of a weighted sum of the float32 results, for each float32 tensor."""
    rng = np.random.default_rng(case.seed)
    floats = {name: tensor for name, tensor in case.tensors.items() if tensor.dtype == np.float32}
    weights = {name: rng.uniform(0.5, 1.5, x.shape).astype(np.float32) for name, x in floats.items()}

    def total(varied):
        results, _ = function(np.int32(count), *(case.tensors | varied).values())
        return sum(((results[name] * weights[name]).sum() for name in floats if name in results), 0.0)

    return jax.tree.map(np.asarray, jax.grad(total)(floats))


@functools.lru_cache(maxsize=64)
def _expected(seed, features):
    """Return what the grid gives on the exact path, so that a fault in the shared fast path shows too."""
    with pytest.MonkeyPatch.context() as patch, unoptimised_xla():
        patch.setattr(selection, "LARGE", 2**62)
        patch.setattr(Numerics, "has_fast_path", False)
        return _launches(random_case(seed, *features), is_traced=False)


@contextlib.contextmanager
def _preferring_dense(case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "LARGE", 0)
        if "small_cache" in case.features:
            shrink_cache(patch, lanes=4096 if "large" in case.features else 32)
        yield patch


def left_to_grid(case):
    """Return why the dense engine leaves the kernel to the grid, or None. This compiles nothing."""
    with _preferring_dense(case):
        (entry,) = _function(case).plan(np.int32(case.counts[-1]), *case.tensors.values()).kernels
        engine = entry.engine
    if engine.name == "grid":
        return engine.reasons[0]
    return next((reason for reason in engine.reasons if "runs on the grid" in reason), None)


def _difference(dense, grid):
    if dense.faults != grid.faults:
        return f"the dense engine has the faults {dense.faults}, and the grid {grid.faults}"
    if grid.faults:  # the results mean nothing
        return None
    if dense.results.keys() != grid.results.keys():
        return f"the dense engine writes {list(dense.results)}, and the grid {list(grid.results)}"
    for name, expected in grid.results.items():
        try:
            assert_same_bits(dense.results[name], expected)
        except AssertionError as failure:
            return f"in {name}, {failure}"
    for name, expected in grid.gradients.items():
        # The engines add up the terms of a gradient in different orders.
        rounding = 1e-4 * np.abs(expected).max(initial=1, where=np.isfinite(expected))
        is_close = np.isclose(dense.gradients[name], expected, rtol=0, atol=rounding, equal_nan=True)
        if not is_close.all():
            wrong = dense.gradients[name][~is_close]
            return f"in the gradient for {name}, {wrong[:5]} should be {expected[~is_close][:5]}"
    return None


def compare(seed, *features, plant=None):
    """Compare the engines on the kernel of a seed. `plant(monkeypatch)` may break the dense run alone."""
    case = random_case(seed, *features)
    try:
        expected = _expected(seed, features)
        with _preferring_dense(case) as patch:
            if plant:
                plant(patch)
            actual = _launches(case, is_traced="traced" in case.features)
    except Exception as failure:
        failure.add_note(str(case))
        raise
    differences = zip(case.counts, map(_difference, actual, expected), strict=True)
    first = next((f"with n = {count}, {text}" for count, text in differences if text), None)
    return Comparison(case, any(launch.faults for launch in expected), first)


def first_difference(seeds, *features, plant=None):
    """Return the comparison for the first seed on which the engines differ, or None."""
    comparisons = (compare(seed, *features, plant=plant) for seed in seeds)
    return next((each for each in comparisons if each.difference), None)
