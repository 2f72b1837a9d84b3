"""What is known at one point of a kernel while it is planned."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from npujax.diagnostics import Location
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.buffers import Buffer
from npujax.simt.declined import Declined
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.indices import Axes, Axis, StaticIndex, union
from npujax.simt.dense.values import Value, Values, of_array

# The places of axes. A loop adds its depth to `SERIAL`, and to `OUTER` or `INNER`.
SERIAL, OUTER, BLOCK, THREAD, INNER, ROW, COLUMN = -2000, -1000, 0, 1, 1000, 2000, 2001


def is_element(axis: Axis) -> bool:
    """Whether an axis runs over the elements of an array variable, and not over lanes or iterations."""
    return axis.place > (INNER + ROW) // 2


def element_axes(shape: ir.Shape) -> Axes:
    """Return the axes of an array's elements. They end at `COLUMN`, so that shapes broadcast as in NumPy."""
    first = COLUMN + 1 - len(shape)
    return tuple(Axis(first + number, size) for number, size in enumerate(shape))


class Unsuitable(Exception):
    """A statement that this engine cannot run. Its launch, or else the kernel, is left to the grid."""

    def __init__(self, at: Location, reason: str) -> None:
        self.declined = Declined(reason, at)


class NeedsMemory(Exception):
    """A tile is read whose contents are not simply those of one earlier write."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer


@dataclass(frozen=True)
class LaunchConfig:
    """What a plan depends on besides the kernel."""

    blocks: int
    constants: tuple[tuple[ir.Var, int], ...]  # the specialisation constants, with their values
    max_trips: int  # of a `for` loop; any more are a fault
    step: int | None  # lanes whose temporaries stay in the cache; None where larger steps are better


class Binding(NamedTuple):
    value: Value
    mask: Condition  # the lanes that may read it


class Register(NamedTuple):
    """A tile's contents, kept as a value in place of UB."""

    start: StaticIndex  # the address of its first element
    strides: tuple[int, ...]
    valid: tuple[Value, ...]
    mask: Condition  # the blocks that wrote it
    value: Array
    end: StaticIndex  # no element lies beyond it


@dataclass(kw_only=True)
class State(Values):
    analysis: Analysis
    config: LaunchConfig
    evaluate: Callable[[State, ir.Body], None]
    fuel: Iterator[int]  # an item for each statement that may yet be planned
    in_memory: frozenset[Buffer]  # the other buffers of UB live in `registers`
    grid: Axes
    loops: Axes = ()  # outermost first
    depth: int = 0  # of loops
    is_repeated: bool = False  # inside a loop that runs step by step
    is_dry: bool = False  # only integers are followed, and the nodes are thrown away
    # Inside an instruction: so many rows and columns of its arrays can reach a result.
    element_limits: tuple[int, ...] = ()
    variables: dict[ir.Var, Binding] = field(default_factory=dict)
    exits: dict[ir.Label, Condition] = field(default_factory=dict)
    registers: dict[Buffer, tuple[Register, ...]] = field(default_factory=dict)

    def fork(self) -> State:
        """A copy for a nested body, or for a try that may be dropped."""
        return dataclasses.replace(
            self,
            body=[],
            masks=dict(self.masks),
            variables=dict(self.variables),
            exits={},
            registers=dict(self.registers),
        )

    @property
    def order(self) -> Axes:
        """The axes of arrays here, in the order in which the lanes of one statement act."""
        return tuple(axis for axis in (*self.loops, *self.grid) if axis.size > 1 and not axis.is_serial)

    @property
    def lanes(self) -> Axes:
        return union(self.order)

    @property
    def block(self) -> Axis:
        return self.grid[0]

    def axes_of(self, shape: ir.Shape) -> Axes:
        """Return the axes of an array variable's elements, cut to `element_limits`."""
        limits = dict(zip((ROW, COLUMN), self.element_limits, strict=False))
        return tuple(
            Axis(place, min(size, limits.get(place, size))) for place, size, _ in element_axes(shape)
        )

    def has(self, value: ir.Value) -> bool:
        return isinstance(value, ir.Const) or value in self.variables

    def get(self, value: ir.Value) -> Value:
        if isinstance(value, ir.Const):
            return self.constant(value)
        if value in self.variables:
            return self.variables[value].value
        if self.is_dry:
            return of_array(Array(value.dtype))
        raise Unsuitable(self.at, "it reads a variable that no active lane has set")

    def condition(self, value: ir.Value) -> Condition:
        found = self.get(value)
        assert isinstance(found, Condition)
        return found

    def operand(self, value: ir.Value) -> Array:
        return self.array(self.get(value), value.dtype)

    def define(self, variable: ir.Var, value: Value) -> None:
        self.variables[variable] = Binding(value, self.mask)

    def assign(self, variable: ir.Var, value: Value) -> None:
        """The arms of a branch may each assign a variable that nothing has defined."""
        old, before = self.variables.get(variable, (value, self.mask))
        readers = self.mask.shared_with(before)
        self.variables[variable] = Binding(
            self.select(self.mask.beyond(readers), variable.dtype, value, old), readers
        )

    def cells(self, buffer: Buffer) -> int:
        if buffer.is_on_chip:
            return self.config.blocks * buffer.bytes // buffer.cell.itemsize
        return math.prod(buffer.allocations[0].shape)
