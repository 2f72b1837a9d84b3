"""Supplies `pypto_pro`, `pypto` and `torch_npu` for the length of a `with` block."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import npujax.language
from npujax.compat import profiler, scale_words, torch_casts
from npujax.compat.importing import once_imported
from npujax.compat.missing_names import any_name_importable
from npujax.compat.streams import Event, Stream
from npujax.pypto.types import NpuArch, TilingKeyField
from npujax.runtime.kernels.errors import CLASSES
from npujax.runtime.kernels.jit import launching_with
from npujax.targets import Target

SOC_VERSION = 260  # what torch_npu reports for an Ascend 950


def _module(name: str, **members: Any) -> ModuleType:
    module = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(members)
    return module


def _device_module(target: Target) -> ModuleType:
    default_stream = Stream()
    cores = target.vector_cores
    name = target.name.replace("Ascend910_", "Ascend950PR_")
    properties = SimpleNamespace(name=name, vector_core_num=cores, cube_core_num=cores // 2)
    return _module(
        "torch_npu.npu",
        Event=Event,
        default_stream=lambda device=None: default_stream,
        device=contextlib.nullcontext,
        get_device_properties=lambda device=None: properties,
        Stream=Stream,
        current_device=lambda: 0,
        current_stream=lambda device=None: default_stream,
        device_count=lambda: 1,
        empty_cache=lambda: None,
        get_device_name=lambda device=None: name,
        get_soc_version=lambda: SOC_VERSION,
        get_stream_limit=lambda stream: {"vector_core_num": cores, "cube_core_num": cores // 2},
        is_available=lambda: True,
        set_device=lambda device: None,
        set_compile_mode=lambda **modes: None,
        set_stream=lambda stream: None,
        config=SimpleNamespace(allow_internal_format=True),
        stream=contextlib.nullcontext,
        synchronize=lambda device=None: None,
    )


def _modules(target: Target) -> dict[str, ModuleType]:
    npu = _device_module(target)
    cores = target.vector_cores
    info = SimpleNamespace(
        soc_version=NpuArch.DAV_3510.name,
        core_num=cores // 2,
        cube_core_num=cores // 2,
        vector_core_num=cores,
    )
    profiling = _module("torch_npu.profiler", **profiler.MEMBERS)
    platform = _module("pypto_pro.runtime.platform", NpuArch=NpuArch, get_platform_info=lambda: info)
    tilingkey = _module("pypto_pro.runtime.tilingkey", TilingKeyField=TilingKeyField)
    runtime = _module("pypto_pro.runtime", platform=platform, tilingkey=tilingkey)
    errors = _module("pypto_pro._errors", **CLASSES)
    others = (
        errors,
        profiling,
        _module("pypto_pro", language=npujax.language, runtime=runtime, _errors=errors),
        _module("pypto", options=lambda **compiler_options: lambda function: function),
        _module("torch_npu", npu=npu, profiler=profiling, **torch_casts.MEMBERS, **scale_words.MEMBERS),
    )
    named = {module.__name__: module for module in (npu, platform, tilingkey, runtime, *others)}
    return named | {"pypto_pro.language": npujax.language}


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
        undo.callback(
            sys.modules.update, {name: sys.modules[name] for name in modules if name in sys.modules}
        )
        for name, module in modules.items():
            sys.modules[name] = module
            undo.callback(sys.modules.pop, name, None)
        of_pypto = [module for name, module in modules.items() if name.startswith("pypto_pro")]
        undo.enter_context(any_name_importable(of_pypto))
        yield
