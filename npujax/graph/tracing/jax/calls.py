"""Helpers for the equations of a jaxpr that call another jaxpr, such as `jit` and `custom_jvp_call`.

Both the tracer and the replay inline such calls. They must also know whether the callee is the user's code,
because only that has lines to report and derivative rules that may change later.
"""

import os
from typing import Any

import jax
import numpy as np

CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2", "remat")
LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (jax.__file__, np.__file__, __file__))


def called(step: Any) -> Any:
    return step.params.get("jaxpr") or step.params["call_jaxpr"]


def opened(recorded: Any) -> tuple[Any, Any]:
    """Return a jaxpr and its constants, whether or not it is closed."""
    return getattr(recorded, "jaxpr", recorded), getattr(recorded, "consts", ())


def is_users(call: Any) -> bool:
    """Whether the user wrote the called function, as opposed to JAX, NumPy or this tracer."""
    source = opened(called(call))[0].debug_info.func_src_info
    return not any(path in source for path in LIBRARIES)
