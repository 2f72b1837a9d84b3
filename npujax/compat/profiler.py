"""The members of `torch_npu.profiler`. npujax does not model time, so nothing is recorded or written."""

from __future__ import annotations

from enum import Enum
from typing import Any


def _ignored(*arguments: Any, **keywords: Any) -> None:
    """Do nothing."""


class _Profile:
    """A profile that stays empty. It never calls `on_trace_ready`."""

    __init__ = __exit__ = start = stop = step = _ignored
    add_metadata = add_metadata_json = _ignored
    export_chrome_trace = export_stacks = export_memory_timeline = _ignored

    def __enter__(self) -> _Profile:
        return self


_ENUMERATIONS = {
    "ProfilerActivity": "CPU NPU",
    "ProfilerAction": "NONE WARMUP RECORD RECORD_AND_SAVE",
    "ProfilerLevel": "Level_none Level0 Level1 Level2",
    "ExportType": "Text Db",
    "HostSystem": "CPU MEM DISK NETWORK OSRT",
    "AiCMetrics": (
        "AiCoreNone PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB MemoryAccess "
        "ResourceConflictRatio L2Cache"
    ),
}
MEMBERS: dict[str, Any] = {
    "profile": _Profile,
    "_ExperimentalConfig": _ignored,
    "schedule": lambda *arguments, **keywords: _ignored,
    "tensorboard_trace_handler": lambda *arguments, **keywords: _ignored,
    **{name: Enum(name, members) for name, members in _ENUMERATIONS.items()},
}
