"""Refuses an access that takes a non-contiguous argument for a dense one."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from npujax.ops.dtypes import I64
from npujax.simt import ir
from npujax.simt.frontend.builder import FALSE, Builder
from npujax.simt.frontend.terms import Term

if TYPE_CHECKING:
    from npujax.simt.frontend.objects import TensorValue

MAKE_IT_CONTIGUOUS = (
    "a card is given only the address: pass .contiguous() or np.ascontiguousarray(...), "
    "or give the kernel the view's strides for pl.make_tensor"
)


def require_not_dense(build: Builder, tensor: TensorValue, strides: tuple[ir.Value, ...]) -> None:
    """Fault if `tensor` spans a non-contiguous argument, and this access gives it row-major `strides`."""
    argument = tensor.argument
    if argument is None or argument.is_contiguous or argument.itemsize != tensor.view.dtype.itemsize:
        return
    if build.threads:  # SIMT code ignores those that the view was given
        strides = tuple(ir.Const(stride, I64) for stride in tensor.view.strides)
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
    steps = [stride // argument.itemsize for stride in argument.strides]
    message = (
        f"{argument.name} has shape {list(argument.shape)} and strides {steps}, but is indexed here "
        "as if it were dense; call .contiguous() on it"
    )
    # Not settled while reading: a kernel may have another branch for views.
    is_right = Term(build, build.convert(is_mistaken.value, I64)).equals(0)
    build.emit(ir.Require, is_right.value, "shape", message, (), MAKE_IT_CONTIGUOUS)


def _has_shape(build: Builder, sizes: tuple[ir.Value, ...], shape: tuple[int, ...]) -> Term:
    """Axes of one element do not count."""
    if len(sizes) != len(shape):
        sizes = tuple(size for size in sizes if size != ir.Const(1, I64))
        shape = tuple(size for size in shape if size != 1)
    is_same = Term(build, len(sizes)).equals(len(shape))
    for size, wanted in zip(sizes, shape, strict=False):
        is_same &= Term(build, size).equals(wanted)
    return is_same
