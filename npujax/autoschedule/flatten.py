"""Rewrites an elementwise kernel to work on tensors of one axis, for the primitive `Schedule.flatten`.

The compiler's own, more general flattening is modelled in `fusion.layout.flattening`.
"""

import math
from typing import Any

from npujax.graph.builder import Builder
from npujax.graph.ir import Graph, Type, Value
from npujax.graph.ops import is_tiled, role
from npujax.graph.ops.row import Role
from npujax.graph.passes import without_dead_nodes, without_repeats

_POINTWISE = (Role.ELEMENTWISE, Role.LOAD, Role.STORE)


def is_flattenable(kernel: Graph) -> bool:
    """Whether every op on tiles is elementwise, and takes its operands position by position."""
    nodes = list(filter(is_tiled, kernel.nodes))
    return bool(nodes) and all(role(node) in _POINTWISE and node.op != "linalg.generic" for node in nodes)


def flattened(kernel: Graph) -> Graph | None:
    """Return the kernel with each op between a collapse and an expansion; None if it is not elementwise."""
    if not is_flattenable(kernel):
        return None
    builder = Builder()
    flat = {}

    def groups(value: Value) -> tuple[tuple[int, ...]]:
        return (tuple(range(value.type.rank)),)

    def flat_type(value: Value) -> Type:
        known = [size for size in value.type.shape if size is not None]
        size = math.prod(known) if len(known) == value.type.rank else None
        return Type(value.type.dtype, (size,), is_index=value.type.is_index)

    def collapsed(value: Value) -> Value:
        if value.type.rank > 1 and value not in flat:
            builder.stem = value.name
            (flat[value],) = builder.add(
                "tensor.collapse_shape", [value], [flat_type(value)], reassociation=groups(value)
            )
        return flat.get(value, value)

    shaped: dict[Value, Value] = {}  # for each tiled result, a tensor of its shape that is not computed
    for node in kernel.nodes:
        builder.at = node.at
        if not is_tiled(node) or node.result.type.rank < 2:
            builder.nodes.append(node)
            continue
        like = next(value for value in reversed(node.operands) if value.type.rank)
        like = shaped[node.result] = shaped.get(like, like)
        inputs, outs = (tuple(map(collapsed, part)) for part in (node.inputs, node.outs))
        result = flat[node.result] = Value(f"{node.result.name}.flat", flat_type(node.result))
        builder.nodes.append(node.replace(inputs=inputs, outs=outs, results=(result,)))
        shape = node.result.type.shape
        sizes = [builder.dim(like, axis) for axis, size in enumerate(shape) if size is None]
        attrs: dict[str, Any] = {"reassociation": groups(node.result), "static_output_shape": shape}
        builder.add("tensor.expand_shape", [result, *sizes], [node.result.type], **attrs)
        builder.nodes[-1] = builder.nodes[-1].replace(results=node.results)
    return without_dead_nodes(without_repeats(kernel.replace(nodes=tuple(builder.nodes))))
