"""Models a flaw of the compiler: it drops the start value (the init) of a reduce that is returned directly.

The store that it adds takes over the reduce's destination, so a sum from 5.0 starts from zero. Compiled mode
does the same, and warns.
"""

import numpy as np

from npujax.autoschedule.counted import counted_form
from npujax.autoschedule.info import atomic_store
from npujax.diagnostics import Diagnostic, warning
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import behind_reshapes, is_tiled, role
from npujax.graph.ops.arith import constant_elements
from npujax.graph.ops.axes import COMBINERS
from npujax.graph.ops.row import Role
from npujax.ops.identities import identity_value


def without_returned_inits(
    kernel: Graph, program: Graph, *, deterministic: bool
) -> tuple[Graph, list[Diagnostic]]:
    """Mark the init of each returned reduce as unfilled, and warn of each that may change a result.

    An init that is an argument is kept if an atomic store adds into it. `program` is the whole graph, in
    which the fill of an init may lie outside the kernel.
    """
    returned = {behind_reshapes(kernel, value) for value in kernel.results}
    found = []

    def is_added_to(init: Value) -> bool:
        is_argument = behind_reshapes(kernel, init) in kernel.args
        return is_argument and not deterministic and atomic_store(counted_form(kernel)) is not None

    def dropped(node: Node) -> Node:
        if role(node) is not Role.REDUCE or not is_tiled(node):
            return node
        unfilled = set(node.attrs.get("unfilled", ()))
        for number, (init, result) in enumerate(zip(node.outs, node.results, strict=True)):
            if result not in returned or is_added_to(init):
                continue
            operand = len(node.inputs) + number
            if operand not in unfilled and not _is_identity(program, init, node.attrs["combiners"][number]):
                message = f"the compiler drops the init {init} of a reduce that is returned directly"
                found.append(
                    warning("rewrite", message, node.at, help="combine the start value in an op of its own")
                )
            unfilled.add(operand)
        return node.replace(attrs={**node.attrs, "unfilled": tuple(sorted(unfilled))}) if unfilled else node

    return kernel.replace(nodes=tuple(map(dropped, kernel.nodes))), found


def _is_identity(program: Graph, init: Value, combiner: str) -> bool:
    """Whether the init is a constant that leaves the reduce's result unchanged."""
    source = program.producers.get(behind_reshapes(program, init))
    if source and source.op == "linalg.fill":
        source = program.producers.get(source.inputs[0])
    if source is None or role(source) is not Role.CONSTANT:
        return False
    function = COMBINERS[combiner]
    dtype = init.type.dtype
    reading = dtype.unsigned if function.unsigned else dtype
    elements = constant_elements(source).astype(reading.numpy)
    # Only data that is all NaN tells the start of maxnum from that of maximum.
    names = {function.name, {"maxnum": "maximum", "minnum": "minimum"}.get(function.name, function.name)}
    starts = (np.full(elements.shape, identity_value(name, reading), reading.numpy) for name in names)
    return any(np.array_equal(elements, start, equal_nan=dtype.is_float) for start in starts)
