"""Run Ascend NPU programs on JAX, on a CPU or GPU, with no card and no CANN."""

from npujax.diagnostics import Diagnostic, Error, KernelWarning

__all__ = ["Diagnostic", "Error", "KernelWarning"]
