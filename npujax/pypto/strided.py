"""The checks on an access to an argument that is a view of larger storage."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from npujax.kernel import ir
from npujax.kernel.builder import FALSE
from npujax.kernel.placement import Placement
from npujax.ops.dtypes import I64
from npujax.pypto.builder import Builder
from npujax.pypto.scalars import constants
from npujax.pypto.terms import Term, dot

if TYPE_CHECKING:
    from npujax.pypto.objects import TensorValue

STAY_INSIDE = "compare the offset, the shape and the strides with the argument"
MAKE_IT_CONTIGUOUS = (
    "a card is given only the address: pass .contiguous() or np.ascontiguousarray(...), "
    "or give the kernel the view's strides for pl.make_tensor"
)


def how_to_stay_inside(source: ir.Allocation) -> str:
    """Return the hint for an access that leaves this argument's memory."""
    is_dense = all(placement.is_contiguous for placement in source.placements)
    return STAY_INSIDE if is_dense else f"{STAY_INSIDE}; {MAKE_IT_CONTIGUOUS}"


def overhang(argument: Placement | None) -> int:
    """Return the bytes by which a tensor that is made from this argument may end past the storage.

    Kernels see a slice of columns as `[rows, pitch]`, and never touch the rest of the last row.
    """
    return max((0, *argument.strides)) if argument else 0


def require_in_storage(build: Builder, tensor: TensorValue, index: tuple[ir.Value, ...]) -> None:
    """Fault if the element at this index of `tensor.view` lies in the overhang."""
    if not overhang(tensor.argument):
        return
    view = tensor.view
    source = view.allocation
    start = (dot(build, index, view.strides) + view.offset) * view.dtype.itemsize
    is_inside = start + view.dtype.itemsize <= source.slot_bytes
    message = f"this element of {tensor.name} is at byte {{}}, but {source.name} has {source.slot_bytes}"
    hint = how_to_stay_inside(source)
    build.require([is_inside.value], "out-of-bounds", message, (start.value,), hint, subcode="past-argument")


def require_not_dense(build: Builder, tensor: TensorValue, strides: tuple[ir.Value, ...]) -> None:
    """Fault if `tensor` spans a non-contiguous argument, and this access gives it row-major `strides`."""
    argument = tensor.argument
    if argument is None or argument.is_contiguous or argument.itemsize != tensor.view.dtype.itemsize:
        return
    if build.in_simt:  # SIMT code ignores the strides that the tensor was given
        strides = constants(tensor.view.strides)
    is_mistaken = Term(build, tensor.view.offset).equals(argument.offset // argument.itemsize)
    count = Term(build, 1)
    for size, stride in zip(reversed(tensor.sizes), reversed(strides), strict=True):
        is_mistaken &= Term(build, size).equals(1) | count.equals(stride)
        count *= size
    is_mistaken &= count.equals(math.prod(argument.shape))
    if argument.is_permuted:  # then the storage is dense in another shape, which a kernel may know
        is_mistaken &= _has_shape(build, tensor.sizes, argument.shape)
    if is_mistaken.value == FALSE:
        return
    # Always a check at run time, as a kernel may have another branch for views.
    is_right = Term(build, build.convert(is_mistaken.value, I64)).equals(0)
    build.emit(ir.Require, is_right.value, "shape", mistaken_for_dense(argument), (), MAKE_IT_CONTIGUOUS)


def mistaken_for_dense(argument: Placement) -> str:
    """Return the message for a non-contiguous argument that is indexed as a dense one."""
    steps = [stride // argument.itemsize for stride in argument.strides]
    return (
        f"{argument.name} has shape {list(argument.shape)} and strides {steps}, but is indexed here "
        "as if it were dense; call .contiguous() on it"
    )


def _has_shape(build: Builder, sizes: tuple[ir.Value, ...], shape: tuple[int, ...]) -> Term:
    """Return the condition that `sizes` are `shape`. If their ranks differ, axes of size 1 are ignored."""
    if len(sizes) != len(shape):
        sizes = tuple(size for size in sizes if size != ir.Const(1, I64))
        shape = tuple(size for size in shape if size != 1)
    is_same = Term(build, len(sizes)).equals(len(shape))
    for size, wanted in zip(sizes, shape, strict=False):
        is_same &= Term(build, size).equals(wanted)
    return is_same
