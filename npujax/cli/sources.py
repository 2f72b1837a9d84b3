"""Finds what the command line names: a program, and objects in Python files."""

import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from npujax import autoschedule
from npujax.cli.flags import sizes
from npujax.diagnostics import Error, did_you_mean, error
from npujax.runtime.api import load
from npujax.runtime.program import Program

_SCHEDULERS = {"anypbr": autoschedule.AnyPBRScheduler, "pureelemwise": autoschedule.PureElemwiseScheduler}


def open_program(kernel: str, entry: str | None, flags: Mapping[str, Any]) -> Program:
    options = dict(flags)
    if "tile_sizes" in options:
        options["tile_sizes"] = sizes(options["tile_sizes"], "--tile-sizes")
    if name := options.get("scheduler"):
        options["scheduler"] = _SCHEDULERS.get(name.lower().removesuffix("scheduler")) or python_object(name)
    return load(kernel, entry, **options)


def python_object(reference: str) -> Any:
    """Run `file.py` and return what it calls `name`, given `file.py:name`."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        raise error("usage", f"{reference!r} is not of the form file.py:name")
    if not Path(file).is_file():
        raise error("file", "there is no such file", file=file)
    try:
        names = runpy.run_path(file)
    except Error:
        raise
    except Exception as problem:
        raise error("file", f"running it raised {type(problem).__name__}: {problem}", file=file) from None
    if name not in names:
        raise error("usage", f"it defines no {name!r}", file=file, help=did_you_mean(name, names))
    return names[name]
