"""The state of the partial evaluator at one point of a kernel: its variables, axes and registers."""

from __future__ import annotations

import contextlib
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
from npujax.simt.dense.indices import Axes, Axis, StaticIndex, union, without_serial
from npujax.simt.dense.values import Emitter, Value, of_array

# The places of axes, in the order in which an array has them. A loop adds its depth to its place.
SERIAL = -2000  # the steps of a loop
OUTER = -1000  # the iterations of a vectorised loop, if they are further apart in memory than the lanes
BLOCK = 0
THREAD = 1
INNER = 1000  # the iterations of a vectorised loop, if they are closer together
ROW = 2000
COLUMN = 2001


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
    """No single register holds all that is read from a tile. Evaluation restarts with it in memory."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer


@dataclass(frozen=True)
class LaunchConfig:
    """What a dense program depends on besides the kernel."""

    blocks: int
    constants: tuple[tuple[ir.Var, int], ...]  # the specialisation constants, with their values
    max_trips: int  # the most iterations of a `for` loop; any more are a fault
    step: int | None  # the most lanes whose temporaries stay in the cache; None if larger steps are better


class Binding(NamedTuple):
    value: Value
    mask: Condition  # the lanes in which the variable has that value


class Register(NamedTuple):
    """What one write put in a tile, kept as an array so that it need not go through UB."""

    start: StaticIndex  # the address of its first element
    strides: tuple[int, ...]
    valid: tuple[Value, ...]  # the rows and columns that were written
    mask: Condition  # the blocks that wrote it
    value: Array
    end: StaticIndex  # the last address that the write may have changed


@dataclass(kw_only=True)
class State(Emitter):
    """An emitter that also tracks the IR's variables, and the loops and the launch that it is inside."""

    analysis: Analysis
    config: LaunchConfig
    evaluate: Callable[[State, ir.Body], None]  # follows a nested body
    budget: Iterator[int]  # an item for each statement that may yet be evaluated
    in_memory: frozenset[Buffer]  # the buffers of UB that are real arrays; the others live in `registers`
    grid: Axes  # the blocks and, inside a launch, the threads
    loops: Axes = ()  # outermost first
    depth: int = 0  # the number of enclosing loops
    is_repeated: bool = False  # inside a loop that runs step by step
    integers_only: bool = False  # set by `induction`, which skips other statements and drops the nodes
    # Inside an instruction: so many rows and columns of its arrays can reach a result.
    element_limits: tuple[int, ...] = ()
    variables: dict[ir.Var, Binding] = field(default_factory=dict)
    exits: dict[ir.Label, Condition] = field(default_factory=dict)  # the lanes that jumped to each label
    registers: dict[Buffer, tuple[Register, ...]] = field(default_factory=dict)  # oldest first

    def fork(self) -> State:
        """Return a copy with no nodes yet, for a nested body or for an attempt that may be dropped."""
        return dataclasses.replace(
            self,
            body=[],
            masks=dict(self.masks),
            variables=dict(self.variables),
            exits={},
            registers=dict(self.registers),
        )

    @contextlib.contextmanager
    def masked(self, mask: Condition) -> Iterator[None]:
        """Make these the active lanes for a while."""
        outside = self.mask
        self.mask = mask
        yield
        self.mask = outside

    @property
    def order(self) -> Axes:
        """The axes of arrays here, in the order in which the lanes of one statement act."""
        return without_serial(axis for axis in (*self.loops, *self.grid) if axis.size > 1)

    @property
    def lanes(self) -> Axes:
        """The same axes, in the order in which an array has them."""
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
        if self.integers_only:
            return of_array(Array(value.dtype))
        raise Unsuitable(self.at, "it reads a variable that no active lane has set")

    def condition(self, value: ir.Value) -> Condition:
        found = self.get(value)
        assert isinstance(found, Condition)
        return found

    def operand(self, value: ir.Value) -> Array:
        """Return an IR value as a run-time array."""
        return self.array(self.get(value), value.dtype)

    def define(self, variable: ir.Var, value: Value) -> None:
        self.variables[variable] = Binding(value, self.mask)

    def assign(self, variable: ir.Var, value: Value) -> None:
        """Change a variable in the active lanes. The arms of a branch may assign one that is not defined."""
        old = self.variables.get(variable, Binding(value, self.mask))
        readers = self.mask.shared_with(old.mask)
        merged = self.select(self.mask.beyond(readers), variable.dtype, value, old.value)
        self.variables[variable] = Binding(merged, readers)

    def cells(self, buffer: Buffer) -> int:
        """Return the number of cells in a buffer, with a copy for each block if it is on the chip."""
        if buffer.is_on_chip:
            return self.config.blocks * buffer.bytes // buffer.cell.itemsize
        return math.prod(buffer.allocations[0].shape)
