"""The compiler's estimate of how many buffers a kernel needs at once, which it calls maxBufferCnt.

It is the peak number of live tensors, each weighted by its element width. The scheduler divides UB by this
count to get the tile size, so the count must be the compiler's even where it is too low.
"""

import itertools
from collections.abc import Iterable

from npujax.autoschedule.counted import counts_as_view, last_view
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import role
from npujax.graph.ops.row import Role
from npujax.graph.passes import is_structured
from npujax.ops.sizes import ceil_div
from npujax.options import Options

_IN_PLACE = tuple(f"{dialect}.elemwise_{n}" for dialect in ("linalg", "hfusion") for n in ("unary", "binary"))
_LAST_AXIS_BROADCAST_SCRATCH = 8


def structured_tensors(graph: Graph) -> Iterable[Value]:
    nodes = filter(is_structured, graph.nodes)
    return (value for node in nodes for value in (*node.operands, *node.results) if value.type.is_tensor)


def buffer_count(graph: Graph, options: Options) -> int:
    """Return the count in buffers of the narrowest type. `graph` comes from `counted_form`."""
    weighed = [*structured_tensors(graph), *(arg for arg in graph.args if arg.type.is_tensor)]
    smallest = min((value.type.dtype.bits for value in weighed), default=1)
    weights = {value: ceil_div(value.type.dtype.bits, smallest) for value in weighed}
    doubled = _double_buffered(graph) if options.multi_buffer else set()
    end = len(graph.nodes)
    last_uses = _last_uses(graph)
    changes = [0] * (end + 2)

    def occupy(first: int, last: int, weight: int) -> None:
        changes[first] += weight
        changes[last + 1] -= weight

    for step, node in enumerate(graph.nodes):
        occupy(step, step, _scratch(node, weights))
        for value in node.results:
            if not value.type.is_tensor or counts_as_view(node) or role(node) is Role.EMPTY:
                continue
            last = last_uses.get(value, step)
            if options.count_buffer_dma_opt and role(node) in (Role.LOAD, Role.STORE):
                last = end
            elif last < end and graph.nodes[last].op in _IN_PLACE and value in graph.nodes[last].inputs:
                last -= 1
            occupy(step, last, weights.get(value, 1) * (2 if value in doubled else 1))
    return max(max(itertools.accumulate(changes)) + options.max_buffer_count_tuning, 1)


def _last_uses(graph: Graph) -> dict[Value, int]:
    """Return the last step that uses each value. A use of a reshape or slice counts for its source."""
    source: dict[Value, Value] = {}
    last: dict[Value, int] = {}
    for step, node in enumerate(graph.nodes):
        last.update((source.get(value, value), step) for value in node.operands)
        if counts_as_view(node):
            source[node.result] = source.get(node.operands[0], node.operands[0])
    return last | {source.get(value, value): len(graph.nodes) for value in graph.results}


def _double_buffered(graph: Graph) -> set[Value]:
    """Return the result of each argument's sole load or store. It counts twice under `multi_buffer`."""
    doubled = set()
    for arg in graph.args:
        copies = [
            user for user in graph.users[last_view(graph, arg)] if role(user) in (Role.LOAD, Role.STORE)
        ]
        if len(copies) == 1:
            doubled.add(copies[0].result)
    return doubled


def _scratch(node: Node, weights: dict[Value, int]) -> int:
    """Return the temporary buffers that the compiler counts for one op."""
    if node.op == "linalg.reduce":
        return weights[node.inputs[0]] * len(node.results)
    if node.op == "hfusion.reduce_with_index":
        return 2 * weights[node.inputs[0]]
    if role(node) is Role.BROADCAST and node.result.type.rank - 1 in node.attrs["dimensions"]:
        is_one_element = all(size == 1 for size in node.inputs[0].type.shape)
        return 0 if is_one_element else _LAST_AXIS_BROADCAST_SCRATCH * weights[node.result]
    return 0
