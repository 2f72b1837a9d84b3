"""The loads and stores that take any address, and AR, which counts the bytes that `squeeze` has kept.

The chip keeps a partial block in an *unaligned register* from one access to the next. Here each access goes
straight to UB, and the register's variable only serves the checker, which tests that the chip would agree.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from npujax.diagnostics import Location, Severity
from npujax.kernel import ir
from npujax.ops.dtypes import BOOL
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ZERO
from npujax.pypto.terms import Term
from npujax.pypto.vf import bits, memory, rows
from npujax.pypto.vf.aligned import empty_register
from npujax.pypto.vf.calls import NOTHING, MemoryCall
from npujax.pypto.vf.memory import SET
from npujax.pypto.vf.pointers import AddressRegister, TilePointer, elements_of
from npujax.pypto.vf.registers import BLOCK_BYTES, REGISTER_BYTES, Handler, Mask, Register, lane_count

_SQUEEZED = "squeezed"  # the key of the state that counts the bytes of a squeeze that awaits its store


@dataclass(frozen=True)
class LoadStream:
    KIND = "an unaligned register for loads"
    address: ir.Var  # where the next load may start, or NOTHING


@dataclass(frozen=True)
class StoreStream:
    KIND = "an unaligned register for stores"
    end: ir.Var  # the address after the last byte that was stored since the last flush, or NOTHING


def _stream(call: MemoryCall, given: Any, kind: type[LoadStream | StoreStream]) -> Any:
    if not isinstance(given, kind):
        hint = "make one with vf.load_unalign_init() for loads, or vf.unalign_reg_for_store() for stores"
        raise call.refuse("type", f"takes {kind.KIND}, not {scalars.kind_of(given)}", hint)
    return given


def _report(
    condition: Term, message: str, values: tuple[ir.Value, ...], hint: str, severity: Severity = "error"
) -> None:
    condition.build.probe(condition.value, "unaligned-sequence", message, values, hint, severity)


def _variable_of_target(call: MemoryCall) -> ir.Var:
    """A name stands for one register on every path, so branches and loops have nothing to merge."""
    return call.code.state((call.name, call.scope, call.target or object()))


def _loaded(call: MemoryCall, pointer: TilePointer) -> Register:
    return empty_register(pointer).with_row(memory.load_range(call, pointer, REGISTER_BYTES))


def _step(call: MemoryCall, pointer: TilePointer, *choices: Any) -> Term:
    """Return the first step that was given, or else the lanes of a register."""
    given = [choice for choice in choices if choice is not None]
    if given:
        return elements_of(call.build, pointer, given[0])
    return Term(call.build, lane_count(pointer.view.dtype))


def load(
    call: MemoryCall,
    tile: Any,
    stride: Any = None,
    post_update: Any = None,
    repeat_stride: Any = None,
    count: Any = None,
) -> Register:
    pointer = call.pointer(tile)
    if call.flag(post_update, "post_update"):
        call.advance(pointer, _step(call, pointer, stride, _unless_zero(repeat_stride), count))
    return _loaded(call, pointer)


def store(
    call: MemoryCall,
    tile: Any,
    src: Any,
    count: Any = None,
    post_update: Any = None,
    repeat_stride: Any = None,
) -> None:
    pointer = call.pointer(tile)
    elements = _counted(call, pointer, count)
    _store_first(call, pointer, call.register(src), elements)
    if call.flag(post_update, "post_update"):
        call.advance(pointer, _step(call, pointer, _unless_zero(repeat_stride), count))


def _unless_zero(stride: Any) -> Any:
    return None if stride == ZERO else stride


def _counted(call: MemoryCall, pointer: TilePointer, count: Any) -> Term:
    """Return how many elements a store writes, and require that a register has so many."""
    lanes = lane_count(pointer.view.dtype)
    elements = _step(call, pointer, count)
    message = f"vf.{call.name} stores {{}} elements, but a register has {lanes}"
    hint = "store in a loop, one register at a time"
    fits = call.build.within(elements.value, 0, lanes)
    call.code.require(fits, "out-of-bounds", message, (elements.value,), hint)
    return elements


def _store_first(call: MemoryCall, pointer: TilePointer, source: Register, elements: Term) -> None:
    lanes = lane_count(pointer.view.dtype)
    if isinstance(elements.value, ir.Const):
        flags: rows.Row = (SET,) * min(int(elements.value.value), lanes)
    else:
        flags = rows.row_of(call.build.define(ir.CreateMask, BOOL, (elements.value,), shape=(lanes,)))
    memory.store_range(call, pointer, source.row, rows.repeated(flags, 1, pointer.itemsize), source)


def load_unalign_init(call: MemoryCall) -> LoadStream:
    stream = LoadStream(_variable_of_target(call))
    call.build.emit(ir.Assign, stream.address, NOTHING)
    return stream


def _stream_and_pointer(call: MemoryCall, align_reg: Any, tile: Any) -> tuple[LoadStream, TilePointer]:
    """The vendor's signature has the tile first, and its examples have it second."""
    if isinstance(align_reg, TilePointer):
        return _stream(call, tile, LoadStream), align_reg
    return _stream(call, align_reg, LoadStream), call.pointer(tile)


def load_unalign_pre(call: MemoryCall, align_reg: Any, tile: Any, offset: Any = None) -> None:
    build = call.build
    stream, pointer = _stream_and_pointer(call, align_reg, tile)
    start = pointer.plus(build, elements_of(build, pointer, offset))
    build.emit(ir.Assign, stream.address, start.address(build).value)


def load_unalign(
    call: MemoryCall, align_reg: Any, tile: Any, stride: Any = None, post_update: Any = None
) -> Register:
    """An address register in place of the stride is an offset, and moves nothing."""
    build = call.build
    stream, pointer = _stream_and_pointer(call, align_reg, tile)
    step = Term(build, lane_count(pointer.view.dtype))
    if isinstance(stride, AddressRegister):
        pointer = pointer.plus(build, elements_of(build, pointer, stride))
    elif stride is not None or call.flag(post_update, "post_update"):
        step = _step(call, pointer, stride)
        call.advance(pointer, step)
    address = pointer.address(build)
    _check_primed(call, stream, address)
    build.emit(ir.Assign, stream.address, (address + step * pointer.itemsize).value)
    return _loaded(call, pointer)


def _check_primed(call: MemoryCall, stream: LoadStream, address: Term) -> None:
    """Report a load whose first partial block is not the one that the register holds."""
    build = call.build
    primed = Term(build, build.copy(stream.address))
    hint = "call vf.load_unalign_pre with this address first"
    message = "vf.load_unalign has no vf.load_unalign_pre before it"
    _report(primed < 0, message, (), hint)
    block = address // BLOCK_BYTES
    held = primed // BLOCK_BYTES
    has_jumped = (primed >= 0) & (address % BLOCK_BYTES > 0) & ((block < held) | (block > held))
    message = "vf.load_unalign starts at byte {} of UB, but its unaligned register holds the block of byte {}"
    _report(has_jumped, message, (address.value, primed.value), hint)


def unalign_reg_for_store(call: MemoryCall) -> StoreStream:
    return StoreStream(_variable_of_target(call))


def store_unalign(
    call: MemoryCall, tile: Any, src: Any, align_reg: Any, stride: Any = None, post_update: Any = None
) -> None:
    """The chip always moves the pointer past what it stores, but for the form that follows `squeeze`."""
    build = call.build
    pointer = call.pointer(tile)
    stream = _stream(call, align_reg, StoreStream)
    if isinstance(src, Mask):
        width = pointer.itemsize if pointer.itemsize in (2, 4) else min(max(src.width, 2), 4)
        data = bits.packed(build, src.row[::width])
        memory.store_range(call, pointer, data, (SET,) * len(data), src)
        elements = Term(build, len(data) // pointer.itemsize)
    elif stride is None:
        squeeze_store_unalign(call, tile, src, align_reg)
        return
    else:
        elements = _counted(call, pointer, stride)
        _store_first(call, pointer, call.register(src), elements)
    _append(call, stream, pointer, elements)
    call.advance(pointer, elements)


def squeeze_store_unalign(call: MemoryCall, tile: Any, src: Any, align_reg: Any) -> None:
    """Store what the last `squeeze` kept, after the bytes that AR had counted before it."""
    build = call.build
    source = call.register(src)
    pointer = call.pointer(tile).narrowed(build, source.dtype.itemsize)
    squeezed = Term(build, build.copy(call.code.state(_SQUEEZED)))
    message = f"vf.{call.name} has no count, and no vf.squeeze with STORE_REG has run since the last store"
    hint = "give the number of elements, or let the two alternate; the core may hang otherwise"
    _report(squeezed < 0, message, (), hint)
    size = squeezed.at_least(0)
    start = pointer.plus(build, (Term(build, get_spr(build)) - size) // pointer.itemsize)
    _store_first(call, start, source, size // pointer.itemsize)
    _append(call, _stream(call, align_reg, StoreStream), start, size // pointer.itemsize)


def _append(call: MemoryCall, stream: StoreStream, start: TilePointer, elements: Term) -> None:
    """Note a store through an unaligned register, and report it if that still holds bytes for elsewhere."""
    build = call.build
    address = start.address(build)
    end = Term(build, build.copy(stream.end))
    has_jumped = _holds_bytes(end) & ((address < end) | (address > end))
    message = f"vf.{call.name} starts at byte {{}} of UB, but its unaligned register holds bytes up to {{}}"
    hint = "flush them with vf.store_unalign_post first, or use one register for each destination"
    _report(has_jumped, message, (address.value, end.value), hint)
    build.emit(ir.Assign, stream.end, (address + elements * start.itemsize).value)
    build.emit(ir.Assign, call.code.state(_SQUEEZED), NOTHING)
    call.code.at_end[stream] = functools.partial(_check_flushed, build, stream, build.at)


def _holds_bytes(end: Term) -> Term:
    return (end > 0) & (end % BLOCK_BYTES > 0)


def _check_flushed(build: Builder, stream: StoreStream, at: Location) -> None:
    hint = "call vf.store_unalign_post after the last store"
    with build.located(at):
        end = Term(build, build.copy(stream.end))
        held = end % BLOCK_BYTES
        message = "no vf.store_unalign_post follows this store, so its last {} bytes never reach UB"
        _report(_holds_bytes(end), message, (held.value,), hint)
        message = "no vf.store_unalign_post follows this store; nothing is lost only since it fills its block"
        _report((end >= 0) & held.equals(0), message, (), hint, "warning")


def store_unalign_post(
    call: MemoryCall, tile: Any, align_reg: Any, stride: Any = None, post_update: Any = None
) -> None:
    pointer = call.pointer(tile)
    call.build.emit(ir.Assign, _stream(call, align_reg, StoreStream).end, NOTHING)
    if call.flag(post_update, "post_update"):
        call.advance(pointer, elements_of(call.build, pointer, stride))


def squeeze_store_unalign_post(call: MemoryCall, tile: Any, align_reg: Any) -> None:
    store_unalign_post(call, tile, align_reg)


def note_squeeze(call: MemoryCall, size: ir.Value) -> None:
    """Add to AR the bytes that a `squeeze` with STORE_REG has kept."""
    build = call.build
    squeezed = call.code.state(_SQUEEZED)
    message = "this vf.squeeze with STORE_REG follows another, with no vf.store_unalign between"
    hint = "let the two alternate, or pass NO_STORE_REG; the core may hang otherwise"
    _report(Term(build, squeezed) >= 0, message, (), hint)
    build.emit(ir.Assign, squeezed, size)
    build.emit(ir.Assign, _ar(build), (Term(build, _ar(build)) + size).value)


def clear_spr(call: MemoryCall) -> None:
    call.build.emit(ir.Assign, _ar(call.build), ZERO)


def get_spr(build: Builder) -> ir.Value:
    return build.copy(_ar(build))


def _ar(build: Builder) -> ir.Var:
    return build.special_register("ar", ZERO)


HANDLERS: dict[str, Handler] = {
    "load": load,
    "store": store,
    "load_unalign_init": load_unalign_init,
    "load_unalign_pre": load_unalign_pre,
    "load_unalign": load_unalign,
    "unalign_reg_for_store": unalign_reg_for_store,
    "store_unalign": store_unalign,
    "store_unalign_post": store_unalign_post,
    "squeeze_store_unalign": squeeze_store_unalign,
    "squeeze_store_unalign_post": squeeze_store_unalign_post,
    "clear_spr": clear_spr,
}
