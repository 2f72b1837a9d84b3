"""Launches a case's peer on Warp's CPU back end. Only this module imports Warp."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import warp as wp

from bench.kernels.case import Case, Outputs

wp.config.log_level = wp.LOG_WARNING


def checked_launch(case: Case, expected: Outputs) -> Callable[[], Any]:
    """Return a launch on arrays that Warp already holds, having checked what it computes."""
    peer = case.peer
    function = peer.define(wp)
    # In a module of its own, or each new kernel would compile its neighbours again.
    kernel = wp.kernel(function, module="unique", enable_backward=False)
    parameters = inspect.signature(function).parameters
    inputs = {name: _converted(case.arguments[name], each.annotation) for name, each in parameters.items()}
    start = (
        functools.partial(wp.launch_tiled, block_dim=peer.tile_threads) if peer.tile_threads else wp.launch
    )
    launch = functools.partial(start, kernel, dim=[peer.threads], inputs=list(inputs.values()), device="cpu")
    launch()
    for name, wanted in expected.items():
        found = inputs[name].numpy().reshape(wanted.shape)
        np.testing.assert_allclose(found, wanted, peer.tolerance, peer.tolerance, err_msg=f"Warp's {name}")
    return launch


def _converted(argument: Any, annotation: Any) -> Any:
    """Return a scalar as it is, and a copy of a tensor, which is flat if the kernel takes it so."""
    if not isinstance(argument, np.ndarray):
        return argument
    return wp.array(argument.ravel() if annotation.ndim == 1 else argument, device="cpu")
