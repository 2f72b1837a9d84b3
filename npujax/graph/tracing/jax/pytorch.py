"""Recognises a PyTorch function from the way in which JAX fails to trace it.

Users often give `trace` their PyTorch reference, and JAX's own errors do not say what is wrong with that.
PyTorch is never imported here: if the user has not loaded it, the function is not taken for one of its own.
"""

import os
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

_MISSING_ATTRIBUTE = re.compile(r"Tracer'? (?:object )?has no attribute '?(\w+)")
# What a TypeError says when a tensor, a type or a keyword of PyTorch meets a JAX array.
_TYPE_ERROR = re.compile(
    r"\bTensor\b|\btorch\.|invalid combination of arguments|expected np\.ndarray"
    r"|argument '(?:dim|keepdim|unbiased)'"
)
# Methods that JAX arrays have too, called as only PyTorch allows: x.size(0), x.view(-1), x.repeat(2, 1, 1).
_METHOD_CALL = re.compile(
    r"(?<!np)\.(?:size\("
    r"|(?:view|flatten)\(-?\d"
    r"|view\((?:[^()]|\([^()]*\))*,"
    r"|repeat\([^(),=]*,[^(),=]*,[^(),=]*[,)])"
)


def source_folders() -> tuple[str, ...]:
    """Return the folders of PyTorch's source, each with a final separator; none if it is not loaded."""
    return tuple(path + os.sep for path in getattr(sys.modules.get("torch"), "__path__", ()))


def is_cause(fn: Callable[..., Any], problem: Exception, line: str) -> bool:
    """Whether tracing `fn` raised `problem`, at the user's `line`, because `fn` is written for PyTorch."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    package = str(getattr(fn, "__module__", "")).partition(".")[0]
    if package == "torch" or isinstance(getattr(fn, "__self__", fn), torch.nn.Module):
        return True
    frames = traceback.extract_tb(problem.__traceback__)
    if any(frame.filename.startswith(source_folders()) for frame in frames):
        return True
    missing = _MISSING_ATTRIBUTE.search(str(problem))
    if missing:
        return hasattr(torch.Tensor, missing[1])
    if isinstance(problem, TypeError) and _TYPE_ERROR.search(str(problem)):
        return True
    return bool(_METHOD_CALL.search(line))
