"""The ways in which a statement can fail at run time, and their messages."""

from __future__ import annotations

from enum import IntEnum

from npujax.diagnostics import Diagnostic, diagnostic
from npujax.kernel import ir

UNLOCATED = 0  # the site of a fault that the dense engine has met and the grid has not


class Fault(IntEnum):
    OWN = 0  # a `Require` is false, a barrier diverges, or a loop or a wait is stuck
    TOO_MANY_STEPS = 1
    TOO_MANY_GRADIENT_STEPS = 2


def describe_fault(statement: ir.Statement, fault: Fault, values: list[int], in_launch: bool) -> Diagnostic:
    """Return the diagnostic, given the values that the failing lane has reported."""
    if fault is Fault.TOO_MANY_STEPS:
        return _too_many_steps(statement, values[0])
    if fault is Fault.TOO_MANY_GRADIENT_STEPS:
        message = f"differentiating this takes more than {values[0]} steps"
        return diagnostic("limit", message, statement.at, help="raise the option max_gradient_steps")
    lane = "thread" if in_launch else "block"
    match statement:
        case ir.Require():
            return _unmet(statement, values)
        case ir.Barrier():
            message = f"this {lane} does not reach the barrier, at which {values[0]} others wait"
            hint = (
                f"every {lane} must reach it equally often: look for a branch, `break` or `return` before it"
            )
            return diagnostic("barrier-divergence", message, statement.at, help=hint)
        case ir.While() | ir.For():
            message = f"this loop never ends: nothing that it tests changes, and no other {lane} can advance"
            return diagnostic("no-progress", message, statement.at)
        case ir.Sync():
            message = f"this core waits for cross-core flag {values[0]}, and no core can advance to set it"
            hint = (
                "npujax runs each core's work in order, so no set overtakes the work that a wait holds back. "
                "If the checker finds no deadlock, move the set that the other core needs above that work"
            )
            return diagnostic("no-progress", message, statement.at, help=hint, subcode="stalled-core")
    raise TypeError(f"a {type(statement).__name__} cannot fault")


def _too_many_steps(loop: ir.Statement, count: int) -> Diagnostic:
    if isinstance(loop, ir.For):
        message = f"this loop has {count:,} iterations; a bound may have wrapped around"
    else:
        message = f"this loop has not ended, and the kernel's `while` loops have run {count} iterations"
    hint = "if it does end, raise the option max_steps: `npujax run --max-steps N`, or in npujax.as_function"
    return diagnostic("no-progress", message, loop.at, help=hint)


def _unmet(require: ir.Require, values: list[int]) -> Diagnostic:
    pairs = zip(values, require.values, strict=False)
    shown = [number % 2**64 if value.dtype.kind == "uint" else number for number, value in pairs]
    message = require.message.format(*shown)
    index = tuple(shown[: require.index_rank]) or None
    return diagnostic(
        require.code, message, require.at, help=require.help, index=index, subcode=require.subcode
    )
