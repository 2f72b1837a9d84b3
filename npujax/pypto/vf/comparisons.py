"""The `vf` operations that compare the lanes of a register with another's or with a scalar."""

from __future__ import annotations

from functools import partial
from typing import Any

from npujax.pypto.operation import ALL
from npujax.pypto.vf import masking
from npujax.pypto.vf.calls import Call, Handler
from npujax.pypto.vf.registers import Mask, Register


def _compare(op: str, call: Call, a: Any, b: Any, preg: Any, cmp_dtype: Any = None) -> Mask:
    build = call.build
    first = call.source(_compared_as(call, call.register(a), cmp_dtype), ALL)
    dtype = first.dtype
    left = first.operand(build)
    right = b.operand(build, dtype) if isinstance(b, Register) else call.scalar(b, dtype)
    active = call.mask(preg).active(build, dtype.itemsize)
    with masking.only_in(build, active):
        flags = build.test(op, left, right)
    return Mask.of(masking.both(build, active, flags), dtype.itemsize)


def _compared_as(call: Call, register: Register, cmp_dtype: Any) -> Register:
    """Return the register under a label as wide as `cmp_dtype`, which does not choose the signedness."""
    labelled = call.labelled(register, cmp_dtype)
    if register.dtype not in ALL or register.storage:
        return labelled
    if labelled.dtype.itemsize == register.dtype.itemsize:
        return register
    if labelled.dtype.is_float or register.dtype.is_float:
        return labelled
    is_signed = register.dtype.kind == "int"
    return Register(register.row, labelled.dtype.signed if is_signed else labelled.dtype.unsigned)


HANDLERS: dict[str, Handler] = {op: partial(_compare, op) for op in ("eq", "ne", "lt", "le", "gt", "ge")}
