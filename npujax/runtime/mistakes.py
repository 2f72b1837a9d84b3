"""Advice for a user who passed something else where a program or a kernel belongs."""

import os

from npujax.pypto.source import SimtFunction


def how_to_run(given: object) -> str | None:
    """Return how to get from `given` to something that npujax runs, if there is a way."""
    if isinstance(given, SimtFunction):
        return "name the outer kernel, not a function that it launches"
    if isinstance(given, str | os.PathLike):
        return "npujax.load makes a program of an .mlir file, and npujax.parse of MLIR text"
    if not callable(given) or type(given).__module__.startswith("npujax."):
        return None
    name = getattr(given, "__name__", "")
    function = name if name.isidentifier() else "function"
    return (
        f"make a program of it, as in `program = npujax.trace({function}, npujax.spec(8, 4096), ...)` with "
        "a spec for each argument, and name that program. The function must use jax.numpy, and not PyTorch. "
        "If it is a PyPTO Pro kernel, decorate it with @pl.jit"
    )
