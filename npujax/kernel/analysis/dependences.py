"""Data dependence: which values and buffers of a module are computed from which."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer

Node = TypeVar("Node", bound=Hashable)
Holder = ir.Value | Buffer


def reached(starts: Iterable[Node], edges: Mapping[Node, Iterable[Node]]) -> set[Node]:
    """Return the starts, and all that a chain of edges leads to from them."""
    found = set(starts)
    pending = list(found)
    while pending:
        fresh = set(edges.get(pending.pop(), ())) - found
        found |= fresh
        pending += fresh
    return found


def split_operands(statement: ir.Statement) -> tuple[list[ir.Value], list[ir.Value]]:
    """Return two lists: the operands that are only data, and those that decide an address, branch or fault.

    An operand of an unknown kind of statement counts as deciding, which is always safe.
    """
    deciding = list(statement.operands())
    data: list[ir.Value] = []
    if isinstance(statement, ir.Pure | ir.WarpFunction | ir.Call | ir.Print):
        data = list(deciding)
    elif isinstance(statement, ir.Store | ir.Fill | ir.WriteRegion):
        data = [statement.value]
    elif isinstance(statement, ir.Transfer) and statement.converted:
        data = [statement.converted]
    elif isinstance(statement, ir.Atomic):
        data = list(statement.inputs)
    for value in data:
        deciding.remove(value)  # once only: it may be an index as well
    return data, deciding
