"""The public functions that read, check and wrap programs."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npujax.diagnostics import Diagnostic, error, reading
from npujax.graph.mlir.reader import read_module
from npujax.options import check_file_size
from npujax.runtime.graphs.options import GraphOptions
from npujax.runtime.graphs.program import Program
from npujax.runtime.kernels.function import KernelFunction
from npujax.runtime.kernels.jit import Kernel, check_kernel
from npujax.runtime.kernels.launch import Launch

if TYPE_CHECKING:
    from npujax.graph.tracing import Spec


def parse(text: str, entry: str | None = None, *, file: str = "<text>", **options: Any) -> Program:
    """Read MLIR text. `entry` chooses among several functions, and `file` names the text in messages."""
    if not isinstance(text, str):
        raise error("usage", f"parse takes MLIR text, not {type(text).__name__}", help="load takes a path")
    checked = GraphOptions().updated(**options)
    text = text.removeprefix("\ufeff")
    return Program(dataclasses.replace(read_module(text, file, entry, checked), text=text), checked)


def load(path: str | os.PathLike[str], entry: str | None = None, **options: Any) -> Program:
    """Read an `.mlir` file, which must be UTF-8."""
    file = os.fspath(path)
    if re.search(r"\.py(:\w*)?$", file.lower()):
        hint = "import a PyPTO Pro kernel, and launch it or pass it to npujax.as_function"
        raise error("usage", "load reads MLIR, and this is a Python file", file=file, help=hint)
    with reading(file, "save it as UTF-8; MLIR bytecode must first be printed with bishengir-opt"):
        check_file_size(Path(file).stat().st_size, file, GraphOptions().updated(**options))
        text = Path(file).read_text(encoding="utf-8")
    return parse(text, entry, file=file, **options)


def trace(function: Callable[..., Any], /, *specs: Spec, **options: Any) -> Program:
    """Build a graph from a function that uses `jax.numpy`, given an `npujax.spec` for each argument."""
    from npujax.graph.tracing.jax import trace_module

    checked = GraphOptions().updated(**options)
    return Program(trace_module(function, specs, checked), checked)


def check(
    program: Program | Kernel | Launch | KernelFunction, /, *arguments: Any, **options: Any
) -> list[Diagnostic]:
    """Return every error and warning for these arguments. It raises only for a wrong call.

    Given shapes in place of arrays, or nothing, it reports what is known without running.
    A PyPTO Pro kernel takes `block_dim`, `tiling_key` and `datatype` as options, or in its brackets.
    """
    if isinstance(program, Kernel | Launch | KernelFunction):
        return check_kernel(program, arguments, **options)
    if not isinstance(program, Program):
        raise error("usage", f"check takes a program or a kernel, not {type(program).__name__}")
    program = program.with_options(**options)
    are_shapes = not arguments or any(isinstance(given, tuple) for given in arguments)
    found = list(program.plan(*(arguments if are_shapes else program._bind(arguments)[1])).diagnostics)
    if not are_shapes and all(finding.severity == "warning" for finding in found):
        faults = program._outcome(arguments).faults
        found += faults.diagnostics if faults else []
    return found


def with_faults(program: Program | KernelFunction) -> Callable[..., Any]:
    """Return a function that gives (result, faults) in place of raising a run-time fault.

    Under `vmap`, `faults.failed` has a flag for each member, and `faults.diagnostics` the reports.
    """
    if isinstance(program, KernelFunction):
        return program.with_faults
    if not isinstance(program, Program):
        message = f"with_faults takes a program or a kernel's function, not {type(program).__name__}"
        raise error("usage", message, help="npujax.as_function makes a function of a kernel")

    def call(*arguments: Any) -> Any:
        from npujax.lowering.frame import NO_SITES, Findings

        results, faults, _ = program._outcome(arguments)
        return program._packed(results), faults or Findings.nothing().faults(NO_SITES)

    return call
