"""Supplies `pypto_pro`, `pypto` and `torch_npu` for the length of a `with` block."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import npujax.language
from npujax.compat import npu_members, profiler, scale_words, torch_casts
from npujax.compat.importing import once_imported
from npujax.compat.missing_names import PlatformInfo, any_name_usable
from npujax.pypto.types import NpuArch, TilingKeyField
from npujax.runtime.kernels.errors import CLASSES
from npujax.runtime.kernels.jit import launching_with
from npujax.targets import Target


def _module(name: str, members: dict[str, Any]) -> ModuleType:
    module = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(members)
    return module


class _CompilerOptions(contextlib.nullcontext[None]):
    """`pypto.options`, which has no effect as a decorator or in a `with`."""

    def __init__(self, **options: Any) -> None:
        super().__init__()

    def __call__(self, function: Any) -> Any:
        return function


def _modules(target: Target) -> dict[str, ModuleType]:
    """Return each stand-in by the name under which it is imported."""
    counts = npu_members.core_counts(target)
    info = PlatformInfo(soc_version=NpuArch.DAV_3510.name, core_num=counts["cube_core_num"], **counts)
    members: dict[str, dict[str, Any]] = {
        "pypto": {"options": _CompilerOptions},
        "pypto_pro": {},
        "pypto_pro._errors": CLASSES,
        "pypto_pro.runtime": {},
        "pypto_pro.runtime.platform": {"NpuArch": NpuArch, "get_platform_info": lambda: info},
        "pypto_pro.runtime.tilingkey": {"TilingKeyField": TilingKeyField},
        "torch_npu": torch_casts.MEMBERS | scale_words.MEMBERS,
        "torch_npu.npu": npu_members.members(target),
        "torch_npu.profiler": profiler.MEMBERS,
    }
    modules = {name: _module(name, own) for name, own in members.items()}
    modules["pypto_pro.language"] = npujax.language
    for name, module in modules.items():
        parent, _, short_name = name.rpartition(".")
        if parent:
            setattr(modules[parent], short_name, module)
    return modules


@contextlib.contextmanager
def stand_ins(*, torch_on_demand: bool = False, **options: Any) -> Iterator[None]:
    """Supply the vendor's modules, and give each launch `options`. Afterwards the process is as it was.

    torch takes seconds to import. On demand, it gets its device only if this thread imports it in the block.
    """
    with contextlib.ExitStack() as undo:
        target = undo.enter_context(launching_with(**options)).chip
        modules = _modules(target)

        def add_device() -> None:
            from npujax.compat import torch_formats, torch_graphs
            from npujax.compat.torch_device import npu_device

            vars(modules["torch_npu.npu"]).update(torch_graphs.MEMBERS)
            vars(modules["torch_npu"]).update(torch_formats.MEMBERS)
            undo.enter_context(npu_device(modules["torch_npu.npu"]))

        if torch_on_demand:
            undo.enter_context(once_imported("torch", add_device))
        elif importlib.util.find_spec("torch"):
            add_device()
        replaced = {name: sys.modules[name] for name in modules if name in sys.modules}
        undo.callback(sys.modules.update, replaced)
        for name, module in modules.items():
            sys.modules[name] = module
            undo.callback(sys.modules.pop, name, None)
        undo.enter_context(any_name_usable(modules))
        yield
