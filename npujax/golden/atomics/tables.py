"""Extra tensor parameters for a rewritten kernel, and the statements that use them."""

from __future__ import annotations

import math

import numpy as np

from npujax.diagnostics import Location
from npujax.golden.numbers import Array
from npujax.kernel import ir
from npujax.kernel.builder import Builder
from npujax.ops.dtypes import BOOL, I64, DType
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


def thread_index(build: Builder) -> ir.Value:
    return build.define(ir.Position, I64, ir.Coordinate.THREAD)


def block_index(build: Builder) -> ir.Value:
    return build.define(ir.Position, I64, ir.Coordinate.BLOCK)


def bits_of(build: Builder, value: ir.Value) -> ir.Value:
    """Emit what `to_bits` does."""
    if value.dtype != BOOL:
        value = build.bitcast(value, value.dtype.unsigned)
    return build.cast(value, I64)


def value_of(build: Builder, bits: ir.Value, dtype: DType) -> ir.Value:
    """Emit what `from_bits` does."""
    return build.bitcast(build.cast(bits, dtype.unsigned), dtype)


def plus_product(build: Builder, start: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
    """Emit `start + left * right` in int64."""
    return build.apply("add", start, build.apply("mul", build.cast(left, I64), build.cast(right, I64)))
