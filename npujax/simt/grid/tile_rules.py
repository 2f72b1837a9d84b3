"""Runs the vector tile operations. Each rule reads its operands, and then writes its results."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.ops import casts, fp4, reductions
from npujax.ops.dtypes import DType
from npujax.ops.intervals.values import Interval
from npujax.ops.modes import Rounding
from npujax.ops.numerics import Path
from npujax.simt.grid import notes, sorts
from npujax.simt.grid.arithmetic import compute
from npujax.simt.grid.lanes import Lane
from npujax.simt.grid.memory import take, without_derivative
from npujax.simt.grid.tiles import Tiles, grid

Operand = ir.Region | ir.Value

_POSITION_STEP = 64  # `gather` with `cmp_mode` numbers the elements of a row in whole steps


def _dtype(operand: Operand) -> DType:
    return operand.view.dtype if isinstance(operand, ir.Region) else operand.dtype


def _number(tiles: Tiles, operand: Operand) -> jax.Array:
    """An operand to compute with."""
    return tiles.lane.run.numerics.admit(tiles.read(operand), _dtype(operand))


def _give(tiles: Tiles, out: ir.Region, result: jax.Array) -> None:
    tiles.lane.doubt(result, out.view.dtype, tiles.valid(out))
    tiles.write(out, result)


def _map(tiles: Tiles, call: ir.TileApply) -> None:
    lane, valid = tiles.lane, tiles.valid(call.outs[-1])
    known: dict[ir.Formula, tuple[jax.Array, DType]] = {
        number: (_number(tiles, operand), _dtype(operand)) for number, operand in enumerate(call.inputs)
    }

    def evaluate(formula: ir.Formula) -> tuple[jax.Array, DType]:
        if formula not in known and isinstance(formula, ir.Step):
            values, dtypes = zip(*map(evaluate, formula.inputs), strict=True)
            known[formula] = compute(lane, formula.op, dtypes[0], valid, *values), dtypes[0]
        elif formula not in known and isinstance(formula, ir.Convert):
            value, source = evaluate(formula.operand)
            lane.doubt(value, source, valid)
            how = (source, formula.dtype, formula.rounding, formula.overflow)
            known[formula] = casts.cast(lane.run.numerics, value, *how), formula.dtype
        return known[formula]

    if call.fault:
        tiles.fail(valid & (known[1][0] == 0), known[1][0])
    for out, (result, _) in zip(call.outs, [*map(evaluate, call.settings)], strict=True):
        _give(tiles, out, result)


def _in_result_type(tiles: Tiles, call: Any) -> jax.Array:
    """The bits of the only operand, as the type of the result."""
    (source,) = call.inputs
    values = tiles.read(source)
    if not call.out.view.dtype.is_float:
        values = lax.stop_gradient(values)  # as for the indices of sort records
    return casts.bitcast(tiles.exact, values, _dtype(source), call.out.view.dtype, call.at)


def _copy(tiles: Tiles, call: Any) -> None:
    tiles.write(call.out, _in_result_type(tiles, call))


def _pack(tiles: Tiles, call: Any) -> None:
    """Write the valid elements of each row right after those of the row before."""
    values = _in_result_type(tiles, call)
    width = tiles.size(call.inputs[0], 1)
    length = call.out.view.shape[1]
    if isinstance(width, int):
        run = values[:, :width].ravel()[:length]
        run = jnp.pad(run, (0, length - run.size))
    else:
        row, column = jnp.divmod(lax.iota(np.int32, length), jnp.maximum(width, 1))
        run = take(values.ravel(), row * values.shape[1] + column)
    tiles.write(call.out, run[None])


def _pad(tiles: Tiles, call: Any) -> None:
    source, padding = call.inputs
    tiles.write(call.outs[0], jnp.where(tiles.inside(source), tiles.read(source), tiles.lane.stored(padding)))


def _partial(tiles: Tiles, call: Any) -> None:
    (out,), (op,) = call.outs, call.settings
    (left, right), (has_left, has_right) = ([f(x) for x in call.inputs] for f in (tiles.read, tiles.valid))
    dtype, both = out.view.dtype, has_left & has_right
    numbers = (tiles.lane.run.numerics.admit(x, dtype) for x in (left, right))
    combined = compute(tiles.lane, op, dtype, both, *numbers)
    tiles.lane.doubt(combined, dtype, both)
    tiles.write(out, jnp.where(both, combined, jnp.where(has_left, left, right)))


def _reduce(tiles: Tiles, call: Any) -> None:
    (out,), (source,), (op, axis) = call.outs, call.inputs, call.settings
    numerics, dtype = tiles.lane.run.numerics, source.view.dtype
    values = jnp.where(tiles.valid(source), _number(tiles, source), reductions.neutral(numerics, op, dtype))
    has_order = op == "add" and dtype.is_float and numerics.path is not Path.INTERVAL
    if has_order and axis == 0:
        result = _sum_of_rows(tiles, values, dtype)
    elif has_order:
        count = tiles.size(source, axis)
        values = values[:, : max(count, 1)] if isinstance(count, int) else values
        result = reductions.sum_by_groups(numerics, dtype, values)
    else:  # the order makes no difference
        result = reductions.reduce_tile(numerics, op, dtype, values, (axis,))
    _give(tiles, out, jnp.expand_dims(result, axis))


def _sum_of_rows(tiles: Tiles, values: jax.Array, dtype: DType) -> jax.Array:
    """The first row, plus the sum of each later pair in turn. Rows beyond the valid ones hold -0."""

    def add(a: jax.Array, b: jax.Array) -> jax.Array:
        return compute(tiles.lane, "add", dtype, jnp.bool_(True), a, b)

    padding = reductions.neutral(tiles.lane.run.numerics, "add", dtype)
    rows = lax.pad(values[1:], padding, [(0, (len(values) - 1) % 2, 0), (0, 0, 0)])
    return lax.scan(lambda total, pair: (add(total, pair), None), values[0], add(rows[::2], rows[1::2]))[0]


def _find(tiles: Tiles, call: Any) -> None:
    """The first of equal extremes. Only a better value replaces the best so far, and NaN is never better."""
    (source,) = call.inputs
    op, axis = call.settings
    dtype = source.view.dtype
    keys = _search_keys(tiles, source, axis, largest=op == "argmax")
    is_nan = keys != keys
    if axis == 1:  # a group yields its best value first, which is NaN if it has one
        is_hidden = _anywhere_in_group(is_nan, reductions.GROUP_BYTES // dtype.itemsize)
    else:  # the search starts from row 0, and nothing is better than a NaN there
        is_hidden = is_nan | is_nan[:1]
    keys = jnp.where(is_hidden, -jnp.inf, keys)
    positions = lax.broadcasted_iota(np.int32, keys.shape, axis)
    is_best = keys == keys.max(axis, keepdims=True)
    first = jnp.where(is_best, positions, keys.shape[axis]).min(axis, keepdims=True)
    tiles.write(call.out, first.astype(call.out.view.dtype.numpy))


def _search_keys(tiles: Tiles, source: ir.Region, axis: int, *, largest: bool) -> jax.Array:
    """Return float64 keys that are greatest at the extreme, and least outside the valid region."""
    held, dtype = tiles.read(source), source.view.dtype
    sign = 1 if largest else -1
    if tiles.exact.path is Path.INTERVAL and dtype.is_float:
        inside = Interval(
            *(jnp.where(tiles.inside(source), end, -sign * jnp.inf) for end in Interval.of(held))
        )
        return sign * tiles.exact.decisions.keys_for_extreme(inside, axis, largest=largest)
    return jnp.where(tiles.inside(source), sign * sorts.real_values(tiles, held, dtype), -jnp.inf)


def _anywhere_in_group(flags: jax.Array, group: int) -> jax.Array:
    """For each element, whether a flag is set in its group of so many columns."""
    rows, columns = flags.shape
    groups = jnp.pad(flags, ((0, 0), (0, -columns % group))).reshape(rows, -1, group)
    return jnp.repeat(groups.any(axis=2), group, axis=1)[:, :columns]


def _compare(tiles: Tiles, call: Any) -> None:
    """Bit k of a byte stands for the k-th of its eight elements."""
    (out,), first = call.outs, call.inputs[0]
    valid, operands = tiles.valid(first), [_number(tiles, operand) for operand in call.inputs]
    bits = compute(tiles.lane, call.settings[0], first.view.dtype, valid, *operands) & valid
    tiles.write(out, jnp.packbits(bits, axis=1, bitorder="little"))


def _select(tiles: Tiles, call: Any) -> None:
    mask, chosen, otherwise = map(tiles.read, call.inputs)
    bits = jnp.unpackbits(mask, axis=1, count=call.outs[0].view.shape[1], bitorder="little")
    tiles.write(call.outs[0], jnp.where(bits != 0, chosen, otherwise))


def _count(tiles: Tiles, call: Any) -> None:
    tiles.write(call.outs[0], tiles.read(call.inputs[0]) + grid(call.outs[0].view.shape, (0, 1)))


def _gather(tiles: Tiles, call: Any) -> None:
    """An index fetches one element or, as a byte offset, a block of `each`."""
    (out,), (source, places), (each,) = call.outs, call.inputs, call.settings
    given, unit = tiles.read(places).astype(np.int64), out.view.dtype.itemsize if each > 1 else 1
    fits = (given >= 0) & (given % unit == 0) & (given // unit + each <= math.prod(source.view.shape))
    tiles.fail(tiles.valid(places) & ~fits, given)
    offsets = (given // unit).astype(np.int32)[:, :, None] + lax.iota(np.int32, each)
    offsets = offsets.reshape(len(given), -1)[:, : out.view.shape[1]]
    tiles.write(out, tiles.read_at(source, offsets, tiles.valid(out)))


def _scatter(tiles: Tiles, call: Any) -> None:
    """The whole tile is cleared first. Of equal indices, the last wins."""
    source, places = call.inputs
    view = call.out.view
    size = math.prod(view.shape)
    values = tiles.read(source).ravel()
    given = tiles.read(places).astype(np.int64)
    is_inside = (given >= 0) & (given < size)
    tiles.fail(tiles.valid(source) & ~is_inside, given)
    offsets = jnp.where(tiles.inside(source) & is_inside, given, size).astype(np.int32).ravel()
    senders = jnp.full(size, -1, np.int32).at[offsets].max(lax.iota(np.int32, values.size), mode="drop")
    result = jnp.where(senders >= 0, take(values, senders), jnp.zeros((), values.dtype))
    tiles.write(call.out, result.reshape(view.shape, order="C" if call.out.inner_axis == 1 else "F"))


def _matches(tiles: Tiles, call: Any) -> None:
    (out, counts), (source, keys, offset) = call.outs, call.inputs
    values = sorts.real_values(tiles, tiles.read(source), source.view.dtype)
    values, wanted = (
        jnp.rint(values) if source.view.dtype.name == "f32" else values,
        tiles.read(keys).astype(np.float64),
    )
    found = tiles.valid(source) & (values > wanted if call.settings[0] else values == wanted)
    total, width = found.sum(1, keepdims=True, dtype=np.int32), out.view.shape[1]
    tiles.fail(total > tiles.size(out, 1), total)
    columns = lax.broadcasted_iota(np.int32, found.shape, 1)
    packed = jnp.pad(jnp.sort(jnp.where(found, columns, found.shape[1]), axis=1), ((0, 0), (0, width)))[
        :, :width
    ]
    row_length = tiles.size(source, 1) + -tiles.size(source, 1) % _POSITION_STEP
    positions = packed + lax.iota(np.int32, len(packed))[:, None] * row_length + tiles.read(offset)
    tiles.write(out, positions.astype(out.view.dtype.numpy), lax.iota(np.int32, width) < total)
    tiles.write(counts, (total * out.view.dtype.itemsize).astype(counts.view.dtype.numpy))


def _histogram(tiles: Tiles, call: Any) -> None:
    source, *filters = call.inputs
    values, counted = tiles.read(source).astype(np.uint32), tiles.inside(source)
    top = source.view.dtype.bits - 8
    for wanted in map(tiles.read, filters):
        for number in range(wanted.shape[1]):
            counted &= (values >> top - 8 * number) & 255 == wanted[:, number, None]
    buckets = ((values if filters else values >> top) & 255).astype(np.int32)
    rows = lax.broadcasted_iota(np.int32, values.shape, 0)
    counts = jnp.zeros((len(values), 256), np.uint32).at[rows, buckets].add(counted.astype(np.uint32))
    tiles.write(call.outs[0], counts.cumsum(1, dtype=np.uint32))


def _to_fp4(tiles: Tiles, call: Any) -> None:
    (source,), rounding = call.inputs, Rounding(call.settings[0])
    values = tiles.read(source)
    if tiles.exact.path is Path.TANGENT:
        values = without_derivative("a cast to FP4 has no derivative", call.at, values)
    codes = fp4.encode(sorts.real_values(tiles, values, source.view.dtype), rounding)
    codes = jnp.where(tiles.inside(source), codes, 0)
    tiles.write(call.outs[0], codes[:, ::2] | codes[:, 1::2] << 4)


def _from_fp4(tiles: Tiles, call: Any) -> None:
    (out,), pairs = call.outs, tiles.read(call.inputs[0])
    codes = jnp.stack([pairs & 15, pairs >> 4], axis=2).reshape(len(pairs), -1)
    tiles.write(out, tiles.exact.constant(fp4.VALUES, out.view.dtype)[codes.astype(np.int32)])


RULES: dict[str, Callable[[Tiles, Any], None]] = {
    **{
        rule.__name__.removeprefix("_"): rule
        for rule in (
            *(_map, _copy, _pack, _pad, _partial, _reduce, _find, _compare, _select, _count),
            *(_gather, _scatter, _matches, _histogram, _to_fp4, _from_fp4),
        )
    },
    "transpose": lambda tiles, call: tiles.write(call.outs[0], tiles.read(call.inputs[0]).T),
    **sorts.RULES,
}


def tile_apply(lane: Lane, statement: ir.TileApply) -> None:
    tiles = Tiles(lane, statement)
    with tiles.unless_empty(statement.out):
        RULES[statement.rule](tiles, statement)
        for region in statement.scratch:
            notes.region(lane, statement, region, "write")
            notes.region(lane, statement, region, "invalidate")
