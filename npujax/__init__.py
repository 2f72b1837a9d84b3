"""Run Ascend NPU programs on JAX, on a CPU or GPU, with no card and no CANN."""

import importlib
from typing import TYPE_CHECKING, Any

from npujax.diagnostics import Diagnostic, Error, KernelWarning

if TYPE_CHECKING:
    from npujax.golden.api import Golden, compare, load_golden, save_golden
    from npujax.golden.comparison import Comparison
    from npujax.graph.tracing import spec
    from npujax.runtime.api import check, load, parse, trace, with_faults
    from npujax.runtime.graphs.program import Program
    from npujax.runtime.kernels.jit import as_function
    from npujax.runtime.plan import Plan
    from npujax.sweeps.api import sweep

__all__ = [
    "Comparison",
    "Diagnostic",
    "Error",
    "Golden",
    "KernelWarning",
    "Plan",
    "Program",
    "as_function",
    "check",
    "compare",
    "load",
    "load_golden",
    "parse",
    "save_golden",
    "spec",
    "sweep",
    "trace",
    "with_faults",
]

_HOMES = {
    "Comparison": "golden.comparison",
    "Golden": "golden.api",
    "compare": "golden.api",
    "load_golden": "golden.api",
    "save_golden": "golden.api",
    "Plan": "runtime.plan",
    "Program": "runtime.graphs.program",
    "as_function": "runtime.kernels.jit",
    "sweep": "sweeps.api",
    "spec": "graph.tracing",
}


def __getattr__(name: str) -> Any:
    """Load each name on first use, which keeps `import npujax` and `--help` quick."""
    if name not in __all__:
        raise AttributeError(f"module 'npujax' has no attribute {name!r}")
    home = importlib.import_module("npujax." + _HOMES.get(name, "runtime.api"))
    globals()[name] = getattr(home, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
