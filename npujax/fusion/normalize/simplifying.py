"""Removes casts and transposes that cancel, and `x + 0` and `x * 1`, as the pass `hfusion-simplify-ops` does.

Dropping a pair of casts also drops their rounding or wrapping, so it can change results.
"""

from __future__ import annotations

from itertools import pairwise

from npujax.fusion.layout.editor import Step
from npujax.fusion.normalize import scalars
from npujax.fusion.normalize.bfloat import is_removable
from npujax.fusion.normalize.expansions.arithmetic import constant_behind, xor_as_not
from npujax.fusion.normalize.loop_casts import with_casts_around_loops
from npujax.fusion.normalize.rewriting import RuleSet, Warnings, rewritten
from npujax.fusion.normalize.terms import Site, Term
from npujax.graph.ir import Graph
from npujax.ops.dtypes import BF16, F16, F32, F64, DType

# The compiler ranks no other type, so it sees no loss in a step to FP8 or to an integer.
_PRECISION = {BF16: 0, F16: 1, F32: 2, F64: 3}
# For each function, its neutral operand and the sides on which that may stand.
_NEUTRAL = {"add": (0, (0, 1)), "mul": (1, (0, 1)), "sub": (0, (1,)), "div": (1, (1,))}


def _round_trip(site: Site) -> Term | None:
    """Remove a chain of casts that ends in the type that it began with."""
    if site.inputs[0].dtype.is_float != site.dtype.is_float:
        return None
    x = site.term(site.node.result)
    chain = []
    while (cast := x.made_by("hfusion.cast")) and cast.source.type != cast.result.type:
        chain.append(cast)
        x = site.term(cast.source)
        if x.type == site.node.result.type:
            return x if _may_drop(site, chain[::-1]) else None
    return None


def _may_drop(site: Site, chain: list[Step]) -> bool:
    """Whether the compiler drops a chain of casts, with a warning if that can change values.

    It keeps the chain only if the user narrowed a float and then widened it again.
    """
    dtypes = [site.dtype, *(cast.result.type.dtype for cast in chain)]
    gains = [
        _PRECISION[new] - _PRECISION[old] if new in _PRECISION and old in _PRECISION else None
        for old, new in pairwise(dtypes)
    ]
    first_loss = next((i for i, gain in enumerate(gains) if gain and gain < 0), len(gains))
    if any(gain and gain > 0 for gain in gains[first_loss:]):
        lossy = [cast for cast, gain in zip(chain, gains, strict=True) if gain is None or gain < 0]
        return all(map(is_removable, lossy))
    if not all(_can_represent(dtype, site.dtype) for dtype in dtypes):
        route = " to ".join(dtype.name for dtype in dtypes)
        site.warn(
            f"the casts from {route} are dropped, with their rounding and wrapping", subcode="dropped-casts"
        )
    return True


def _can_represent(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if wide.is_float and not narrow.is_float:
        return wide.fraction_bits + 1 >= narrow.bits
    return wide == narrow or (wide.is_float == narrow.is_float and wide.bits > narrow.bits)


def _transposes_that_cancel(site: Site) -> Term | None:
    x = site.term(site.node.result)
    order = list(range(site.out.type.rank))
    while transpose := x.made_by("linalg.transpose"):
        x = site.term(transpose.source)
        order = [transpose.attrs["permutation"][axis] for axis in order]
        if order == sorted(order):
            return x
    return None


def _neutral_operand(site: Site) -> Term | None:
    neutral, sides = _NEUTRAL[site.node.attrs["fun"]]
    for side in sides:
        if constant_behind(site.inputs[side]).number == neutral:
            return site.inputs[1 - side]
    return None


_SIMPLIFYING = RuleSet(
    *scalars.ROWS,
    ("hfusion.cast", _round_trip),
    ("linalg.transpose", _transposes_that_cancel),
    ("hfusion:vxor", xor_as_not),
    ("linalg:add linalg:sub linalg:mul linalg:div", _neutral_operand),
)


def simplify_ops(graph: Graph, warnings: Warnings = None) -> Graph:
    graph = rewritten(graph, _SIMPLIFYING, warnings)
    moved = with_casts_around_loops(graph, warnings)
    return graph if moved is graph else simplify_ops(moved, warnings)
