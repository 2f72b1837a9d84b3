"""Traces a NaN or an infinity in a golden to the op that first made it."""

from collections.abc import Callable

import numpy as np

from npujax.golden import kernel_ops, numbers
from npujax.golden.graph_nodes import described
from npujax.golden.numbers import Array
from npujax.graph.ir import Node, Value
from npujax.graph.ops import read_operands, role
from npujax.graph.ops.row import Role
from npujax.kernel import ir
from npujax.kernel.builder import Builder
from npujax.ops.dtypes import I32
from npujax.runtime.graphs.probe import Probe
from npujax.runtime.kernels.call import Call
from npujax.runtime.kernels.function import KernelFunction
from npujax.runtime.kernels.rewritten import rewritten

_Test = Callable[[Array], Array]


def in_graph(probe: Probe, number: int) -> str:
    """Return a sentence that names the op that first makes an output's NaN or infinity.

    The output's first such element is followed back. Through an elementwise op that is exact. Through any
    other op it is a guess: the first operand element that is a NaN too, or an infinity too.
    """
    value = probe.graph.results[number]
    steps: list[str] = []
    x = numbers.wide(probe.values[value])
    tests: dict[str, _Test] = {"NaN": np.isnan, "infinity": np.isinf}
    if np.isnan(x).any():
        place = _first(np.isnan(x))
    else:
        place = _first(np.isinf(x))
        del tests["NaN"]
    for word, test in tests.items():
        start = value
        value, place = _first_made(probe, value, place, test)
        if steps and value is start:
            break  # no infinity went into the NaN
        node = probe.graph.producers.get(value)
        if node is None or role(node) is Role.CONSTANT:
            where = "is a constant," if node else "is in the input"
            steps.append(f"{word} {where} {value.name}{_at(place)}")
            break
        step = f"{word} is first made by {described(node)}{_at(place)}"
        operands = [numbers.wide(probe.values[node.operands[n]]) for n in read_operands(node)]
        if operands and _is_pointwise(node):
            step += ", from " + ", ".join(f"{each[place if each.ndim else ()]:g}" for each in operands)
        steps.append(step)
    return "; that ".join(steps)


def _is_pointwise(node: Node) -> bool:
    return role(node) is Role.ELEMENTWISE and not node.body


def _first(mask: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(int(mask.argmax()), mask.shape)))


def _at(place: tuple[int, ...]) -> str:
    return f", element {list(place)}" if place else ""


def _first_made(
    probe: Probe, value: Value, place: tuple[int, ...], test: _Test
) -> tuple[Value, tuple[int, ...]]:
    """Return the earliest value, and its element, from which this element has what `test` finds."""
    source = _source(probe, value, place, test)
    while source:
        value, place = source
        source = _source(probe, value, place, test)
    return value, place


def _source(
    probe: Probe, value: Value, place: tuple[int, ...], test: _Test
) -> tuple[Value, tuple[int, ...]] | None:
    node = probe.graph.producers.get(value)
    if node is None:
        return None
    for number in read_operands(node):
        operand = node.operands[number]
        mask = np.asarray(test(numbers.wide(probe.values[operand])))
        if _is_pointwise(node) and mask.ndim:
            if mask[place]:
                return operand, place
        elif mask.any():
            return operand, _first(mask)
    return None


def in_kernel(function: KernelFunction, call: Call, output: Array) -> str:
    """Return a sentence that names the first op to make a NaN, or an infinity if `output` has no NaN.

    A run checks every float op. The op that it finds need not be the one whose result reaches `output`.
    """
    has_nan = np.isnan(numbers.wide(output)).any()
    word, op, test = ("NaN", "isnan", np.isnan) if has_nan else ("infinity", "isinf", np.isinf)

    def watch(statement: ir.Statement, build: Builder) -> None:
        if kernel_ops.is_tile_sum(statement) or kernel_ops.is_register_sum(statement):
            (result,) = statement.outputs
            terms, *sizes = statement.inputs
            inputs = [build.cast(build.test(op, terms), I32), *sizes]
            totals = build.call(statement.op, inputs, ir.Var(I32, result.shape), **statement.attributes)
            inherited = [build.test("gt", totals, 0)]
        elif isinstance(statement, ir.Apply | ir.Cast) and statement.result.dtype.is_float:
            result = statement.result
            inherited = [build.test(op, each) for each in statement.operands() if each.dtype.is_float]
        else:
            return
        build.add(statement)
        is_fine = build.apply("not", build.test(op, result))
        for is_inherited in inherited:
            is_fine = build.apply("or", is_fine, is_inherited)
        message = f"{word} is first made by {kernel_ops.described(statement, call.analysis)}"
        build.emit(ir.Require, is_fine, "nonfinite", message)

    _, faults = rewritten(function, call, watch)()
    if faults:
        thread = "" if faults[0].thread is None else f", thread {faults[0].thread}"
        return f"{faults[0].message}, in block {faults[0].block}{thread}"
    written = {each.name for each in call.analysis.outputs}
    for parameter, array in zip(call.analysis.module.parameters, call.arrays, strict=True):
        mask = np.asarray(test(numbers.wide(array)))
        if parameter.name not in written and mask.any():
            return f"{word} is in the input {parameter.name}{_at(_first(mask))}"
    product = "a matrix product, " if any(map(kernel_ops.is_product, call.analysis.statements)) else ""
    return f"{word} comes from a constant, {product}an atomic or memory that nothing wrote"
