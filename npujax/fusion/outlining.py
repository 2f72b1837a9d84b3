"""Outlining: moves groups of ops into new DEVICE functions, and calls those in their place.

This is the last step of the compiler's passes `hfusion-fuse-ops` and `hfusion-outline-single-op`. Kernels get
the compiler's names and signatures, so that a user can match them with its output.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from npujax.fusion.contents import KernelContents, contents_of, feeding
from npujax.fusion.editing import OutlineEditor, Slot
from npujax.fusion.grouping import Group
from npujax.fusion.kinds import kind_alone
from npujax.fusion.options import FusionOptions
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import role
from npujax.graph.ops.row import Role
from npujax.graph.passes import without_dead_nodes

Namer = Callable[[str], str]  # turns the name that a kernel should have into one that is still free


@dataclass(frozen=True)
class Outlined:
    caller: Graph
    kernels: tuple[Graph, ...]


def outline_groups(
    graph: Graph,
    groups: Iterable[Group],
    kind: str,
    options: FusionOptions,
    name: Namer = str,
    is_round: bool = False,
) -> Outlined:
    """Make a kernel of each group; in the single output modes, of what leads to each of its outputs.

    In a multi-kernel round, a reshape of an output is no output of its own.
    """
    outliner = _Outliner(graph, options, name)
    members = [[outliner.editor.slot_of[node] for node in group] for group in groups]
    if options.output_mode != "multi":
        parts = [part for group in members for part in outliner.by_output(group)]
    else:
        parts = [(group, outliner.without_aliases(group) if is_round else []) for group in members]
    stem = f"{graph.name}_multi_{kind}" if is_round else graph.name
    for group, roots in parts:
        outliner.outline(group, roots, f"{stem}_{len(outliner.kernels)}", kind)
    return outliner.finished()


def outline_each(graph: Graph, nodes: Iterable[Node], options: FusionOptions, name: Namer = str) -> Outlined:
    """Make a kernel of each of `nodes`."""
    outliner = _Outliner(graph, options, name)
    for slot in outliner.editor.in_current_order(nodes):
        wanted = f"{graph.name}_single_outlined_{len(outliner.kernels)}_0"
        outliner.outline([slot], [], wanted, kind_alone(slot.node))
    return outliner.finished()


def outline_results(graph: Graph, name: Namer = str) -> Outlined:
    """Pass the results through a kernel that only copies them."""
    args, results = _copies(graph.results), _copies(graph.results)
    kernel = Graph(name(f"{graph.name}_single_outlined"), args, (), args, "DEVICE", graph.kind, graph.at)
    call = Node("func.call", graph.results, (), results, {"callee": kernel.name}, graph.at)
    return Outlined(graph.replace(nodes=(*graph.nodes, call), results=results), (kernel,))


def _copies(values: Iterable[Value]) -> tuple[Value, ...]:
    return tuple(Value(value.name, value.type) for value in values)


class _Outliner:
    def __init__(self, graph: Graph, options: FusionOptions, name: Namer) -> None:
        self.editor = OutlineEditor(graph)
        self.kernels: list[Graph] = []
        self._options = options
        self._name = name
        # A host launches the kernel with one buffer for each use of a result, even if they are equal.
        self._result_for_each_use = graph.place == "HOST" and not options.multi_kernel

    def by_output(self, group: list[Slot]) -> list[tuple[list[Slot], list[Slot]]]:
        """Return (ops, [output op]) for each output of the group that takes more than one op."""
        roots = self._output_ops(self._contents(group))
        members = set(group)
        others = set(roots) if self._options.output_mode == "single-aggr" else None
        parts = [(feeding(self.editor, root, members, others), [root]) for root in roots]
        return [(part, root) for part, root in parts if len(part) > 1]

    def without_aliases(self, group: list[Slot]) -> list[Slot]:
        """Return the group without the reshapes that only give a second shape to an output."""
        outputs = set(self._contents(group).outputs)

        def is_alias(node: Node) -> bool:
            return role(node) is Role.RESHAPE and node.result in outputs and node.inputs[0] in outputs

        return [slot for slot in group if not is_alias(slot.node)]

    def outline(self, group: Sequence[Slot], roots: Sequence[Slot], wanted_name: str, kind: str) -> None:
        """Replace one group by a call of a new kernel."""
        editor = self.editor
        # An earlier kernel may have taken rank-0 ops of this group along.
        group, live_roots = ([slot for slot in slots if not slot.is_erased] for slots in (group, roots))
        contents = self._contents(group, live_roots)
        if not contents.outputs or (roots and not live_roots):
            return
        if self._result_for_each_use:
            uses = [
                (v, [use]) for v in contents.outputs for use in editor.uses[v] if use[0] not in contents.slots
            ]
        else:
            uses = [(value, list(editor.uses[value])) for value in contents.outputs]
        outputs = [value for value, _ in uses]
        at = group[-1].node.at
        kernel = _function(self._name(wanted_name), contents, outputs).replace(kind=kind, at=at)
        self.kernels.append(kernel)
        call = Node("func.call", contents.inputs, (), _copies(outputs), {"callee": kernel.name}, at)
        slot = editor.insert_after(self._output_ops(contents)[-1], call)
        for (_, served), result in zip(uses, call.results, strict=True):
            for use in served:
                editor.redirect(use, result)
        for old in reversed(contents.slots):
            editor.erase_if_unused(old)
        editor.restore_order(slot)

    def finished(self) -> Outlined:
        return Outlined(self.editor.finished(), tuple(self.kernels))

    def _contents(self, group: Sequence[Slot], roots: Sequence[Slot] = ()) -> KernelContents:
        return contents_of(self.editor, group, self._options.move_out_to_param, roots)

    def _output_ops(self, contents: KernelContents) -> list[Slot]:
        return [slot for slot in map(self.editor.producer, contents.outputs) if slot]


def _function(name: str, contents: KernelContents, outputs: Sequence[Value]) -> Graph:
    args = _copies(contents.inputs)
    nodes = []
    inner = dict(zip(contents.inputs, args, strict=True))
    for slot in contents.slots:
        nodes.append(slot.node.substituted(inner).replace(results=_copies(slot.node.results)))
        inner.update(zip(slot.node.results, nodes[-1].results, strict=True))
    return without_dead_nodes(Graph(name, args, tuple(nodes), tuple(inner[v] for v in outputs), "DEVICE"))
