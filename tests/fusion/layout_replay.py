"""Compares laid-out kernels with the compiler's, op for op, and their values with the source's."""

import difflib
import re

import numpy as np

from npujax.fusion.layout.pipeline import laid_out
from npujax.fusion.normalize import normalized
from npujax.fusion.options import FusionOptions
from npujax.graph.calls import inline_calls
from npujax.graph.mlir.printer import to_mlir
from npujax.graph.mlir.reader import read_module
from npujax.graph.ops import OPS
from npujax.graph.shapes import infer_shapes
from tests import vendor
from tests.model.graph.machine import evaluate


def scheduler_input(text, multi_kernel=False):
    """The module that the compiler's scheduler receives; None if the compiler does not get that far."""
    pipeline = f"-lower-hfusion-pipeline=block-dim=20 enable-multi-kernel={str(multi_kernel).lower()}"
    log = vendor.run("opt", text, pipeline, "--mlir-print-ir-before=hfusion-auto-schedule").stderr
    dump = re.search(r"IR Dump Before AutoSchedule.*?\n(.*?^}$)", log, re.DOTALL | re.MULTILINE)
    return dump and dump[1]


def ours(text, entry=None, multi_kernel=False):
    return laid_out(normalized(read(text, entry)), FusionOptions(multi_kernel=multi_kernel))


def positive_inputs(shapes, seed=0):
    """No sum of these cancels, so another order of summation changes only the last bits."""
    rng = np.random.default_rng(seed)
    return [rng.uniform(0.5, 2, shape).astype(np.float32) for shape in shapes]


def results_of(module, arguments):
    """What the NumPy model makes of a module, once that has passed every check of the reader."""
    text = to_mlir(module)
    infer_shapes(inline_calls(read(text, module.entry.name))[0])
    return evaluate(text, *arguments, entry=module.entry.name)


def agree(got, want, tolerance):
    return len(got) == len(want) and all(
        a.shape == b.shape and np.allclose(a.astype(float), b.astype(float), tolerance, 0, equal_nan=True)
        for a, b in zip(got, want, strict=True)
    )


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


def difference(mine, theirs):
    """How the kernels of two modules differ; empty if they do not."""

    def kernels(module):
        found = {tuple(listing(graph)) for graph in module.functions.values() if graph.place == "DEVICE"}
        return [line for kernel in sorted(found) for line in kernel]

    return "\n".join(
        difflib.unified_diff(kernels(theirs), kernels(mine), "compiler", "npujax", lineterm="", n=1)
    )


def read(text, entry=None):
    return read_module(text, "kernel.mlir", entry)
