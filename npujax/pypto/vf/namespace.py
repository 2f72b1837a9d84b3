"""The name `vf`, and the handler of each of its operations."""

from __future__ import annotations

import functools
from typing import Any

from npujax.pypto.types import Intrinsic, namespace
from npujax.pypto.vf import aligned, indexed, operations, unaligned
from npujax.pypto.vf.calls import MemoryCall
from npujax.pypto.vf.registers import Handler, Register

PREFIX = "Vf."  # of the name of each `Intrinsic`


@functools.wraps(operations.HANDLERS["squeeze"])
def _squeeze(call: MemoryCall, *arguments: Any, **keywords: Any) -> Register:
    result: Register = operations.HANDLERS["squeeze"](call, *arguments, **keywords)
    if result.squeezed_bytes is not None:
        unaligned.note_squeeze(call, result.squeezed_bytes)
    return result


HANDLERS: dict[str, Handler] = {
    **operations.HANDLERS,
    **aligned.HANDLERS,
    **unaligned.HANDLERS,
    **indexed.HANDLERS,
    "squeeze": _squeeze,
}

Vf = namespace("Vf", {name: Intrinsic(PREFIX + name) for name in HANDLERS})
