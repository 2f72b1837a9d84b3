"""The `vf` operations with which integers of 32 bits make up wider ones. Each has two results."""

from __future__ import annotations

from typing import Any

from npujax.ops.dtypes import I32, U32, U64
from npujax.pypto.vf import masking
from npujax.pypto.vf.calls import Call, Handler
from npujax.pypto.vf.registers import Mask, Register

_WORDS = (I32, U32)


def _mull(call: Call, src0: Any, src1: Any, preg: Any, mode: Any = None) -> tuple[Register, Register]:
    """Return the low and the high halves of the products."""
    build = call.build
    first = call.source(src0, _WORDS)
    masking.require_zeroing(call, mode)
    active = call.mask(preg).active(build, U32.itemsize)
    a = first.read(build)
    b = call.register(src1, "its second source").read(build, first.dtype)
    low = masking.filled(build, active, build.apply("mul", a, b))
    high = masking.filled(build, active, build.apply("mul_hi", a, b))
    return Register.of(low), Register.of(high)


def _addc(
    call: Call, src0: Any, src1: Any, carry_src: Any, preg: Any, mode: Any = None
) -> tuple[Mask, Register]:
    """Return the carries and the sums."""
    build = call.build
    first = call.source(src0, _WORDS)
    masking.require_zeroing(call, mode)
    active = call.mask(preg).active(build, U32.itemsize)
    a = first.read(build, U32)
    b = call.register(src1, "its second source").read(build, U32)
    carry = call.mask(carry_src, "its carry").read(build, U32.itemsize)
    total = build.apply("add", build.cast(a, U64), build.cast(b, U64))
    total = build.apply("add", total, build.cast(carry, U64))
    carries = masking.both(build, active, build.test("gt", total, U32.limits[1]))
    sums = masking.filled(build, active, build.cast(total, first.dtype))
    return Mask.of(carries, U32.itemsize), Register.of(sums)


def _subc(
    call: Call, src0: Any, src1: Any, borrow_src: Any, preg: Any, mode: Any = None
) -> tuple[Mask, Register]:
    """Add the complement of the second source. So a set flag, in or out, means that nothing is borrowed."""
    subtrahend = call.register(src1, "its second source").operand(call.build, U32)
    return _addc(call, src0, Register.of(call.build.apply("not", subtrahend)), borrow_src, preg, mode)


HANDLERS: dict[str, Handler] = {"mull": _mull, "addc": _addc, "subc": _subc}
