"""`vf.load_align` and `vf.store_align` in all their forms, and `vf.mem_bar`."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

from npujax.kernel import ir
from npujax.kernel.builder import TRUE
from npujax.memory.events import SyncKind
from npujax.ops.dtypes import I64
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.terms import Term
from npujax.pypto.vf import bits, masking, memory, rows
from npujax.pypto.vf.calls import Call, Handler
from npujax.pypto.vf.enums import DataCopyMode, LoadDist, MemBarMode, StoreDist
from npujax.pypto.vf.pointers import TilePointer
from npujax.pypto.vf.registers import BLOCK_BYTES, BLOCKS, REGISTER_BYTES, ZEROS, Mask, Register
from npujax.pypto.vf.rows import Row


class _Distribution(NamedTuple):
    """How a load fills registers. Both functions take the width of an element."""

    span: Callable[[int], int]  # the bytes that it reads
    arranged: Callable[[Row, int], Row]  # the bytes of its registers, one after the other


_REGISTER_LOADS = {
    "NORM": _Distribution(lambda _: REGISTER_BYTES, lambda data, _: data),
    "BRC": _Distribution(lambda width: width, lambda data, width: data * (REGISTER_BYTES // width)),
    "BLK": _Distribution(lambda _: BLOCK_BYTES, lambda data, _: data * BLOCKS),
    "E2B": _Distribution(
        lambda width: BLOCKS * width, lambda data, width: rows.repeated(data, width, BLOCK_BYTES // width)
    ),
    "US": _Distribution(lambda _: REGISTER_BYTES // 2, lambda data, width: rows.repeated(data, width, 2)),
    "DS": _Distribution(lambda _: REGISTER_BYTES * 2, lambda data, width: rows.every(data, width, 2)),
    "UNPK": _Distribution(lambda _: REGISTER_BYTES // 2, lambda data, width: rows.spread(data, width, 2)),
    "UNPK4": _Distribution(lambda _: REGISTER_BYTES // 4, lambda data, _: rows.spread(data, 1, 4)),
    "DINTLV": _Distribution(
        lambda _: REGISTER_BYTES * 2,
        lambda data, width: rows.every(data, width, 2) + rows.every(data, width, 2, start=1),
    ),
}
# For each, the bytes that it reads, and the mask's flags given their bits.
_MASK_LOADS: dict[LoadDist, tuple[int, Callable[[Row], Row]]] = {
    LoadDist.NORM: (32, lambda flags: flags),
    LoadDist.US: (16, lambda flags: rows.repeated(flags, 1, 2)),
    LoadDist.DS: (64, lambda flags: flags[::2]),
}
_BARRIERS = {
    MemBarMode.VST_VLD: (SyncKind.STORE_TO_LOAD,),
    MemBarMode.VST_VST: (SyncKind.STORE_TO_STORE,),
    MemBarMode.VV_ALL: (SyncKind.STORE_TO_LOAD, SyncKind.STORE_TO_STORE),
}


def _family_and_width(dist: Enum, default_width: int) -> tuple[str, int]:
    """Split a name such as `BRC_B16`. The width counts bytes."""
    family, _, width_in_bits = dist.name.partition("_B")
    return family, int(width_in_bits) // 8 if width_in_bits else default_width


def _accessed(call: Call, pointer: TilePointer, offset: Any, post_update: Any) -> TilePointer:
    """Return where an access starts. With post-update the offset is a step, by which the name then moves."""
    elements = call.elements(pointer, offset)
    if not call.is_post_update(pointer, post_update):
        return pointer.plus(call.build, elements)
    call.advance(pointer, elements)
    return pointer


def _is_by_blocks(call: Call, data_copy_mode: Any) -> bool:
    return call.option(data_copy_mode, DataCopyMode.NORM, "data_copy_mode") is not DataCopyMode.NORM


def _load_align(
    call: Call,
    tile: Any,
    offset: Any = None,
    dist: Any = None,
    dtype: Any = None,
    post_update: Any = None,
    block_stride: Any = None,
    repeat_stride: Any = None,
    data_copy_mode: Any = None,
) -> Register | Mask | tuple[Register, ...]:
    """Return one register or two. If the assigned name holds a mask, return a mask."""
    pointer = call.pointer(tile)
    dist = call.option(dist, LoadDist.NORM, "dist")
    label = call.labelled(pointer.register_of(ZEROS), dtype)
    if _is_by_blocks(call, data_copy_mode):
        mask = masking.mask_or_all(call, offset)  # it stands in place of the offset
        distances, active = _blocks(call, pointer, mask, block_stride, repeat_stride, post_update)
        return label.with_row(rows.row_of(memory.load_blocks(call, pointer, distances, active)))
    start = _accessed(call, pointer, offset, post_update)
    if isinstance(call.previous, Mask) and dist in _MASK_LOADS:
        span, flags_of = _MASK_LOADS[dist]
        return call.previous.with_row(flags_of(bits.unpacked(call.build, _load(call, start, span))))
    family, width = _family_and_width(dist, label.dtype.itemsize)
    distribution = _REGISTER_LOADS[family]
    data = distribution.arranged(_load(call, start, distribution.span(width)), width)
    registers = tuple(map(label.with_row, rows.split(data, REGISTER_BYTES)))
    return registers if len(registers) > 1 else registers[0]


def _load(call: Call, start: TilePointer, span: int) -> Row:
    memory.require_aligned(call, start, min(span, BLOCK_BYTES))
    return memory.load_range(call, start, span)


def _store_align(
    call: Call,
    tile: Any,
    src: Any,
    *args: Any,
    preg: Any = None,
    offset: Any = None,
    stride: Any = None,
    dist: Any = None,
    data_copy_mode: Any = None,
    block_stride: Any = None,
    repeat_stride: Any = None,
    post_update: Any = None,
) -> None:
    """`args` are the odd register of an interleaving store, the mask, and the offset or the two strides."""
    pointer = call.pointer(tile)
    dist = call.option(dist, StoreDist.NORM, "dist")
    rest = list(args)
    odd = rest.pop(0) if rest and isinstance(rest[0], Register) else None
    if rest and isinstance(rest[0], Mask):
        preg = rest.pop(0)
    mask = masking.mask_or_all(call, preg)
    if _is_by_blocks(call, data_copy_mode):
        block_stride, repeat_stride = _by_position_or_keyword(call, rest, block_stride, repeat_stride)
        distances, active = _blocks(call, pointer, mask, block_stride, repeat_stride, post_update)
        memory.scatter(call, pointer, distances, call.register(src).row, active, src)
        return
    if stride is not None:  # it implies post-update
        offset = stride
        post_update = TRUE
    (offset,) = _by_position_or_keyword(call, rest, offset)
    start = _accessed(call, pointer, offset, post_update)
    if isinstance(src, Mask):
        data, flags = _stored_mask(call, src, dist)
    else:
        data, flags = _stored_register(call, pointer, call.register(src), odd, mask, dist)
    memory.require_aligned(call, start, min(len(data), BLOCK_BYTES))
    memory.store_range(call, start, data, flags, src)


def _by_position_or_keyword(call: Call, positional: list[Any], *by_keyword: Any) -> list[Any]:
    """Return the last arguments of a store, given those that came by position and what each keyword has."""
    is_given_twice = any(each is not None for each in by_keyword[: len(positional)])
    if is_given_twice or len(positional) > len(by_keyword):
        raise call.refuse("type", "has too many arguments, or one both by position and by keyword")
    return [*positional, *by_keyword[len(positional) :]]


def _stored_mask(call: Call, mask: Mask, dist: StoreDist) -> tuple[Row, Row]:
    if dist not in (StoreDist.NORM, StoreDist.PACK):
        raise call.refuse("type", f"stores a mask with NORM or PACK, not {dist.name}")
    data = bits.packed(call.build, mask.row if dist is StoreDist.NORM else mask.row[::2])
    return data, rows.set_flags(len(data))


def _stored_register(
    call: Call,
    pointer: TilePointer,
    source: Register,
    odd: Register | None,
    mask: Mask,
    dist: StoreDist,
) -> tuple[Row, Row]:
    """Return the bytes of a store, and a flag for each."""
    family, width = _family_and_width(dist, source.dtype.itemsize)
    if (family == "INTLV") != (odd is not None):
        raise call.refuse("type", "takes two registers with the INTLV distributions, and one with the others")
    if odd is not None:
        _check_is_full(call, mask, width)
        return rows.interleaved(source.row, odd.row, width), rows.set_flags(2 * REGISTER_BYTES)
    if family == "FIRST_ELEMENT":
        return source.row[:width], rows.set_flags(width)
    if dist is StoreDist.PACK:  # the label does not tell: kernels pack a BF16 register from 32-bit lanes
        width = min(2 * pointer.itemsize, max(source.dtype.itemsize, 4))
    elif family == "PACK4":
        width = 4
    kept = {"NORM": width, "PACK": width // 2, "PACK4": 1}[family]  # the low bytes of each lane
    return rows.every(source.row, kept, width // kept), rows.repeated(mask.row[::width], 1, kept)


def _check_is_full(call: Call, mask: Mask, width: int) -> None:
    """Have a check report a mask that an interleaving store is given in vain."""
    build = call.build
    active = rows.read_flags(build, mask.row[:: max(width, mask.made_for)])
    if active != TRUE:
        message = (
            "an interleaving store ignores its mask, and so also writes the lanes that this one leaves out"
        )
        hint = "use vf.interleave, and store each half under its own mask"
        build.probe(build.apply("not", active), "mask-mismatch", message, (), hint)


def _blocks(
    call: Call,
    pointer: TilePointer,
    mask: Mask,
    block_stride: Any,
    repeat_stride: Any,
    post_update: Any,
) -> tuple[ir.Value, ir.Value]:
    """Return how far each element of an access by blocks lies from the pointer, and which take part."""
    build = call.build
    length = BLOCK_BYTES // pointer.itemsize  # of a block, in elements
    memory.require_aligned(call, pointer, BLOCK_BYTES)
    if call.is_post_update(pointer, post_update):
        call.advance(pointer, _integer(build, repeat_stride, "repeat_stride", default=0) * length)
    gap = (_integer(build, block_stride, "block_stride", default=1) - 1) * length  # between two blocks
    lanes = build.iota(I64, (BLOCKS * length,), axis=0)
    block_numbers = build.apply("floordiv", lanes, length)
    distances = build.apply("add", build.apply("mul", block_numbers, gap.value), lanes)
    return distances, memory.active_blocks(build, mask, pointer)


def _integer(build: Builder, given: Any, role: str, default: int) -> Term:
    return Term(build, default if given is None else scalars.integer(build, given, role))


def _mem_bar(call: Call, mode: Any = None) -> None:
    """Tell the checker of the barrier. A run needs none, since it keeps the order of the program."""
    for kind in _BARRIERS.get(call.option(mode, MemBarMode.VST_VLD, "mode"), ()):
        call.build.emit(ir.Sync, kind)


HANDLERS: dict[str, Handler] = {
    "load_align": _load_align,
    "store_align": _store_align,
    "mem_bar": _mem_bar,
}
