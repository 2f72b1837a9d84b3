"""Runs the grid's own warp functions and tile rules, which are written for one lane, on a plan's arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.kernel import ir
from npujax.simt.dense import nodes, state
from npujax.simt.dense.frame import Frame, any_among
from npujax.simt.dense.known import Axes, shape_of
from npujax.simt.dense.tiles import axes_of
from npujax.simt.grid import tile_rules, warps
from npujax.simt.grid.lanes import THREAD, Lane, initial_status
from npujax.simt.grid.tiles import Tiles

_IN_WARP: dict[type[ir.Statement], Callable[[Lane, Any], None]] = {
    ir.Vote: warps.vote,
    ir.Shuffle: warps.shuffle,
    ir.WarpReduce: warps.reduce,
}


@dataclass(frozen=True)
class _Registers(Tiles):
    """Tiles whose contents are given, and whose results are collected."""

    contents: dict[Any, jax.Array]
    results: list[jax.Array]

    def read(self, operand: ir.Region | ir.Value) -> jax.Array:
        return self.lane.stored(operand) if isinstance(operand, ir.Const) else self.contents[operand]

    def write(self, region: ir.Region, values: jax.Array, where: jax.Array | None = None) -> None:
        assert where is None
        self.results.append(jnp.broadcast_to(values, region.view.shape))

    def fail(self, failing: jax.Array, values: jax.Array) -> None:
        self.lane.doubts.append(failing.any())


def borrowed(frame: Frame, node: nodes.Borrowed) -> None:
    statement, keys, run = node.statement, list(node.inputs), frame.run
    is_tile_rule = isinstance(statement, ir.TileApply)
    threads = 1 if is_tile_rule else node.lanes[_thread_number(node.lanes)].size

    def one_lane(thread: Any, active: jax.Array, *inputs: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        given: dict[Any, jax.Array] = dict(zip(keys, inputs, strict=True))
        zero = jnp.int32(0)
        lane = Lane(run, zero, thread, threads, active, given, {}, initial_status(run.analysis, 0), zero)
        if isinstance(statement, ir.TileApply):
            tile_rules.RULES[statement.rule](_Registers(lane, statement, given, results := []), statement)
        else:
            _IN_WARP[type(statement)](lane, statement)
            results = [given[variable] for variable in statement.results()]
        return results, any_among([jnp.bool_(False), *lane.doubts])

    inputs = [frame.full(frame.mask(node.mask, node.lanes), node.lanes)]
    inputs += [_input(frame, node, key) for key in keys]
    function: Any = one_lane
    if is_tile_rule:
        for _ in node.lanes:
            function = jax.vmap(function)
        results, alarms = function(None, *inputs)
    else:
        for number in reversed(range(len(node.lanes))):
            is_thread = number == _thread_number(node.lanes)
            function = jax.vmap(function, axis_name=THREAD if is_thread else None)
        numbers = lax.broadcasted_iota(np.int32, inputs[0].shape, _thread_number(node.lanes))
        results, alarms = function(numbers, *inputs)
    frame.alarms.append(alarms)
    for array, result in zip(node.results, results, strict=True):
        frame.define(array, result.reshape(shape_of(array.axes)))


def _thread_number(lanes: Axes) -> int:
    return next(number for number, axis in enumerate(lanes) if axis.place == state.THREAD)


def _input(frame: Frame, node: nodes.Borrowed, key: ir.Var | ir.Region) -> jax.Array:
    array, statement = node.inputs[key], node.statement
    axes = (*node.lanes, *(axes_of(key.view) if isinstance(key, ir.Region) else ()))
    if not isinstance(statement, ir.TileApply):
        return frame.full(frame.get(array, axes), axes)
    if not array.is_stored:
        frame.settle(array)
    held = frame.stored(array, axes)
    if not array.is_stored and statement.rule != "reduce":  # a rule takes its operands to be from memory
        frame.doubt(held, array.dtype, frame.mask(node.valid.get(key, node.mask), axes))
    return frame.full(held, axes)
