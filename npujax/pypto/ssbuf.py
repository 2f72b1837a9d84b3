"""`ssbuf_store` and `ssbuf_load`, which pass a struct between the cores of a block on the scalar pipe.

A struct is laid out as in C, with each field aligned to its own size. It may start at any 32-bit word, so a
64-bit field moves as two words.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, I64, U8, U32, U64, DType
from npujax.ops.sizes import round_up
from npujax.pypto import aggregates, scalars
from npujax.pypto.aggregates import Struct, StructField
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ZERO
from npujax.pypto.terms import Term, values
from npujax.targets import SSBUF

USUAL_BYTES = 256  # the vendor says no more of its size than that it usually has so many
HELD_BYTES = 4096


class _Item(NamedTuple):
    """One scalar of a struct."""

    field: StructField
    number: ir.Const  # its index in a list field, or 0
    dtype: DType
    address: Term


def _items(build: Builder, name: str, struct: Any, offset: Any) -> list[_Item]:
    """Return the scalars of a struct that starts at a byte offset, and require it to fit there."""
    if not isinstance(struct, Struct):
        raise build.refuse("type", f"{name} takes a pl.struct, not {scalars.kind_of(struct)}")
    start = Term(build, scalars.integer(build, offset, "the offset"))
    items = []
    size = 0
    for field_name in struct.records[0].fields:
        field = aggregates.field(build, struct, field_name)
        dtype = field.options[0].dtype
        size = round_up(size, dtype.itemsize)
        for number in range(field.length or 1):
            items.append(_Item(field, ir.Const(number, I64), dtype, start + size))
            size += dtype.itemsize
    message = f"{struct.name} has {size} bytes, so at offset {{}} it is outside the {HELD_BYTES} of SSBUF"
    build.require(values(start >= 0, start <= HELD_BYTES - size), "out-of-bounds", message, (start.value,))
    message = f"{name} copies whole words, so its offset must be a multiple of {SSBUF.alignment}, not {{}}"
    build.require(values((start % SSBUF.alignment).equals(0)), "misaligned", message, (start.value,))
    if isinstance(start.value, ir.Const) and start.value.value + size > USUAL_BYTES:
        end = start.value.value + size
        build.warn("limit", f"{struct.name} ends at byte {end} of SSBUF, which usually has {USUAL_BYTES}")
    return items


def _element(build: Builder, dtype: DType, address: Term) -> tuple[ir.View, tuple[ir.Value]]:
    """Return SSBUF as elements of one type, and the index of the one at an address."""
    memory = ir.Allocation("ssbuf", SSBUF, U32, HELD_BYTES, build.at, (1, HELD_BYTES // U32.itemsize))
    view = ir.View(memory, dtype, (HELD_BYTES // dtype.itemsize,), (1,), ZERO)
    return view, ((address // dtype.itemsize).value,)


def _store(build: Builder, value: ir.Value, address: Term) -> None:
    if value.dtype == BOOL:
        _store(build, build.convert(value, U8), address)
    elif value.dtype in (I64, U64):
        _store(build, build.convert(value, U32), address)
        _store(build, build.convert(build.apply("shr", value, 32), U32), address + U32.itemsize)
    else:
        build.emit(ir.Store, *_element(build, value.dtype, address), value)


def _load(build: Builder, dtype: DType, address: Term) -> ir.Value:
    if dtype == BOOL:
        return build.test("ne", _load(build, U8, address), 0)
    if dtype in (I64, U64):
        low = build.convert(_load(build, U32, address), U64)
        high = build.convert(_load(build, U32, address + U32.itemsize), U64)
        return build.bitcast(build.apply("or", build.apply("shl", high, 32), low), dtype)
    return build.define(ir.Load, dtype, *_element(build, dtype, address))


def ssbuf_store(build: Builder, struct_var: Any, offset: Any) -> None:
    for item in _items(build, "pl.ssbuf_store", struct_var, offset):
        _store(build, item.field.read(build, item.number), item.address)


def ssbuf_load(build: Builder, struct_var: Any, offset: Any) -> None:
    for item in _items(build, "pl.ssbuf_load", struct_var, offset):
        item.field.write(build, item.number, _load(build, item.dtype, item.address))


HANDLERS: dict[str, Callable[..., Any]] = {"ssbuf_store": ssbuf_store, "ssbuf_load": ssbuf_load}
