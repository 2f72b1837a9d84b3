"""Run Ascend NPU programs on JAX, on a CPU or GPU, with no card and no CANN."""

import importlib
from typing import TYPE_CHECKING, Any

from npujax.diagnostics import Diagnostic, Error, KernelWarning

if TYPE_CHECKING:
    from npujax.graph.tracing import spec
    from npujax.runtime.api import check, load, parse, trace, with_faults
    from npujax.runtime.kernel import as_function
    from npujax.runtime.plan import Plan
    from npujax.runtime.program import Program

__all__ = [
    "Diagnostic",
    "Error",
    "KernelWarning",
    "Plan",
    "Program",
    "as_function",
    "check",
    "load",
    "parse",
    "spec",
    "trace",
    "with_faults",
]

_HOMES = {
    "Plan": "runtime.plan",
    "Program": "runtime.program",
    "as_function": "runtime.kernel",
    "spec": "graph.tracing",
}


def __getattr__(name: str) -> Any:
    """Load each name on first use, which keeps `import npujax` and `--help` quick."""
    if name not in __all__:
        raise AttributeError(f"module 'npujax' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"npujax.{_HOMES.get(name, 'runtime.api')}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
