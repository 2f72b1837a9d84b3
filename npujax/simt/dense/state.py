"""The state of the partial evaluator at one point of a kernel: its variables, axes and registers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npujax.diagnostics import Location
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.buffers import Buffer
from npujax.simt.declined import Declined
from npujax.simt.dense.conditions import ALWAYS, NEVER, Array, Condition
from npujax.simt.dense.indices import Axes, Axis, StaticIndex
from npujax.simt.dense.lanes import Lanes, derived
from npujax.simt.dense.values import Emitter, Value, of_array

# The places of axes, in the order in which an array has them. A loop adds its depth to its place.
HISTORY = -2003  # the iterations in the history of an induction variable
SYMBOLIC = -2002  # the iterations of a loop, in a proof about all of them
STREAMED = -2001  # the steps of a loop, in an access that has been moved out of it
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


def symbolic_axis(size: int) -> Axis:
    """Return a new serial axis, which no other proof shares."""
    return derived(SYMBOLIC, size)._replace(is_serial=True)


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
    shuffles_writes: bool  # whether there is an `order_seed`
    for_derivatives: bool = False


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
    extents: tuple[int, int]  # the most rows and columns that it may have changed

    def mapped(self, change: Callable[[Any], Any]) -> Register:
        """Return it with `change` applied to its indices and its mask."""
        valid = tuple(map(change, self.valid))
        return self._replace(
            start=change(self.start), valid=valid, mask=change(self.mask), end=change(self.end)
        )


@dataclass(kw_only=True)
class State(Emitter):
    """An emitter that also tracks the IR's variables, and the loops and the launch that it is inside."""

    analysis: Analysis
    config: LaunchConfig
    evaluate: Callable[[State, ir.Body], None]  # follows a nested body
    budget: Iterator[int]  # an item for each statement that may yet be evaluated
    in_memory: frozenset[Buffer]  # the buffers of UB that are real arrays; the others live in `registers`
    most_trips: dict[ir.Label, int]  # of each loop with static bounds; all states share this
    threads: Axis | None = None  # inside a launch
    depth: int = 0  # the number of enclosing loops
    is_trial: bool = False  # its nodes may be dropped, so `layouts` makes no search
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
            variables=dict(self.variables),
            exits={},
            registers=dict(self.registers),
        )

    def scratch(self, loop: ir.For | None = None) -> State:
        """Return a fork whose nodes will be dropped. It knows nothing of what changes in `loop`."""
        state = self.fork()
        state.is_trial = True
        state.divisions = []
        state.most_trips = {}
        if loop:
            for variable in (*self.carried_by(loop), loop.count):
                state.define(variable, of_array(Array(variable.dtype)))
        return state

    def over(self, lanes: Lanes) -> State:
        """Return a fork with these lanes, which are its own after some more changes."""
        state = self.fork()
        state.lanes = lanes
        changes = lanes.changes[len(self.lanes.changes) :]
        retired = {axis for change in changes for axis in change.old}

        @functools.cache
        def converted(value: Any) -> Any:
            if isinstance(value, Array) or retired.isdisjoint(value.axes):
                return value
            return (
                lanes.index(value) if isinstance(value, StaticIndex) else value.mapped(lanes.bound, converted)
            )

        state.mask = converted(self.mask)
        for change in changes:
            state.mask &= converted(change.has_lane)
        state.variables = {each: Binding(*map(converted, old)) for each, old in self.variables.items()}
        for buffer, registers in self.registers.items():
            state.registers[buffer] = tuple(register.mapped(converted) for register in registers)
        return state

    @contextlib.contextmanager
    def masked(self, mask: Condition) -> Iterator[None]:
        """Make these the active lanes for a while."""
        outside = self.mask
        self.mask = mask
        yield
        self.mask = outside

    def leave(self, label: ir.Label, condition: Condition = ALWAYS) -> None:
        """Send the active lanes that meet a condition to a label."""
        self.exits[label] = self.exits.get(label, NEVER) | (self.mask & condition)
        self.mask &= ~condition

    @property
    def block(self) -> Axis:
        return Axis(BLOCK, self.config.blocks)

    def carried_by(self, loop: ir.For | ir.While) -> list[ir.Var]:
        return [variable for variable in ir.assigned_in(loop.body) if variable in self.variables]

    def axes_of(self, shape: ir.Shape) -> Axes:
        """Return the axes of an array variable's elements, cut to `element_limits`."""
        limits: dict[float, int] = dict(zip((ROW, COLUMN), self.element_limits, strict=False))
        return tuple(
            Axis(place, min(size, limits.get(place, size))) for place, size, *_ in element_axes(shape)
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
        return cells_of(buffer, self.config.blocks)


def cells_of(buffer: Buffer, blocks: int) -> int:
    """Return the number of cells in a buffer, with a copy for each block if it is on the chip."""
    if buffer.is_on_chip:
        return blocks * buffer.bytes // buffer.cell.itemsize
    return math.prod(buffer.allocations[0].shape)
