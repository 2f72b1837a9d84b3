"""Errors for Python that a kernel cannot contain, each with what to write in its place."""

from __future__ import annotations

import ast
import builtins
import sys
from typing import Any

from npujax.diagnostics import Error
from npujax.pypto import composed_functions, functions
from npujax.pypto.builder import Builder

_DEBUGGERS = ("pdb", "ipdb")
_PRINTING_MODULES = ("pprint", "logging")

PRINT_IN_THREADS = (
    "threads cannot print, and the outer kernel cannot see their values: pass a debug tensor, "
    "store the value with `debug[i] = value`, and print the tensor after the launch"
)
ASSERT_IN_THREADS = (
    "threads cannot assert, and the outer kernel cannot see their values: pass a debug tensor, "
    "store the condition with `debug[i] = condition`, and check the tensor after the launch"
)
_PRINT_IN_OUTER_KERNEL = 'to see a scalar, use pl.printf("%d\\n", n); for a tensor or tile, pl.dump_data(x)'


def _how_to_see_a_value(build: Builder) -> str:
    return PRINT_IN_THREADS if build.in_simt else _PRINT_IN_OUTER_KERNEL


def _is_from_jax_debug(function: Any) -> bool:
    """Whether `jax.debug` exports the function. Reading a kernel must not import JAX."""
    module = sys.modules.get("jax.debug")
    return module is not None and any(function is exported for exported in vars(module).values())


def check_is_not_debugging(build: Builder, function: Any, spelled: str) -> None:
    """Refuse `print`, `breakpoint` and the like. They would run while the kernel is read, if at all."""
    module = str(getattr(function, "__module__", ""))
    is_builtin = function is builtins.print or function is builtins.breakpoint
    is_debugger = spelled.endswith(".set_trace")  # by name, as pytest replaces that of pdb
    if is_builtin or is_debugger or module in _PRINTING_MODULES or _is_from_jax_debug(function):
        message = f"{spelled} cannot be called in a kernel, which is compiled and not run by Python"
        raise build.refuse("unsupported", message, help=_how_to_see_a_value(build))


def unsupported_call(build: Builder, function: Any, spelled: str) -> Error:
    """Return the error for a call of a Python function that can be neither evaluated nor inlined."""
    name = getattr(function, "__name__", "")
    hint = None
    if any(function is kind for kind in (int, float, bool)):
        hint = "convert a scalar with pl.astype(value, dtype)"
    elif build.in_simt and name in functions.HANDLERS | composed_functions.HANDLERS:
        hint = f"use pl.simt.{name}"
    message = f"{spelled} is not a pl function or a SIMT function, and gives no constant here"
    return build.refuse("unsupported", message, help=hint)


def unsupported_syntax(build: Builder, node: ast.stmt | ast.expr) -> Error:
    """Return the error for a kind of statement or expression that the front end does not read."""
    hint: str | None
    match node:
        case ast.Assert():
            hint = ASSERT_IN_THREADS if build.in_simt else "use pl.pto_assert(condition)"
        case ast.JoinedStr():
            hint = _how_to_see_a_value(build)
        case ast.Import([ast.alias(name)]) if name in _DEBUGGERS:
            hint = _how_to_see_a_value(build)
        case _:
            hint = None
    first_line = ast.unparse(node).splitlines()[0]
    return build.refuse("syntax", f"a kernel cannot contain `{first_line}`", help=hint)
