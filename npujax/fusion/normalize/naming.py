"""Turns `arith`, `math` and `tensor` ops on tensors, and simple generics, into named HFusion ops.

This models the compiler's `convert-*-to-hfusion` passes and `hfusion-convert-generic-to-named`. Only named
ops fuse. Some conversions change the meaning, as when `fma` rounds twice, and those warn.
"""

from __future__ import annotations

from collections.abc import Iterator

from npujax.diagnostics import Diagnostic, warning
from npujax.fusion.layout.editor import Editor
from npujax.fusion.normalize import scalars
from npujax.fusion.normalize.rewriting import Rule, RuleSet, Warnings, edited, rewritten
from npujax.fusion.normalize.terms import Site, Term
from npujax.graph.bodies import body_of, nodes_within
from npujax.graph.ir import INDEX, Graph, Node
from npujax.graph.ops.arith import constant_elements
from npujax.graph.ops.regions import operand_numbers
from npujax.ops.dtypes import BOOL, F16, F32, I8, I16

_SAME_NAME = """exp log ceil floor sqrt rsqrt sin cos tan asin acos atan atan2 sinh tanh acosh atanh erf
    absi log2 log10 log1p exp2 expm1 powf"""
FUNCTIONS = {
    **{f"math.{name}": name for name in _SAME_NAME.split()},
    **{f"arith.{name}{kind}": name for name in ("add", "sub", "mul") for kind in "fi"},
    **{f"arith.{name}": name for name in ["negf", "maxnumf", "minnumf", "shli", "shrsi", "shrui"]},
    **{f"arith.{name}": name for name in ("floordivsi", "ceildivsi", "ceildivui")},
    **{f"arith.{name}i": f"v{name}" for name in ("and", "or", "xor")},
    **{f"arith.{side}si": f"{side}_signed" for side in ("max", "min")},
    **{f"arith.{side}ui": f"{side}_unsigned" for side in ("max", "min")},
    **{f"arith.{side}imumf": f"{side}f" for side in ("max", "min")},
    **dict.fromkeys(("arith.divf", "arith.divsi"), "div"),
    **dict.fromkeys(("arith.remf", "arith.remsi"), "mod"),
    "arith.divui": "div_unsigned",
    "arith.remui": "modui",
    "math.absf": "abs",
}
_CASTS = " ".join(
    f"arith.{name}"
    for name in ["extf", "truncf", "extsi", "extui", "trunci", "sitofp", "uitofp", "fptosi", "fptoui"]
)
_IN_GENERICS = """exp abs log sqrt rsqrt add sub mul div maxf minf vand vor vxor
    max_signed min_signed max_unsigned min_unsigned"""


def _on_tensors(rule: Rule) -> Rule:
    return lambda site: rule(site) if all(x.is_tensor for x in site.inputs) else None


def _destination(site: Site) -> Term:
    return site.empty(site.inputs[0], site.dtype)


def _function(site: Site) -> Term:
    return site.call(FUNCTIONS[site.node.op], *site.inputs, out=_destination(site))


def _multiply_add(site: Site) -> Term:
    site.warn("fma becomes a product and a sum, so it rounds twice")
    a, b, c = site.inputs
    return a * b + c


def _cast(site: Site) -> Term:
    (x,) = site.inputs
    op = site.node.op
    target = site.dtype
    if op == "arith.trunci":
        wraps = target != BOOL
    else:
        wraps = (x.dtype, target) in ((F32, I16), (F32, I8), (F16, I8))
    unsigned = "ui" in op and (op != "arith.extui" or x.dtype == I8)
    if op == "arith.extui" and x.dtype not in (I8, BOOL):
        site.warn(f"extui from {x.dtype} becomes a signed cast")
    if op in ("arith.extsi", "arith.sitofp") and x.dtype == BOOL:
        site.warn(f"{op} of a true i1 gives 1, not -1")
    if target == BOOL:
        site.warn(f"{op} to i1 gives whether x is nonzero, not its lowest bit")
    if site.node.attrs.get("roundingmode", "to_nearest_even") != "to_nearest_even":
        site.warn(f"truncf rounds to nearest, not {site.node.attrs['roundingmode']}")
    return x.to(target, "truncwithoverflow" if wraps else None, unsigned=unsigned)


def _comparison(site: Site) -> Term | None:
    predicate = site.node.attrs["predicate"]
    if predicate[-2:] not in ("eq", "ne", "lt", "le", "gt", "ge"):
        return None
    if site.node.op == "arith.cmpf" and predicate.startswith("u") != predicate.endswith("ne"):
        site.warn(f"the comparison {predicate} gives {str(predicate == 'one').lower()} for NaN")
    sign = "u" if site.node.op == "arith.cmpi" and predicate.startswith("u") else ""
    return site.compare(f"v{sign}{predicate[-2:]}", *site.inputs)


def _select(site: Site) -> Term:
    mask, a, b = site.inputs
    return mask.choose(a, b, _destination(site))


def _wide_product(site: Site) -> list[Term]:
    op = "hfusion.mulextui" if "ui" in site.node.op else "hfusion.mulext"
    return [*map(site.term, site.add(op, site.node.inputs, [value.type for value in site.node.results]))]


def _splat(site: Site) -> Term | None:
    constant = site.term(site.node.result)
    if not constant.is_tensor or constant.number is None:
        return None
    out = site.empty(constant)
    return site.fill(constant.first_element(), out)


def _splat_of_scalar(site: Site) -> Term:
    return site.fill(site.inputs[0], site.plain("tensor.empty", [], site.node.result.type))


def _generic_as_arange(site: Site) -> Term | None:
    ops = [step.op for step in body_of(site.node).nodes]
    if site.node.inputs or site.out.type.rank != 1 or ops != ["linalg.index", "arith.index_cast"]:
        return None
    if body_of(site.node).results != body_of(site.node).nodes[1].results:
        return None
    offset, stride = (site.term(site.constant(number, INDEX)) for number in (0, 1))
    return site.emit("hfusion.arange", [offset, stride], site.out)


_ELEMENTWISE_RULES = RuleSet(
    *scalars.ROWS,
    (" ".join(FUNCTIONS), _on_tensors(_function)),
    ("math.fma", _on_tensors(_multiply_add)),
    (_CASTS, _on_tensors(_cast)),
    ("arith.bitcast", _on_tensors(lambda site: site.inputs[0].bits_as(site.dtype))),
    ("arith.cmpf arith.cmpi", _on_tensors(_comparison)),
    ("arith.select", _on_tensors(_select)),
    ("arith.mulsi_extended arith.mului_extended", _on_tensors(_wide_product)),
    ("tensor.splat", _splat_of_scalar),
    ("linalg.generic", _generic_as_arange),
)
_SPLAT_RULES = RuleSet(("arith.constant", _splat))


def name_elementwise_ops(graph: Graph, warnings: Warnings = None) -> Graph:
    """Convert the `arith`, `math` and `tensor` ops that work on tensors."""

    def name(editor: Editor) -> None:
        editor.apply(_ELEMENTWISE_RULES.for_editor(warnings, {}), top_down=True)
        # Splats go last, so that the ops which read one can still fold.
        editor.apply(_SPLAT_RULES.for_editor(None, {}))

    return edited(graph, name) if any(map(_is_unnamed, nodes_within(graph))) else graph


def _is_unnamed(node: Node) -> bool:
    return (
        node.op.startswith(("arith.", "math.", "tensor.splat", "linalg.generic"))
        and node.results[0].type.is_tensor
    )


def refusals(graph: Graph) -> Iterator[Diagnostic]:
    """Warn of the ops, left by `name_elementwise_ops`, at which the compiler's pipeline stops."""
    for node in nodes_within(graph):
        on_tensors = bool(node.inputs) and all(value.type.is_tensor for value in node.inputs)
        if node.op == "linalg.generic" or (on_tensors and node.op.startswith(("arith.", "math."))):
            message = f"the compiler's pipeline refuses this {node.op}, so no chip would run this kernel"
            yield warning("rewrite", message, node.at)


def _is_elementwise(site: Site) -> bool:
    node = site.node
    loops = tuple(range(site.node.results[0].type.rank))
    maps = node.attrs["indexing_maps"]
    return len(node.results) == 1 and all(affine.loops == loops or not affine.results for affine in maps)


def _generic_as_function(site: Site) -> Term | None:
    """Name a generic whose result is one op on its operands and on constants.

    The compiler looks only at the last op of the body. A body that does more is left as written here.
    """
    node = site.node
    body = body_of(site.node)
    step = body.producers.get(body.results[0])
    fun = FUNCTIONS.get(step.op) if step and step.op != "arith.divsi" else None
    if step is None or fun is None or fun not in _IN_GENERICS.split() or not _is_elementwise(site):
        return None
    known = {arg: site.term(node.operands[number]) for arg, number in operand_numbers(node).items()}
    numbers = {arg: x.number for arg, x in known.items() if not x.is_tensor}
    for constant in body.nodes:
        if constant.op == "arith.constant":
            numbers[constant.result] = constant_elements(constant).item()
            known[constant.result] = site.plain(constant.op, [], constant.result.type, **constant.attrs)
    if any(value not in known for value in step.inputs):
        return None
    operands = [known[value] for value in step.inputs]
    constants = [numbers.get(value) for value in step.inputs]
    if fun == "div" and constants[0] == 1:
        return operands[1].apply("rec", out=site.out)
    if fun == "maxf" and 0 in constants:
        return operands[1 - constants.index(0)].apply("relu", out=site.out)
    return site.call(fun, *operands, out=site.out)


_GENERIC_RULES = RuleSet(("linalg.generic", _generic_as_function))


def name_generics(graph: Graph) -> Graph:
    return rewritten(graph, _GENERIC_RULES) if _GENERIC_RULES.concern(graph) else graph
