"""A possible cause of a mismatch, as a run that would give the device's values if it were the true one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from npujax.golden.numbers import Array
from npujax.ops.modes import Rounding

Outputs = Sequence[Array]

MOST_PIECES = 128  # tiles, cores or blocks that are left out in turn
NUDGES = (-1, 1, -2, 2, -4, 4)  # in ULP

ROUNDINGS = {
    Rounding.ROUND: "to nearest, ties away from zero",
    Rounding.TRUNC: "towards zero",
    Rounding.RINT: "to nearest, ties to even",
    Rounding.FLOOR: "down",
    Rounding.CEIL: "up",
    Rounding.ODD: "to odd",
}
FUSED = "a multiply is fused into the add that follows it, and they round once"
RECIPROCAL = "a division is a multiplication by the rounded reciprocal"
FLUSHED = "subnormals are flushed to zero"


@dataclass(frozen=True)
class Trial:
    code: str
    text: str
    runs: Callable[[], Iterable[Outputs]]
    # "bits": the one run must give the device's values. "near": it may miss them by a rounding error.
    # "any": each element may come from any of the runs.
    match: Literal["bits", "near", "any"] = "bits"


def trial(code: str, text: str, run: Callable[..., Outputs], *arguments: object, **named: object) -> Trial:
    return Trial(code, text, lambda: [run(*arguments, **named)])


def contraction(rerun: Callable[..., Outputs], is_on: bool) -> Trial:
    text = "multiplies and adds round apart (--no-contract)" if is_on else f"{FUSED} (--contract)"
    return trial("contract", text, rerun, contract=not is_on)


def saturation(rerun: Callable[..., Outputs], is_on: bool) -> Trial:
    text = (
        "overflow to infinity (--no-saturate)" if is_on else "saturate in place of overflowing (--saturate)"
    )
    return trial("saturate", f"floats {text}", rerun, saturate=not is_on)
