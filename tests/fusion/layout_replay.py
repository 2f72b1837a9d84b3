"""Compares kernels, op for op, with those that the compiler's scheduler receives."""

import difflib
import re

from npujax.graph.mlir.reader import read_module
from npujax.graph.ops import OPS
from tests import vendor

_PASSES = ("bubble-up-extract-slice", "hfusion-auto-schedule")


def compiler_stages(text, options=""):
    """The module after normalisation and before scheduling; None if the compiler does not get that far."""
    flags = (f"--mlir-print-ir-before={','.join(_PASSES)}", "--mlir-print-ir-module-scope")
    pipeline = f"-lower-hfusion-pipeline=block-dim=20 {options}".strip()
    log = vendor.run("opt", text, pipeline, "--mlir-disable-threading", *flags).stderr
    dumps = re.findall(r"IR Dump Before \w+ \(([\w-]+)\).*?\n(.*?^}$)", log, re.DOTALL | re.MULTILINE)
    first = dict(reversed(dumps))
    return tuple(first[name] for name in _PASSES) if len(first) == len(_PASSES) else None


def listing(graph):
    """One line for each op on tensors, in order. Views, empties and scalars are spelled out where used.

    Equal lines mean equal shapes, operands and sharing. How a dynamic size is computed is left out.
    """
    names = {value: f"arg{number}:{value.type}" for number, value in enumerate(graph.args)}
    empties, lines = {}, []

    def name(value):
        if value not in names:
            names[value] = f"empty{empties.setdefault(value, len(empties))}"
        return names[value]

    for node in graph.nodes:
        if node.op == "tensor.empty" or not node.results:
            continue
        if node.results[0].type.is_index and not node.results[0].type.is_tensor:
            names.update(dict.fromkeys(node.results, "size"))
            continue
        is_reshape = node.op.endswith("_shape")
        attrs = (
            "" if is_reshape else " ".join(f"{key}={node.attrs[key]}" for key in sorted(OPS[node.op].attrs))
        )
        attrs += " ".join(node.attrs.get("combiners", ()))
        operands = ", ".join(map(name, node.operands[:1] if is_reshape else node.operands))
        text = f"{node.op}({operands}) {attrs}:{', '.join(str(value.type) for value in node.results)}"
        if is_reshape or node.op == "arith.constant" or not node.results[0].type.is_tensor:
            names.update(dict.fromkeys(node.results, text))
        else:
            names.update({value: f"%{len(lines)}#{number}" for number, value in enumerate(node.results)})
            lines.append(f"%{len(lines)} = {text}")
    return [*lines, f"return {', '.join(map(name, graph.results))}"]


def difference(ours, theirs):
    """How the kernels of two modules differ; empty if they do not."""

    def kernels(module):
        found = {tuple(listing(graph)) for graph in module.functions.values() if graph.place == "DEVICE"}
        return [line for kernel in sorted(found) for line in kernel]

    return "\n".join(
        difflib.unified_diff(kernels(theirs), kernels(ours), "compiler", "npujax", lineterm="", n=1)
    )


def read(text, entry=None):
    return read_module(text, "kernel.mlir", entry)
