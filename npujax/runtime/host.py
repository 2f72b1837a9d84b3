"""The caller's own NumPy arrays and torch tensors, which a launch writes in place."""

import dataclasses
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from npujax.diagnostics import Location, error
from npujax.ops.dtypes import DTYPES
from npujax.pypto.kernel import Declaration
from npujax.runtime.arrays import scalar_argument

_BY_NUMPY_NAME = {dtype.numpy.name: dtype for dtype in DTYPES}
_ALIGNMENT = 64  # bytes
_HUGE_PAGES_FROM = 4 << 20  # bytes


def as_numpy(value: Any, name: str, at: Location | None) -> Any:
    """Return a NumPy view of a torch tensor's memory. Anything else is returned as it is."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    dtype = _BY_NUMPY_NAME.get(str(value.dtype).removeprefix("torch.").replace("float4_e2m1fn_x2", "uint8"))
    if dtype is None or not value.is_cpu or value.layout != torch.strided:
        raise error("type", f"{name} must be a dense CPU tensor of a real type, not {value.type()}", at)
    # torch will not hand over the types that NumPy itself lacks, such as bfloat16.
    return value.detach().view(getattr(torch, dtype.signed.numpy.name)).numpy().view(dtype.numpy)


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
    # An integer of the other signedness was read as its bits, and this cast wraps them back.
    np.copyto(array, values, casting="unsafe")


def staged(array: Any) -> Any:
    """Return a large NumPy array as JAX can read it in place: dense, and at a multiple of 64 bytes.

    JAX would make such a copy itself, but in small pages, which take much longer to touch than NumPy's.
    """
    if not isinstance(array, np.ndarray) or array.nbytes < _HUGE_PAGES_FROM:
        return array
    if array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0:
        return array
    padded = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -padded.ctypes.data % _ALIGNMENT
    copy = padded[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    np.copyto(copy, array)
    return copy


def are_plain(arguments: Sequence[Any], outputs: Iterable[int]) -> bool:
    """Whether all arrays are contiguous, and those numbered `outputs` writable and near no other."""
    arrays = [each for each in arguments if isinstance(each, np.ndarray)]
    if not all(array.flags.c_contiguous for array in arrays):
        return False
    for number in outputs:
        output = arguments[number]
        if not isinstance(output, np.ndarray) or not output.flags.writeable:
            return False
        if sum(np.may_share_memory(output, array) for array in arrays) > 1:
            return False
    return True
