"""Makes torch accept the device "npu". Such tensors live on the CPU, and say so.

Moving a tensor to or from the device copies it, as it really would. Otherwise a kernel would overwrite the
host tensor from which a test computes its expected values. So each storage records which side it is on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

_MARK = "npujax_on_device"


def _names_npu(value: Any) -> bool:
    return isinstance(value, str) and value.partition(":")[0] == "npu"


def _storages(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [storage for item in value for storage in _storages(item)]
    return (
        [value.untyped_storage()] if isinstance(value, torch.Tensor) and value.layout == torch.strided else []
    )


def _is_on_device(tensor: Any) -> bool:
    return any(hasattr(storage, _MARK) for storage in _storages(tensor))


def _to_npu(tensor: Any, device: Any = None, **how: Any) -> Any:
    return tensor.to("npu", **how)


class _NpuDevice(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.device = torch.device("cpu")  # this very object stands for `torch.device("npu")`

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is torch.device:
            return (
                self.device
                if _names_npu(args[0] if args else kwargs.get("type"))
                else function(*args, **kwargs)
            )
        inputs = _storages([*args, *kwargs.values()])
        was_on_device = any(hasattr(storage, _MARK) for storage in inputs)
        if getattr(function, "__self__", None) is torch.Tensor.device and was_on_device:
            return self.device
        destination = "cpu" if function is torch.Tensor.cpu else kwargs.get("device")
        if function is torch.Tensor.to and len(args) > 1 and isinstance(args[1], str | torch.device):
            destination, args = args[1], (args[0], "cpu" if _names_npu(args[1]) else args[1], *args[2:])
        elif function is torch.Tensor.to and len(args) > 1 and isinstance(args[1], torch.Tensor):
            was_on_device = _is_on_device(args[0])
            destination = "npu" if _is_on_device(args[1]) else "cpu"
        if _names_npu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        on_device = (
            was_on_device if destination is None else _names_npu(destination) or destination is self.device
        )
        result = function(*args, **kwargs)
        if on_device != was_on_device and any(new is old for new in _storages(result) for old in inputs):
            result = result.clone()
        for storage in _storages(result) if on_device else ():
            if not any(storage is old for old in inputs):
                setattr(storage, _MARK, True)
        return result


@contextlib.contextmanager
def npu_device(npu: ModuleType) -> Iterator[None]:
    vars(npu).update(manual_seed=torch.manual_seed, manual_seed_all=torch.manual_seed)
    with (
        mock.patch.object(torch, "npu", npu, create=True),
        mock.patch.object(torch.Tensor, "npu", _to_npu, create=True),
        mock.patch.object(torch.Tensor, "is_npu", property(_is_on_device), create=True),
        _NpuDevice(),
    ):
        yield
