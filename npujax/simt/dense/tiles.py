"""Plans tile operations. A tile's rows and columns are two more axes, and its contents mostly skip UB."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, I64, DType
from npujax.simt.dense import accesses, nodes
from npujax.simt.dense.accesses import Address
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.known import Axes, Axis, Known, along, highest, is_at_most_zero, union
from npujax.simt.dense.state import COLUMN, ROW, NeedsMemory, Register, State, Unsuitable

# These index into a tile, or write only some of its valid elements.
_RULES_ON_MEMORY = frozenset({"gather", "matches", "merge_lists"})


def axes_of(view: ir.View) -> Axes:
    return Axis(ROW, view.shape[0]), Axis(COLUMN, view.shape[1])


def _valid_axes(state: State, region: ir.Region) -> Axes:
    """No larger than the valid shape is known to be."""
    return tuple(
        axis._replace(size=min(axis.size, max(highest(size, state.mask.bounds), 1)))
        if isinstance(size, Known)
        else axis
        for axis, size in zip(axes_of(region.view), map(state.get, region.valid), strict=True)
    )


def _resized(state: State, value: Array, axes: Axes) -> Array:
    """It stays the same along an axis that it lacks."""
    sizes = {axis.place: axis for axis in axes}
    wanted = union(sizes.get(axis.place, axis) for axis in value.axes)
    if wanted == value.axes:
        return value
    state.body.append(nodes.Resize(result := Array(value.dtype, wanted, value.is_stored), value))
    return result


@contextlib.contextmanager
def _inside(state: State, axes: Axes, sizes: tuple[ir.Value, ...]) -> Iterator[None]:
    """Leave only the valid elements active."""
    entered = state.mask
    for axis, size in zip(axes, sizes, strict=True):
        holds = state.apply("lt", size.dtype, along(axis), state.get(size), result=BOOL)
        assert isinstance(holds, Condition)
        state.mask &= holds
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


def _ends(address: Known, axes: Axes) -> tuple[Known, Known]:
    start = end = address
    for axis in axes:
        start, end = start.at(axis, 0), end.at(axis, axis.size - 1)
    return start, end


def _holds(state: State, register: Register, region: ir.Region, start: Known, axes: Axes) -> bool:
    """Whether that write set each element that is now read, at the same row and column."""
    strides = zip(axes, register.strides, region.view.strides, strict=True)
    if not register.start.equals(start) or any(axis.size > 1 and old != new for axis, old, new in strides):
        return False
    sizes = tuple(map(state.get, region.valid))
    # A block whose valid shape is empty reads nothing.
    readers = state.mask & Condition(tuple(-size + 1 for size in sizes if isinstance(size, Known)))
    for written, read in zip(register.valid, sizes, strict=True):
        are_known = isinstance(written, Known) and isinstance(read, Known)
        if written is not read and not (are_known and is_at_most_zero(read - written, readers.bounds)):  # type: ignore[operator]
            return False
    return readers.implies(register.mask)


def _write(state: State, statement: ir.Statement, region: ir.Region, value: Array, tail: int = 0) -> None:
    """A register also hides the `tail` elements that follow it, whose values only memory would know."""
    axes = _valid_axes(state, region)
    address, value = _address(state, region.view, axes, region.view.strides), _resized(state, value, axes)
    if address.exact is None:
        raise Unsuitable  # the grid moves such a tile as a slice all the same
    if address.buffer in state.in_memory:
        with _inside(state, axes, region.valid):
            accesses.write(state, statement, address, value, axes)
        return
    (start, end), valid = _ends(address.known, axes), tuple(map(state.get, region.valid))
    register = Register(start, region.view.strides, valid, state.mask, value, end + tail)
    state.registers[address.buffer] = (*state.registers.get(address.buffer, ()), register)


def transfer(state: State, statement: ir.Transfer) -> None:
    if _is_empty(state, statement.tile):
        return
    tile, axes, strides = statement.tile, _valid_axes(state, statement.tile), []
    for stride in map(state.get, statement.strides):
        if not isinstance(stride, Known) or stride.terms:
            raise Unsuitable
        strides.append(stride.base)
    address = _address(state, statement.tensor, axes, tuple(strides))
    if statement.direction == "load":
        with _inside(state, axes, tile.valid):
            value = accesses.read(state, statement, address)
        _write_loaded(state, statement, value)
        return
    value = _read(state, statement, tile)
    with _inside(state, axes, tile.valid):
        if statement.direction == "store":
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
    if not (isinstance(length, Known) and isinstance(rounded, Known) and length.equals(rounded)):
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


def _is_empty(state: State, region: ir.Region) -> bool:
    """Whether it is known to have no element in any active block."""
    sizes = map(state.get, region.valid)
    return any(isinstance(size, Known) and is_at_most_zero(size, state.mask.bounds) for size in sizes)


def fill(state: State, statement: ir.Fill) -> None:
    axes = (Axis(COLUMN, statement.view.shape[0]),)
    address = _address(state, statement.view, axes, (1,))
    with _inside(state, axes, (statement.size,)):
        accesses.write(state, statement, address, state.operand(statement.value), axes)


def tile_apply(state: State, statement: ir.TileApply) -> None:
    if statement.rule in _RULES_ON_MEMORY:
        raise Unsuitable
    if _is_empty(state, statement.out):
        return
    results = _formulas(state, statement) if statement.rule == "map" else _by_rule(state, statement)
    for out, result in zip(statement.outs, results, strict=True):
        _write(state, statement, out, result)


def _formulas(state: State, statement: ir.TileApply) -> list[Array]:
    found: dict[ir.Formula, Array] = {
        number: _read(state, statement, x) if isinstance(x, ir.Region) else state.operand(x)
        for number, x in enumerate(statement.inputs)
    }

    def evaluate(formula: ir.Formula) -> Array:
        if formula not in found and isinstance(formula, ir.Step):
            operands = [*map(evaluate, formula.inputs)]
            dtype = operands[0].dtype
            found[formula] = state.array(state.apply(formula.op, dtype, *operands), dtype)
        elif formula not in found and isinstance(formula, ir.Convert):
            operand, how = evaluate(formula.operand), (formula.rounding, formula.overflow)
            cast = ir.Cast(statement.at, ir.Var(formula.dtype), ir.Var(operand.dtype), *how)
            found[formula] = state.array(state.convert(cast, operand), formula.dtype)
        return found[formula]

    with _inside(state, _valid_axes(state, statement.out), statement.out.valid):
        if statement.fault:
            divides = state.apply("ne", found[1].dtype, found[1], Known(0), result=BOOL)
            state.body.append(nodes.Check(state.array(divides, BOOL), state.flag(state.mask)))
        return [*map(evaluate, statement.settings)]


def _by_rule(state: State, statement: ir.TileApply) -> tuple[Array, ...]:
    constants: dict[ir.Value, ir.Value] = {
        variable: ir.Const(value.base, variable.dtype)
        for variable in statement.uses()
        if isinstance(value := state.get(variable), Known) and not value.terms
    }
    call: Any = statement.map_operands(lambda x: constants.get(x, x))
    tiles = {
        x: _resized(state, _read(state, statement, x), axes_of(x.view))
        for x in call.inputs
        if isinstance(x, ir.Region)
    }
    kinds = [(out.view.dtype, axes_of(out.view)) for out in call.outs]
    return borrow(state, call, tiles, kinds)


def borrow(
    state: State, statement: ir.Statement, tiles: dict[ir.Region, Array], results: list[tuple[DType, Axes]]
) -> tuple[Array, ...]:
    inputs: dict[ir.Var | ir.Region, Array] = {v: state.operand(v) for v in statement.uses()}
    valid: dict[ir.Var | ir.Region, Array | None] = {}
    for region, contents in tiles.items():
        with _inside(state, axes_of(region.view), region.valid):
            inputs[region], valid[region] = contents, state.flag(state.mask)
    is_stored = isinstance(statement, ir.TileApply)
    arrays = tuple(Array(dtype, union(state.lanes, axes), is_stored) for dtype, axes in results)
    state.body.append(
        nodes.Borrowed(
            statement,
            tuple(sorted({*state.lanes, *state.grid})),
            inputs,
            valid,
            state.flag(state.mask),
            arrays,
        )
    )
    return arrays
