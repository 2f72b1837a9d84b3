"""A kernel as the compiler's pass PlanMemory sees it: instructions on buffers, in loops.

`instructions` builds this form and `placement` reads it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum


class Unit(IntEnum):
    """The hardware unit that runs an instruction. Buffers are placed in this order of their units."""

    DMA = 0
    VECTOR = 1
    SCALAR = 2


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    size: int  # in bytes
    copies: int = 1  # 2 if it is double-buffered


@dataclass(frozen=True)
class Instruction:
    unit: Unit
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    scratch: tuple[Buffer, ...] = ()
    may_overwrite: tuple[Buffer, ...] = ()  # the inputs whose storage the result may reuse


@dataclass(frozen=True, eq=False)
class Block:
    """A function's body, or a loop's."""

    steps: list[Instruction | Block] = field(default_factory=list)
