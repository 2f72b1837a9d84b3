"""The three answers to the question whether a legal order of atomics gives a device's outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from npujax.golden.numbers import Array
from npujax.kernel.analysis import Analysis


@dataclass(frozen=True, eq=False)
class Replay:
    """A legal order, as a kernel whose atomics give what they give in that order."""

    analysis: Analysis  # its outputs start with those of the original kernel
    arrays: tuple[Any, ...]  # the original arguments, and then the tables that hold the order
    outputs: tuple[Array, ...]  # one for each output of the original kernel


@dataclass(frozen=True, eq=False)
class NoOrder:
    """No legal order gives the device's values."""

    reason: str
    output: int  # a position in `analysis.outputs`
    elements: Array  # flat indices into that output, of the elements that show it


@dataclass(frozen=True)
class Undecided:
    """No order was found, and none was ruled out."""

    reason: str
