"""`vf.load_align` and `vf.store_align` in all their forms, address registers, and `vf.mem_bar`."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

from npujax.kernel import ir
from npujax.kernel.builder import TRUE
from npujax.memory.events import SyncKind
from npujax.ops.dtypes import F32, I64
from npujax.pypto import objects, scalars
from npujax.pypto.builder import Builder
from npujax.pypto.terms import Term, dot
from npujax.pypto.vf import bits, masking, memory, rows
from npujax.pypto.vf.calls import MemoryCall
from npujax.pypto.vf.enums import DataCopyMode, LoadDist, MemBarMode, StoreDist
from npujax.pypto.vf.memory import SET
from npujax.pypto.vf.pointers import AddressRegister, TilePointer, elements_of
from npujax.pypto.vf.registers import BLOCK_BYTES, REGISTER_BYTES, Handler, Mask, Register
from npujax.pypto.vf.rows import Row

BLOCKS = REGISTER_BYTES // BLOCK_BYTES
MAX_ADDRESS_LOOPS = 4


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


def _accessed(call: MemoryCall, pointer: TilePointer, offset: Any, post_update: Any) -> TilePointer:
    """Return where an access starts. With post-update the offset is a step, by which the name then moves."""
    elements = elements_of(call.build, pointer, offset)
    if not call.flag(post_update, "post_update"):
        return pointer.plus(call.build, elements)
    call.advance(pointer, elements)
    return pointer


def _is_by_blocks(call: MemoryCall, data_copy_mode: Any) -> bool:
    return call.option(data_copy_mode, DataCopyMode.NORM, "data_copy_mode") is not DataCopyMode.NORM


def load_align(
    call: MemoryCall,
    tile: Any,
    offset: Any = None,
    dist: Any = None,
    dtype: Any = None,
    post_update: Any = None,
    block_stride: Any = None,
    repeat_stride: Any = None,
    data_copy_mode: Any = None,
) -> Register | Mask | tuple[Register, ...]:
    pointer = call.pointer(tile)
    dist = call.option(dist, LoadDist.NORM, "dist")
    label = call.labelled(empty_register(pointer), dtype)
    if _is_by_blocks(call, data_copy_mode):
        mask = (
            masking.EVERY_BIT
            if offset is None
            else call.mask(offset, "the second argument of a load by blocks")
        )
        distances, active = _blocks(call, pointer, mask, block_stride, repeat_stride, post_update)
        return label.with_row(rows.row_of(memory.load_blocks(call, pointer, distances, active)))
    start = _accessed(call, pointer, offset, post_update)
    if isinstance(call.previous, Mask) and dist in _MASK_LOADS:
        span, flags_of = _MASK_LOADS[dist]
        return Mask(flags_of(bits.unpacked(call.build, _load(call, start, span))))
    family, width = _family_and_width(dist, label.dtype.itemsize)
    distribution = _REGISTER_LOADS[family]
    data = distribution.arranged(_load(call, start, distribution.span(width)), width)
    registers = tuple(map(label.with_row, rows.split(data, REGISTER_BYTES)))
    return registers if len(registers) > 1 else registers[0]


def empty_register(pointer: TilePointer) -> Register:
    """Return a register of zeros with the label of a tile's elements."""
    return Register(rows.zeros(REGISTER_BYTES), pointer.view.dtype, pointer.tile.storage)


def _load(call: MemoryCall, start: TilePointer, span: int) -> Row:
    memory.require_aligned(call, start, min(span, BLOCK_BYTES))
    return memory.load_range(call, start, span)


def store_align(
    call: MemoryCall,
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
    mask = masking.EVERY_BIT if preg is None else call.mask(preg)
    if _is_by_blocks(call, data_copy_mode):
        block_stride, repeat_stride = _filled(call, rest, block_stride, repeat_stride)
        distances, active = _blocks(call, pointer, mask, block_stride, repeat_stride, post_update)
        memory.scatter(call, pointer, distances, call.register(src).row, active, src)
        return
    if stride is not None:
        offset = stride
        post_update = objects.ONE
    (offset,) = _filled(call, rest, offset)
    start = _accessed(call, pointer, offset, post_update)
    if isinstance(src, Mask):
        data, flags = _stored_mask(call, src, dist)
    else:
        data, flags = _stored_register(call, pointer, call.register(src), odd, mask, dist)
    memory.require_aligned(call, start, min(len(data), BLOCK_BYTES))
    memory.store_range(call, start, data, flags, src)


def _filled(call: MemoryCall, positional: list[Any], *by_keyword: Any) -> list[Any]:
    """Return the arguments that may be given either way."""
    if len(positional) > len(by_keyword) or any(each is not None for each in by_keyword[: len(positional)]):
        raise call.refuse("type", "has too many arguments, or one both by position and by keyword")
    return [*positional, *by_keyword[len(positional) :]]


def _stored_mask(call: MemoryCall, mask: Mask, dist: StoreDist) -> tuple[Row, Row]:
    if dist not in (StoreDist.NORM, StoreDist.PACK):
        raise call.refuse("type", f"stores a mask with NORM or PACK, not {dist.name}")
    data = bits.packed(call.build, mask.row if dist is StoreDist.NORM else mask.row[::2])
    return data, (SET,) * len(data)


def _stored_register(
    call: MemoryCall,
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
        return rows.interleaved(source.row, odd.row, width), (SET,) * (2 * REGISTER_BYTES)
    if family == "FIRST_ELEMENT":
        return source.row[:width], (SET,) * width
    if dist is StoreDist.PACK:  # the label does not tell: kernels pack a BF16 register from 32-bit lanes
        width = min(2 * pointer.itemsize, max(source.dtype.itemsize, 4))
    elif family == "PACK4":
        width = 4
    kept = {"NORM": width, "PACK": width // 2, "PACK4": 1}[family]  # the low bytes of each lane
    return rows.every(source.row, kept, width // kept), rows.repeated(mask.row[::width], 1, kept)


def _check_is_full(call: MemoryCall, mask: Mask, width: int) -> None:
    """Have a check report a mask that an interleaving store is given in vain."""
    build = call.build
    active = memory.active_lanes(build, mask.row[:: max(width, mask.made_for)])
    if active != TRUE:
        message = (
            "an interleaving store ignores its mask, and so also writes the lanes that this one leaves out"
        )
        hint = "use vf.interleave, and store each half under its own mask"
        build.probe(build.apply("not", active), "mask-mismatch", message, (), hint)


def _blocks(
    call: MemoryCall,
    pointer: TilePointer,
    mask: Mask,
    block_stride: Any,
    repeat_stride: Any,
    post_update: Any,
) -> tuple[ir.Value, ir.Value]:
    """Return how far each element of an access by blocks lies from the pointer, and which take part."""
    build = call.build
    length = BLOCK_BYTES // pointer.itemsize
    memory.require_aligned(call, pointer, BLOCK_BYTES)
    if call.flag(post_update, "post_update"):
        call.advance(pointer, _integer(build, repeat_stride, "repeat_stride", default=0) * length)
    gap = (_integer(build, block_stride, "block_stride", default=1) - 1) * length
    lanes = build.iota(I64, (BLOCKS * length,), axis=0)
    distances = build.apply(
        "add", build.apply("mul", build.apply("floordiv", lanes, length), gap.value), lanes
    )
    takes_part = memory.any_in_each(build, mask.row, BLOCK_BYTES)
    return distances, memory.active_lanes(build, rows.repeated(takes_part, 1, length))


def _integer(build: Builder, given: Any, role: str, default: int) -> Term:
    return Term(build, default if given is None else scalars.integer(build, given, role))


def create_addr_reg(call: MemoryCall, *args: Any, dtype: Any = None, **named: Any) -> AddressRegister:
    """It takes an index and a stride for each loop or, in newer releases, only the strides."""
    build = call.build
    names = [f"{kind}{loop}" for loop in range(MAX_ADDRESS_LOOPS) for kind in ("index", "stride")]
    if not any(name.startswith("index") for name in named) and not _has_indices(call, args, named):
        names = names[1::2]
    given = [*args, *(named.pop(name) for name in names[len(args) :] if name in named)]
    numbers = [scalars.integer(build, each, "an index or a stride") for each in given if each is not None]
    loops = call.code.loops
    if names[0] == "index0":
        indices = numbers[::2]
        strides = numbers[1::2]
    else:
        indices = [loop.trips_done for loop in loops[: len(numbers)]]
        strides = numbers
    if named or len(indices) != len(strides) or not 1 <= len(strides) <= MAX_ADDRESS_LOOPS:
        problem = (
            f"takes an index and a stride for each of 1 to {MAX_ADDRESS_LOOPS} loops, or only the strides"
        )
        raise call.refuse("type", f"{problem} of the loops around it, of which there are {len(loops)}")
    itemsize = objects.stored_type(build, dtype or F32).itemsize
    return AddressRegister(dot(build, indices, strides).value, itemsize)


def _has_indices(call: MemoryCall, args: tuple[Any, ...], named: dict[str, Any]) -> bool:
    """Whether the arguments are pairs: a loop variable is an index, and each loop has one stride at most."""
    loops = call.code.loops
    if not args:
        return False
    indices = args[::2]
    if any(index is loop.variable for index in indices for loop in loops):
        return True
    return len(args) + len(named) > len(loops) and (len(args) + len(named)) % 2 == 0


def mem_bar(call: MemoryCall, mode: Any = None) -> None:
    """Program order satisfies every barrier, so only the checker hears of one."""
    for kind in _BARRIERS.get(call.option(mode, MemBarMode.VST_VLD, "mode"), ()):
        call.build.emit(ir.Sync, kind)


HANDLERS: dict[str, Handler] = {
    "load_align": load_align,
    "store_align": store_align,
    "create_addr_reg": create_addr_reg,
    "mem_bar": mem_bar,
}
