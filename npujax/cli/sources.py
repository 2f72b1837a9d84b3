"""Finds what the command line names: a program, and objects in Python files."""

import contextlib
import inspect
import runpy
import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from npujax import autoschedule, language
from npujax.cli.flags import assignments, sizes
from npujax.compat.script import as_on_a_card
from npujax.diagnostics import Error, did_you_mean, error, install_hint
from npujax.ops.dtypes import DType
from npujax.options import Options, check_file_size
from npujax.pypto.types import StorageType
from npujax.runtime.api import load, runnable_of
from npujax.runtime.graphs.program import Program
from npujax.runtime.kernels.function import KernelFunction
from npujax.runtime.kernels.jit import Kernel, as_function
from npujax.runtime.kernels.launch import Launch
from npujax.runtime.mistakes import how_to_run
from npujax.runtime.runnable import Runnable

_SCHEDULERS = {"anypbr": autoschedule.AnyPBRScheduler, "pureelemwise": autoschedule.PureElemwiseScheduler}


def open_program(kernel: str, entry: str | None, flags: Mapping[str, Any]) -> Runnable:
    options = {name: value for name, value in flags.items() if value is not None}
    for name in options.keys() & {"tile_sizes", "grid", "threads"}:
        options[name] = sizes(options[name], f"--{name.replace('_', '-')}")
    if options.get("scheduler"):
        name = options["scheduler"]
        options["scheduler"] = _SCHEDULERS.get(name.lower().removesuffix("scheduler")) or python_object(name)
    if entry is not None and names_python(kernel):
        raise error("usage", f"{kernel} already names what to run", help="leave --entry out")
    reference = f"{kernel}:{entry or ''}" if kernel.lower().endswith(".py") else kernel
    if names_python(reference):
        return _open_python(reference, options)
    return load(kernel, entry, **options)


def names_python(reference: str) -> bool:
    """Whether it has the form `file.py:name`."""
    return reference.rpartition(":")[0].lower().endswith(".py")


def kernel_object(reference: str, target: str | None) -> Kernel | Launch | Program | KernelFunction:
    """Run `file.py` with the stand-ins in place, and return the kernel or program that it calls `name`."""
    # The command makes its own check, and a launch in the file must not keep it from that.
    with as_on_a_card(Path(reference.rpartition(":")[0]), target=target, torch_on_demand=True, check=False):
        found = python_object(reference)
    if not isinstance(found, Kernel | Launch | Program | KernelFunction):
        what = "a plain function, and not" if inspect.isfunction(found) else "not"
        message = f"{reference} is {what} a @pl.jit kernel or a program"
        raise error("usage", message, help=how_to_run(found))
    return found


def _open_python(reference: str, options: dict[str, Any]) -> Runnable:
    limits = Options().updated(max_file_bytes=options.pop("max_file_bytes", None))
    path = Path(reference.rpartition(":")[0])
    if path.is_file():
        check_file_size(path.stat().st_size, str(path), limits)
    found = kernel_object(reference, options.get("target"))
    if not isinstance(found, Kernel):
        return runnable_of(found, **options)
    key = {
        name: _key_value(name, text) for name, text in _pairs("--tiling-key", options.pop("tiling_key", ()))
    }
    dtypes = {name: _dtype(text) for name, text in _pairs("--datatype", options.pop("datatype", ()))}
    return as_function(found, tiling_key=key, datatype=dtypes, **options)


def _pairs(flag: str, texts: Sequence[str]) -> Iterable[tuple[str, str]]:
    return assignments(flag, [pair for text in texts for pair in text.split(",")]).items()


def _key_value(name: str, text: str) -> int:
    try:
        return int(text, 0)
    except ValueError:
        raise error("usage", f"tiling key field {name} takes an integer, not {text!r}") from None


def _dtype(text: str) -> DType | StorageType:
    """Return a type by PyPTO's name for it, MLIR's or NumPy's."""
    names = {
        name.removeprefix("DT_").lower(): getattr(language, name)
        for name in language.__all__
        if name.startswith("DT_")
    }
    of_arrays = [dtype for dtype in names.values() if isinstance(dtype, DType)]
    names |= {name: dtype for dtype in of_arrays for name in (dtype.name, dtype.numpy.name)}
    name = text.lower().removeprefix("pl.").removeprefix("dt_")
    if name not in names:
        raise error(
            "usage", f"--datatype takes a type such as FP16, not {text!r}", help=did_you_mean(name, names)
        )
    return names[name]


def python_object(reference: str) -> Any:
    """Run `file.py` and return what it calls `name`, given `file.py:name`."""
    file, _, name = reference.rpartition(":")
    if not names_python(reference):
        raise error("usage", f"{reference!r} is not of the form file.py:name")
    if not Path(file).is_file():
        raise error("file", "there is no such file", file=file)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # ours may be JSON
            names = runpy.run_path(file)
    except Error:
        raise
    except RecursionError:
        message = "Python ran out of stack while compiling or running it"
        raise error("limit", message, file=file, help="split its longest expression") from None
    except (Exception, SystemExit) as problem:
        message = f"running it raised {type(problem).__name__}: {problem}"
        frames = traceback.extract_tb(problem.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == file]
        line = lines[-1] if lines else getattr(problem, "lineno", None)
        raise error("file", message, file=file, line=line, help=install_hint(problem)) from None
    if name not in names:
        kernels = ", ".join(f"{file}:{known}" for known, value in names.items() if isinstance(value, Kernel))
        hint = did_you_mean(name, names) or (f"its kernels are {kernels}" if kernels else None)
        message = f"it defines no {name!r}" if name else "write file.py:name to say what to take from it"
        raise error("usage", message, file=file, help=hint)
    return names[name]
