"""Inlines a module's calls into one graph, and records which nodes came from which kernel.

Shape inference and execution work on the single graph, while each kernel is scheduled on its own.
"""

from collections import Counter

from npujax.graph.ir import Graph, Module, Node, Value
from npujax.graph.passes import with_marks_applied, without_dead_nodes


def inline_calls(module: Module) -> tuple[Graph, tuple[Graph, ...]]:
    """Return the entry without calls, marks or dead nodes, and one graph for each call of a DEVICE function.

    Those graphs share their nodes and values with the entry.
    """
    nodes: list[Node] = []
    kernels: list[Graph] = []
    visits: Counter[str] = Counter()
    own = (value for node in module.entry.nodes if node.op != "func.call" for value in node.results)
    names = {value.name for value in (*module.entry.args, *own)}

    def visit(function: Graph, args: tuple[Value, ...], in_kernel: bool) -> tuple[Value, ...]:
        visits[function.name] += 1
        repeat = f".{visits[function.name]}" if visits[function.name] > 1 else ""

        def copy(value: Value) -> Value:
            """Return a new value of the same name, with a prefix if another function has used that name."""
            is_free = function is module.entry or value.name not in names
            names.add(value.name)
            return Value(value.name if is_free else f"%{function.name}{repeat}.{value.name[1:]}", value.type)

        is_kernel = function.place == "DEVICE" and not in_kernel
        args = _distinct(args, nodes) if is_kernel else args
        values = dict(zip(function.args, args, strict=True))
        start = len(nodes)
        for node in without_dead_nodes(with_marks_applied(function)).nodes:
            node = node.substituted(values)
            if node.op == "func.call":
                results = visit(module.functions[node.attrs["callee"]], node.inputs, in_kernel or is_kernel)
            else:
                results = tuple(map(copy, node.results))
                nodes.append(node.replace(results=results))
            values.update(zip(node.results, results, strict=True))
        results = tuple(values[value] for value in function.results)
        if is_kernel:
            kernels.append(function.replace(args=args, nodes=tuple(nodes[start:]), results=results))
        return results

    results = visit(module.entry, module.entry.args, False)
    return module.entry.replace(nodes=tuple(nodes), results=results), tuple(kernels)


def _distinct(args: tuple[Value, ...], nodes: list[Node]) -> tuple[Value, ...]:
    """Alias a tensor that is passed twice, because the kernel was compiled for two and loads both."""
    distinct: list[Value] = []
    for value in args:
        if value in distinct and value.type.is_tensor:
            groups = tuple((axis,) for axis in range(value.type.rank))
            alias = Value(value.name, value.type)
            nodes.append(Node("tensor.collapse_shape", (value,), (), (alias,), {"reassociation": groups}))
            value = alias
        distinct.append(value)
    return tuple(distinct)
