"""Sorts ops into the classes, called patterns, in which the compiler states its fusion rules.

An op is "important", in the compiler's word, if it is reason enough to make a kernel.
"""

from enum import Enum, auto

from npujax.graph.ir import Node


class Pattern(Enum):
    ELEMENTWISE = auto()
    RANK_0 = auto()  # an elementwise op on rank-0 tensors, which a kernel may take along like a scalar
    BROADCAST = auto()
    LAST_AXIS_REDUCE = auto()
    OTHER_REDUCE = auto()
    MATMUL = auto()
    SLICE = auto()
    MOVE = auto()  # rearranges elements
    GLUE = auto()  # joins a group, but is no reason to make one
    EMPTY = auto()
    SIZE_OR_CONSTANT = auto()
    OPAQUE = auto()  # never fuses


ELEMENTWISE = frozenset({Pattern.ELEMENTWISE, Pattern.RANK_0})
REDUCES = frozenset({Pattern.LAST_AXIS_REDUCE, Pattern.OTHER_REDUCE})
IMPORTANT = frozenset(Pattern) - {Pattern.GLUE, Pattern.EMPTY, Pattern.SIZE_OR_CONSTANT, Pattern.OPAQUE}

# By name, not by role: the compiler fuses `linalg.elemwise_binary`, but not `linalg.add`.
_NAMES = {
    Pattern.ELEMENTWISE: (
        "linalg.elemwise_unary linalg.elemwise_binary linalg.fill hfusion.elemwise_unary "
        "hfusion.elemwise_binary hfusion.compare hfusion.select hfusion.cast hfusion.bitcast"
    ),
    Pattern.BROADCAST: "linalg.broadcast",
    Pattern.OTHER_REDUCE: "linalg.reduce hfusion.reduce_with_index",
    Pattern.MATMUL: "linalg.matmul linalg.matmul_transpose_a linalg.matmul_transpose_b",
    Pattern.SLICE: "tensor.extract_slice",
    Pattern.MOVE: "linalg.transpose tensor.concat tensor.pad hfusion.interleave hfusion.deinterleave",
    Pattern.GLUE: (
        "tensor.expand_shape tensor.collapse_shape tensor.insert_slice tensor.cast tensor.extract "
        "hfusion.load hfusion.store"
    ),
    Pattern.EMPTY: "tensor.empty",
    Pattern.SIZE_OR_CONSTANT: "tensor.dim hfusion.symbolic_dim arith.constant",
}
_BY_NAME = {name: pattern for pattern, names in _NAMES.items() for name in names.split()}


def pattern_of(node: Node) -> Pattern:
    pattern = _BY_NAME.get(node.op, Pattern.OPAQUE)
    if pattern is Pattern.ELEMENTWISE and node.result.type.rank == 0:
        return Pattern.RANK_0
    if pattern is Pattern.OTHER_REDUCE and node.attrs["dimensions"] == (node.results[0].type.rank,):
        return Pattern.LAST_AXIS_REDUCE
    if pattern is Pattern.SIZE_OR_CONSTANT and node.result.type.is_tensor:
        return Pattern.OPAQUE
    return pattern


def is_important(node: Node) -> bool:
    """Whether the op is worth a kernel."""
    return pattern_of(node) in IMPORTANT


def has_dynamic_operand(node: Node) -> bool:
    return any(None in value.type.shape for value in node.operands)
