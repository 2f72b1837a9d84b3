"""Plans tile operations. A tile's rows and columns are two more axes, and its contents mostly skip UB."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, I64
from npujax.simt.dense import accesses, nodes
from npujax.simt.dense.accesses import Address
from npujax.simt.dense.conditions import ALWAYS, Array, Condition
from npujax.simt.dense.indices import (
    Axes,
    Axis,
    StaticIndex,
    along,
    highest,
    is_at_most_zero,
    shape_of,
    union,
)
from npujax.simt.dense.state import COLUMN, NeedsMemory, Register, State, Unsuitable, element_axes, is_element
from npujax.simt.dense.values import of_array

_ELEMENTWISE = ir.Pure | ir.Where | ir.ReadRegion | ir.WriteRegion | ir.Invalidate


def _valid_axes(state: State, region: ir.Region) -> Axes:
    """Return a region's rows and columns, cut to the most that can be valid."""
    axes = state.axes_of(region.view.shape)
    if any(map(is_element, state.mask.axes)):  # they must agree with the mask of a `Where`
        return axes
    cut = []
    for axis, size in zip(axes, map(state.get, region.valid), strict=True):
        most = max(highest(size, state.mask.bounds), 1) if isinstance(size, StaticIndex) else axis.size
        cut.append(axis._replace(size=min(axis.size, most)))
    return tuple(cut)


def _resized(state: State, value: Array, axes: Axes) -> Array:
    """It stays the same along an axis that it lacks."""
    sizes = {axis.place: axis for axis in axes}
    wanted = union(sizes.get(axis.place, axis) for axis in value.axes)
    if wanted == value.axes:
        return value
    state.body.append(nodes.Resize(result := Array(value.dtype, wanted), value))
    return result


def _leading(state: State, axes: Axes, sizes: tuple[ir.Value, ...]) -> Condition:
    """Return the condition for an element to be among the first `sizes` along its axes."""
    condition = ALWAYS
    for axis, size in zip(axes, sizes, strict=True):
        holds = state.apply("lt", size.dtype, along(axis), state.get(size), result=BOOL)
        assert isinstance(holds, Condition)
        condition &= holds
    return condition


@contextlib.contextmanager
def _inside(state: State, axes: Axes, sizes: tuple[ir.Value, ...]) -> Iterator[None]:
    """Leave only the valid elements active."""
    entered = state.mask
    state.mask &= _leading(state, axes, sizes)
    yield
    state.mask = entered


def _address(state: State, view: ir.View, axes: Axes, strides: tuple[int, ...]) -> Address:
    return accesses.address_of(state, view, zip(map(along, axes), strides, strict=True))


def _read(state: State, statement: ir.Statement, region: ir.Region) -> Array:
    axes = _valid_axes(state, region)
    address = _address(state, region.view, axes, region.view.strides)
    if address.buffer in state.in_memory:
        with _inside(state, axes, region.valid):
            return accesses.read(state, statement, address)
    start, end = _ends(address.known, axes)
    for register in reversed(state.registers.get(address.buffer, ())) if address.exact else ():
        if _holds(state, register, region, start, axes):
            return _resized(state, register.value, axes)
        gaps = (register.end - start + 1, end - register.start + 1)
        if not any(is_at_most_zero(gap, state.mask.bounds) for gap in gaps):
            break
    raise NeedsMemory(address.buffer)


def _ends(address: StaticIndex, axes: Axes) -> tuple[StaticIndex, StaticIndex]:
    start = end = address
    for axis in axes:
        start, end = start.at(axis, 0), end.at(axis, axis.size - 1)
    return start, end


def _holds(state: State, register: Register, region: ir.Region, start: StaticIndex, axes: Axes) -> bool:
    """Whether that write set each element that is now read, at the same row and column."""
    strides = zip(axes, register.strides, region.view.strides, strict=True)
    if not register.start.equals(start) or any(axis.size > 1 and old != new for axis, old, new in strides):
        return False
    sizes = tuple(map(state.get, region.valid))
    # A block whose valid shape is empty reads nothing.
    readers = state.mask & Condition(tuple(-size + 1 for size in sizes if isinstance(size, StaticIndex)))
    for written, read in zip(register.valid, sizes, strict=True):
        are_known = isinstance(written, StaticIndex) and isinstance(read, StaticIndex)
        if written is not read and not (are_known and is_at_most_zero(read - written, readers.bounds)):  # type: ignore[operator]
            return False
    return readers.implies(register.mask)


def _write(state: State, statement: ir.Statement, region: ir.Region, value: Array, tail: int = 0) -> None:
    """A register also hides the `tail` elements that follow it, whose values only memory would know."""
    axes = _valid_axes(state, region)
    address, value = _address(state, region.view, axes, region.view.strides), _resized(state, value, axes)
    if address.exact is None:
        # The grid moves such a tile as a slice all the same.
        raise Unsuitable(statement.at, f"data decide where in UB {region.name} lies")
    if address.buffer in state.in_memory:
        with _inside(state, axes, region.valid):
            accesses.write(state, statement, address, value, axes)
        return
    (start, end), valid = _ends(address.known, axes), tuple(map(state.get, region.valid))
    register = Register(start, region.view.strides, valid, state.mask, value, end + tail)
    state.registers[address.buffer] = (*state.registers.get(address.buffer, ()), register)


def transfer(state: State, statement: ir.Transfer) -> None:
    tile, axes, strides = statement.tile, _valid_axes(state, statement.tile), []
    for stride in map(state.get, statement.strides):
        if not isinstance(stride, StaticIndex) or stride.terms:
            raise Unsuitable(
                statement.at, "the strides of this transfer differ between blocks, or depend on data"
            )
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
    tile, filled = statement.tile, statement.filled
    assert filled is not None
    inner = tile.inner_axis
    loaded_axis = _valid_axes(state, tile)[inner]
    axes = _valid_axes(state, filled)
    if state.analysis.layout[tile.view.allocation] not in state.in_memory:
        _write(state, statement, tile, value, tail=axes[inner].size - loaded_axis.size)
        return
    length, rounded = state.get(tile.valid[inner]), state.get(filled.valid[inner])
    if not (isinstance(length, StaticIndex) and isinstance(rounded, StaticIndex) and length.equals(rounded)):
        if statement.padding is None:
            tail = accesses.picked(state, value, loaded_axis, 0)
        else:
            tail = state.operand(statement.padding)
        is_loaded = state.apply("lt", I64, along(axes[inner]), length, result=BOOL)
        assert isinstance(is_loaded, Condition)
        value = state.array(
            state.select(is_loaded, value.dtype, _resized(state, value, axes), tail), value.dtype
        )
    _write(state, statement, filled, value)


def _is_empty(state: State, extent: tuple[ir.Value, ...]) -> bool:
    """Whether one of these sizes is known to be 0 in every active block."""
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
    """Return the most rows and columns that an elementwise instruction writes. It need compute no others."""
    statements = list(ir.walk(instruction.body))
    regions = [statement.region for statement in statements if isinstance(statement, ir.WriteRegion)]
    is_elementwise = all(isinstance(statement, _ELEMENTWISE) for statement in statements)
    are_sizes_set = all(state.has(size) for region in regions for size in region.valid)
    if not (is_elementwise and are_sizes_set):
        return ()
    shapes = [shape_of(_valid_axes(state, region)) for region in regions]
    return tuple(map(max, zip(*shapes, strict=True)))


def read_region(state: State, statement: ir.ReadRegion) -> None:
    contents = _read(state, statement, statement.region)
    state.define(statement.result, of_array(_resized(state, contents, state.axes_of(statement.result.shape))))


def write_region(state: State, statement: ir.WriteRegion) -> None:
    if not _is_empty(state, statement.region.valid):
        _write(state, statement, statement.region, state.operand(statement.value))


def create_mask(state: State, statement: ir.CreateMask) -> None:
    state.define(statement.result, _leading(state, state.axes_of(statement.result.shape), statement.sizes))


def call(state: State, statement: ir.Call) -> None:
    inputs = tuple(_call_operand(state, value) for value in statement.inputs)
    axes = union(*(given.axes for given in inputs if isinstance(given, Array)))
    lanes = tuple(axis for axis in axes if not is_element(axis))
    results = tuple(Array(each.dtype, union(lanes, element_axes(each.shape))) for each in statement.outputs)
    state.body.append(nodes.Call(statement, lanes, inputs, state.flag(state.mask), results))
    for variable, result in zip(statement.outputs, results, strict=True):
        state.define(variable, of_array(result))


def _call_operand(state: State, operand: ir.Value) -> Array | int:
    value = state.get(operand)
    if isinstance(value, StaticIndex) and not value.terms and not operand.shape:
        return value.base
    return state.array(value, operand.dtype)
