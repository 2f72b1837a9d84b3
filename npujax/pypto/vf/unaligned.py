"""The loads and stores that take any address.

The chip keeps a partial block in an *unaligned register* from one access to the next. Here each access goes
straight to UB, and the register's variables only serve the checker, which tests that the chip would agree.
"""

from __future__ import annotations

import functools
from typing import Any

from npujax.diagnostics import Location, Severity
from npujax.kernel import ir
from npujax.ops.dtypes import BOOL
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ZERO
from npujax.pypto.terms import Term
from npujax.pypto.vf import bits, memory, rows, squeezing
from npujax.pypto.vf.calls import Call, Handler
from npujax.pypto.vf.outermost import NOTHING
from npujax.pypto.vf.pointers import AddressRegister, TilePointer, UnalignedRegister
from npujax.pypto.vf.registers import BLOCK_BYTES, REGISTER_BYTES, Mask, Register, lane_count

# `vf.load` and `vf.store`, which need no unaligned register.


def _load(
    call: Call,
    tile: Any,
    stride: Any = None,
    post_update: Any = None,
    repeat_stride: Any = None,
    count: Any = None,
    dtype: Any = None,
) -> Register:
    pointer = call.pointer(tile)
    if call.is_post_update(pointer, post_update):
        call.advance(pointer, _step(call, pointer, stride, _unless_zero(repeat_stride), count))
    return _loaded(call, pointer, dtype)


def _store(
    call: Call, tile: Any, src: Any, count: Any = None, post_update: Any = None, repeat_stride: Any = None
) -> None:
    pointer = call.pointer(tile)
    _store_first(call, pointer, call.register(src), _counted(call, pointer, count))
    if call.is_post_update(pointer, post_update):
        call.advance(pointer, _step(call, pointer, _unless_zero(repeat_stride), count))


def _loaded(call: Call, pointer: TilePointer, dtype: Any) -> Register:
    return call.labelled(pointer.register_of(memory.load_range(call, pointer, REGISTER_BYTES)), dtype)


def _step(call: Call, pointer: TilePointer, *choices: Any) -> Term:
    """Return the first of the choices that is not None, or else the lanes of a register."""
    given = [choice for choice in choices if choice is not None]
    if given:
        return call.elements(pointer, given[0])
    return Term(call.build, lane_count(pointer.view.dtype))


def _unless_zero(repeat_stride: Any) -> Any:
    """Return None for 0, which is that parameter's default."""
    return None if repeat_stride == ZERO else repeat_stride


def _counted(call: Call, pointer: TilePointer, count: Any) -> Term:
    """Return how many elements a store writes, and require that a register has so many."""
    lanes = lane_count(pointer.view.dtype)
    elements = _step(call, pointer, count)
    message = f"vf.{call.name} stores {{}} elements, but a register has {lanes}"
    hint = "store in a loop, one register at a time"
    fits = call.build.within(elements.value, 0, lanes)
    call.outermost.require(fits, "out-of-bounds", message, (elements.value,), hint)
    return elements


def _store_first(call: Call, pointer: TilePointer, source: Register, elements: Term) -> None:
    """Store the first so many elements of a register."""
    lanes = lane_count(pointer.view.dtype)
    if isinstance(elements.value, ir.Const):
        flags = rows.set_flags(min(int(elements.value.value), lanes))
    else:
        flags = rows.row_of(call.build.define(ir.CreateMask, BOOL, (elements.value,), shape=(lanes,)))
    memory.store_range(call, pointer, source.row, rows.repeated(flags, 1, pointer.itemsize), source)


# Unaligned registers.


def _new_register(call: Call) -> UnalignedRegister:
    """Return the register of the assigned name. It is one on every path, so nothing has to merge it."""
    owner = (call.scope, call.target or object())
    register = UnalignedRegister(
        call.outermost.state((owner, "load")), call.outermost.state((owner, "store"))
    )
    call.build.emit(ir.Assign, register.next_load, NOTHING)
    return register


def _unaligned_register(call: Call, given: Any) -> UnalignedRegister:
    if not isinstance(given, UnalignedRegister):
        hint = "make one with vf.load_unalign_init() for loads, or vf.unalign_reg_for_store() for stores"
        raise call.refuse("type", f"takes an unaligned register, not {scalars.kind_of(given)}", hint)
    return given


def _report(
    condition: Term, message: str, values: tuple[ir.Value, ...], hint: str, severity: Severity = "error"
) -> None:
    condition.build.probe(condition.value, "unaligned-sequence", message, values, hint, severity)


def _differ(a: Term, b: Term) -> Term:
    return (a < b) | (a > b)


# Runs of loads.


def _register_and_pointer(call: Call, align_reg: Any, tile: Any) -> tuple[UnalignedRegister, TilePointer]:
    """Take the two in either order: the vendor's signature has the tile first, and its examples second."""
    if isinstance(align_reg, TilePointer):
        return _unaligned_register(call, tile), align_reg
    return _unaligned_register(call, align_reg), call.pointer(tile)


def _load_unalign_pre(call: Call, align_reg: Any, tile: Any, offset: Any = None) -> None:
    build = call.build
    register, pointer = _register_and_pointer(call, align_reg, tile)
    start = pointer.plus(build, call.elements(pointer, offset))
    build.emit(ir.Assign, register.next_load, start.address(build).value)


def _load_unalign(
    call: Call, align_reg: Any, tile: Any, stride: Any = None, post_update: Any = None, dtype: Any = None
) -> Register:
    """Return the register at the pointer. A stride implies post-update; an address register is an offset."""
    build = call.build
    register, pointer = _register_and_pointer(call, align_reg, tile)
    step = Term(build, lane_count(pointer.view.dtype))
    if isinstance(stride, AddressRegister):
        pointer = pointer.plus(build, call.elements(pointer, stride))
    elif call.is_post_update(pointer, post_update) or stride is not None:
        step = _step(call, pointer, stride)
        call.advance(pointer, step)
    address = pointer.address(build)
    _check_first_block(build, register, address)
    build.emit(ir.Assign, register.next_load, (address + step * pointer.itemsize).value)
    return _loaded(call, pointer, dtype)


def _check_first_block(build: Builder, register: UnalignedRegister, address: Term) -> None:
    """Report a load whose first partial block is not the one that the register holds."""
    expected = Term(build, build.copy(register.next_load))
    hint = "call vf.load_unalign_pre with this address first"
    _report(expected < 0, "vf.load_unalign has no vf.load_unalign_pre before it", (), hint)
    needs_block = address % BLOCK_BYTES > 0
    holds_another = (expected >= 0) & _differ(address // BLOCK_BYTES, expected // BLOCK_BYTES)
    message = "vf.load_unalign starts at byte {} of UB, but its unaligned register holds the block of byte {}"
    _report(needs_block & holds_another, message, (address.value, expected.value), hint)


# Runs of stores.


def _store_unalign(
    call: Call, tile: Any, src: Any, align_reg: Any, stride: Any = None, post_update: Any = None
) -> None:
    """Append `stride` lanes or a mask, and move the pointer past them, as the chip always does."""
    if stride is None and not isinstance(src, Mask):
        _squeeze_store_unalign(call, tile, src, align_reg)
        return
    pointer = call.pointer(tile)
    register = _unaligned_register(call, align_reg)
    if isinstance(src, Mask):
        elements = _store_mask(call, pointer, src)
    else:
        elements = _counted(call, pointer, stride)
        _store_first(call, pointer, call.register(src), elements)
    _note_store(call, register, pointer, elements)
    call.advance(pointer, elements)


def _store_mask(call: Call, pointer: TilePointer, mask: Mask) -> Term:
    """Store a bit for each lane of 16 or 32 bits, and return how many elements of the tile that makes."""
    width = pointer.itemsize
    if width not in (2, 4):  # the tile's type does not tell
        width = 2 if mask.width <= 2 else 4
    data = bits.packed(call.build, mask.row[::width])
    memory.store_range(call, pointer, data, rows.set_flags(len(data)), mask)
    return Term(call.build, len(data) // pointer.itemsize)


def _squeeze_store_unalign(call: Call, tile: Any, src: Any, align_reg: Any, post_update: Any = None) -> None:
    """Store what the last `squeeze` kept, after the bytes that AR had counted before. The pointer stays."""
    build = call.build
    source = call.register(src)
    pointer = call.pointer(tile).narrowed(build, source.dtype.itemsize)
    register = _unaligned_register(call, align_reg)
    awaiting = Term(build, build.copy(squeezing.awaiting_store(call)))
    message = f"vf.{call.name} has no count, and no vf.squeeze with STORE_REG has run since the last store"
    hint = "give the number of elements, or let the two alternate; the core may hang otherwise"
    _report(awaiting < 0, message, (), hint)
    size = awaiting.at_least(0)
    bytes_before = Term(build, squeezing.get_spr(build)) - size
    start = pointer.plus(build, bytes_before // pointer.itemsize)
    elements = size // pointer.itemsize
    _store_first(call, start, source, elements)
    _note_store(call, register, start, elements)


def _note_store(call: Call, register: UnalignedRegister, start: TilePointer, elements: Term) -> None:
    """Note a store through an unaligned register, and report it if that still holds bytes for elsewhere."""
    build = call.build
    address = start.address(build)
    end = Term(build, build.copy(register.store_end))
    message = f"vf.{call.name} starts at byte {{}} of UB, but its unaligned register holds bytes up to {{}}"
    hint = "flush them with vf.store_unalign_post first, or use one register for each destination"
    _report(_holds_bytes(end) & _differ(address, end), message, (address.value, end.value), hint)
    build.emit(ir.Assign, register.store_end, (address + elements * start.itemsize).value)
    build.emit(ir.Assign, squeezing.awaiting_store(call), NOTHING)
    call.outermost.final_checks[register] = functools.partial(_check_flushed, build, register, build.at)


def _holds_bytes(store_end: Term) -> Term:
    return (store_end > 0) & (store_end % BLOCK_BYTES > 0)


def _check_flushed(build: Builder, register: UnalignedRegister, last_store: Location) -> None:
    hint = "call vf.store_unalign_post after the last store"
    with build.located(last_store):
        end = Term(build, build.copy(register.store_end))
        held = end % BLOCK_BYTES
        message = "no vf.store_unalign_post follows this store, so its last {} bytes never reach UB"
        _report(_holds_bytes(end), message, (held.value,), hint)
        message = "no vf.store_unalign_post follows this store; nothing is lost only since it fills its block"
        _report((end >= 0) & held.equals(0), message, (), hint, "warning")


def _store_unalign_post(
    call: Call, tile: Any, align_reg: Any, stride: Any = None, post_update: Any = None
) -> None:
    pointer = call.pointer(tile)
    call.build.emit(ir.Assign, _unaligned_register(call, align_reg).store_end, NOTHING)
    if call.flag(post_update, "post_update"):
        call.advance(pointer, call.elements(pointer, stride))


HANDLERS: dict[str, Handler] = {
    "load": _load,
    "store": _store,
    "load_unalign_init": _new_register,
    "load_unalign_pre": _load_unalign_pre,
    "load_unalign": _load_unalign,
    "unalign_reg_for_store": _new_register,
    "store_unalign": _store_unalign,
    "store_unalign_post": _store_unalign_post,
    "squeeze_store_unalign": _squeeze_store_unalign,
    "squeeze_store_unalign_post": _store_unalign_post,
}
