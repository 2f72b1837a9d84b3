"""Extra tensor parameters for a rewritten kernel, and the statements that use them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from npujax.diagnostics import Location
from npujax.golden.numbers import Array
from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, I64, DType
from npujax.ops.modes import Overflow, Rounding
from npujax.runtime.kernels.rewritten import Lines
from npujax.targets import GM


def number(value: int) -> ir.Const:
    return ir.Const(value, I64)


def to_bits(values: Array) -> Array:
    """Return the bits of each value as an int64, which is how tables and the log hold every type."""
    return values.view(f"u{values.dtype.itemsize}").astype(np.int64)


def from_bits(bits: Array, dtype: DType) -> Array:
    return bits.astype(dtype.unsigned.numpy).view(dtype.numpy)


class Tables:
    """Flat int64 tensors, by name."""

    def __init__(self, at: Location) -> None:
        self._at = at
        self.parameters: dict[str, ir.Parameter] = {}

    def view(self, name: str, size: int) -> ir.View:
        if name not in self.parameters:
            # The space keeps the name apart from those of the kernel's own parameters.
            allocation = ir.Allocation(f"order {name}", GM, I64, size * I64.itemsize, self._at, (size,))
            self.parameters[name] = ir.Parameter(allocation.name, I64, self._at, allocation, (size,))
        holder = self.parameters[name].holds
        assert isinstance(holder, ir.Allocation)
        return ir.View(holder, I64, (size,), (1,), number(0))

    def filled(self, given: dict[str, Array]) -> list[Array]:
        """Return an argument for each table: the values given for it, and zeros after them.

        The log's columns get only a placeholder.
        """
        arrays = []
        for name, parameter in self.parameters.items():
            array = np.zeros(1 if name.startswith("log ") else math.prod(parameter.shape), np.int64)
            if name in given:
                array[: given[name].size] = given[name]
            arrays.append(array)
        return arrays


class Code(Lines):
    """`Lines` with what is needed to work on tables."""

    def position(self, of: str) -> ir.Value:
        result = ir.Var(I64)
        self.add(ir.Position(self.at, result, ir.Coordinate(of)))
        return result

    def cast(self, value: ir.Value, dtype: DType) -> ir.Value:
        if value.dtype == dtype:
            return value
        result = ir.Var(dtype)
        self.add(ir.Cast(self.at, result, value, Rounding.RINT, Overflow.WRAP))
        return result

    def bitcast(self, value: ir.Value, dtype: DType) -> ir.Value:
        if value.dtype == dtype:
            return value
        result = ir.Var(dtype)
        self.add(ir.Bitcast(self.at, result, value))
        return result

    def bits_of(self, value: ir.Value) -> ir.Value:
        if value.dtype != BOOL:
            value = self.bitcast(value, value.dtype.unsigned)
        return self.cast(value, I64)

    def value_of(self, bits: ir.Value, dtype: DType) -> ir.Value:
        return self.bitcast(self.cast(bits, dtype.unsigned), dtype)

    def test(self, op: str, left: ir.Value, right: ir.Value) -> ir.Value:
        return self.apply(op, left, right, giving=BOOL)

    def plus_product(self, start: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
        return self.apply("add", start, self.apply("mul", self.cast(left, I64), self.cast(right, I64)))

    def store(self, view: ir.View, index: ir.Value, value: ir.Value) -> None:
        self.add(ir.Store(self.at, view, (index,), value))

    @contextlib.contextmanager
    def when(self, condition: ir.Value) -> Iterator[None]:
        """What is added inside the block runs only where the condition holds."""
        outer = self.statements
        self.statements = []
        yield
        outer.append(ir.If(self.at, condition, tuple(self.statements)))
        self.statements = outer
