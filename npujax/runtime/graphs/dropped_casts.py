"""Warns, outside `compiled` mode, of the roundings that a graph asks for and the vendor's compiler drops."""

from __future__ import annotations

from collections.abc import Iterable

from npujax.diagnostics import Diagnostic, Location, warning
from npujax.graph.bodies import nodes_within
from npujax.graph.ir import Module

_CASTS = frozenset({"hfusion.cast", "arith.truncf", "arith.trunci", "arith.fptosi", "arith.fptoui"})


def dropped_casts(module: Module, rewrites: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Return a warning for each of the user's own casts that `compiled` mode reports as dropped."""
    places: dict[tuple[str | None, int | None], Location] = {}
    for graph in module.functions.values():
        nodes = list(nodes_within(graph))
        converted = {result for node in nodes if node.op in _CASTS for result in node.results}
        for node in nodes:
            if node.at and not converted.isdisjoint((*node.operands, *node.results)):
                places[node.at.file, node.at.line] = node.at
    hint = 'mode="compiled" drops them too; to keep the rounding, return the narrow value from one kernel'
    return [
        warning(
            "dropped-cast",
            f"in the vendor's compiler {found.message}; they are kept here, so a device will differ",
            places[found.file, found.line],
            help=f"{hint} and widen it in the next",
        )
        for found in rewrites
        if found.subcode == "dropped-casts" and (found.file, found.line) in places
    ]
