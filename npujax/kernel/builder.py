"""Collects statements for a front end or a pass, and makes a variable for each result."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from npujax.diagnostics import Location
from npujax.kernel import ir
from npujax.kernel.folding import wrapped
from npujax.ops.dtypes import BOOL, DType, nearest_float
from npujax.ops.modes import Overflow, Rounding
from npujax.targets import Pipe

TRUE = ir.Const(True, BOOL)
FALSE = ir.Const(False, BOOL)


def broadcast_shape(*values: ir.Value) -> ir.Shape:
    shapes = [value.shape for value in values if value.shape]
    return np.broadcast_shapes(*shapes) if shapes else ()


class Builder:
    """Appends to `statements`. Each new statement is located `at` the line that is being read."""

    def __init__(self, at: Location) -> None:
        self.at = at
        self.statements: list[ir.Statement] = []

    def add(self, *statements: ir.Statement) -> None:
        self.statements += statements

    def emit(self, kind: type[ir.Statement], *fields: Any) -> None:
        self.add(kind(self.at, *fields))

    def define(self, kind: type[ir.Statement], dtype: DType, *fields: Any, shape: ir.Shape = ()) -> ir.Var:
        """Emit a statement whose first field is its result, and return that."""
        result = ir.Var(dtype, shape)
        self.emit(kind, result, *fields)
        return result

    @contextlib.contextmanager
    def into(self, statements: list[ir.Statement]) -> Iterator[list[ir.Statement]]:
        """Collect in another list what is emitted inside the block."""
        outer = self.statements
        self.statements = statements
        try:
            yield statements
        finally:
            self.statements = outer

    @contextlib.contextmanager
    def located(self, at: Location) -> Iterator[None]:
        outer = self.at
        self.at = at
        try:
            yield
        finally:
            self.at = outer

    @contextlib.contextmanager
    def when(self, condition: ir.Value) -> Iterator[None]:
        """Run what is emitted inside the block only where a scalar condition holds."""
        with self.into([]) as body:
            yield
        self.emit(ir.If, condition, tuple(body))

    @contextlib.contextmanager
    def where(self, mask: ir.Value) -> Iterator[None]:
        """Run what is emitted inside the block only for the elements of a mask that are true."""
        with self.into([]) as body:
            yield
        self.emit(ir.Where, tuple(body), mask)

    @contextlib.contextmanager
    def instruction(
        self, name: str, pipe: Pipe, extent: tuple[ir.Value, ...] = (), *, is_register_code: bool = False
    ) -> Iterator[None]:
        """Issue what is emitted inside the block as one instruction."""
        with self.into([]) as body:
            yield
        self.add(ir.Instruction(self.at, tuple(body), name, pipe, extent, is_register_code=is_register_code))

    @contextlib.contextmanager
    def loop(self, stop: ir.Value, step: int = 1) -> Iterator[ir.Var]:
        """Repeat what is emitted inside the block, and yield the counter, which starts from 0."""
        dtype = stop.dtype
        counter = ir.Var(dtype)
        with self.into([]) as body:
            yield counter
        bounds = (ir.Const(0, dtype), stop, ir.Const(step, dtype))
        self.emit(ir.For, tuple(body), ir.Label(), counter, ir.Var(dtype), *bounds)

    def copy(self, value: ir.Value) -> ir.Var:
        return self.define(ir.Let, value.dtype, value, shape=value.shape)

    def apply(self, op: str, *operands: ir.Value | int, result: DType | None = None) -> ir.Var:
        """Emit an op on operands of one type, which a bare integer takes on."""
        dtype = next(operand.dtype for operand in operands if not isinstance(operand, int))
        inputs = tuple(ir.Const(x, dtype) if isinstance(x, int) else x for x in operands)
        return self.define(ir.Apply, result or dtype, op, inputs, shape=broadcast_shape(*inputs))

    def test(self, op: str, *operands: ir.Value | int) -> ir.Var:
        """Emit an op that gives a boolean."""
        return self.apply(op, *operands, result=BOOL)

    def select(self, condition: ir.Value, chosen: ir.Value, otherwise: ir.Value) -> ir.Var:
        """Emit a choice: for arrays as a `Select`, and for scalars as the branch that analyses follow."""
        shape = broadcast_shape(condition, chosen, otherwise)
        if shape:
            return self.define(ir.Select, chosen.dtype, condition, chosen, otherwise, shape=shape)
        result = self.copy(otherwise)
        self.assign_if(condition, result, chosen)
        return result

    def assign_if(self, condition: ir.Value, target: ir.Var, value: ir.Value) -> None:
        self.emit(ir.If, condition, (ir.Assign(self.at, target, value),))

    def cast(
        self,
        value: ir.Value,
        dtype: DType,
        rounding: Rounding = Rounding.RINT,
        overflow: Overflow = Overflow.WRAP,
    ) -> ir.Value:
        if value.dtype == dtype:
            return value
        return self.define(ir.Cast, dtype, value, rounding, overflow, shape=value.shape)

    def bitcast(self, value: ir.Value, dtype: DType) -> ir.Value:
        if value.dtype == dtype:
            return value
        return self.define(ir.Bitcast, dtype, value, shape=value.shape)

    def load(self, view: ir.View, *index: ir.Value) -> ir.Var:
        return self.define(ir.Load, view.dtype, view, index, shape=broadcast_shape(*index))

    def read(self, region: ir.Region) -> ir.Var:
        return self.define(ir.ReadRegion, region.view.dtype, region, shape=region.view.shape)

    def inside(self, region: ir.Region) -> ir.Var:
        """Emit the mask of a region's valid elements."""
        return self.define(ir.CreateMask, BOOL, region.valid, shape=region.view.shape)

    def iota(self, dtype: DType, shape: ir.Shape, axis: int) -> ir.Var:
        """Emit the indices along one axis of a shape, ready to broadcast against it."""
        line = tuple(size if number == axis else 1 for number, size in enumerate(shape))
        return self.define(ir.Iota, dtype, axis, shape=line)

    def call(
        self, op: str, inputs: Sequence[ir.Value], /, *outputs: ir.Var, **attributes: ir.Attribute
    ) -> ir.Var:
        """Emit an array op that defines `outputs`, and return the first."""
        self.emit(ir.Call, outputs, op, tuple(inputs), attributes)
        return outputs[0]

    def convert(self, value: ir.Value, dtype: DType) -> ir.Value:
        """Convert as C does: integers wrap, and floats round to nearest or, to an integer, truncate."""
        if value.dtype == dtype:
            return value
        to_integer = value.dtype.is_float and not dtype.is_float
        if isinstance(value, ir.Const):
            if dtype == BOOL:
                return ir.derived(ir.Const(value.value != 0, BOOL), value)
            if dtype.is_float and (value.dtype.is_float or abs(value.value) <= 2**53):
                return ir.derived(ir.Const(float(nearest_float(float(value.value), dtype)), dtype), value)
            if not dtype.is_float and not to_integer:
                return ir.derived(ir.Const(wrapped(int(value.value), dtype), dtype), value)
        if to_integer:
            return self.cast(value, dtype, Rounding.TRUNC, Overflow.SATURATE)
        return self.cast(value, dtype)
