"""Pointers and tensor views in the outer kernel."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

from npujax.diagnostics import Diagnostic
from npujax.kernel import ir
from npujax.ops.dtypes import I64
from npujax.pypto import scalars, types
from npujax.pypto.builder import Builder
from npujax.pypto.null_pointers import is_null
from npujax.pypto.objects import ONE, Pointer, TensorValue, integers, spelled, stored_type
from npujax.pypto.strided import how_to_stay_inside, overhang
from npujax.pypto.terms import Term, dot, values

LARGEST = 2**31 - 1  # of a size or stride, unless the argument is larger; products of two fit in 64 bits


def tensor_of(build: Builder, given: Any) -> TensorValue:
    if not isinstance(given, TensorValue):
        raise build.refuse("type", f"expected a tensor, not {scalars.kind_of(given)}")
    return given


def make_ptr(build: Builder, ptr: Any, dtype: Any = None) -> Pointer:
    if isinstance(ptr, TensorValue):
        view = ptr.view
        first_byte = Term(build, view.offset) * view.dtype.itemsize
        ptr = Pointer(view.allocation, view.dtype, first_byte.value, ptr.argument, ptr.storage)
    if not isinstance(ptr, Pointer):
        raise build.refuse("type", f"expected a pointer or a tensor, not {scalars.kind_of(ptr)}")
    if dtype is None:
        return ptr
    return dataclasses.replace(ptr, dtype=stored_type(build, dtype), storage=types.storage_of(dtype))


def addptr(build: Builder, ptr: Any, offset: Any) -> Pointer:
    pointer = make_ptr(build, ptr)
    if pointer.is_packed:
        message = f"pl.addptr cannot step through {pointer.storage}, whose elements are less than a byte"
        raise build.refuse("type", message, help="step through pl.make_ptr(pointer, pl.DT_UINT8)")
    step = Term(build, scalars.integer(build, offset, "the offset")) * pointer.dtype.itemsize
    return dataclasses.replace(pointer, offset=(step + pointer.offset).value)


def make_tensor(build: Builder, ptr: Any, shape: Any, stride: Any = None, dtype: Any = None) -> TensorValue:
    pointer = make_ptr(build, ptr, dtype)
    if not isinstance(shape, tuple) or not shape:
        raise build.refuse("shape", "the shape must be a list of integers")
    sizes = integers(build, shape, len(shape), "the shape")
    if pointer.is_packed:
        sizes = (*sizes[:-1], _in_bytes(build, sizes[-1], "the last size"))
    largest = _largest(pointer.allocation)
    # A block that has no work left may find at run time that its view is empty.
    may_be_empty = any(isinstance(size, ir.Var) for size in sizes)
    _require_between(build, sizes, 0 if may_be_empty else 1, largest, "sizes")
    if stride is None:
        strides: tuple[ir.Value, ...] = (ONE,)
        for size in reversed(sizes[1:]):  # capped, so that the check below cannot wrap around
            strides = (_capped_product(Term(build, size), strides[0], largest).value, *strides)
    else:
        strides = _strides(build, stride, len(sizes), pointer.is_packed)
        _require_between(build, strides, 0, largest, "strides")
    view = _flat_view(build, pointer)
    first_statement = len(build.statements)
    require_inside(build, view, sizes, strides, "a view", overhang(pointer.argument))
    if may_be_empty:
        has_elements = functools.reduce(operator.and_, (Term(build, size) > 0 for size in sizes))
        build.check_only_if(has_elements.value, first_statement)
    name = build.target_name
    pitches = tuple(map(build.persistent_copy, strides))
    tensor = TensorValue(
        name, view, sizes, strides, pitches, storage=pointer.storage, argument=pointer.argument
    )
    if any(isinstance(number, ir.Var) for number in sizes + strides):
        return dataclasses.replace(tensor, is_flat=True)
    view = dataclasses.replace(view, shape=_numbers(sizes), strides=_numbers(strides))
    sizes = tuple(scalars.typed(build, size, I64) for size in sizes)  # so that none is a literal
    return dataclasses.replace(tensor, view=view, sizes=sizes)


def _strides(build: Builder, given: Any, count: int, is_packed: bool) -> tuple[ir.Value, ...]:
    """Return strides, which a kernel gives in elements, in units of what is stored."""
    strides = integers(build, given, count, "stride")
    if not is_packed:
        return strides
    return (*(_in_bytes(build, each, "a stride") for each in strides[:-1]), strides[-1])


def _in_bytes(build: Builder, count: ir.Value, role: str) -> ir.Value:
    """Return the bytes that so many 4-bit elements fill, and require those to be whole."""
    elements = Term(build, count)
    message = f"{role} of a 4-bit tensor counts elements and must be even, but is {{}}"
    build.require(values((elements % 2).equals(0)), "misaligned", message, (count,))
    return (elements // 2).value


def _numbers(constants: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(int(constant.value) for constant in constants)


def _flat_view(build: Builder, pointer: Pointer) -> ir.View:
    """Return a view with one axis that starts at the pointer, and require that to be aligned."""
    itemsize = pointer.dtype.itemsize
    start = Term(build, pointer.offset)
    message = f"a view of {pointer.dtype} starts at byte {{}}, which is not a multiple of {itemsize}"
    build.require(values((start % itemsize).equals(0)), "misaligned", message, (start.value,))
    return ir.View(pointer.allocation, pointer.dtype, (1,), (1,), (start // itemsize).value)


def set_stride(build: Builder, tensor: Any, stride: Any) -> None:
    """Set the strides of later loads and stores, for all axes or for the last two."""
    pitches = tensor_of(build, tensor).pitches
    is_for_all_axes = isinstance(stride, tuple) and len(stride) == len(pitches)
    if not is_for_all_axes:
        pitches = pitches[-2:]
    strides = _strides(build, stride, len(pitches), tensor.is_packed)
    _require_between(build, strides, 0, _largest(tensor.view.allocation), "strides")
    for pitch, value in zip(pitches, strides, strict=True):
        build.emit(ir.Assign, pitch, value)


def _largest(source: ir.Allocation) -> int:
    return max(LARGEST, source.slot_bytes)


def _capped_product(count: Term, step: ir.Value, largest: int) -> Term:
    """Return the product, or `largest` if it is more. Neither factor may exceed `largest`."""
    build = count.build
    if largest > LARGEST:  # the product might not fit in 64 bits
        count = count.at_most(Term(build, largest) // Term(build, step).at_least(1) + 1)
    return (count * step).at_most(largest)


def _require_between(build: Builder, numbers: tuple[ir.Value, ...], least: int, most: int, role: str) -> None:
    shown, unknown = spelled(numbers)
    conditions = [condition for number in numbers for condition in build.within(number, least, most)]
    message = f"{role} must lie in {least}..{most}, but are {shown}"
    build.require(conditions, "out-of-bounds" if unknown else "shape", message, unknown)


def require_inside(
    build: Builder,
    view: ir.View,
    sizes: tuple[ir.Value, ...],
    strides: tuple[ir.Value, ...],
    what: str,
    slack: int = 0,
) -> None:
    """Fault unless the elements at these strides end at most `slack` bytes past the argument."""
    source = view.allocation
    if is_null(source):  # each access faults instead
        return
    itemsize = view.dtype.itemsize
    reaches = [
        _capped_product(Term(build, n) - 1, step, _largest(source))
        for n, step in zip(sizes, strides, strict=True)
    ]
    start = Term(build, view.offset) * itemsize
    end = (dot(build, reaches, [1] * len(sizes)) + 1) * itemsize + start
    shape, unknown = spelled(sizes)
    message = f"{what} {shape} at byte {{}} needs {{}} bytes, but {source.name} has {source.slot_bytes}"
    available = Term(build, ir.Const(source.slot_bytes, I64, varies=source.is_resizable))
    inside = values(start >= 0, start < available, end <= available + slack)
    hint = how_to_stay_inside(source)
    build.require(
        inside, "out-of-bounds", message, (*unknown, start.value, end.value), hint, subcode="past-argument"
    )


def leaves_argument(finding: Diagnostic) -> bool:
    """Whether this is a fault that more storage behind the argument could cure."""
    return finding.subcode == "past-argument"


HANDLERS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (make_ptr, addptr, make_tensor, set_stride)}
