"""Partially evaluates transfers and tile operations. A tile's rows and columns are two more axes.

A tile is kept as a register where it can be: a write only remembers its array, and a later read of the same
elements gets that array back. So UB drops out, and XLA can fuse the whole chain:

    load(a, x); add(b, a, a); store(out, b)  becomes  out[...] = x[...] + x[...]

A read that `forwarding` cannot serve raises `NeedsMemory`, and that buffer is then kept in memory throughout.
"""

from __future__ import annotations

import dataclasses
from contextlib import AbstractContextManager
from functools import partial

from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, I64
from npujax.simt.dense import accesses, nodes
from npujax.simt.dense.addresses import Address
from npujax.simt.dense.conditions import ALWAYS, Array, Condition
from npujax.simt.dense.forwarding import Rectangle, forwarded, resized
from npujax.simt.dense.indices import (
    Axes,
    Axis,
    StaticIndex,
    along,
    shape_of,
    union,
)
from npujax.simt.dense.proofs import highest, is_at_most_zero
from npujax.simt.dense.state import COLUMN, NeedsMemory, Register, State, Unsuitable, is_element
from npujax.simt.dense.values import of_array

_ELEMENTWISE = ir.Pure | ir.Where | ir.ReadRegion | ir.WriteRegion | ir.Invalidate
_REDUCTIONS = ("reduce", "find_extreme")  # their rules take a tile that is cut to its valid part


def _valid_axes(state: State, region: ir.Region) -> Axes:
    """Return a region's rows and columns, cut to the most that can be valid."""
    if region.strips:
        raise Unsuitable(region.view.allocation.at, f"{region.name} has a fractal layout")
    axes = state.axes_of(region.view.shape)
    if any(map(is_element, state.mask.axes)):  # they must agree with the mask of a `Where`
        return axes
    cut = []
    for axis, size in zip(axes, map(state.get, region.valid), strict=True):
        most = highest(size, state.mask.bounds) if isinstance(size, StaticIndex) else axis.size
        cut.append(Axis(axis.place, min(axis.size, max(most, 1))))
    return tuple(cut)


def _leading(state: State, axes: Axes, sizes: tuple[ir.Value, ...]) -> Condition:
    """Return the condition for an element to be among the first `sizes` along its axes."""
    condition = ALWAYS
    for axis, size in zip(axes, sizes, strict=True):
        holds = state.apply("lt", size.dtype, along(axis), state.get(size), result=BOOL)
        assert isinstance(holds, Condition)
        condition &= holds
    return condition


def _inside(state: State, axes: Axes, sizes: tuple[ir.Value, ...]) -> AbstractContextManager[None]:
    """Leave only the valid elements active."""
    return state.masked(state.mask & _leading(state, axes, sizes))


def _address(state: State, view: ir.View, axes: Axes, strides: tuple[int, ...]) -> Address:
    return accesses.address_of(state, view, zip(map(along, axes), strides, strict=True))


def _read(state: State, statement: ir.Statement, region: ir.Region) -> Array:
    """Return a region's contents, from memory or from the latest register that overlaps it."""
    axes = _valid_axes(state, region)
    address = _address(state, region.view, axes, region.view.strides)
    if address.buffer in state.in_memory:
        with _inside(state, axes, region.valid):
            return accesses.read(state, statement, address)
    if address.static is not None:
        rectangle = _rectangle(state, region, address.static, axes)
        contents = forwarded(state, state.registers.get(address.buffer, ()), rectangle)
        if contents is not None:
            return contents
    raise NeedsMemory(address.buffer)


def _rectangle(state: State, region: ir.Region, address: StaticIndex, axes: Axes) -> Rectangle:
    start = address
    for axis in axes:
        start = start.at(axis, 0)
    return Rectangle(start, region.view.strides, axes, tuple(map(state.get, region.valid)))


def _write(state: State, statement: ir.Statement, region: ir.Region, value: Array, tail: int = 0) -> None:
    """Write a region to memory or to a new register, which also invalidates the `tail` cells after it."""
    axes = _valid_axes(state, region)
    address = _address(state, region.view, axes, region.view.strides)
    value = resized(state, value, axes)
    if address.static is None:
        # Little is lost, since the grid engine also moves such a tile as one slice.
        raise Unsuitable(statement.at, f"data decide where in UB {region.name} lies")
    if address.buffer in state.in_memory:
        with _inside(state, axes, region.valid):
            accesses.write(state, statement, address, value, axes)
        return
    written = _rectangle(state, region, address.static, axes)
    rows, columns = shape_of(axes)
    extents = (rows, columns + tail)
    end = written.end + tail
    register = Register(written.start, written.strides, written.valid, state.mask, value, end, extents)
    state.registers[address.buffer] = (*state.registers.get(address.buffer, ()), register)


def transfer(state: State, statement: ir.Transfer) -> None:
    tile = statement.tile
    axes = _valid_axes(state, tile)
    strides = []
    for stride in map(state.get, statement.strides):
        if not isinstance(stride, StaticIndex) or not stride.is_constant:
            reason = "the strides of this transfer differ between blocks, or depend on data"
            raise Unsuitable(statement.at, reason)
        strides.append(stride.base)
    address = _address(state, statement.tensor, axes, tuple(strides))
    if statement.direction is ir.Direction.LOAD:
        with _inside(state, axes, tile.valid):
            value = accesses.read(state, statement, address)
        _write_loaded(state, statement, value)
        return
    value = _read(state, statement, tile)
    with _inside(state, axes, tile.valid):
        if statement.direction is ir.Direction.STORE:
            accesses.write(state, statement, address, value, axes)
        else:
            accesses.update(state, statement, address, "add", (value,), axes)


def _write_loaded(state: State, statement: ir.Transfer, value: Array) -> None:
    """Write what a load has fetched, and the rest of each row's last 32-byte block."""
    tile = statement.tile
    filled = statement.filled
    assert filled is not None
    inner = tile.inner_axis
    loaded_axis = _valid_axes(state, tile)[inner]
    axes = _valid_axes(state, filled)
    if state.analysis.layout[tile.view.allocation] not in state.in_memory:
        _write(state, statement, tile, value, tail=axes[inner].size - loaded_axis.size)
        return
    length = state.get(tile.valid[inner])
    rounded = state.get(filled.valid[inner])
    is_whole = isinstance(length, StaticIndex) and isinstance(rounded, StaticIndex) and length.equals(rounded)
    if not is_whole:
        if statement.padding is None:
            tail = accesses.picked(state, value, loaded_axis, 0)
        else:
            tail = state.operand(statement.padding)
        is_loaded = state.apply("lt", I64, along(axes[inner]), length, result=BOOL)
        assert isinstance(is_loaded, Condition)
        padded = state.select(is_loaded, value.dtype, resized(state, value, axes), tail)
        value = state.array(padded, value.dtype)
    _write(state, statement, filled, value)


def _is_empty(state: State, extent: tuple[ir.Value, ...]) -> bool:
    """Whether one of these sizes is provably 0 in every active block."""
    sizes = map(state.get, extent)
    return any(isinstance(size, StaticIndex) and is_at_most_zero(size, state.mask.bounds) for size in sizes)


def fill(state: State, statement: ir.Fill) -> None:
    axes = (Axis(COLUMN, statement.view.shape[0]),)
    address = _address(state, statement.view, axes, (1,))
    with _inside(state, axes, (statement.size,)):
        accesses.write(state, statement, address, state.operand(statement.value), axes)


def instruction(state: State, statement: ir.Instruction) -> None:
    if _is_empty(state, statement.extent):
        return
    state.element_limits = _element_limits(state, statement)
    state.evaluate(state, statement.body)
    state.element_limits = ()


def _element_limits(state: State, instruction: ir.Instruction) -> tuple[int, ...]:
    """Return the most rows and columns that an instruction need compute, or nothing if it needs them all.

    Those are the ones that an elementwise instruction writes, or that a reduction reads.
    """
    statements = list(ir.walk(instruction.body))
    reductions = [each for each in statements if isinstance(each, ir.Call) and each.op in _REDUCTIONS]
    if not all(isinstance(each, _ELEMENTWISE) or each in reductions for each in statements):
        return ()
    regions = [each.region for each in statements if isinstance(each, ir.WriteRegion)]
    if reductions:
        regions += (each.region for each in statements if isinstance(each, ir.ReadRegion))
    if not all(state.has(size) for region in regions for size in region.valid):
        return ()
    shapes = [shape_of(_valid_axes(state, region)) for region in regions]
    return tuple(map(max, zip(*shapes, strict=True)))


def read_region(state: State, statement: ir.ReadRegion) -> None:
    contents = _read(state, statement, statement.region)
    state.define(statement.result, of_array(resized(state, contents, state.axes_of(statement.result.shape))))


def write_region(state: State, statement: ir.WriteRegion) -> None:
    if not _is_empty(state, statement.region.valid):
        _write(state, statement, statement.region, state.operand(statement.value))


def create_mask(state: State, statement: ir.CreateMask) -> None:
    state.define(statement.result, _leading(state, state.axes_of(statement.result.shape), statement.sizes))


def call(state: State, statement: ir.Call) -> None:
    inputs = tuple(_call_operand(state, value) for value in statement.inputs)
    axes = union(*(given.axes for given in inputs if isinstance(given, Array)))
    if statement.is_by_rows:
        lanes = tuple(axis for axis in axes if axis.place != COLUMN)
        outputs = tuple(map(_one_row, statement.outputs))
        limited = dataclasses.replace(statement.map_operands(_one_row), outputs=outputs)
    else:
        lanes = tuple(axis for axis in axes if not is_element(axis))
        limited = statement.map_operands(partial(_within_limits, state))
    results = tuple(Array(each.dtype, union(lanes, state.axes_of(each.shape))) for each in limited.outputs)
    state.body.append(nodes.Call(limited, lanes, inputs, state.mask, results))
    for variable, result in zip(statement.outputs, results, strict=True):
        state.define(variable, of_array(result))


def _one_row(value: ir.Value) -> ir.Var:
    """Return a stand-in for an operand or a result that has only its last axis."""
    return ir.Var(value.dtype, value.shape[-1:])


def _within_limits(state: State, operand: ir.Value) -> ir.Value:
    """Return a stand-in for an array operand that has the shape in which it is computed."""
    return ir.Var(operand.dtype, shape_of(state.axes_of(operand.shape))) if operand.shape else operand


def _call_operand(state: State, operand: ir.Value) -> Array | int:
    """Return a constant scalar as an integer, which the rule may use as a size, and else an array."""
    value = state.get(operand)
    if isinstance(value, StaticIndex) and value.is_constant and not operand.shape:
        return value.base
    return state.array(value, operand.dtype)
