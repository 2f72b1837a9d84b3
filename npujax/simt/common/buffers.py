"""Makes a run's memory from its arguments, and its results from that memory."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.arrays import Encoded
from npujax.ops.dtypes import BOOL
from npujax.ops.evaluate import Evaluator
from npujax.simt.common.memory import Access
from npujax.simt.common.run import Run

Memory = dict[Buffer, jax.Array]  # the flat cells of each buffer


def initial_memory(run: Run, arguments: Sequence[jax.Array]) -> Memory:
    layout = run.analysis.layout
    memory = {buffer: _unset(run, buffer) for buffer in layout.values() if buffer.is_on_chip}
    for parameter, argument in zip(run.analysis.module.parameters, arguments, strict=True):
        if parameter.holds in layout:
            access = _access_to(run, parameter)
            elements = access.numerics.encode(argument, parameter.dtype).ravel()
            memory[access.buffer] = access.to_cells(elements).ravel()
    return memory


def scalar_arguments(run: Run, arguments: Sequence[jax.Array]) -> dict[ir.Var, Encoded]:
    """Return the value of each scalar parameter."""
    math = Evaluator(run.numerics)
    values = {}
    for parameter, argument in zip(run.analysis.module.parameters, arguments, strict=True):
        if isinstance(parameter.holds, ir.Var):
            bits = run.numerics.for_memory.encode(argument, parameter.dtype)
            values[parameter.holds] = math.from_memory(bits, parameter.dtype)
    return values


def output_cells(run: Run, memory: Memory) -> list[jax.Array]:
    return [memory[_access_to(run, output).buffer] for output in run.analysis.outputs]


def decoded_outputs(run: Run, cells: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """Return the arrays that the caller gets, given `output_cells`."""
    outputs = []
    for output, own_cells in zip(run.analysis.outputs, cells, strict=True):
        access = _access_to(run, output)
        outputs.append(access.numerics.decode(access.elements(own_cells).reshape(output.shape), output.dtype))
    return tuple(outputs)


def _access_to(run: Run, parameter: ir.Parameter) -> Access:
    assert isinstance(parameter.holds, ir.Allocation)
    buffer = run.analysis.layout[parameter.holds]
    return Access(run.numerics.for_memory, buffer, parameter.dtype, parameter.at)


def _unset(run: Run, buffer: Buffer) -> jax.Array:
    """Return cells with every bit set. That is NaN to any float, so a read before the first write shows."""
    cell = buffer.cell
    ones = np.ones((), bool) if cell == BOOL else np.array(-1, cell.signed.numpy).view(cell.numpy)
    count = run.copies(buffer) * (buffer.bytes // cell.itemsize)
    access = Access(run.numerics.for_memory, buffer, cell, buffer.allocations[0].at)
    return jnp.broadcast_to(access.to_cells(access.numerics.encode(ones, cell)), count)
