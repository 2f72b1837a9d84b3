"""Flattens a module into one graph, remembering which nodes came from which kernel."""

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

    def visit(function: Graph, args: tuple[Value, ...], in_kernel: bool) -> tuple[Value, ...]:
        visits[function.name] += 1
        repeat = f".{visits[function.name]}" if visits[function.name] > 1 else ""
        prefix = "%" if function is module.entry else f"%{function.name}{repeat}."
        is_kernel = function.place == "DEVICE" and not in_kernel
        args = _distinct(args, nodes) if is_kernel else args
        values, start = dict(zip(function.args, args, strict=True)), len(nodes)
        for node in without_dead_nodes(with_marks_applied(function)).nodes:
            node = node.substituted(values)
            if node.op == "func.call":
                results = visit(module.functions[node.attrs["callee"]], node.inputs, in_kernel or is_kernel)
            else:
                results = tuple(Value(prefix + value.name[1:], value.type) for value in node.results)
                nodes.append(node.replace(results=results))
            values.update(zip(node.results, results, strict=True))
        results = tuple(values[value] for value in function.results)
        if is_kernel:
            kernels.append(function.replace(args=args, nodes=tuple(nodes[start:]), results=results))
        return results

    results = visit(module.entry, module.entry.args, False)
    return module.entry.replace(nodes=tuple(nodes), results=results), tuple(kernels)


def _distinct(args: tuple[Value, ...], nodes: list[Node]) -> tuple[Value, ...]:
    """Rename a tensor that is passed twice: the kernel was compiled for two, and loads it twice."""
    distinct: list[Value] = []
    for value in args:
        if value in distinct and value.type.is_tensor:
            groups = tuple((axis,) for axis in range(value.type.rank))
            alias = Value(value.name, value.type)
            nodes.append(Node("tensor.collapse_shape", (value,), (), (alias,), {"reassociation": groups}))
            value = alias
        distinct.append(value)
    return tuple(distinct)
