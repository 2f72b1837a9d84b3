"""The members of `torch.npu` that need no torch: one device, with the target's name and cores."""

from __future__ import annotations

import contextlib
from types import SimpleNamespace
from typing import Any

from npujax.compat.streams import CurrentStream, Event, Stream
from npujax.targets import Target

SOC_VERSION = 260  # what torch_npu reports for an Ascend 950

_WITHOUT_EFFECT = (
    "empty_cache",
    "init",
    "reset_peak_memory_stats",
    "set_compile_mode",
    "set_device",
    "set_option",
    "synchronize",
)


def core_counts(target: Target) -> dict[str, int]:
    return {"vector_core_num": target.vector_cores, "cube_core_num": target.vector_cores // 2}


def members(target: Target) -> dict[str, Any]:
    name = target.name.replace("Ascend910_", "Ascend950PR_")
    properties = SimpleNamespace(name=name, **core_counts(target))
    current = CurrentStream()
    return {
        **dict.fromkeys(_WITHOUT_EFFECT, lambda *arguments, **keywords: None),
        "config": SimpleNamespace(allow_internal_format=True),
        "conv": SimpleNamespace(allow_hf32=False),
        "matmul": SimpleNamespace(allow_hf32=False),
        "current_device": lambda: 0,
        "device": contextlib.nullcontext,
        "device_count": lambda: 1,
        "get_device_limit": lambda device=None: core_counts(target),
        "get_device_name": lambda device=None: name,
        "get_device_properties": lambda device=None: properties,
        "get_soc_version": lambda: SOC_VERSION,
        "is_available": lambda: True,
        "is_bf16_supported": lambda: True,
        "is_initialized": lambda: True,
        "Event": Event,
        "Stream": Stream,
        "current_stream": lambda device=None: current.stream,
        "default_stream": lambda device=None: current.default,
        "get_stream_limit": lambda stream: core_counts(target),
        "set_stream": current.set,
        "stream": current.set_within,
    }
