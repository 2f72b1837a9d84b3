"""The handler of every `pl` function by name, and whether SIMT code or the outer kernel may call it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from npujax.kernel import ir
from npujax.pypto import (
    aggregates,
    composed_functions,
    cores,
    debugging,
    functions,
    groups,
    refusals,
    scalar_calls,
    ssbuf,
    sync_calls,
    tensors,
    threads,
    tile_making,
    tile_operations,
    tiles,
    transfers,
)
from npujax.pypto.builder import Builder
from npujax.pypto.cube import moves, products
from npujax.pypto.operation import Operation
from npujax.pypto.vf import control, namespace, squeezing


def tile_handler(name: str, operation: Callable[..., None]) -> Callable[..., None]:
    """Return the handler of a tile operation, which takes an `Operation` in place of the builder."""

    @functools.wraps(operation)
    def handler(build: Builder, *arguments: Any, **keywords: Any) -> None:
        operation(Operation(build, name), *arguments, **keywords)

    return handler


def _abs(build: Builder, *operands: Any, **keywords: Any) -> ir.Value | None:
    """Handle `pl.abs`, which takes either a scalar, or a tile to write and a tile to read."""
    if len(operands) == 1 and not keywords:
        return scalar_calls.absolute(build, operands[0])
    return call(
        build, "pl.abs", tile_handler("abs", tile_operations.OPERATIONS["abs"]), list(operands), keywords
    )


_SIMT = {
    f"simt.{name}": handler
    for module in (functions, composed_functions, threads, groups)
    for name, handler in module.HANDLERS.items()
}
_OUTER: dict[str, Callable[..., Any]] = {
    **cores.HANDLERS,
    **tile_making.HANDLERS,
    **tiles.HANDLERS,
    **tensors.HANDLERS,
    **transfers.HANDLERS,
    **products.HANDLERS,
    **moves.HANDLERS,
    **aggregates.HANDLERS,
    **ssbuf.HANDLERS,
    **debugging.HANDLERS,
    **scalar_calls.OUTER_HANDLERS,
    **{f"system.{name}": handler for name, handler in sync_calls.HANDLERS.items()},
    **{name: tile_handler(name, operation) for name, operation in tile_operations.OPERATIONS.items()},
    **control.HANDLERS,
    "get_spr": squeezing.get_spr,
    "abs": _abs,
}
HANDLERS = _SIMT | scalar_calls.ANYWHERE_HANDLERS | _OUTER

# Upstream has these too. They are refused as unsupported, where any other name is a misspelling.
UNSUPPORTED = frozenset(
    """
    gemm gemm_mx img2col Img2ColConfig MemRef
    Layout.NC1HWC0 Layout.NDC1HWC0 Layout.FRACTAL_Z Layout.FRACTAL_Z_3D Layout.NCHW Layout.NCDHW
    """.split()  # noqa: SIM905
)

# The keywords of PyPTO's pages, with what handlers call those parameters.
_OTHER_KEYWORDS = {
    "a": ("lhs",),
    "b": ("rhs",),
    "src0": ("lhs",),
    "src1": ("rhs",),
    "idx": ("indices",),
    "scalar": ("vector",),
    "tile_type": ("type",),
    "dst_tile": ("dst", "tile"),
    "src_tile": ("src", "tile"),
    "dst_tensor": ("tensor",),
    "src_tensor": ("tensor",),
    "tile_offsets": ("offsets",),
}


def check_place(build: Builder, name: str) -> None:
    """Refuse a SIMT function in the outer kernel, and a function of the outer kernel in SIMT code."""
    if name.startswith(namespace.PREFIX):
        spelled = f"vf.{name.removeprefix(namespace.PREFIX)}"
        hint = "put it in a function with @pl.vector_function, and call that"
        raise build.refuse("syntax", f"{spelled} can only be called inside a register function", help=hint)
    if name in _SIMT and not build.in_simt:
        raise build.refuse("syntax", f"pl.{name} can only be called inside a SIMT function")
    if name in _OUTER and build.in_simt:
        raise build.refuse(
            "syntax", f"pl.{name} cannot be called inside a SIMT function", help=_instead(name)
        )


def _instead(name: str) -> str:
    """Return what SIMT code can do in place of calling this function of the outer kernel."""
    if name in ("printf", "dump_data"):
        return refusals.PRINT_IN_THREADS
    if name in ("pto_assert", "trap"):
        return refusals.ASSERT_IN_THREADS
    if f"simt.{name}" in _SIMT:
        return f"use pl.simt.{name}"
    return "call it in the outer kernel"


def _own_keyword(keyword: str, signature: inspect.Signature) -> str:
    """Return a handler's name for a keyword that PyPTO's pages spell in another way."""
    names = (keyword, *_OTHER_KEYWORDS.get(keyword, ()))
    return next((name for name in names if name in signature.parameters), keyword)


def call(
    build: Builder, name: str, handler: Callable[..., Any], arguments: list[Any], keywords: dict[str, Any]
) -> Any:
    """Run a handler, and return its result. Arguments that its signature does not take are refused."""
    signature = inspect.signature(handler)
    keywords = {_own_keyword(keyword, signature): value for keyword, value in keywords.items()}
    bound = build.bind(name, signature, [build, *arguments], keywords)
    return handler(*bound.args, **bound.kwargs)
