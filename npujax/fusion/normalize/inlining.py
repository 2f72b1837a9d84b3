"""Replaces a tensor that repeats one number by a scalar operand, as the pass `hfusion-inline-brc` does.

The tensor then needs no buffer. Casts on the way become one scalar conversion, which may round differently.
"""

from __future__ import annotations

from collections.abc import Iterator

from npujax.fusion.layout.editor import Step
from npujax.fusion.normalize import scalars
from npujax.fusion.normalize.expansions import ELEMENTWISE
from npujax.fusion.normalize.rewriting import RuleSet, Warnings, rewritten
from npujax.fusion.normalize.terms import Site, Term, default_rounding
from npujax.graph.ir import INDEX, Graph, Value
from npujax.ops.dtypes import BOOL

_TAKING_SCALARS = (*ELEMENTWISE.split(), "hfusion.select", "linalg.select")


def _uses_for_a_scalar(site: Site, is_scalar: bool) -> Iterator[tuple[Step, int, list[Step]]]:
    """Yield (user, input number, casts on the way) for each use that could take a scalar."""
    pending: list[tuple[Value, list[Step]]] = [(site.node.result, [])]
    while pending:
        value, casts = pending.pop()
        for user in dict.fromkeys(site.editor.users(value)):
            if user.op.endswith(".select") and user.source is value:
                continue
            if user.op in _TAKING_SCALARS and not (is_scalar and value in user.outs):
                yield from ((user, i, casts) for i, read in enumerate(user.inputs) if read is value)
            elif user.op in ("hfusion.cast", "tensor.cast") and user.source is value:
                pending.append((user.result, [*casts, user] if user.op == "hfusion.cast" else casts))


def _is_like_arith(cast: Step) -> bool:
    """Whether a scalar `arith` conversion gives the same value as this cast."""
    source = cast.source.type.dtype
    target = cast.result.type.dtype
    is_plain = source != target and BOOL not in (source, target) and cast.attrs["cast"] == "cast_signed"
    return is_plain and cast.attrs["round_mode"] == default_rounding(source, target)


def _as_scalar_operand(site: Site) -> Term | None:
    (x,) = site.inputs
    if x.number is None and any(size != 1 for size in x.type.shape):
        return None
    uses = list(_uses_for_a_scalar(site, not x.is_tensor))
    if not uses:
        return None
    if x.is_tensor and x.number is not None:
        x = x.first_element()
    elif x.is_tensor:
        x = site.plain(
            "tensor.extract", [x, *[site.term(site.constant(0, INDEX))] * x.type.rank], x.type.element
        )
    for user, number, casts in uses:
        if len(casts) > 1 or not all(map(_is_like_arith, casts)):
            site.warn("the casts of this one value give way to one plain conversion, without their modes")
        site.rewirings.append((user, number, x.to(user.inputs[number].type.dtype).value))
    return site.term(site.node.result)


_INLINING = RuleSet(*scalars.ROWS, ("linalg.fill linalg.broadcast", _as_scalar_operand))


def inline_broadcasts(graph: Graph, warnings: Warnings = None) -> Graph:
    return rewritten(graph, _INLINING, warnings)
