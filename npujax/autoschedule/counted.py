"""Builds the "counted form" of a kernel: the graph that the compiler's scheduler analyses.

Before it tiles, the compiler adds a load for each input and a store for each result, folds, and reorders the
ops. Its buffer count and its anchor come from that graph, so npujax needs it to get the same tiling. The
counted form is never run.
"""

from collections import deque

from npujax.autoschedule.recaching import with_slices_reloaded
from npujax.fusion.layout import joins, reshapes, slices, transposes
from npujax.fusion.layout.editor import Editor, Step, joined
from npujax.fusion.normalize.folding import VALUE_RULES
from npujax.fusion.normalize.rewriting import edited
from npujax.graph.builder import Builder
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import behind_reshapes, loops, role
from npujax.graph.ops.arith import constant_elements
from npujax.graph.ops.row import Role
from npujax.graph.ops.slices import RESIZING
from npujax.graph.passes import (
    in_breadth_first_order,
    is_structured,
    with_nodes,
    without_dead_nodes,
)

SLICES = ("tensor.extract_slice", "tensor.insert_slice")
_BINARY = ("linalg.elemwise_binary", "hfusion.elemwise_binary", "hfusion.compare")
_STORABLE = (*SLICES, *RESIZING)

# The scheduler turns two folds off: a reshape of a fill, and a transpose of a transpose.
_FOLDS = joined(
    transposes.FILL_RULES,
    joins.FILL_RULES,
    {**transposes.FOLDING_RULES, "linalg.transpose": transposes.FOLDING_RULES["linalg.transpose"][1:]},
    reshapes.COMPOSING_RULES,
    slices.CONCAT_RULES,
)


def counted_form(kernel: Graph) -> Graph:
    """Return the kernel with its loads and stores, folded and in the compiler's order."""
    # The compiler knows nothing of this attribute, which would keep equal ops from merging.
    nodes = (
        node.replace(attrs={place: v for place, v in node.attrs.items() if place != "unfilled"})
        if "unfilled" in node.attrs
        else node
        for node in kernel.nodes
    )
    graph = edited(_with_stores(_with_loads(kernel.replace(nodes=tuple(nodes)))), _tidy)
    graph = without_dead_nodes(in_breadth_first_order(_with_output_arguments(graph)))
    graph = slices.with_slices_moved_up(graph)
    return with_slices_reloaded(graph) if any(node.op in SLICES for node in graph.nodes) else graph


def counts_as_view(node: Node | None) -> bool:
    """Whether the compiler's count takes the op for a view: a reshape or a slice, but no `tensor.cast`."""
    return node is not None and (role(node) is Role.RESHAPE or node.op in SLICES)


def last_view(graph: Graph, value: Value) -> Value:
    """Follow reshapes and slices for as long as there is only one to follow."""
    while True:
        views = [user for user in graph.users[value] if counts_as_view(user)]
        if len(views) != 1:
            return value
        value = views[0].result


def _is_destination(graph: Graph, arg: Value) -> bool:
    """Whether the argument is the destination of an op whose result is returned, and so is not loaded."""
    value = last_view(graph, arg)
    return any(
        out is value and last_view(graph, result) in graph.results
        for user in graph.users[value]
        if is_structured(user)
        for out, result in zip(user.outs, user.results, strict=True)
    )


def _first_used_shape(graph: Graph, arg: Value, position: dict[Value, int]) -> Value:
    """Return the argument, or the earliest reshape of it, that an op computes on."""
    used = []
    pending = deque([arg])
    while pending:
        value = pending.popleft()
        for user in graph.users[value]:
            if role(user) is Role.RESHAPE:
                pending.append(user.result)
            elif user.op != "tensor.dim":
                used.append(value)
    return min(used, key=position.__getitem__, default=arg)


def _with_loads(graph: Graph) -> Graph:
    position = {value: number for number, value in enumerate(graph.values())}
    inputs = [arg for arg in graph.args if arg.type.is_tensor and not _is_destination(graph, arg)]
    sources = {_first_used_shape(graph, arg, position) for arg in inputs}
    builder = Builder(graph.at, "%load")
    loaded = {}

    def load(values: tuple[Value, ...]) -> None:
        for value in values:
            if value in sources:
                loaded[value] = builder.into("hfusion.load", [value], builder.empty_like(value))

    load(graph.args[::-1])  # each is inserted at the top
    for node in graph.nodes:
        builder.nodes.append(node.substituted(loaded))
        load(node.results)
    return with_nodes(graph, builder.nodes, loaded)


def _with_stores(graph: Graph) -> Graph:
    """Add a store for each result. It takes its producer's destination, so a reduce loses its init."""
    returned: dict[Value, list[int]] = {}
    for number, result in enumerate(graph.results):
        returned.setdefault(behind_reshapes(graph, result), []).append(number)
    builder = Builder(graph.at, "%store")
    results = list(graph.results)
    stored: dict[int, Value] = {}
    for node in graph.nodes:
        wanted = [
            (place, number) for place, value in enumerate(node.results) for number in returned.get(value, ())
        ]
        if role(node) is Role.STORE or not (is_structured(node) or node.op in _STORABLE):
            wanted = []
        outs = list(node.outs)
        destinations = {}
        if is_structured(node):
            for place, number in wanted:
                destinations[number] = outs[place]
                outs[place] = _fresh_destination(builder, node, place)
        builder.nodes.append(node.replace(outs=tuple(outs)) if destinations else node)
        for place, number in reversed(wanted):
            out = destinations.get(number) or builder.empty_like(node.results[place])
            stored[number] = builder.into("hfusion.store", [node.results[place]], out, **_store_attrs(number))
    for number, value in stored.items():
        results[number] = _reshaped_like(builder, graph, graph.results[number], value)
    return graph.replace(nodes=tuple(builder.nodes), results=tuple(results))


def _store_attrs(number: int) -> dict[str, int]:
    return {"result_number": number}  # keeps two stores of one value from being merged


def _fresh_destination(builder: Builder, node: Node, number: int) -> Value:
    """Add an empty tensor whose dynamic sizes come from the first operands that have them."""
    out = node.outs[number]
    maps = loops(node)
    if maps is None:
        return builder.empty_like(out)
    owners: dict[int, tuple[Value, int]] = {}
    for value, along in zip(node.operands, maps.operands, strict=True):
        for axis, loop in enumerate(along):
            owners.setdefault(loop, (value, axis))
    pairs = zip(maps.results[number], out.type.shape, strict=True)
    sizes = [builder.dim(*owners[loop]) for loop, size in pairs if size is None]
    return builder.add("tensor.empty", sizes, [out.type])[0]


def _reshaped_like(builder: Builder, graph: Graph, result: Value, stored: Value) -> Value:
    """Apply to `stored` the reshapes that lead to `result`."""
    reshapes = []
    while role(graph.producers.get(result)) is Role.RESHAPE:
        reshapes.append(graph.producers[result])
        result = reshapes[-1].inputs[0]
    for node in reversed(reshapes):
        (stored,) = builder.add(node.op, [stored, *node.inputs[1:]], [node.result.type], **node.attrs)
    return stored


def _with_output_arguments(graph: Graph) -> Graph:
    """Make each returned store write into a new argument, unless it already writes into one."""
    outputs: dict[Node, Value] = {}
    for result in graph.results:
        node = graph.producers.get(behind_reshapes(graph, result))
        if node and role(node) is Role.STORE:
            source = node.outs[0]
            while counts_as_view(graph.producers.get(source)):
                source = graph.producers[source].inputs[0]
            if source in graph.producers:
                outputs[node] = Value("%output", node.result.type)
    nodes = (node.replace(outs=(outputs[node],)) if node in outputs else node for node in graph.nodes)
    return graph.replace(args=(*graph.args, *outputs.values()), nodes=tuple(nodes))


def _splat_as_scalar(editor: Editor, step: Step) -> bool:
    splats = [value for value in step.inputs if _is_splat(editor, value)]
    if not splats or not all(value.type.is_tensor for value in step.inputs):
        return False
    editor.visit(step)
    constant = editor.producer(splats[0])
    assert constant is not None
    scalar = editor.add("arith.constant", (), splats[0].type.element, **constant.attrs)
    operands = list(step.operands)
    operands[operands.index(splats[0])] = scalar
    editor.set_operands(step, operands)
    return True


def _is_splat(editor: Editor, value: Value) -> bool:
    constant = editor.made_by(value, "arith.constant")
    return constant is not None and constant_elements(constant.node()).size == 1


def _tidy(editor: Editor) -> None:
    splats = {op: [_splat_as_scalar] for op in _BINARY}
    editor.apply(joined(VALUE_RULES.for_editor(None), _FOLDS, splats), top_down=True)
    editor.merge_repeats()
