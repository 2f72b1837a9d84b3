"""The clean-up that the compiler runs between its passes: it merges repeated ops and folds.

This models `cse`, `canonicalize-ext` and `normalize-tensor-ops`. Later rules expect the folded forms. A few
of the folds change values, and give a warning when they do.
"""

from __future__ import annotations

import numpy as np

from npujax.fusion.layout import joins, reshapes, slices, transposes
from npujax.fusion.layout.editor import Editor, joined
from npujax.fusion.normalize import scalars, static_sizes
from npujax.fusion.normalize.constants import Elements, evaluated
from npujax.fusion.normalize.rewriting import TRIVIAL_RULES, RuleSet, Warnings, edited
from npujax.fusion.normalize.terms import Site, Term
from npujax.graph.ir import Graph
from npujax.graph.ops import OPS
from npujax.ops.dtypes import BF16, BOOL

_INDEXED_COMBINERS = {"min": "minsi", "max": "maxsi", "minui": "minui", "maxui": "maxui"}


def _cast_of_empty(site: Site) -> Term | None:
    return site.out if site.inputs[0].made_by("tensor.empty") and site.out.made_by("tensor.empty") else None


def _cast_of_constant(site: Site) -> Term | None:
    (x,) = site.inputs
    elements = site.inputs[0].elements
    formula = OPS[site.node.op].formula
    if elements is None or formula is None or not x.is_tensor or not site.out.made_by("tensor.empty"):
        return None
    if x.type.shape != site.out.type.shape or x.dtype == BF16:
        return None
    folded = evaluated(formula(site.node), [elements]) if x.dtype.is_float else _from_unsigned(site, elements)
    return None if folded is None else scalars.constant_like_result(site, folded)


def _from_unsigned(site: Site, elements: Elements) -> Elements:
    """Cast an integer constant as the compiler's fold does, which reads it as unsigned."""
    source = site.inputs[0].dtype
    target = site.dtype
    magnitudes = elements.view(source.unsigned.numpy)
    shows_sign = site.node.attrs["cast"] == "cast_signed" and (target.is_float or target.bits > source.bits)
    if shows_sign and (elements < 0).any():
        site.warn("the cast of an integer constant reads its negative elements as unsigned", always=True)
    if target == BOOL and (magnitudes > 1).any():
        site.warn("the cast of a constant to i1 takes its lowest bit, not whether it is nonzero")
    with np.errstate(over="ignore"):
        return np.asarray(magnitudes & 1 if target == BOOL else magnitudes).astype(target.numpy)


def _element_of_fill(site: Site) -> Term | None:
    return site.inputs[0].source("linalg.fill")


def _element_of_constant(site: Site) -> Term | None:
    tensor, *indices = site.inputs
    if tensor.number is not None:
        return tensor.first_element()
    elements = tensor.elements
    place = tuple(index.number for index in indices)
    if elements is None or not all(
        i is not None and 0 <= i < n for i, n in zip(place, elements.shape, strict=True)
    ):
        return None
    return scalars.constant_like_result(site, elements[place])


def _consecutive_reduces(site: Site) -> list[Term] | None:
    """Merge a reduce of a reduce into one. As in the compiler, the inner reduce's init is lost."""
    x = site.inputs[0]
    combiners = site.node.attrs["combiners"]
    first = x.made_by("linalg.reduce")
    if first is None or len(combiners) != 1 or first.attrs["combiners"] != combiners:
        return None
    if site.editor.use_count(x.value) > 1:
        return None
    kept = [axis for axis in range(first.source.type.rank) if axis not in first.attrs["dimensions"]]
    axes = sorted([*first.attrs["dimensions"], *(kept[axis] for axis in site.node.attrs["dimensions"])])
    if not _leaves_unchanged(site.term(first.outs[0]), combiners[0]):
        site.warn("this reduce is merged with the one that it reads, whose init is dropped")
    return site.clone([site.term(first.source)], dimensions=tuple(axes))


def _leaves_unchanged(init: Term, combiner: str) -> bool:
    scalar = init.source("linalg.fill")
    if scalar is None or scalar.number is None:
        return init.made_by("tensor.empty") is not None
    return bool(scalar.number == scalars.identity(combiner, init.dtype))


def _unused_index(site: Site) -> list[Term] | None:
    """Turn a `reduce_with_index` whose index nothing reads into a plain reduce."""
    node = site.node
    kind = site.node.attrs["reduce_kind"]
    if site.editor.use_count(node.results[1]):
        return None
    combiner = f"{kind}imumf" if site.dtype.is_float else _INDEXED_COMBINERS[kind]
    attrs = {"dimensions": node.attrs["dimensions"], "combiners": (f"arith.{combiner}",)}
    return [site.emit("linalg.reduce", site.inputs[:1], site.out, **attrs), site.term(node.outs[1])]


VALUE_RULES = RuleSet(
    *scalars.ROWS,
    *static_sizes.ROWS,
    ("hfusion.cast", _cast_of_empty),
    ("hfusion.cast", _cast_of_constant),
    ("tensor.extract", _element_of_fill),
    ("tensor.extract", _element_of_constant),
    ("linalg.reduce", _consecutive_reduces),
    ("hfusion.reduce_with_index", _unused_index),
)
TENSOR_RULES = joined(
    transposes.FILL_RULES,
    joins.FILL_RULES,
    transposes.FOLDING_RULES,
    reshapes.COMPOSING_RULES,
    slices.CONCAT_RULES,
)
_NORMAL_FORMS = joined(TRIVIAL_RULES, joins.NORMAL_FORM_RULES)


def folded(graph: Graph, warnings: Warnings = None) -> Graph:
    """Merge repeated ops, and apply every fold until none matches."""

    def tidy(editor: Editor) -> None:
        editor.merge_repeats()
        editor.apply(
            joined(VALUE_RULES.for_editor(warnings), reshapes.FILL_RULES, TENSOR_RULES), top_down=True
        )
        if editor.has(*joins.NORMAL_FORM_RULES):
            editor.apply(_NORMAL_FORMS)

    return edited(graph, tidy)
