"""Estimates the temporary arrays that XLA's CPU back end makes for some nodes. Only speed depends on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeGuard

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer
from npujax.simt.dense import nodes
from npujax.simt.dense.addresses import row_axes
from npujax.simt.dense.conditions import Array
from npujax.simt.dense.indices import points
from npujax.simt.dense.patterns import read_slice, write_slice
from npujax.simt.dense.write_patterns import WritePatterns

_ADDRESS_BYTES = 4
_CHEAP_OPS = frozenset({"add", "sub", "mul", "neg", "abs", "relu", "maximum", "minimum", "maxnum", "minnum"})


def temporary_bytes(
    segment: nodes.Body, patterns: WritePatterns, cells: Callable[[Buffer], int], copies_tensors: bool
) -> int:
    """Estimate what XLA keeps in memory: all that is not part of a cheap elementwise chain."""
    all_nodes = list(nodes.walk(segment))
    # Flags and costly results take an array of each shape, whose memory is then used again.
    flagged = {nodes.axes_of(node) for node in all_nodes if _raises_flags(node)}
    flagged -= {node.axes for node in all_nodes if _keeps_nans(node, patterns)}
    costly = max((_bytes(node.result) for node in all_nodes if _is_costly(node)), default=0)
    total = sum(map(points, flagged)) + costly
    loaded = set() if copies_tensors else _loaded_tensors(all_nodes, cells)
    for node in all_nodes:
        if isinstance(node, nodes.Loop):
            total += sum(2 * _bytes(carry.variable) for carry in node.carries)
        elif isinstance(node, nodes.Call | nodes.InWarp):
            arrays = (*node.inputs, *nodes.defined_by(node))
            total += sum(2 * _bytes(each) for each in arrays if isinstance(each, Array))
        elif isinstance(node, nodes.Write):
            total += _store_bytes(node, cells(node.buffer), loaded)
        elif isinstance(node, nodes.Update):
            total += _scatter_bytes(node, loaded)
    return total


def _keeps_nans(node: nodes.Node, patterns: WritePatterns) -> TypeGuard[nodes.Write]:
    return isinstance(node, nodes.Write) and node.buffer in patterns.keep_nans


def _loaded_tensors(all_nodes: list[nodes.Node], cells: Callable[[Buffer], int]) -> set[Array]:
    """Return the arrays that are a whole tensor as it lies in memory, or as another type of integer."""
    reads = (node for node in all_nodes if isinstance(node, nodes.Read))
    loaded = {read.result for read in reads if _is_whole_tensor(read, cells)}
    return loaded | {node.result for node in all_nodes if _is_integer_cast(node) and node.inputs[0] in loaded}


def _store_bytes(write: nodes.Write, cells: int, loaded: set[Array]) -> int:
    strided = write_slice(write, cells)
    if strided is None:
        return _scatter_bytes(write, loaded)
    is_in_one_piece = strided.is_contiguous or strided.sizes == strided.shape
    return 0 if is_in_one_piece else points(write.axes) * write.buffer.cell.itemsize


def _is_whole_tensor(read: nodes.Read, cells: Callable[[Buffer], int]) -> bool:
    strided = read_slice(read, cells(read.buffer))
    return strided is not None and strided.is_contiguous and points(strided.axes) == cells(read.buffer)


def _is_integer_cast(node: nodes.Node) -> TypeGuard[nodes.Compute]:
    return (
        isinstance(node, nodes.Compute)
        and isinstance(node.statement, ir.Cast)
        and not node.result.dtype.is_float
    )


def _scatter_bytes(node: nodes.Write | nodes.Update, loaded: set[Array]) -> int:
    """Return the size of a scatter's operands, apart from the `loaded` tensors that it takes as they are."""
    values = node.inputs if isinstance(node, nodes.Update) else (node.value,)
    results = nodes.defined_by(node)
    lanes = points(node.axes)
    total = sum(lanes * each.dtype.itemsize for each in (*values, *results) if each not in loaded)
    match node.address.dynamic_parts:
        case ((index, 1),) if index in loaded and node.active.is_always and not results:
            return total
    return total + _ADDRESS_BYTES * lanes // points(row_axes(node.address, node.active))


def _bytes(array: Array) -> int:
    return points(array.axes) * array.dtype.itemsize


def _raises_flags(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Compute):
        return node.inputs[0].dtype.is_float and not node.result.dtype.is_float
    return isinstance(node, nodes.Assert)


def _is_costly(node: nodes.Node) -> TypeGuard[nodes.Compute]:
    """Whether XLA keeps a result for its readers, and does not compute it again for each."""
    if not isinstance(node, nodes.Compute) or not isinstance(node.statement, ir.Apply):
        return False
    return node.result.dtype.is_float and node.statement.op not in _CHEAP_OPS
