"""When two modules are the same program: everything but names and source lines."""

from npujax.graph.mlir.printer import to_mlir
from npujax.graph.mlir.reader import read_module


def outline(graph, functions):
    numbers = {value: number for number, value in enumerate(graph.values())}
    nodes = [
        (
            node.op,
            [numbers[value] for value in node.inputs],
            [numbers[value] for value in node.outs],
            dict(node.attrs),
            node.body and outline(node.body, functions),
            node.op == "func.call" and outline(functions[node.attrs["callee"]], functions),
        )
        for node in graph.nodes
    ]
    types = [(value.type, value.axis_names) for value in numbers]
    return graph.place, graph.kind, len(graph.args), types, nodes, [numbers[value] for value in graph.results]


def program_of(module):
    return module.entry.name, module.target, outline(module.entry, module.functions)


def reads_back(module):
    return program_of(read_module(to_mlir(module), "printed.mlir")) == program_of(module)
