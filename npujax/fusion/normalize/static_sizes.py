"""Gives a dynamic axis a static size where another tensor of the same op has one.

MLIR's canonicalisation does this, and leaves `tensor.cast` only at the edges. The compiler then tiles and
allocates such an axis as a static one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from npujax.fusion.normalize.rewriting import Row
from npujax.fusion.normalize.terms import Site, Term
from npujax.graph.ir import Type
from npujax.graph.ops import OPS, loops

_CAST = "tensor.cast"
_STRUCTURED = " ".join(name for name, op in OPS.items() if op.has_outs)


def _cast(x: Term, declared: Type) -> Term:
    return x if x.type == declared else x.site.plain(_CAST, [x], declared)


def _refines(refined: Type, original: Type) -> bool:
    """Whether `refined` knows every size that `original` knows."""
    return all(b in (None, a) for a, b in zip(refined.shape, original.shape, strict=True))


def _as_before(site: Site, results: Sequence[Term]) -> list[Term]:
    """Cast new results back to the types of the node's old ones."""
    return [_cast(x, old.type) for x, old in zip(results, site.node.results, strict=True)]


def _empty_of_constant_sizes(site: Site) -> Term | None:
    declared = site.node.result.type
    sizes = site.inputs
    known = [size.number if size.number is not None and size.number >= 0 else None for size in sizes]
    if all(size is None for size in known):
        return None
    remaining = iter(known)
    shape = tuple(next(remaining) if size is None else size for size in declared.shape)
    dynamic = [size for size, number in zip(sizes, known, strict=True) if number is None]
    return _cast(site.plain("tensor.empty", dynamic, replace(declared, shape=shape)), declared)


def _needless_cast(site: Site) -> Term | None:
    (x,) = site.inputs
    declared = site.node.result.type
    if x.type == declared:
        return x
    first = x.source(_CAST)
    if first is None:
        return None
    sizes = list(zip(first.type.shape, x.type.shape, declared.shape, strict=True))
    checks_nothing = all(b in (None, a, c) and (None in (a, c) or a == c) for a, b, c in sizes)
    return _cast(first, declared) if checks_nothing else None


def _cast_of_empty(site: Site) -> Term | None:
    (x,) = site.inputs
    declared = site.node.result.type
    empty = x.made_by("tensor.empty")
    if empty is None or not _refines(declared, x.type):
        return None
    wanted = [new is None for old, new in zip(x.type.shape, declared.shape, strict=True) if old is None]
    sizes = [site.term(size) for size, stays in zip(empty.inputs, wanted, strict=True) if stays]
    return site.plain("tensor.empty", sizes, declared)


def _size_behind_cast(site: Site) -> list[Term] | None:
    source = site.inputs[0].source(_CAST)
    return site.clone([source, site.inputs[1]]) if source else None


def _operands_behind_casts(site: Site) -> list[Term] | None:
    """Make an op read past each `tensor.cast` that only forgets static sizes."""

    def most_static(x: Term) -> Term:
        source = x.source(_CAST)
        return source if source and _refines(source.type, x.type) else x

    operands = [most_static(site.term(value)) for value in site.node.operands]
    count = len(site.node.inputs)
    if tuple(x.value for x in operands) == site.node.operands:
        return None
    return _as_before(site, site.clone(operands[:count], operands[count:]))


def _sizes_of_other_operands(site: Site) -> list[Term] | None:
    """Cast each dynamic axis to the static size that another operand has along the same loop."""
    operands = [site.term(value) for value in site.node.operands]
    maps = loops(site.node) if any(None in x.type.shape for x in operands) else None
    if maps is None:
        return None
    extents: dict[int, int] = {}
    for x, along in zip(operands, maps.operands, strict=True):
        shape = (x.source(_CAST) or x).type.shape
        for loop, *sizes in zip(along, x.type.shape, shape, strict=True):
            if sizes[0] is not None:
                extents.setdefault(loop, sizes[0] if sizes[1] is None else sizes[1])

    def with_static_sizes(x: Term, along: Sequence[int]) -> Term:
        pairs = zip(along, x.type.shape, strict=True)
        return _cast(x, replace(x.type, shape=tuple(extents.get(i) if n is None else n for i, n in pairs)))

    operands = list(map(with_static_sizes, operands, maps.operands))
    count = len(site.node.inputs)
    return _as_before(site, site.clone(operands[:count], operands[count:])) if site.nodes else None


ROWS: tuple[Row, ...] = (
    ("tensor.empty", _empty_of_constant_sizes),
    (_CAST, _needless_cast),
    (_CAST, _cast_of_empty),
    ("tensor.dim", _size_behind_cast),
    (_STRUCTURED, _operands_behind_casts),
    (_STRUCTURED, _sizes_of_other_operands),
)
