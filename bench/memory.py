"""Measures the memory that a call takes, on Linux."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _megabytes(field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def peak_megabytes(call: Callable[[], Any]) -> float:
    """How far resident memory rises during the call. Its results count, and its arguments do not.

    Blocks below 32 MB may come unseen from memory that XLA's threads have kept, so this is for large arrays.
    """
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse, unseen, what earlier ones have freed
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
    before = _megabytes("VmRSS")
    call()
    return _megabytes("VmHWM") - before
