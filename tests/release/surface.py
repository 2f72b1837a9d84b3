"""Lists what is public. `python -m tests.release.surface > tests/release/surface.txt` records an addition."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path
from unittest import mock

import typer

from npujax.cli.commands import app
from npujax.compat import pytest_plugin
from npujax.fusion.options import FusionOptions
from npujax.runtime.graphs.options import GraphOptions
from npujax.runtime.kernels.function import KernelFunction, KernelOptions
from npujax.sweeps.records import Record
from npujax.sweeps.report import Report
from npujax.testing.sweeping import SweepCase

MODULES = ("npujax", "npujax.autoschedule", "npujax.testing", "npujax.language")
MANUAL = "".join(
    path.read_text(encoding="utf-8") for path in (Path(__file__).parents[2] / "docs").glob("*.md")
)
NAMED = set(re.findall(r"(?:[.`]|def )(\w+)", MANUAL))
# Their other members serve `Runnable`, and the manual has words such as `check` and `mode` for other things.
ONLY = {"npujax.Program": {"plan", "to_mlir", "with_options"}, "npujax.Plan": {"diagnostics", "to_dict"}}


def _signature(function):
    """Names, kinds and plain defaults: annotations print differently from one Python to the next."""
    signature = inspect.signature(function)
    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.default if each.default is each.empty or _is_plain(each.default) else ...,
        )
        for each in signature.parameters.values()
    ]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def _is_plain(value):
    return isinstance(value, int | float | str | None) or value == ()


def _members(name, kind):
    """A member is public once the manual names it."""
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    own = [key for base in kind.__mro__ if base.__module__.startswith("npujax") for key in vars(base)]
    if not fields and inspect.isfunction(kind.__init__) and "__init__" in own:
        own += re.findall(r"self\.(\w+)(?=:| =|, self)", inspect.getsource(kind.__init__))
    named = own + fields if name.startswith("npujax.language") else NAMED  # PyPTO's manual names these
    named = ONLY.get(name, named)
    for member in sorted({key for key in (*fields, *own) if key in named and not key.startswith("_")}):
        value = getattr(kind, member, None)
        yield f"{name}.{member}{_signature(value) if inspect.isfunction(value) else ''}"


def surface():
    for module in map(importlib.import_module, MODULES):
        for short in sorted(module.__all__):
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            yield name + (_signature(value) if inspect.isfunction(value) else "")
            if inspect.isclass(value):
                yield from _members(name, value)
            elif short in ("simt", "system"):
                yield from (f"{name}.{member}" for member in sorted(vars(value)) if member[0] != "_")
    for method in ("plan", "with_options"):
        yield f"npujax.as_function(...).{method}{_signature(getattr(KernelFunction, method))}"
    yield from _members("npujax.sweep(...)", Report)
    yield from (f"npujax.sweep(...).results[...].{each.name}" for each in dataclasses.fields(Record))
    yield from _members("npujax.testing.sweep_cases(...)[...]", SweepCase)
    options = {
        each.name: each.default
        for kind in (GraphOptions, FusionOptions, KernelOptions)
        for each in dataclasses.fields(kind)
        if each.default is not dataclasses.MISSING and each.name in NAMED
    }
    yield from (f"option {name}={default!r}" for name, default in options.items())
    group = typer.main.get_command(app)
    for name, command in {"npujax": group, **{f"npujax {n}": c for n, c in group.commands.items()}}.items():
        for each in command.params:
            default = f" (default {each.default})" if each.default else ""
            yield f"{name} {' '.join((*each.opts, *each.secondary_opts))}{default}"
    parser = mock.Mock()
    pytest_plugin.pytest_addoption(parser)
    yield from (f"pytest {call.args[0]}" for call in parser.getgroup().addoption.call_args_list)


if __name__ == "__main__":
    print(*surface(), sep="\n")
