"""Outlining: moves groups of ops into new DEVICE functions, and calls those in their place.

This is the last step of the compiler's passes `hfusion-fuse-ops` and `hfusion-outline-single-op`. Kernels get
the compiler's names and signatures, so that a user can match them with its output.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from npujax.fusion.contents import KernelContents, contents_of, ops_feeding
from npujax.fusion.editing import OutlineEditor, Slot, Use
from npujax.fusion.grouping import Group
from npujax.fusion.kinds import kind_alone
from npujax.fusion.options import FusionOptions
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import role
from npujax.graph.ops.row import Role
from npujax.graph.passes import without_dead_nodes

UniqueName = Callable[[str], str]  # turns the name that a kernel should have into one that no function has


@dataclass(frozen=True)
class Outlined:
    caller: Graph
    kernels: tuple[Graph, ...]


def outline_groups(
    graph: Graph,
    groups: Iterable[Group],
    kind: str,
    options: FusionOptions,
    unique_name: UniqueName,
    *,
    is_multi_kernel_pass: bool,
) -> Outlined:
    """Make a kernel of each group, or, in the output modes "single" and "single-aggr", one for each output.

    With `multi_kernel`, the compiler makes one pass over a function for each of several fusion kinds. Such a
    pass names its kernels after the kind, and orders their results differently (see `without_aliases`).
    """
    outliner = _Outliner(graph, options, unique_name)
    members = [[outliner.editor.slot_of[node] for node in group] for group in groups]
    # Every part is chosen before the first is outlined, since outlining edits the function.
    if options.output_mode != "multi":
        parts = [part for group in members for part in outliner.split_by_output(group)]
    elif is_multi_kernel_pass:
        parts = [_Part(group, roots=outliner.without_aliases(group)) for group in members]
    else:
        parts = [_Part(group) for group in members]
    stem = f"{graph.name}_multi_{kind}" if is_multi_kernel_pass else graph.name
    for part in parts:
        outliner.outline(part, f"{stem}_{len(outliner.kernels)}", kind)
    return outliner.finished()


def outline_each(
    graph: Graph, nodes: Iterable[Node], options: FusionOptions, unique_name: UniqueName
) -> Outlined:
    """Make a kernel of each of `nodes`."""
    outliner = _Outliner(graph, options, unique_name)
    for slot in outliner.editor.in_current_order(nodes):
        wanted = f"{graph.name}_single_outlined_{len(outliner.kernels)}_0"
        outliner.outline(_Part([slot]), wanted, kind_alone(slot.node))
    return outliner.finished()


def outline_results(graph: Graph, unique_name: UniqueName) -> Outlined:
    """Pass the results through a kernel that only copies them."""
    args = _copies(graph.results)
    results = _copies(graph.results)
    name = unique_name(f"{graph.name}_single_outlined")
    kernel = Graph(name, args, (), args, "DEVICE", graph.kind, graph.at)
    call = Node("func.call", graph.results, (), results, {"callee": kernel.name}, graph.at)
    return Outlined(graph.replace(nodes=(*graph.nodes, call), results=results), (kernel,))


def _copies(values: Iterable[Value]) -> tuple[Value, ...]:
    return tuple(Value(value.name, value.type) for value in values)


@dataclass(frozen=True)
class _Part:
    """The ops that are to become one kernel."""

    ops: list[Slot]
    roots: list[Slot] | None = None  # the ops at which the search for outputs starts; None for all of `ops`


class _Outliner:
    def __init__(self, graph: Graph, options: FusionOptions, unique_name: UniqueName) -> None:
        self.editor = OutlineEditor(graph)
        self.kernels: list[Graph] = []
        self._options = options
        self._unique_name = unique_name
        # A host launches the kernel with one buffer for each use of a result, even if they are equal.
        self._result_for_each_use = graph.place == "HOST" and not options.multi_kernel

    def split_by_output(self, group: list[Slot]) -> list[_Part]:
        """Return a part for each output of the group that takes more than one op to compute.

        In the mode "single", a part has the ops that serve only its output. In "single-aggr", it has every
        op back to the other outputs, so work that two outputs share is repeated in both kernels.
        """
        roots = self._output_ops(self._contents(group))
        members = set(group)
        non_outputs = members.difference(roots)

        def includes(producer: Slot, part: set[Slot]) -> bool:
            if self._options.output_mode == "single-aggr":
                return producer in non_outputs
            return producer in members and part.issuperset(self.editor.users(producer))

        parts = [_Part(ops_feeding(self.editor, root, includes), roots=[root]) for root in roots]
        return [part for part in parts if len(part.ops) > 1]

    def without_aliases(self, group: list[Slot]) -> list[Slot]:
        """Return the group without its aliases: the outputs that are a reshape of another output.

        The result serves as the roots of the search for outputs. That search reaches an alias again as a
        user of its operand, so an alias is still an output. It only comes after the roots' outputs.
        """
        outputs = set(self._contents(group).outputs)

        def is_alias(node: Node) -> bool:
            return role(node) is Role.RESHAPE and node.result in outputs and node.inputs[0] in outputs

        return [slot for slot in group if not is_alias(slot.node)]

    def outline(self, part: _Part, wanted_name: str, kind: str) -> None:
        """Replace the ops of one part by a call of a new kernel, unless nothing is left for it to compute."""
        editor = self.editor
        # An earlier kernel may have taken rank-0 ops of this part along.
        ops = _not_erased(part.ops)
        roots = ops if part.roots is None else _not_erased(part.roots)
        contents = self._contents(ops, roots)
        if not contents.outputs:  # no op outside the kernel needs a result of the remaining roots
            return
        results = self._results_with_uses(contents)
        outputs = [value for value, _ in results]
        at = ops[-1].node.at
        kernel = _function(self._unique_name(wanted_name), contents, outputs).replace(kind=kind, at=at)
        self.kernels.append(kernel)
        call = Node("func.call", contents.inputs, (), _copies(outputs), {"callee": kernel.name}, at)
        slot = editor.insert_after(self._output_ops(contents)[-1], call)
        for (_, uses), call_result in zip(results, call.results, strict=True):
            for use in uses:
                editor.redirect(use, call_result)
        for old in reversed(contents.slots):
            editor.erase_if_unused(old)
        editor.restore_order(slot)

    def finished(self) -> Outlined:
        return Outlined(self.editor.finished(), tuple(self.kernels))

    def _results_with_uses(self, contents: KernelContents) -> list[tuple[Value, list[Use]]]:
        """Return each value that the kernel returns, with the uses that are to read it from the call."""
        uses = self.editor.uses
        if not self._result_for_each_use:
            return [(value, list(uses[value])) for value in contents.outputs]
        return [
            (value, [(user, operand_number)])
            for value in contents.outputs
            for user, operand_number in uses[value]
            if user not in contents.slots
        ]

    def _contents(self, group: Sequence[Slot], roots: Sequence[Slot] | None = None) -> KernelContents:
        return contents_of(self.editor, group, self._options.move_out_to_param, roots)

    def _output_ops(self, contents: KernelContents) -> list[Slot]:
        return [slot for slot in map(self.editor.producer, contents.outputs) if slot]


def _not_erased(slots: Iterable[Slot]) -> list[Slot]:
    return [slot for slot in slots if not slot.is_erased]


def _function(name: str, contents: KernelContents, outputs: Sequence[Value]) -> Graph:
    """Return the kernel as a DEVICE function, which shares no value with its caller."""
    args = _copies(contents.inputs)
    nodes = []
    inner = dict(zip(contents.inputs, args, strict=True))  # for each value of the caller, the kernel's copy
    for slot in contents.slots:
        results = _copies(slot.node.results)
        copied = slot.node.substituted(inner).replace(results=results)
        nodes.append(copied)
        inner.update(zip(slot.node.results, results, strict=True))
    returned = tuple(inner[value] for value in outputs)
    return without_dead_nodes(Graph(name, args, tuple(nodes), returned, "DEVICE"))
