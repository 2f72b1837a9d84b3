"""Holds results and gradients against a case's NumPy script."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bench.kernels.case import Case, Outputs

MOST_INEXACT = 1e-3  # the share of elements that may use a library function's tolerance
STEP = 1e-7  # of a finite difference, in float64
SLOPE_TOLERANCE = 1e-2  # of the size that a sum of the slopes along a random direction has


def check_results(label: str, results: Mapping[str, Any], expected: Outputs, tolerance: float) -> None:
    """Require the script's bits, but for the payloads of NaNs and the rare ties of a library function."""
    assert results.keys() == expected.keys(), f"{label} writes {list(results)}, not {list(expected)}"
    for name, wanted in expected.items():
        found = np.asarray(results[name])
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), f"{label}: the type of {name}"
        bits = f"u{wanted.itemsize}"
        differs = found.view(bits) != wanted.view(bits)
        differs[differs] = ~(np.isnan(found[differs]) & np.isnan(wanted[differs]))
        np.testing.assert_allclose(found[differs], wanted[differs], tolerance, err_msg=f"{label}: {name}")
        allowed = MOST_INEXACT * wanted.size if tolerance else 0
        assert differs.sum() <= allowed, f"{label}: {differs.sum()} elements of {name} have other bits"


def check_gradient(label: str, case: Case, weights: Outputs, slopes: Any) -> None:
    """Compare the gradient of the outputs' weighted sum with a finite difference in a random direction."""
    start = case.arguments[case.varied].astype(np.float64)
    direction = np.random.default_rng(2).standard_normal(start.shape)

    def loss(distance: float) -> float:
        outputs = case.script(**case.arguments | {case.varied: start + distance * direction})
        return sum(np.vdot(outputs[name].astype(np.float64), weight) for name, weight in weights.items())

    rise = (loss(STEP) - loss(-STEP)) / (2 * STEP)
    terms = np.asarray(slopes, np.float64) * direction
    assert abs(terms.sum() - rise) < SLOPE_TOLERANCE * np.linalg.norm(terms), (
        f"{label}: the gradient gives a slope of {terms.sum()}, and the script {rise}"
    )
