"""Merges the values of a register function where its paths meet: after a branch, and around a loop.

A *holder* is a value whose variables are its own, so that each path can assign them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from npujax.kernel import ir
from npujax.kernel.builder import FALSE
from npujax.ops.dtypes import BOOL, I64, DType
from npujax.pypto import joins, scalars
from npujax.pypto.builder import Builder
from npujax.pypto.objects import Unusable
from npujax.pypto.vf import rows
from npujax.pypto.vf.pointers import AddressRegister, TilePointer, offset_in
from npujax.pypto.vf.registers import REGISTER_BYTES, Mask, Register, lane_count


class _ChosenPointer(TilePointer):
    """A holder that may point into several tiles, so that the offset of its view is its own too."""


def holder_for(options: Sequence[Any], what: str) -> Any:
    """Return a holder for any of the options, or an `Unusable`. A register keeps the first one's label.

    An `Unusable` among registers or masks stands for undefined contents, as in a register never written.
    """
    defined = [option for option in options if not isinstance(option, Unusable)]
    if defined and all(isinstance(option, Register) for option in defined):
        held_types = filter(None, (rows.held_type(option.row) for option in defined))
        held = next(held_types, defined[0].dtype)
        return defined[0].with_row(rows.row_of(ir.Var(held, (lane_count(held),))))
    if defined and all(isinstance(option, Mask) for option in defined):
        width = min(option.width for option in defined)
        return defined[0].with_flags(ir.Var(BOOL, (REGISTER_BYTES // width,)), width)
    if len(defined) < len(options):
        return next(option for option in options if isinstance(option, Unusable))
    holder = _holder_of_defined(defined, what)
    if holder is None:
        kinds = " and ".join(dict.fromkeys(map(scalars.kind_of, defined)))
        return Unusable(f"{what} give {kinds}, which do not agree")
    return holder


def _holder_of_defined(options: Sequence[Any], what: str) -> Any:
    """Return a holder for values that are neither registers nor masks, or None if they do not agree."""
    first = options[0]
    if all(isinstance(option, ir.Value) for option in options):
        dtype = first.dtype
        for option in options:
            dtype = scalars.covering(dtype, option.dtype) or joins.arithmetic_type(dtype, option.dtype)
        return ir.Var(dtype)
    if len({_kind(option) for option in options}) > 1:
        return None
    match first:
        case TilePointer():
            views = [option.view for option in options]
            if all(view == first.view for view in views):
                return TilePointer(first.tile, first.view, ir.Var(I64))
            return _ChosenPointer(first.tile, _covering_view(views), ir.Var(I64))
        case AddressRegister():
            return AddressRegister(ir.Var(I64), first.itemsize)
        case tuple():
            items = [holder_for(group, what) for group in zip(*options, strict=True)]
            return None if any(isinstance(x, Unusable) for x in items) else scalars.tuple_like(first, items)
    return first if all(option == first for option in options) else None


def _kind(value: Any) -> object:
    """Return what values must have in common to be merged."""
    match value:
        case TilePointer():
            return TilePointer, value.view.dtype, value.tile.storage
        case AddressRegister():
            return AddressRegister, value.itemsize
        case tuple():
            return type(value), len(value)
    return type(value)


def _covering_view(views: list[ir.View]) -> ir.View:
    """Return a view that can be any of these, and is as long as the longest.

    An allocation over several tiles makes them share a buffer, with whatever lies in the excess length.
    """
    first = views[0]
    size = max(view.shape[0] for view in views)
    allocation = first.allocation
    if any(view.allocation is not allocation for view in views):
        addresses = tuple(sorted({address for view in views for address in view.allocation.addresses}))
        slot_bytes = max(view.allocation.slot_bytes for view in views)
        shape = (1, slot_bytes // allocation.dtype.itemsize)
        allocation = dataclasses.replace(allocation, slot_bytes=slot_bytes, shape=shape, addresses=addresses)
    return ir.View(allocation, first.dtype, (size,), first.strides, ir.Var(I64))


def form_of(holder: Any) -> object:
    """Return what is equal in two holders if code that was read for one is right for the other."""
    match holder:
        case Register():
            return holder.dtype, holder.storage, holder.held_type
        case Mask():
            return Mask, holder.width, holder.made_for
        case TilePointer():
            return type(holder), holder.view.shape, holder.view.allocation.addresses
        case ir.Var():
            return holder.dtype
        case tuple():
            return tuple(map(form_of, holder))
    return _kind(holder)


def put(build: Builder, kind: type[ir.Let | ir.Assign], holder: Any, value: Any) -> None:
    """Emit a statement of this kind for each variable of the holder, so that it stands for `value`."""
    match holder:
        case Register():
            source = value if isinstance(value, Register) else Register.of(_unset(holder.held_type))
            build.emit(kind, _array_of(holder), source.read(build, holder.held_type))
        case Mask():
            flags = value if isinstance(value, Mask) else Mask.of(FALSE, 1)
            build.emit(kind, _array_of(holder), flags.read(build, holder.width))
        case TilePointer():
            build.emit(kind, holder.position, value.position)
            if isinstance(holder, _ChosenPointer):
                build.emit(kind, holder.view.offset, offset_in(build, value.view, holder.view.allocation))
        case AddressRegister():
            build.emit(kind, holder.offset, value.offset)
        case ir.Var():
            build.emit(kind, holder, build.convert(value, holder.dtype))
        case tuple():
            for item, item_value in zip(holder, value, strict=True):
                put(build, kind, item, item_value)


def copied(build: Builder, holder: Any) -> Any:
    """Return what a holder has now, in variables that no later `put` changes."""
    if isinstance(holder, tuple):
        return scalars.tuple_like(holder, [copied(build, item) for item in holder])
    if isinstance(holder, _ChosenPointer):
        view = dataclasses.replace(holder.view, offset=build.copy(holder.view.offset))
        return TilePointer(holder.tile, view, build.copy(holder.position))
    copy = holder_for([holder], "")
    put(build, ir.Let, copy, holder)
    return copy


def _array_of(holder: Register | Mask) -> ir.Value:
    assert holder.row[0]
    return holder.row[0][0]


def _unset(dtype: DType) -> ir.Const:
    """Return the element whose bits are all set, as in memory that nothing wrote."""
    if dtype.is_float:
        return ir.Const(math.nan, dtype)
    return ir.Const(-1 if dtype.kind == "int" else dtype.limits[1], dtype)
