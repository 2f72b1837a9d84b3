"""What a golden keeps of a traced function beside its MLIR text: the Python lines and the results' names."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from npujax.diagnostics import Location
from npujax.golden.case import Case
from npujax.graph.ir import Graph, Module, Node
from npujax.runtime.graphs.program import Program

# Tracing numbers its ops. Op 5 gives %5, or %5#0 and %5#1, which MLIR text spells %v5_0 and %v5_1.
_NUMBERED = re.compile(r"%?v?(\d+)(?:[#_]\d+)?")


def _number_of(node: Node) -> str | None:
    numbered = _NUMBERED.fullmatch(node.results[0].name)
    return numbered[1] if numbered else None


def python_fields(module: Module) -> dict[str, Any]:
    """Return the fields that a traced module adds to a manifest's `kernel`. Any other module adds none."""
    if module.origin is None:
        return {}
    nodes = module.entry.nodes
    fields: dict[str, Any] = {
        "lines": {_number_of(node): [Path(node.at.file).name, node.at.line] for node in nodes if node.at}
    }
    numbers = module.origin.packed(range(len(module.entry.results)))
    if numbers is not None:
        by_name = numbers if isinstance(numbers, dict) else numbers._asdict()
        fields["results"] = [str(name) for name in sorted(by_name, key=by_name.__getitem__)]
    return fields


def at_python_lines(program: Program, kernel: Mapping[str, Any]) -> Program:
    """Return a manifest's program with each op at its Python line, if it was traced.

    Nobody has seen the MLIR text of a traced function, so an op whose line was not stored gets none.
    """
    if "lines" not in kernel and not str(kernel["file"]).endswith(".py"):
        return program
    lines = kernel.get("lines", {})

    def located(node: Node) -> Node:
        place = lines.get(_number_of(node)) if node.results else None
        return node.replace(at=Location(*place) if place else None)

    def relocated(graph: Graph) -> Graph:
        return dataclasses.replace(graph, nodes=tuple(map(located, graph.nodes)))

    return Program(program.module.with_each(relocated), program.options)


def result_names(case: Case) -> list[str]:
    """Return the keys of the dict, or the fields of the named tuple, that a traced function returns."""
    return list(case.origin.get("kernel", {}).get("results", ()))


def title_of(case: Case, number: int) -> str:
    """Return what to call an output in a summary. A bare number would say nothing."""
    name = case.outputs[number].name
    names = result_names(case)
    if number < len(names):
        return f"{names[number]} (%{name})"
    return f"output {number} (%{name})" if name[:1].isdecimal() else name
