"""Moves out of a loop the loads and stores that stream a tensor, as one access with a row for each step."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from npujax.kernel.analysis.buffers import Buffer
from npujax.simt.dense import nodes
from npujax.simt.dense.addresses import Address
from npujax.simt.dense.conditions import Array, Condition
from npujax.simt.dense.indices import Axis, along, points
from npujax.simt.dense.patterns import read_slice, write_slice
from npujax.simt.dense.state import STREAMED

_MAX_READS_PER_CELL = 4  # a load is moved only if it has at most this many lanes for each cell of its tensor

Access = TypeVar("Access", nodes.Read, nodes.Write)


class Streams(NamedTuple):
    loop: nodes.Steps  # without the accesses
    reads: dict[Array, nodes.Read]  # for what a step would load, the load before the loop
    writes: list[tuple[Array, nodes.Write]]  # what a step would store, with the store after the loop


def streamed(loop: nodes.Steps, cells: Callable[[Buffer], int]) -> Streams:
    """Return the loop without its streaming accesses, and those accesses for all steps."""
    steps = loop.axis._replace(place=STREAMED, is_serial=False)
    if nodes.has_fallback(loop.body):
        return Streams(loop, {}, [])
    written = nodes.written(loop.body)
    buffers = [access.buffer for access in nodes.accesses(loop.body)]
    reads = {}
    writes = []
    kept = []
    for node in loop.body:
        if isinstance(node, nodes.Read) and node.buffer not in written and _moves_on(node, loop.axis):
            result = Array(node.result.dtype, (steps, *node.result.axes))
            read = dataclasses.replace(_for_all_steps(node, loop.axis, steps), result=result)
            size = cells(node.buffer)
            if points(result.axes) <= _MAX_READS_PER_CELL * size and read_slice(read, size):
                reads[node.result] = read
                continue
        if isinstance(node, nodes.Write) and buffers.count(node.buffer) == 1 and _moves_on(node, loop.axis):
            value = Array(node.value.dtype, (steps, *node.value.axes))
            write = dataclasses.replace(_for_all_steps(node, loop.axis, steps), value=value)
            if node.active == Condition(node.active.bounds) and write_slice(write, cells(node.buffer)):
                writes.append((node.value, write))
                continue
        kept.append(node)
    return Streams(dataclasses.replace(loop, body=tuple(kept)), reads, writes)


def _moves_on(access: nodes.MemoryAccess, serial: Axis) -> bool:
    address = access.address.static
    return access.buffer.cell.is_float and address is not None and serial in address.axes


def _for_all_steps(access: Access, serial: Axis, steps: Axis) -> Access:
    """Return the access with an axis in place of a serial one. Of its mask, only the bounds remain."""
    address = Address(access.buffer, access.address.static_part.substituted(serial, along(steps)))
    active = Condition(tuple(bound.substituted(serial, along(steps)) for bound in access.active.bounds))
    return dataclasses.replace(access, address=address, active=active, order=(steps, *access.order))
