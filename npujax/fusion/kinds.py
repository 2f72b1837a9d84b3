"""Infers a function's fusion kind, as the compiler's pass `hfusion-infer-func-fusion-kind` does.

The kind is the first one in `rules.RULES` under which the whole function becomes one kernel. It then decides
how the function is split.
"""

from npujax.fusion.contents import contents_of
from npujax.fusion.editing import OutlineEditor
from npujax.fusion.grouping import find_groups
from npujax.fusion.patterns import Pattern, is_important, pattern_of
from npujax.fusion.rules import RULES, UNKNOWN
from npujax.graph.bodies import nodes_within
from npujax.graph.ir import Graph, Module, Node

_ALONE = {
    Pattern.ELEMENTWISE: "PURE_ELEMWISE",
    Pattern.RANK_0: "PURE_ELEMWISE",
    Pattern.MOVE: "PURE_ELEMWISE",
    Pattern.LAST_AXIS_REDUCE: "LAST_AXIS_PBR",
    Pattern.OTHER_REDUCE: "ANY_PBR",
    Pattern.MATMUL: "SINGLE_CUBE",
}


def kind_alone(node: Node) -> str:
    """Return the kind of a kernel that holds just this op."""
    return _ALONE.get(pattern_of(node), "ANY_PB")


def infer_kind(graph: Graph) -> str:
    """Return the inferred kind, whatever kind the graph declares; UNKNOWN if none makes one kernel."""
    important = [node for node in nodes_within(graph) if is_important(node)]
    if len(important) < 2:
        return kind_alone(important[0]) if important else "ANY_PB"
    important = [node for node in graph.nodes if is_important(node)]
    patterns = set(map(pattern_of, important))
    for kind, rules in RULES.items():
        if patterns <= rules.members and _is_one_kernel(graph, kind, important):
            return kind
    return UNKNOWN


def with_kinds(module: Module, forced: str | None = None) -> Module:
    """Give each function its inferred kind, or the `forced` one."""
    return module.with_each(lambda graph: graph.replace(kind=forced or infer_kind(graph)))


def _is_one_kernel(graph: Graph, kind: str, important: list[Node]) -> bool:
    groups = find_groups(graph, kind)
    if len(groups) != 1:
        return False
    if kind != "MIX_CV" and set(groups[0]).issuperset(important):
        return True
    editor = OutlineEditor(graph)
    contents = contents_of(editor, [editor.slot_of[node] for node in groups[0]], move_out_to_param=False)
    if kind == "MIX_CV" and len(contents.outputs) != 1:
        return False
    return all(editor.slot_of[node] in contents.slots for node in important)
