"""A run's memory as it starts from the arguments, and its results as they come from that memory."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer
from npujax.ops.dtypes import BOOL
from npujax.simt.grid.lanes import Run
from npujax.simt.grid.memory import Access

Memory = dict[Buffer, jax.Array]


def initial_memory(run: Run, arguments: Sequence[jax.Array]) -> Memory:
    layout = run.analysis.layout
    memory = {buffer: _unset(run, buffer) for buffer in layout.values() if buffer.per_block}
    for parameter, argument in zip(run.analysis.module.parameters, arguments, strict=True):
        if parameter.holds in layout:
            access = _whole(run, parameter)
            memory[access.buffer] = access.to_cells(
                run.stored.encode(argument, parameter.dtype).ravel()
            ).ravel()
    return memory


def output_cells(run: Run, memory: Memory) -> list[jax.Array]:
    return [memory[_whole(run, parameter).buffer] for parameter in run.analysis.outputs]


def released(run: Run, outputs: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    return tuple(_release(run, *pair) for pair in zip(run.analysis.outputs, outputs, strict=True))


def _whole(run: Run, parameter: ir.Parameter) -> Access:
    assert isinstance(parameter.holds, ir.Allocation)
    return Access(run.stored, run.analysis.layout[parameter.holds], parameter.dtype, parameter.at)


def _release(run: Run, parameter: ir.Parameter, cells: jax.Array) -> jax.Array:
    access = _whole(run, parameter)
    grouped = cells if access.cells_per_element == 1 else cells.reshape(-1, access.cells_per_element)
    return run.stored.decode(access.from_cells(grouped), parameter.dtype).reshape(parameter.shape)


def _unset(run: Run, buffer: Buffer) -> jax.Array:
    """UB starts with every bit set, which is NaN to any float, so that reading it unwritten shows."""
    cell = buffer.cell
    ones = np.ones((), bool) if cell == BOOL else np.array(-1, cell.signed.numpy).view(cell.numpy)
    return jnp.broadcast_to(run.stored.encode(ones, cell), run.blocks * (buffer.bytes // cell.itemsize))
