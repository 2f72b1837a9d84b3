"""Turns a module that was read for one launch into one that serves launches of other shapes too.

The front end marks each constant that stems from the size of an argument. Here those become scalar
parameters, and resizable tensors become flat arrays that may be padded at their end. A constant that has lost
its mark does no harm: it stays in the module, which then serves fewer launches.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from npujax.kernel import ir
from npujax.kernel.builder import Builder
from npujax.ops.dtypes import I32, I64

_ANY_LENGTH = (-1,)  # the shape of a parameter that is flat and padded


class Generalised(NamedTuple):
    module: ir.Module
    constants: tuple[ir.Const, ...]  # the arguments for its new parameters, which come after the others


def generalise(module: ir.Module, may_lift: Callable[[ir.Const], bool]) -> Generalised:
    """Return the module with a parameter in place of each varying constant that `may_lift` allows."""
    # By identity: two sizes that happen to be equal in this launch need not be in the next.
    lifted: dict[int, tuple[ir.Const, ir.Var]] = {}

    def is_lifted(value: ir.Value) -> bool:
        return isinstance(value, ir.Const) and value.varies and may_lift(value)

    def variable_for(value: ir.Value) -> ir.Value:
        if not isinstance(value, ir.Const) or not is_lifted(value):
            return value
        return lifted.setdefault(id(value), (value, ir.Var(value.dtype)))[1]

    def general(statement: ir.Statement) -> ir.Body:
        return tuple(
            each.map_operands(variable_for) if any(map(is_lifted, each.operands())) else each
            for each in _on_flat_tensors(statement)
        )

    body = ir.rewritten(module.body, general)
    parameters = [_flat_parameter(parameter) for parameter in module.parameters]
    for number, (_, variable) in enumerate(lifted.values()):
        parameters.append(ir.Parameter(f"size.{number}", variable.dtype, module.at, variable))
    constants = tuple(constant for constant, _ in lifted.values())
    return Generalised(dataclasses.replace(module, parameters=tuple(parameters), body=body), constants)


def with_spare_blocks(module: ir.Module, blocks: int) -> ir.Module:
    """Return a module that runs as on `blocks` blocks, however many more are launched.

    The spare blocks do nothing, so the module must have no barrier between blocks.
    """
    count = ir.Const(blocks, I64, varies=True)

    def with_count(statement: ir.Statement) -> ir.Body:
        if not isinstance(statement, ir.Position) or statement.of is not ir.Coordinate.BLOCK_COUNT:
            return (statement,)
        value = Builder(statement.at).convert(count, statement.result.dtype)
        return (ir.Let(statement.at, statement.result, value),)

    build = Builder(module.at)
    block = build.define(ir.Position, I64, ir.Coordinate.BLOCK)
    build.emit(ir.If, build.test("lt", block, count), ir.rewritten(module.body, with_count))
    return dataclasses.replace(module, body=tuple(build.statements))


def _flat_parameter(parameter: ir.Parameter) -> ir.Parameter:
    if isinstance(parameter.holds, ir.Allocation) and parameter.holds.is_resizable:
        return dataclasses.replace(parameter, shape=_ANY_LENGTH)
    return parameter


def _on_flat_tensors(statement: ir.Statement) -> ir.Body:
    """Return statements that do the same, and whose views say nothing of a resizable tensor's shape."""
    match statement:
        case ir.Load() | ir.Store() | ir.Atomic() if statement.view.allocation.is_resizable:
            build = Builder(statement.at)
            index = _flat_index(build, statement.view, statement.index)
            build.add(dataclasses.replace(statement, view=_flat(statement.view), index=(index,)))
            return tuple(build.statements)
        case ir.Transfer() if statement.tensor.allocation.is_resizable:
            return (dataclasses.replace(statement, tensor=_flat(statement.tensor)),)
        case ir.Dump() if statement.view.allocation.is_resizable:
            return (dataclasses.replace(statement, view=_flat(statement.view)),)
    return (statement,)


def _flat(view: ir.View) -> ir.View:
    return dataclasses.replace(view, shape=(1,), strides=(1,))


def _flat_index(build: Builder, view: ir.View, index: tuple[ir.Value, ...]) -> ir.Value:
    """Emit an element's distance from the start of the view, in 32 bits, as the engines compute it."""
    if view.strides == (1,):
        return index[0]
    terms = [build.convert(part, I32) for part in index]
    for axis, stride in enumerate(view.strides):
        if stride != 1 or axis < len(index) - 1:
            step = build.convert(ir.Const(stride, I64, varies=True), I32)
            terms[axis] = build.apply("mul", terms[axis], step)
    return functools.reduce(functools.partial(build.apply, "add"), terms)
