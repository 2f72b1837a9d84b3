"""Every `pl` function by name, with where it may be called, and the outer kernel's scalar and sync calls."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from npujax.kernel import ir
from npujax.kernel.folding import fits
from npujax.memory.events import SyncKind
from npujax.ops.dtypes import I64
from npujax.pypto import (
    aggregates,
    caches,
    debugging,
    functions,
    scalars,
    tensors,
    threads,
    tile_arithmetic,
    tile_moves,
    tiles,
    transfers,
)
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ZERO, Range, Section, element_type, member
from npujax.pypto.operation import Operation
from npujax.pypto.types import PipeType, SyncAllMode, SyncCoreType
from npujax.targets import Pipe

_ONE = ir.Const(1, I64)
_VECTOR_PIPES = (PipeType.MTE2, PipeType.V, PipeType.MTE3, PipeType.S)


def _range(build: Builder, *bounds: Any) -> Range:
    if not 1 <= len(bounds) <= 3:
        raise build.refuse("type", "pl.range takes one to three integers")
    given = [build.convert(scalars.integer(build, bound, "a bound of pl.range"), I64) for bound in bounds]
    start, stop, step = (ZERO, *given, _ONE) if len(given) == 1 else (*given, _ONE)[:3]
    message = "the step of pl.range is {}, but must be positive"
    code = "type" if isinstance(step, ir.Const) else "no-progress"
    build.require(build.within(step, 1, I64.limits[1]), code, message, (step,))
    return Range(start, stop, step)


def _const(build: Builder, value: Any, dtype: Any) -> ir.Value:
    target = element_type(build, dtype)
    if not isinstance(value, ir.Const):
        raise build.refuse("type", "pl.const takes a constant; pl.astype converts a run-time value")
    if not target.is_float and (value.dtype.is_float or not fits(value.value, target)):
        raise build.refuse("type", f"{target} cannot hold {value.value}")
    return scalars.typed_constant(build, value, target)


def _astype(build: Builder, value: Any, dtype: Any) -> ir.Value:
    return scalars.typed(build, scalars.scalar(build, value), element_type(build, dtype))


def _extreme(op: str, build: Builder, lhs: Any, rhs: Any) -> ir.Value:
    return scalars.binary(build, op, lhs, rhs)


def _ceildiv(build: Builder, lhs: Any, rhs: Any) -> ir.Value:
    dividend, divisor = (scalars.integer(build, x, "each operand of pl.ceildiv") for x in (lhs, rhs))
    quotient = scalars.binary(build, "floordiv", dividend, divisor)
    is_inexact = scalars.truth(build, scalars.binary(build, "mod", dividend, divisor))
    return scalars.binary(build, "add", quotient, build.convert(is_inexact, quotient.dtype))


def _whole_number(op: str, build: Builder, value: Any) -> ir.Value:
    return build.apply(op, value) if scalars.scalar(build, value).dtype.is_float else value


def _abs(build: Builder, *operands: Any, **keywords: Any) -> ir.Value | None:
    """Of a scalar, or of one tile into another."""
    if len(operands) != 1 or keywords:
        return call(build, "pl.abs", _on_tiles("abs"), list(operands), keywords)
    value = scalars.scalar(build, operands[0])
    if isinstance(value, ir.Const) and value.value:
        return scalars.unary(build, ast.USub(), value) if value.value < 0 else value
    if value in build.unwrapped:
        return scalars.in_int(build, partial(_abs, build), value.dtype, value)  # type: ignore[arg-type]
    return build.apply("abs", value)


def _constexpr(build: Builder, value: Any) -> Any:
    if isinstance(value, ir.Var):
        raise build.refuse("type", "pl.constexpr takes a compile-time constant")
    return value


def _on_tiles(name: str) -> Callable[..., None]:
    operation = _TILE_OPERATIONS[name]

    @functools.wraps(operation)
    def handler(build: Builder, *arguments: Any, **keywords: Any) -> None:
        operation(Operation(build, name), *arguments, **keywords)

    return handler


def _without_effect(build: Builder, *arguments: Any, **keywords: Any) -> None:
    """Tile operations set their own mask, and `dsb` orders no pipes."""


def _pipe(build: Builder, pipe: Any) -> Pipe:
    if pipe not in _VECTOR_PIPES:
        raise build.refuse("type", "on a vector core the pipes are pl.PipeType.MTE2, V, MTE3 and S")
    return Pipe[pipe.name]


def _identifier(build: Builder, value: Any, role: str, count: int) -> ir.Value:
    number = scalars.integer(build, value, role)
    message = f"{role} is {{}}, but must lie in 0..{count - 1}"
    build.require(build.within(number, 0, count - 1), "out-of-bounds", message, (number,))
    return number


def _flag(name: str, build: Builder, *, set_pipe: Any, wait_pipe: Any, event_id: Any) -> None:
    pipes = (_pipe(build, set_pipe), _pipe(build, wait_pipe))
    if set_pipe == wait_pipe:
        raise build.refuse("type", "set_pipe and wait_pipe must differ")
    event = _identifier(build, event_id, "event_id", 16)
    if isinstance(event, ir.Const) and event.value > 7:
        build.warn("limit", "newer PyPTO releases have only event ids 0..7")
    build.emit(ir.Sync, SyncKind(name), pipes, (event,))


def _mutex(
    name: str,
    build: Builder,
    *,
    pipe: Any,
    mutex_id: Any,
    mode: Any = 0,
    max_mutex_id: Any = 2,
    mutex_ids: Any = None,
) -> None:
    """The last three parameters are older releases' hints to the compiler."""
    build.emit(
        ir.Sync,
        SyncKind(name),
        (_pipe(build, pipe),),
        (_identifier(build, mutex_id, "mutex_id", ir.MUTEX_IDS),),
    )


def _pipe_barrier(name: str, build: Builder) -> None:
    build.emit(ir.Sync, SyncKind(name))


def _sync_all(
    build: Builder, workspaces: Any = None, *, core_type: Any = SyncCoreType.MIX, mode: Any = SyncAllMode.HARD
) -> None:
    if member(build, mode, SyncAllMode, "mode") is SyncAllMode.SOFT and workspaces is None:
        raise build.refuse("type", "SyncAllMode.SOFT needs workspaces")
    if core_type is not SyncCoreType.AIV_ONLY:
        raise build.refuse("type", "a vector-only kernel must pass core_type=pl.SyncCoreType.AIV_ONLY")
    build.emit(ir.Barrier)


_TILE_OPERATIONS = tile_arithmetic.OPERATIONS | tile_moves.OPERATIONS
_SIMT = {f"simt.{name}": handler for name, handler in (functions.HANDLERS | threads.HANDLERS).items()}
_ANYWHERE: dict[str, Callable[..., Any]] = {
    "range": _range,
    "const": _const,
    "astype": _astype,
    "constexpr": _constexpr,
}
_OUTER: dict[str, Callable[..., Any]] = {
    **{
        name: handler
        for part in (tiles, tensors, transfers, aggregates, debugging)
        for name, handler in part.HANDLERS.items()
    },
    **{name: _on_tiles(name) for name in _TILE_OPERATIONS},
    **dict.fromkeys(("set_vec_mask", "set_mask_count", "set_mask_norm", "reset_mask"), _without_effect),
    "system.dcci": caches.dcci,
    "system.dsb": _without_effect,
    **{op: partial(_whole_number, op) for op in ("ceil", "floor")},
    "abs": _abs,
    "ceildiv": _ceildiv,
    "TileType": tiles.tile_type,
    "section_vector": lambda build: Section(),
    "get_block_idx": lambda build: build.define(ir.Position, I64, ir.Coordinate.BLOCK),
    "get_block_num": lambda build: build.define(ir.Position, I64, ir.Coordinate.BLOCK_COUNT),
    "get_subblock_idx": lambda build: ZERO,
    "get_subblock_num": lambda build: _ONE,
    "min": partial(_extreme, "minnum"),
    "max": partial(_extreme, "maxnum"),
    **{f"system.{name}": partial(_flag, name) for name in ("sync_src", "sync_dst")},
    **{f"system.{name}": partial(_mutex, name) for name in ("mutex_lock", "mutex_unlock")},
    **{f"system.{name}": partial(_pipe_barrier, name) for name in ("bar_all", "bar_mte2", "bar_mte3")},
    "system.sync_all": _sync_all,
}
HANDLERS = _SIMT | _ANYWHERE | _OUTER

# Upstream has these too. They are refused as unsupported, where any other name is a misspelling.
UNSUPPORTED = frozenset(
    """
    section_cube matmul matmul_acc matmul_mx matmul_mx_acc insert img2col ssbuf_load ssbuf_store pipeline
    AccToVecMode AccPhase STPhase ReluPreMode CrossCoreSyncMode system.set_mm_layout_transform
    system.set_cross_core system.wait_cross_core system.bar_m system.bar_mte1 system.bar_fix
    """.split()  # noqa: SIM905
) | {f"simt.{name}" for name in functions.NEWEST}


def check_place(build: Builder, name: str) -> None:
    if name in _SIMT and build.threads is None:
        raise build.refuse("syntax", f"pl.{name} can only be called inside a SIMT function")
    if name in _OUTER and build.threads is not None:
        hint = f"use pl.simt.{name}" if f"simt.{name}" in _SIMT else "call it in the outer kernel"
        raise build.refuse("syntax", f"pl.{name} cannot be called inside a SIMT function", help=hint)


def call(
    build: Builder, name: str, handler: Callable[..., Any], arguments: list[Any], keywords: dict[str, Any]
) -> Any:
    if name in ("pl.simt.rint", "pl.simt.round") and "dtype" in keywords:
        raise build.refuse("unsupported", f"{name} with dtype= is not supported", help="use pl.simt.cast")
    try:
        bound = inspect.signature(handler).bind(build, *arguments, **keywords)
    except TypeError as problem:
        raise build.refuse("type", f"{name}: {problem}") from None
    return handler(*bound.args, **bound.kwargs)
