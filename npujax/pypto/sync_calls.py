"""The calls of `pl.system`: flags, mutexes, barriers and cache operations.

Apart from `sync_all`, they change no result here. They are emitted for the checker.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from npujax.kernel import ir
from npujax.memory.events import SyncKind
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ZERO, TensorValue, TileValue, integers, member
from npujax.pypto.tensors import make_ptr
from npujax.pypto.terms import Term, dot
from npujax.pypto.types import CacheLine, DcciDst, MemDsb, PipeType, SyncAllMode, SyncCoreType
from npujax.targets import CACHE_LINE_BYTES, CoreKind, Pipe

_VECTOR_PIPES = tuple(PipeType[pipe.name] for pipe in CoreKind.VECTOR.pipes)


def _pipe(build: Builder, pipe: Any) -> Pipe:
    if pipe not in _VECTOR_PIPES:
        raise build.refuse("type", "on a vector core the pipes are pl.PipeType.MTE2, V, MTE3 and S")
    return Pipe[pipe.name]


def _identifier(build: Builder, value: Any, role: str, count: int) -> ir.Value:
    """Return the id of an event or a mutex, and require it to lie in 0..count - 1."""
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
    """Lock or unlock a mutex. The last three parameters are older releases' hints, and are ignored."""
    pipes = (_pipe(build, pipe),)
    mutex = _identifier(build, mutex_id, "mutex_id", ir.MUTEX_IDS)
    build.emit(ir.Sync, SyncKind(name), pipes, (mutex,))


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


def _dcci(
    build: Builder,
    target: Any,
    offset: Any = None,
    *,
    cache_line: Any = CacheLine.ENTIRE_DATA_CACHE,
    dst: Any = DcciDst.AUTO,
) -> None:
    """Write back the data cache, or its line at `offset`: an index, or a number of elements."""
    scope = member(build, dst, DcciDst, "dst")
    is_whole = member(build, cache_line, CacheLine, "cache_line") is CacheLine.ENTIRE_DATA_CACHE
    is_tile = isinstance(target, TileValue)
    is_for_tile_alone = is_tile and (scope is DcciDst.AUTO or not is_whole)
    if scope is DcciDst.CACHELINE_UB or is_for_tile_alone:  # no line of global memory is written back
        return
    if is_whole:
        build.emit(ir.Sync, SyncKind.DCCI)
        return
    pointer = make_ptr(build, target)
    if isinstance(target, TensorValue) and isinstance(offset, tuple):
        elements = dot(build, integers(build, offset, len(target.strides), "the offset"), target.strides)
    else:
        elements = Term(build, ZERO if offset is None else scalars.integer(build, offset, "the offset"))
    line = (elements * pointer.dtype.itemsize + pointer.offset) // CACHE_LINE_BYTES
    build.emit(ir.Sync, SyncKind.DCCI, (), (line.value,), pointer.allocation)


def _dsb(build: Builder, *, scope: Any = MemDsb.ALL) -> None:
    """Do nothing: it orders no pipes and no cores."""


HANDLERS: dict[str, Callable[..., Any]] = {
    **{name: partial(_flag, name) for name in ("sync_src", "sync_dst")},
    **{name: partial(_mutex, name) for name in ("mutex_lock", "mutex_unlock")},
    **{name: partial(_pipe_barrier, name) for name in ("bar_all", "bar_mte2", "bar_mte3")},
    "sync_all": _sync_all,
    "dcci": _dcci,
    "dsb": _dsb,
}
