"""Defines a *hypothesis*: a possible cause of a mismatch, with a run that gives the values it leads to."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from npujax.golden.numbers import Array
from npujax.ops.modes import Rounding

Outputs = Sequence[Array]
Run = Callable[[], Outputs]
# How the device must show the changes that a run predicts.
#   bits: it has exactly the predicted values.
#   near: it has the large changes, to within a rounding error or 1/256 of each change.
#   rough: it matches by `bits`, or has the large changes to within 1/16 of each.
#   partly: it has them as in `rough` wherever it has changed as much, which may be in one tile alone.
#   places: it differs from the golden in the predicted elements, with any values.
Match = Literal["bits", "near", "rough", "partly", "places"]

MOST_SITES = 4  # casts, sums or magnifiers that are tried one by one
MOST_PARTS = 128  # tiles, cores or blocks that are left out in turn
NUDGES = (-1, 1, -2, 2, -4, 4)  # the ULP by which a magnifier's operand is moved, one run for each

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
DROPPED = "{} is dropped: the value is used without being rounded to {}"
NAN_CAST = "a NaN reaches {}; the integer that it becomes is not defined, and the golden assumes 0"
NAN_STAND_IN = 100  # any number would do that every integer type holds, and that no rounding makes 0


@dataclass(frozen=True, eq=False)
class Hypothesis:
    code: str  # the kind of cause, as the JSON output names it
    text: str  # the cause, as the summary states it
    runs: Sequence[Run]  # only a magnifier has several, and each element may come from any of them
    match: Match = "bits"


def hypothesis(
    code: str, text: str, run: Callable[..., Outputs], *arguments: object, **named: object
) -> Hypothesis:
    """Return a hypothesis whose one run is `run` with these arguments, and which must match bit for bit."""
    return Hypothesis(code, text, [functools.partial(run, *arguments, **named)])


def contraction(rerun: Callable[..., Outputs], is_on: bool) -> Hypothesis:
    """Return the hypothesis that the device has the other setting of `contract`."""
    text = "multiplies and adds round apart (--no-contract)" if is_on else f"{FUSED} (--contract)"
    return hypothesis("contract", text, rerun, contract=not is_on)


def saturation(rerun: Callable[..., Outputs], is_on: bool) -> Hypothesis:
    """Return the hypothesis that the device has the other setting of `saturate`."""
    text = "floats saturate in place of overflowing (--saturate)"
    if is_on:
        text = "floats overflow to infinity (--no-saturate)"
    return hypothesis("saturate", text, rerun, saturate=not is_on)
