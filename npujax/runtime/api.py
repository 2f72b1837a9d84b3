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
from npujax.runtime.kernels.jit import Kernel, as_function, check_launch
from npujax.runtime.kernels.launch import Launch
from npujax.runtime.mistakes import how_to_run
from npujax.runtime.runnable import Runnable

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


def trace(function: Callable[..., Any], *specs: Spec, **options: Any) -> Program:
    """Build a graph from a function that uses `jax.numpy`, given an `npujax.spec` for each argument."""
    from npujax.graph.tracing.jax import trace_module

    checked = GraphOptions().updated(**options)
    return Program(trace_module(function, specs, checked), checked)


def runnable_of(program: Any, **options: Any) -> Runnable:
    """Return the runnable of whatever users may pass as a program, with these options applied.

    A kernel takes `block_dim`, `tiling_key` and `datatype` as options, or in its brackets.
    """
    if isinstance(program, Program | KernelFunction):
        return program.with_options(**options)
    if isinstance(program, Launch):
        return program.function.with_options(**options)
    if isinstance(program, Kernel):
        return as_function(program, **options)
    message = f"expected a program or a kernel, not {type(program).__name__}"
    raise error("usage", message, help=how_to_run(program))


def check(
    program: Program | Kernel | Launch | KernelFunction, *arguments: Any, **options: Any
) -> list[Diagnostic]:
    """Return every error and warning for these arguments. It raises only for a wrong call.

    Given shapes in place of arrays, or nothing, it reports what is known without running.
    A PyPTO Pro kernel takes `block_dim`, `tiling_key` and `datatype` as options, or in its brackets.
    """
    if isinstance(program, Kernel | Launch):
        return check_launch(program, arguments, **options)
    return runnable_of(program, **options).check(*arguments)


def with_faults(program: Program | KernelFunction) -> Callable[..., Any]:
    """Return a function that gives (result, faults) in place of raising a run-time fault.

    Under `vmap`, `faults.failed` has a flag for each member, and `faults.diagnostics` the reports.
    """
    if not isinstance(program, Program | KernelFunction):
        message = f"with_faults takes a program or a kernel's function, not {type(program).__name__}"
        is_kernel = isinstance(program, Kernel | Launch)
        hint = "npujax.as_function makes a function of a kernel" if is_kernel else how_to_run(program)
        raise error("usage", message, help=hint)
    return program.with_faults
