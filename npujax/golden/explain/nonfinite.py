"""Traces a NaN or an infinity in a golden to the op that first made it."""

from collections.abc import Callable, Sequence

import numpy as np

from npujax.golden import kernel_labels, numbers
from npujax.golden.graph_nodes import described
from npujax.golden.numbers import Array
from npujax.graph.ir import Node, Value
from npujax.graph.ops import read_operands, role
from npujax.graph.ops.row import Role
from npujax.kernel import ir
from npujax.ops.dtypes import BOOL
from npujax.runtime.graphs.probe import Probe
from npujax.runtime.kernels.call import Call
from npujax.runtime.kernels.function import KernelFunction
from npujax.runtime.kernels.rewritten import Lines, rewritten

_Test = Callable[[Array], Array]


def in_graph(probe: Probe, number: int) -> str:
    """Follow the output's first such element back: by position through elementwise ops, else by kind."""
    value = probe.graph.results[number]
    steps: list[str] = []
    x = numbers.wide(probe.values[value])
    tests: list[tuple[str, _Test]] = [("NaN", np.isnan)] * bool(np.isnan(x).any()) + [("infinity", np.isinf)]
    place = _first(tests[0][1](x))
    for word, test in tests:
        start = value
        while source := _source(probe, value, place, test):
            value, place = source
        if steps and value is start:
            break  # no infinity went into the NaN
        node = probe.graph.producers.get(value)
        if node is None or role(node) is Role.CONSTANT:
            steps.append(
                f"{word} {'is a constant, ' if node else 'is in the input '}{value.name}{_at(place)}"
            )
            break
        operands = [numbers.wide(probe.values[node.operands[n]]) for n in read_operands(node)]
        given = ", ".join(f"{each[place if each.ndim else ()]:g}" for each in operands if _is_pointwise(node))
        steps.append(
            f"{word} is first made by {described(node)}{_at(place)}{f', from {given}' if given else ''}"
        )
    return "; that ".join(steps)


def _is_pointwise(node: Node) -> bool:
    return role(node) is Role.ELEMENTWISE and not node.body


def _first(mask: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(int(mask.argmax()), mask.shape)))


def _at(place: tuple[int, ...]) -> str:
    return f", element {list(place)}" if place else ""


def _source(
    probe: Probe, value: Value, place: tuple[int, ...], test: _Test
) -> tuple[Value, tuple[int, ...]] | None:
    if (node := probe.graph.producers.get(value)) is None:
        return None
    operands = [node.operands[number] for number in read_operands(node)]
    for operand in operands:
        mask = np.asarray(test(numbers.wide(probe.values[operand])))
        if _is_pointwise(node):
            if mask[own := place if mask.ndim else ()]:
                return operand, own
        elif mask.any():
            return operand, _first(mask)
    return None


def in_kernel(function: KernelFunction, call: Call, output: Array) -> str:
    """Run with a check after each float op that it does not bring in the kind of value that `output` has."""
    word, op, test = (
        ("NaN", "isnan", np.isnan)
        if np.isnan(numbers.wide(output)).any()
        else ("infinity", "isinf", np.isinf)
    )
    written = {each.name for each in call.analysis.outputs}
    given = [
        f"{word} is in the input {parameter.name}{_at(_first(mask))}"
        for parameter, array in zip(call.analysis.module.parameters, call.arrays, strict=True)
        if parameter.name not in written and (mask := np.asarray(test(numbers.wide(array)))).any()
    ]

    def require(
        lines: Lines, statement: ir.Statement, result: ir.Value, operands: Sequence[ir.Value]
    ) -> None:
        fine = lines.apply("not", lines.apply(op, result, giving=BOOL))
        for operand in (each for each in operands if each.dtype.is_float):
            fine = lines.apply("or", fine, lines.apply(op, operand, giving=BOOL))
        message = f"{word} is first made by {kernel_labels.described(statement)}"
        lines.add(ir.Require(statement.at, fine, "nonfinite", message))

    def watch(statement: ir.Statement, lines: Lines) -> None:
        if isinstance(statement, ir.Apply | ir.Cast) and statement.result.dtype.is_float:
            lines.add(statement)
            operands = [statement.value] if isinstance(statement, ir.Cast) else statement.inputs
            require(lines, statement, statement.result, operands)
        elif (
            isinstance(statement, ir.TileApply)
            and statement.rule in ("map", "reduce", "partial")
            and not given
        ):
            out = statement.out
            if out.view.dtype.is_float and statement.views_read():
                lines.add(statement)
                with lines.loop(out.valid[0]) as row, lines.loop(out.valid[1]) as column:
                    require(lines, statement, lines.load(out.view, (row, column)), ())

    for found in rewritten(function, call, watch)()[1]:
        thread = f", thread {found.thread}" * (found.thread is not None)
        return f"{found.message}, in block {found.block}{thread}"
    return given[0] if given else f"{word} comes from a constant, an atomic or memory that nothing wrote"
