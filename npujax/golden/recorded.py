"""Opens again the program that a golden's manifest describes."""

from collections.abc import Mapping
from typing import Any

from npujax.diagnostics import error
from npujax.golden import numbers, traced
from npujax.ops.dtypes import DType
from npujax.options import affordable_nesting
from npujax.pypto.types import STORAGE_TYPES, StorageType
from npujax.runtime.api import parse, runnable_of
from npujax.runtime.kernels.jit import Kernel
from npujax.runtime.runnable import Runnable


def recorded_options(origin: Mapping[str, Any]) -> dict[str, Any]:
    """Return a manifest's options, with `max_nesting` capped so that a file cannot overflow the stack."""
    options = dict(origin.get("options", {}))
    if isinstance(options.get("max_nesting"), int):
        options["max_nesting"] = min(options["max_nesting"], affordable_nesting())
    return options


def as_recorded(program: Any, origin: Mapping[str, Any]) -> Runnable:
    """Return the runnable of a program that the user gave. A bare kernel is launched as the manifest says."""
    if not isinstance(program, Kernel):
        return runnable_of(program)
    kernel = origin.get("kernel", {})
    if kernel.get("kind") != "pypto":
        hint = "pass kernel[None, block_dim], or npujax.as_function(kernel, block_dim)"
        raise error("usage", "nothing says how this kernel was launched", help=hint)
    datatype = {name: _type_named(word) for name, word in kernel["datatype"].items()}
    extents = {name: kernel.get(name) for name in ("grid", "threads")}
    return runnable_of(
        program, tiling_key=kernel["tiling_key"], datatype=datatype, **extents, **recorded_options(origin)
    )


def _type_named(word: str) -> DType | StorageType:
    storage_types = {each.to_string(): each for each in STORAGE_TYPES}
    return storage_types.get(word) or numbers.dtype_named(word)


def stored_graph(origin: Mapping[str, Any], *, scheduled: bool = True) -> Runnable | None:
    """Return the graph that a manifest holds, or None if it needs Python code, which is never stored.

    A user's scheduler is such code. With `scheduled=False`, the graph gets the built-in scheduler instead.
    """
    kernel = origin.get("kernel", {})
    options = recorded_options(origin)
    if "text" not in kernel:
        return None
    if options.get("scheduler"):
        if scheduled:
            return None
        options |= {"scheduler": None, "tile_sizes": None}
    parsed = parse(kernel["text"], kernel["name"], file=kernel["file"] or "<text>", **options)
    return traced.at_python_lines(parsed, kernel)
