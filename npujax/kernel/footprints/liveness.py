"""Follows lanes backwards, from the stores of a call to its loads."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npujax.kernel import ir
from npujax.kernel.footprints.evaluation import NO, YES, Known, sources_of
from npujax.memory.arrays import Array
from npujax.ops.dtypes import BOOL

# Given the used lanes of a result, it returns those of one operand. They may still need to be summed over the
# axes along which the operand was broadcast.
Pullback = Callable[[Array], Array]


class Edge(NamedTuple):
    operand: Node
    pullback: Pullback


@dataclass(eq=False)
class Node:
    """One value that stems from a load. In a loop, each iteration makes its own."""

    shape: ir.Shape
    edges: Sequence[Edge]
    latest_load: int  # the step of the last load that it stems from
    used: Array | None = None  # its lanes that reach a store, as far as they are known; None for none

    def use(self, lanes: Array) -> None:
        """Note that some lanes are used. `lanes` has the shape of something that this value broadcasts to."""
        if lanes.shape != self.shape:
            lanes = _unbroadcast(lanes, self.shape)
        self.used = lanes if self.used is None else self.used | lanes


def propagate(nodes: Sequence[Node]) -> None:
    """Mark the used lanes of all nodes, which come in the order of the run."""
    for node in reversed(nodes):
        if node.used is not None:
            for operand, pullback in node.edges:
                operand.use(pullback(node.used))


def same_lanes(used: Array) -> Array:
    return used


def pullback_of(statement: ir.Statement, number: int, operands: Sequence[Known]) -> Pullback:
    """Return how a statement uses the lanes of its operand `number`, given what is known of all operands."""
    match statement:
        case ir.Select() if number:
            return unless(operands[0], NO if number == 1 else YES)
        case ir.Apply(op="and" | "or") if statement.result.dtype == BOOL:
            return unless(operands[1 - number], NO if statement.op == "and" else YES)
        case ir.Call(op="move_lanes"):
            return functools.partial(_moved, statement, number, sources_of(statement))
        case ir.Call(op="take_lanes"):
            return same_lanes if number else functools.partial(_moved, statement, 0, operands[1])
        case ir.Call(op="encode" | "decode"):
            return same_lanes
        case ir.Call(op="regroup_bytes" | "pack_nibbles" | "unpack_nibbles" | "reduce_lanes"):
            return functools.partial(_regrouped, statement.inputs[0].shape)
        case ir.Call():
            return lambda used: np.full(statement.inputs[number].shape, used.any())
    return same_lanes


def unless(mask: Array, excluding: Known) -> Pullback:
    """Return the pullback that leaves out the lanes in which a mask is sure to equal `excluding`."""
    is_kept = mask != excluding
    return same_lanes if is_kept.all() else functools.partial(np.logical_and, is_kept)


def _moved(move: ir.Call, number: int, sources: Array, used: Array) -> Array:
    """Return the used lanes of one input, given each result's place among all the inputs end to end."""
    sizes = [math.prod(each.shape) for each in move.inputs]
    lanes = np.zeros(sum(sizes) + 1, bool)  # a source of -1 points at the last
    lanes[sources[used]] = True
    start = sum(sizes[:number])
    return lanes[start : start + sizes[number]].reshape(move.inputs[number].shape)


def _regrouped(shape: ir.Shape, used: Array) -> Array:
    """Return the used lanes of an input whose neighbouring lanes are joined, or whose lanes are cut up."""
    size = math.prod(shape)
    if size < used.size:
        return used.reshape(size, -1).any(axis=1).reshape(shape)
    return np.repeat(used, size // used.size).reshape(shape)


def _unbroadcast(lanes: Array, shape: ir.Shape) -> Array:
    """Return for each lane of a shape whether any of those that it was broadcast to is used."""
    lanes = np.broadcast_to(lanes, np.broadcast_shapes(lanes.shape, shape))
    padded = (1,) * (lanes.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.reshape(lanes.any(axes), shape)
