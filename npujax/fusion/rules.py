"""The compiler's fusion kinds as a table: for each kind, which patterns of op may share a kernel.

In a kind's name, P, B and R stand for pointwise, broadcast and reduce, and C and V for cube and vector.
`grouping` applies the table, and docs/fusion.md describes it for users.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from npujax.fusion.patterns import ELEMENTWISE, IMPORTANT, Pattern, pattern_of
from npujax.graph.ir import Node

UNKNOWN = "UNKNOWN"
SHALLOW = ("SHALLOW_CV", "SHALLOW_VV")  # wrappers, whose parts become the real kernels


@dataclass(frozen=True)
class KindRules:
    members: frozenset[Pattern] = frozenset()  # the patterns that a kernel may hold
    barred: frozenset[tuple[Pattern, Pattern]] = frozenset()  # (producer, consumer) pairs that stay apart
    alone: frozenset[Pattern] = frozenset()  # ops that merge horizontally even when they fused with nothing
    # An op's key for horizontal fusion: independent groups merge only if the keys are equal, or one is None.
    pivot: Callable[[Node], Hashable] = lambda node: None
    reduces_must_agree: bool = False  # the single-axis reduces of a kernel must have the same axis
    static_only: bool = False  # an op with a dynamic operand fuses with no producer or consumer
    needs_matmul: bool = False  # a group without a matmul is dropped
    elementwise_tail_only: bool = False  # only a purely elementwise group may be appended to another

    def fuses(self, producer: Pattern, consumer: Pattern) -> bool:
        return (
            producer in self.members and consumer in self.members and (producer, consumer) not in self.barred
        )


def _signature(node: Node) -> Hashable:
    return len(node.operands), node.result.type.shape


def _elementwise_pivot(node: Node) -> Hashable:
    return _signature(node) if pattern_of(node) in ELEMENTWISE else None


def _broadcast_pivot(node: Node) -> Hashable:
    return _signature(node) if node.op in ("linalg.broadcast", "linalg.fill") else None


def _matmul_pivot(node: Node) -> Hashable:
    if pattern_of(node) is not Pattern.MATMUL:
        return None
    left = node.inputs[0].type.shape
    return node.result.type.shape, left[::-1] if node.op == "linalg.matmul_transpose_a" else left


_GLUE = frozenset({Pattern.SLICE, Pattern.MOVE, Pattern.GLUE})
_PB = ELEMENTWISE | {Pattern.BROADCAST}
_LAST_PBR = _PB | {Pattern.LAST_AXIS_REDUCE}
_PBR = _LAST_PBR | {Pattern.OTHER_REDUCE}
_CUBE = frozenset({Pattern.MATMUL})

# In the order that inference tries them.
RULES = {
    "PURE_ELEMWISE": KindRules(ELEMENTWISE | _GLUE, alone=ELEMENTWISE, pivot=_elementwise_pivot),
    "ANY_PB": KindRules(_PB | _GLUE, alone=_PB, pivot=_broadcast_pivot),
    "LAST_AXIS_PBR": KindRules(
        _LAST_PBR | _GLUE,
        frozenset((producer, Pattern.LAST_AXIS_REDUCE) for producer in _LAST_PBR - ELEMENTWISE),
        alone=_LAST_PBR,
        pivot=_broadcast_pivot,
        reduces_must_agree=True,
    ),
    "ANY_PBR": KindRules(_PBR | _GLUE, alone=_PBR, pivot=_broadcast_pivot, reduces_must_agree=True),
    "SINGLE_CUBE": KindRules(),
    "SHALLOW_CV": KindRules(
        _LAST_PBR | _CUBE | _GLUE, alone=_LAST_PBR | _CUBE, static_only=True, needs_matmul=True
    ),
    "SHALLOW_VV": KindRules(_PBR | _GLUE, alone=IMPORTANT - _CUBE, static_only=True),
    "MIX_CV": KindRules(
        ELEMENTWISE | _CUBE | _GLUE,
        frozenset((other, Pattern.MATMUL) for other in Pattern)
        | frozenset((Pattern.MATMUL, other) for other in _GLUE),
        alone=ELEMENTWISE | _CUBE,
        pivot=_matmul_pivot,
        needs_matmul=True,
        elementwise_tail_only=True,
    ),
    "MIX_C2": KindRules(),  # joins matmuls with collectives across cards, which no graph here holds
}
KINDS = (*RULES, UNKNOWN)
