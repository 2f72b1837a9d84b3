"""Computes bf16 ops in f32, between casts, as the compiler's pass `hfusion-legalize-bf16` does.

The vector unit can only move bf16. The casts added here are marked as removable, so after `simplifying` a
chain of bf16 ops stays in f32 and rounds once, which gives other bits than the source.
"""

from __future__ import annotations

from npujax.fusion.layout.editor import Step
from npujax.fusion.normalize import scalars
from npujax.fusion.normalize.retyping import computed_in, mentions
from npujax.fusion.normalize.rewriting import RuleSet, rewritten
from npujax.fusion.normalize.terms import Site, Term
from npujax.graph.bodies import nodes_within
from npujax.graph.ir import Graph, Node
from npujax.graph.ops import OPS
from npujax.ops.dtypes import BF16, F32, DType

# The linalg ops that the compiler leaves in bf16. It computes all those of _COMPUTING in f32.
_EXEMPT = "fill copy matmul batch_matmul transpose broadcast index"
_COMPUTING = [
    *(
        name
        for name in OPS
        if name.startswith("linalg.") and name.removeprefix("linalg.") not in _EXEMPT.split()
    ),
    *(f"hfusion.{name}" for name in ["elemwise_unary", "elemwise_binary", "compare", "reduce_with_index"]),
    *(f"hfusion.{name}" for name in ["gather", "isnan", "isinf", "isfinite", "sort"]),
    *("tensor.concat", "tensor.pad", "arith.addf"),
]


def _removable_cast(x: Term, dtype: DType) -> Term:
    return x.to(dtype, attrs={"arith.fastmath": "contract"})


def is_removable(cast: Node | Step) -> bool:
    """Whether simplify-ops may drop the cast's rounding."""
    return any(flag in (cast.attrs.get("arith.fastmath") or "") for flag in ("contract", "fast"))


def _in_f32(site: Site) -> list[Term] | None:
    if not mentions(site, BF16):
        return None
    return computed_in(
        site,
        BF16,
        F32,
        widen=lambda x: _removable_cast(x, F32),
        narrow_again=lambda x: _removable_cast(x, BF16),
    )


_RULES = RuleSet(*scalars.ROWS, (" ".join(_COMPUTING), _in_f32))


def legalize_bf16(graph: Graph) -> Graph:
    has_bf16 = any(value.type.dtype == BF16 for node in nodes_within(graph) for value in node.operands)
    return rewritten(graph, _RULES) if has_bf16 else graph
