"""The caller's own NumPy arrays and torch tensors, which a launch writes in place."""

import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from npujax.diagnostics import Location, error
from npujax.ops.dtypes import DTYPES, U8
from npujax.pypto.parameters import Declaration
from npujax.runtime.arrays import scalar_argument

_BY_NUMPY_NAME = {dtype.numpy.name: dtype for dtype in DTYPES}
_BY_NUMPY_NAME |= {"float4_e2m1fn_x2": U8, "float8_e8m0fnu": U8}  # storage types are held as bytes


def as_numpy(value: Any, name: str, at: Location | None) -> Any:
    """Return a NumPy view of a torch tensor's memory. Anything else is returned as it is."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    array = _view_of(value)
    if array is None:
        raise error("type", f"{name} must be a dense CPU tensor of a real type, not {value.type()}", at)
    return array


def with_numpy_views(values: Sequence[Any]) -> Sequence[Any]:
    """Replace each torch tensor as `as_numpy` does, but leave one that it would refuse."""
    torch = sys.modules.get("torch")
    if torch is None:
        return values
    views = [_view_of(value) if isinstance(value, torch.Tensor) else None for value in values]
    return [value if view is None else view for value, view in zip(values, views, strict=True)]


def _view_of(tensor: Any) -> Any:
    """Return a NumPy view of a torch tensor's memory, or None if there can be none."""
    types = _types_of(tensor.dtype)
    if types is None or not tensor.is_cpu or tensor.layout != sys.modules["torch"].strided:
        return None
    # torch will not hand over the types that NumPy itself lacks, such as bfloat16.
    torch_integer, numpy_type = types
    return tensor.detach().view(torch_integer).numpy().view(numpy_type)


@functools.cache
def _types_of(torch_type: Any) -> tuple[Any, np.dtype[Any]] | None:
    """Return torch's signed integer of the same width and NumPy's type of the same name, if it is known."""
    dtype = _BY_NUMPY_NAME.get(str(torch_type).removeprefix("torch."))
    if dtype is None:
        return None
    return getattr(sys.modules["torch"], dtype.signed.numpy.name), dtype.numpy


def without_struct(
    arguments: Sequence[Any], named: Mapping[str, Any], declarations: Sequence[Declaration]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Pass each field of a tiling struct as an argument of its own, if the caller has not."""
    fields = [declaration for declaration in declarations if "." in declaration.name]
    if not fields:
        return arguments, named
    name = fields[0].name.partition(".")[0]
    others = dict(named)
    if name in named:
        struct = others.pop(name)
    elif arguments and dataclasses.is_dataclass(arguments[-1]):
        *arguments, struct = arguments
    else:
        return arguments, named
    return arguments, others | {field.name.replace(".", "__"): _field(struct, field) for field in fields}


def _field(struct: Any, field: Declaration) -> Any:
    value = getattr(struct, field.name.partition(".")[2], None)
    if value is None:
        raise error("type", f"{field.name} is missing from this {type(struct).__name__}", field.at)
    if not isinstance(value, list | tuple):
        return value
    return np.array(
        [scalar_argument(item, field.dtype, field.name, field.at) for item in value], field.dtype.numpy
    )


def check_writable(name: str, array: Any, at: Location) -> None:
    if not isinstance(array, np.ndarray) or not array.flags.writeable:
        hint = "pass a .contiguous() copy of a broadcast view; for JAX arrays, use npujax.as_function"
        message = f"the kernel writes {name}, so it must be a writable NumPy array or a torch tensor"
        raise error("usage", message, at, help=hint)


def tell_autograd(value: Any) -> None:
    """Tell autograd that a torch tensor has changed, as torch's own in-place ops do."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        torch.autograd.graph.increment_version(value)


def write_back(array: np.ndarray[Any, Any], result: Any) -> None:
    values = np.asarray(result)
    if array.itemsize == values.itemsize == 1:  # it may have been read as another type
        values = values.view(array.dtype)
    # An integer of the other signedness was read as its bits, and this cast wraps them back.
    np.copyto(array, values, casting="unsafe")
