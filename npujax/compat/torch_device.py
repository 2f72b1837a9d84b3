"""Makes torch accept the device "npu". Such tensors live on the CPU.

Moving a tensor to or from the device copies it, as it really would. Otherwise a kernel would overwrite the
host tensor from which a test computes its expected values. So each storage records which side it is on.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from npujax.compat.torch_formats import in_nz
from npujax.runtime.nz_storage import NZ_STORAGES

_MARK = "npujax_on_device"
# A launch calls these for each of its tensors. None of them names a device or makes a storage.
_SAME_ON_ANY_DEVICE = {
    torch.Tensor.detach,
    torch.Tensor.numpy,
    torch.Tensor.view,
    *(getattr(torch.Tensor, name).__get__ for name in ("dtype", "is_cpu", "layout")),
}
_CONVERSIONS = {torch.Tensor.to, torch.Tensor.type_as}  # a second tensor only names a type and a device
_PRODUCTS = {torch.matmul, torch.mm, torch.bmm, torch.Tensor.matmul, torch.Tensor.mm, torch.Tensor.bmm}
_KEEP_FORMAT = {
    torch.clone,
    torch.Tensor.clone,
    torch.empty_like,
    torch.zeros_like,
    torch.ones_like,
    torch.full_like,
}


def _names_npu(value: Any) -> bool:
    """Whether this names the device "npu". A bare number does: it is the index of a card."""
    return type(value) is int or (isinstance(value, str) and value.partition(":")[0] == "npu")


def _storages(value: Any) -> list[Any]:
    """Return the storage of a tensor, or those of the tensors in a list or tuple."""
    if isinstance(value, list | tuple):
        return [storage for item in value for storage in _storages(item)]
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return [value.untyped_storage()]
    return []


def is_on_device(tensor: Any) -> bool:
    return _is_marked(_storages(tensor))


def _to_npu(tensor: Any, device: Any = None, **how: Any) -> Any:
    return tensor.to("npu", **how)


class _Device(str):
    """The `.device` of a tensor on the device. torch takes it as it takes any other name."""

    type = "npu"
    index = 0  # type: ignore[assignment]

    def __repr__(self) -> str:
        return "device(type='npu', index=0)"

    def __enter__(self) -> Any:
        _defaults.append(self)
        return self

    def __exit__(self, *problem: Any) -> None:
        _defaults.pop()


_DEVICE = _Device("npu:0")
_ANSWERS_ON_DEVICE = {torch.Tensor.device.__get__: _DEVICE, torch.Tensor.get_device: 0}
_defaults: list[Any] = [None]  # where a tensor is made if its factory is not told


def _is_marked(storages: list[Any]) -> bool:
    return any(hasattr(storage, _MARK) for storage in storages)


def _is_among(storage: Any, storages: list[Any]) -> bool:
    return any(storage is other for other in storages)


def _destination(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the device that a call asks for, or None."""
    second = args[1] if len(args) > 1 else None
    if function is torch.Tensor.cpu:
        return "cpu"
    if function is torch.Tensor.to and type(second) in (str, int, _Device, torch.device):
        return second
    if function in _CONVERSIONS and isinstance(second, torch.Tensor):
        return "npu" if is_on_device(second) else "cpu"
    return kwargs.get("device")


def _on_cpu(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a torch function with the CPU in place of the device."""
    if function is torch.Tensor.to and len(args) > 1 and _names_npu(args[1]):
        args = (args[0], "cpu", *args[2:])
    if _names_npu(kwargs.get("device")):
        kwargs = kwargs | {"device": "cpu"}
    if function in _PRODUCTS and not kwargs and _are_halves_on_device(args):
        # A card adds in float32 too, and torch takes ten times as long over 16-bit matrices on a CPU.
        return function(*(factor.float() for factor in args)).to(args[0].dtype)
    return function(*args, **kwargs)


def _are_halves_on_device(tensors: Any) -> bool:
    dtypes = {getattr(tensor, "dtype", None) for tensor in tensors}
    return dtypes in ({torch.float16}, {torch.bfloat16}) and is_on_device(tensors)


class _NpuDevice(TorchFunctionMode):
    """Runs each torch function on the CPU, and marks its new storage if that belongs on the device."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _SAME_ON_ANY_DEVICE:
            return function(*args, **kwargs)
        if function is torch.device:
            name = args[0] if args else kwargs.get("type")
            return _DEVICE if _names_npu(name) else function(*args, **kwargs)
        if function in _ANSWERS_ON_DEVICE and is_on_device(args[0]):
            return _ANSWERS_ON_DEVICE[function]
        inputs = _storages([*args, *kwargs.values()])
        was_on_device = is_on_device(args[0]) if function in _CONVERSIONS else _is_marked(inputs)
        destination = _destination(function, args, kwargs)
        if destination is None and not inputs:
            destination = _defaults[-1]
        on_device = was_on_device if destination is None else _names_npu(destination)

        result = _on_cpu(function, args, kwargs)
        if on_device != was_on_device and any(_is_among(storage, inputs) for storage in _storages(result)):
            result = result.clone()
        if not on_device:
            return result
        if function in _KEEP_FORMAT and any(storage in NZ_STORAGES for storage in inputs):
            result = in_nz(result)
        for storage in _storages(result):
            if not _is_among(storage, inputs):
                setattr(storage, _MARK, True)
        return result


def _seeing_npu(function: Any) -> Any:
    """Wrap a function in the mode. torch switches modes off in `backward`, and has none in a new thread."""

    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        with _NpuDevice():
            return function(*arguments, **keywords)

    return wrapped


def _move_module(original: Any) -> Any:
    """Return a `torch.nn.Module.to` that takes the device. torch's own would parse its name."""

    def to(module: Any, *arguments: Any, **keywords: Any) -> Any:
        if not _names_npu(arguments[0] if arguments else keywords.get("device")):
            return original(module, *arguments, **keywords)
        keywords.pop("device", None)
        return original(module, "cpu", *arguments[1:], **keywords)._apply(_to_npu)

    return to


def _set_default_device(device: Any) -> None:
    _defaults[0] = device if _names_npu(device) else None


class _Generator(torch.Generator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return super().__new__(cls, "cpu" if _names_npu(device) else device)


@contextlib.contextmanager
def npu_device(npu: ModuleType) -> Iterator[None]:
    """Give torch the device, with `npu` as its module `torch.npu`, for the length of the block."""
    vars(npu).update(manual_seed=torch.manual_seed, manual_seed_all=torch.manual_seed)
    backward = torch.autograd.function.BackwardCFunction
    with (
        mock.patch.object(torch, "npu", npu, create=True),
        mock.patch.object(torch.Tensor, "npu", _to_npu, create=True),
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor, device=None: tensor.clone()),
        mock.patch.object(torch.Tensor, "record_stream", lambda tensor, stream: None),
        mock.patch.object(torch.Tensor, "is_npu", property(is_on_device), create=True),
        mock.patch.object(torch.nn.Module, "to", _move_module(torch.nn.Module.to)),
        mock.patch.object(torch.nn.Module, "npu", lambda module, device=None: module.to("npu"), create=True),
        mock.patch.object(backward, "apply", _seeing_npu(backward.apply)),
        mock.patch.object(threading.Thread, "run", _seeing_npu(threading.Thread.run)),
        mock.patch.object(torch, "set_default_device", _set_default_device),
        mock.patch.object(torch, "Generator", _Generator),
        _NpuDevice(),
    ):
        try:
            yield
        finally:
            _set_default_device(None)
