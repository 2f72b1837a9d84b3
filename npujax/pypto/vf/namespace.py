"""The name `vf`, and the way from a call of one of its operations to the handler."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from npujax.pypto.types import Intrinsic, namespace
from npujax.pypto.vf import (
    address_registers,
    aligned,
    arithmetic,
    carries,
    casts,
    comparisons,
    indexed,
    logic,
    masks,
    movements,
    reductions,
    squeezing,
    unaligned,
)
from npujax.pypto.vf.calls import Call, Handler
from npujax.pypto.vf.registers import Register

PREFIX = "Vf."  # of the name of each `Intrinsic`

_ACCESSES = (address_registers, aligned, indexed, unaligned)
_COMPUTATIONS = (arithmetic, carries, casts, comparisons, logic, masks, movements, reductions, squeezing)
HANDLERS: dict[str, Handler] = {
    name: handler for family in (*_ACCESSES, *_COMPUTATIONS) for name, handler in family.HANDLERS.items()
}

Vf = namespace("Vf", {name: Intrinsic(PREFIX + name) for name in HANDLERS})

# Some of the vendor's pages call a parameter otherwise than its handler does.
_KEYWORD_ALIASES = {
    "arange": {"order": "index_order"},
    "muls": {"src0": "src", "scaler": "scalar"},
    "reduce_max": {"mode": "merge_mode"},
    "reduce_min": {"mode": "merge_mode"},
    "reduce_sum": {"mode": "merge_mode"},
    "squeeze": {"mode": "gather_mode"},
    "unsqueeze": {"preg": "mask"},
}

_signature = functools.cache(inspect.signature)


def operate(call: Call, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """Emit an operation, and return its result.

    Every operation takes `dtype=`. Unless its handler has that parameter, it relabels the source registers.
    """
    handler = HANDLERS[call.name]
    signature = _signature(handler)
    keywords = dict(keywords)
    for alias, name in _KEYWORD_ALIASES.get(call.name, {}).items():
        if alias in keywords and name not in keywords:
            keywords[name] = keywords.pop(alias)
    if "dtype" in keywords and "dtype" not in signature.parameters:
        dtype = keywords.pop("dtype")
        arguments = [_relabelled(call, value, dtype) for value in arguments]
        keywords = {name: _relabelled(call, value, dtype) for name, value in keywords.items()}
    bound = call.build.bind(f"vf.{call.name}", signature, [call, *arguments], keywords)
    return handler(*bound.args, **bound.kwargs)


def _relabelled(call: Call, value: Any, dtype: Any) -> Any:
    return call.labelled(value, dtype) if isinstance(value, Register) else value
