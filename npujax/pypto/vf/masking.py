"""Emits what a mask means: inactive lanes take no part in a computation, and become zero or stay."""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager
from typing import Any

from npujax.kernel import ir
from npujax.kernel.builder import FALSE, TRUE
from npujax.ops.dtypes import BOOL, I32
from npujax.pypto.builder import Builder
from npujax.pypto.vf import rows
from npujax.pypto.vf.calls import Call
from npujax.pypto.vf.enums import MergeMode
from npujax.pypto.vf.registers import ZEROS, Mask, Register

EVERY_BIT = Mask.of(TRUE, 1)

_MERGING_OPERATIONS = ("add", "max", "min", "full", "move", "copy")


def mask_or_all(call: Call, preg: Any) -> Mask:
    """Return a mask that the call may leave out."""
    return EVERY_BIT if preg is None else call.mask(preg)


def only_in(build: Builder, active: ir.Value) -> AbstractContextManager[None]:
    """Run what the block emits only in the active lanes. Its results hold anything in the others.

    What its operands hold there raises no fault, calls for no exact run, and reaches no derivative.
    """
    return contextlib.nullcontext() if active == TRUE else build.where(active)


def filled(build: Builder, active: ir.Value, value: ir.Value, filling: float = 0) -> ir.Value:
    """Return the value with a constant in its inactive lanes."""
    return value if active == TRUE else build.select(active, value, ir.Const(filling, value.dtype))


def both(build: Builder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Return where two sets of flags both hold."""
    if FALSE in (first, second):
        return FALSE
    if first == TRUE:
        return second
    if second == TRUE:
        return first
    return build.apply("and", first, second)


def chosen(build: Builder, mask: Mask, register: Register, otherwise: rows.Row = ZEROS) -> Register:
    """Return a register's active lanes, and other bytes in the rest. Floats stay floats under any label."""
    width = register.dtype.itemsize
    flags = mask.row[::width]
    if not any(flags):
        return register.with_row(otherwise)
    if rows.are_all_set(flags):
        return register
    dtype = rows.held_type(register.row + otherwise)
    if dtype is None or dtype.itemsize > width:
        dtype = register.dtype
    active = rows.read(build, rows.repeated(flags, 1, width // dtype.itemsize), BOOL)
    result = build.select(active, register.operand(build, dtype), rows.operand(build, otherwise, dtype))
    return register.with_row(rows.row_of(result))


def kept_bytes(call: Call, mask: Mask, mode: Any, width: int) -> rows.Row:
    """Return what the inactive lanes of a result hold: zeros or, with MERGING, the assigned name's bytes."""
    if call.option(mode, MergeMode.ZEROING, "mode") is MergeMode.ZEROING:
        return ZEROS
    if call.name not in _MERGING_OPERATIONS:
        raise _no_merging(call)
    if isinstance(call.previous, Register):
        return call.previous.row
    if not rows.are_all_set(mask.row[::width]):
        call.outermost.merged_while_unset.add(call.target)
        problem = "keeps the inactive lanes of the name that it assigns, but that holds no register yet"
        call.build.warn("uninitialized", f"vf.{call.name} {problem}")
    return ZEROS


def require_zeroing(call: Call, mode: Any) -> None:
    if call.option(mode, MergeMode.ZEROING, "mode") is not MergeMode.ZEROING:
        raise _no_merging(call)


def _no_merging(call: Call) -> Exception:
    hint = "only add, max, min, full and move have it; follow this operation with vf.select"
    return call.refuse("type", "does not take MergeMode.MERGING", hint)


def accumulator(call: Call) -> Register:
    """Return the register that the assigned name holds, which is an operand of the call."""
    if not isinstance(call.previous, Register):
        hint = "set that name first, for example with vf.full(0, dtype=...)"
        raise call.refuse("usage", "reads the name that it assigns, but that holds no register yet", hint)
    return call.previous


def warn_in_lanes(build: Builder, flags: ir.Value, size: int, code: str, message: str, hint: str) -> None:
    """Have a check report the first of `size` lanes whose flag is set. Its number fills the `{}`."""
    lanes = build.iota(I32, (size,), 0)
    if flags.shape != lanes.shape:  # one flag serves for all lanes
        flags = build.apply("and", flags, build.test("ge", lanes, 0))
    build.probe(flags, code, message, (lanes,), hint)
