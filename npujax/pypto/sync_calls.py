"""The calls of `pl.system`: flags, mutexes, barriers and cache operations.

Apart from `sync_all` and the cross-core flags, they change no result here. They are emitted for the checker.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from npujax.kernel import ir
from npujax.memory.cross_core import FlagMode, id_count
from npujax.memory.events import PIPE_BARRIERS, SyncKind
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ZERO, TensorValue, TileValue, integers, member
from npujax.pypto.tensors import make_ptr
from npujax.pypto.terms import Term, dot
from npujax.pypto.types import (
    CacheLine,
    CrossCoreSyncMode,
    DcciDst,
    MemDsb,
    PipeType,
    SyncAllMode,
    SyncCoreType,
)
from npujax.targets import CACHE_LINE_BYTES, CoreKind, Pipe

SYNC_ALL_IDS = (11, 12, 13, 14)
_KINDS_THAT_MEET = {
    SyncCoreType.AIV_ONLY: (CoreKind.VECTOR,),
    SyncCoreType.AIC_ONLY: (CoreKind.CUBE,),
    SyncCoreType.MIX: tuple(CoreKind),
}


def _has(kind: CoreKind, pipe: Pipe) -> bool:
    """Whether a core can name a pipe in a sync call. The Cube core has an MTE3, though no work for it."""
    return pipe in kind.pipes or pipe is Pipe.MTE3


def _own_pipes(build: Builder, *given: Any) -> tuple[Pipe, ...]:
    """Return the pipes of a call, or none if it stands outside sections and is for the other kind of core."""
    if all(isinstance(pipe, PipeType) and pipe is not PipeType.ALL for pipe in given):
        pipes = tuple(Pipe[pipe.name] for pipe in given)
        able = [kind for kind in build.cores if all(_has(kind, pipe) for pipe in pipes)]
        if build.core in able:
            return pipes
        if able and build.section is None:
            return ()
    *first, last = build.core.pipes
    names = f"pl.PipeType.{', '.join(first)} and {last}"
    raise build.refuse("type", f"on a {build.core.value} core the pipes are {names}")


def _identifier(build: Builder, value: Any, role: str, count: int) -> ir.Value:
    """Return the id of an event or a mutex, and require it to lie in 0..count - 1."""
    number = scalars.integer(build, value, role)
    message = f"{role} is {{}}, but must lie in 0..{count - 1}"
    build.require(build.within(number, 0, count - 1), "out-of-bounds", message, (number,))
    return number


def _flag(name: str, build: Builder, *, set_pipe: Any, wait_pipe: Any, event_id: Any) -> None:
    pipes = _own_pipes(build, set_pipe, wait_pipe)
    if not pipes:
        return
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
    pipes = _own_pipes(build, pipe)
    if not pipes:
        return
    mutex = _identifier(build, mutex_id, "mutex_id", ir.MUTEX_IDS)
    build.emit(ir.Sync, SyncKind(name), pipes, (mutex,))


def _cross_core(
    kind: SyncKind,
    build: Builder,
    *,
    pipe: Any,
    event_id: Any,
    sync_mode: Any = CrossCoreSyncMode.INTRA_BLOCK,
) -> None:
    mode = FlagMode[member(build, sync_mode, CrossCoreSyncMode, "sync_mode").name]
    pipes = _own_pipes(build, pipe)
    if not pipes:
        return
    if mode is FlagMode.INTER_SUBBLOCK and build.core is CoreKind.CUBE:
        if build.section is None and CoreKind.VECTOR in build.cores:
            return
        raise build.refuse("type", "INTER_SUBBLOCK joins the two vector cores, and is not for the Cube core")
    flag = _identifier(build, event_id, "event_id", id_count(build.core, mode))
    build.emit(ir.Sync, kind, pipes, (flag,), None, mode)


def _pipe_barrier(kind: SyncKind, build: Builder) -> None:
    if _own_pipes(build, PipeType[PIPE_BARRIERS[kind].name]):
        build.emit(ir.Sync, kind)


def _sync_all(
    build: Builder, workspaces: Any = None, *, core_type: Any = SyncCoreType.MIX, mode: Any = SyncAllMode.HARD
) -> None:
    """Wait for all cores of the kinds that `core_type` names. A core of another kind goes on."""
    if member(build, mode, SyncAllMode, "mode") is SyncAllMode.SOFT and workspaces in (None, ()):
        raise build.refuse("type", "SyncAllMode.SOFT needs workspaces")
    among = _KINDS_THAT_MEET[member(build, core_type, SyncCoreType, "core_type")]
    if any(kind not in build.cores for kind in among):
        own_type = "AIV_ONLY" if build.core is CoreKind.VECTOR else "AIC_ONLY"
        message = f"a {build.core.value}-only kernel must pass core_type=pl.SyncCoreType.{own_type}"
        raise build.refuse("type", message)
    if build.core in among:
        build.emit(ir.Barrier, among, SYNC_ALL_IDS if mode is SyncAllMode.HARD else ())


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
    **{kind.value: partial(_pipe_barrier, kind) for kind in PIPE_BARRIERS},
    "bar_all": lambda build: build.emit(ir.Sync, SyncKind.BAR_ALL),
    "set_cross_core": partial(_cross_core, SyncKind.CROSS_CORE_SET),
    "wait_cross_core": partial(_cross_core, SyncKind.CROSS_CORE_WAIT),
    "sync_all": _sync_all,
    "dcci": _dcci,
    "dsb": _dsb,
}
