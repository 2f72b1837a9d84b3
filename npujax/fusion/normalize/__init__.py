"""A model of the compiler's early passes, which rewrite ops into those that the vector unit has.

They can change results: `tanh` becomes a formula of `exp`, and i32 division is done in f32. Compiled mode
runs the rewritten graph to show those values, and warns where a rewrite loses more than rounding.
"""

from __future__ import annotations

from dataclasses import replace

from npujax.diagnostics import Diagnostic
from npujax.fusion.normalize.bfloat import legalize_bf16
from npujax.fusion.normalize.booleans import legalize_bool
from npujax.fusion.normalize.expansions import normalize_ops
from npujax.fusion.normalize.folding import folded
from npujax.fusion.normalize.inlining import inline_broadcasts
from npujax.fusion.normalize.naming import name_elementwise_ops, name_generics, refusals
from npujax.fusion.normalize.simplifying import simplify_ops
from npujax.fusion.normalize.slicing import decompose, normalize_slice_ops
from npujax.graph.ir import Graph, Module

__all__ = [
    "decompose",
    "folded",
    "inline_broadcasts",
    "legalize_bf16",
    "legalize_bool",
    "name_elementwise_ops",
    "name_generics",
    "normalize_ops",
    "normalize_slice_ops",
    "normalized",
    "simplify_ops",
]


def normalized(module: Module) -> Module:
    """Return the module as it is before the compiler changes any layout, with its rewrite warnings.

    Where a DEVICE function, or a caller of one, declared an i1 argument or result, it now has an i8.
    """
    warnings: list[Diagnostic] = []

    def expanded(graph: Graph) -> Graph:
        graph = name_elementwise_ops(graph, warnings)
        warnings.extend(refusals(graph))
        graph = name_generics(name_elementwise_ops(folded(graph, warnings)))
        return normalize_ops(normalize_slice_ops(decompose(legalize_bf16(graph))), warnings)

    def simplified(graph: Graph) -> Graph:
        graph = inline_broadcasts(simplify_ops(graph, warnings), warnings)
        # The compiler names the `arith` ops of its own sinh only after it has dropped unit axes.
        return name_elementwise_ops(folded(normalize_ops(graph, warnings), warnings))

    module = legalize_bool(module.with_each(expanded)).with_each(simplified)
    in_order = sorted(dict.fromkeys(warnings), key=lambda found: found.line or 0)
    return replace(module, warnings=(*module.warnings, *in_order))
