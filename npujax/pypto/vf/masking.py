"""Emits what a mask means: inactive lanes take no part in a computation, and become zero or stay."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npujax.diagnostics import Diagnostic
from npujax.kernel import ir
from npujax.kernel.builder import FALSE, TRUE
from npujax.ops.dtypes import I32
from npujax.pypto.builder import Builder
from npujax.pypto.vf import rows
from npujax.pypto.vf.enums import MergeMode
from npujax.pypto.vf.registers import REGISTER_BYTES, Call, Mask, Register

MERGING_OPERATIONS = ("add", "max", "min", "full", "move", "copy")
EVERY_BIT = Mask.of(TRUE, 1)
ZEROS = rows.zeros(REGISTER_BYTES)


def computed(build: Builder, active: ir.Value, formula: Callable[..., ir.Value], *operands: Any) -> ir.Value:
    """Return `formula(*operands)` in the active lanes, and anything in the others.

    What the others hold raises no fault, calls for no exact run, and reaches no derivative.
    """
    if active == TRUE:
        return formula(*operands)
    with build.where(active):
        return formula(*operands)


def replaced_if(
    build: Builder, condition: ir.Value, value: ir.Value, other: Callable[[], ir.Value]
) -> ir.Value:
    """Return `other()` if a scalar condition holds, and else `value`. Folding drops the arm not taken."""
    result = build.copy(value)
    with build.when(condition):
        build.emit(ir.Assign, result, other())
    return result


def filled(build: Builder, active: ir.Value, value: ir.Value, filling: float = 0) -> ir.Value:
    """Return the value with a constant in its inactive lanes."""
    return value if active == TRUE else build.select(active, value, ir.Const(filling, value.dtype))


def both(build: Builder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Return where two sets of flags both hold."""
    if FALSE in (first, second):
        return FALSE
    if TRUE in (first, second):
        return second if first == TRUE else first
    return build.apply("and", first, second)


def chosen(build: Builder, mask: Mask, register: Register, otherwise: rows.Row = ZEROS) -> Register:
    """Return a register's active lanes, and other bytes in the rest. Floats stay floats under any label."""
    width = register.dtype.itemsize
    flags = mask.row[::width]
    if not any(flags):
        return register.with_row(otherwise)
    if all(flag == (TRUE, 0) for flag in flags):
        return register.with_row(register.row)
    dtype = rows.held_type(register.row + otherwise)
    if dtype is None or dtype.itemsize > width:
        dtype = register.dtype
    active = rows.read(build, rows.repeated(flags, 1, width // dtype.itemsize), TRUE.dtype)
    options = (rows.operand(build, row, dtype) for row in (register.row, otherwise))
    return register.with_row(rows.row_of(build.select(active, *options)))


def kept_bytes(call: Call, mask: Mask, mode: Any, width: int) -> rows.Row:
    """Return what the inactive lanes of a result hold: zeros or, with MERGING, the assigned name's bytes."""
    if call.option(mode, MergeMode.ZEROING, "mode") is MergeMode.ZEROING:
        return ZEROS
    if call.name not in MERGING_OPERATIONS:
        hint = "only add, max, min, full and move have it; follow this operation with vf.select"
        raise call.refuse("type", "does not take MergeMode.MERGING", hint)
    if isinstance(call.previous, Register):
        return call.previous.row
    if any(flag != (TRUE, 0) for flag in mask.row[::width]):
        problem = "keeps the inactive lanes of the name that it assigns, but that holds no register yet"
        call.build.warn("uninitialized", f"vf.{call.name} {problem}; they are zero here")
    return ZEROS


def require_zeroing(call: Call, mode: Any) -> None:
    kept_bytes(call, EVERY_BIT, mode, 1)


def accumulator(call: Call) -> Register:
    """Return the register that the assigned name holds, which is an operand of the call."""
    if not isinstance(call.previous, Register):
        hint = "set that name first, for example with vf.full(0, dtype=...)"
        raise call.refuse("usage", "reads the name that it assigns, but that holds no register yet", hint)
    return call.previous


def warn_where(build: Builder, flags: ir.Value, size: int, describe: Callable[[int], Diagnostic]) -> None:
    """Have a check report the first of `size` lanes whose flag is set."""
    lanes = build.iota(I32, (size,), 0)
    in_every_lane = build.apply("and", flags, build.test("ge", lanes, 0)) if flags.shape != (size,) else flags
    with build.where(in_every_lane):
        build.emit(ir.Probe, (lanes,), describe)
