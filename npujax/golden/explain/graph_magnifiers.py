"""Finds the ops of a graph whose result jumps when a computed operand moves by its last bit."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from npujax.golden import numbers
from npujax.golden.explain import hypotheses
from npujax.golden.explain.hypotheses import Hypothesis, Outputs
from npujax.golden.graph_nodes import described, is_plain_cast, ops_of
from npujax.golden.numbers import Array
from npujax.golden.sensitivity import EXACT_OPS, WHOLE_NUMBER_OPS
from npujax.graph.bodies import nodes_within
from npujax.graph.ir import Node, Value
from npujax.graph.ops import formula_of, read_operands, role
from npujax.graph.ops.row import Role
from npujax.runtime.graphs.probe import Probe

_JUMP = 16  # ULP of a result for one ULP of an operand


def magnifiers(probe: Probe) -> Iterator[Hypothesis]:
    jumps: dict[tuple[Node, int], float] = {}
    for node in probe.nodes:
        for number in read_operands(node) if role(node) is Role.ELEMENTWISE else ():
            value = node.operands[number]
            if value.type.dtype.is_float and _is_computed(probe, probe.graph.producers.get(value)):
                share = _jumping_share(probe, node, number)
                if share:  # an op with steps comes before one that merely cancels
                    jumps[node, number] = share + 2 * set(ops_of(node)).isdisjoint(("add", "sub"))
    for node, number in sorted(jumps, key=lambda site: -jumps[site])[: 2 * hypotheses.MOST_SITES]:
        text = f"{described(node)} magnifies a last-bit difference in {node.operands[number].name}"
        runs = [functools.partial(_nudged_run, probe, node, number, steps) for steps in hypotheses.NUDGES]
        yield Hypothesis("magnified", text, runs)


def _jumping_share(probe: Probe, node: Node, number: int) -> float:
    operands = [probe.values[each] for each in node.operands]
    base = probe.values[node.results[0]]
    least = 4 * _JUMP if node.results[0].type.dtype.is_float else 0

    def jumps(moved: Array, unmoved: Array) -> Array:
        return numbers.ulps_apart(moved, unmoved) > least

    results = (_nudged(probe, node, operands, number, steps)[0] for steps in (-4, 4))
    return sum(int(np.count_nonzero(numbers.map_chunks(jumps, x, base))) for x in results) / max(base.size, 1)


def _is_computed(probe: Probe, node: Node | None) -> bool:
    """Whether a device could have other last bits here: an input or a constant has none."""
    while node and not ops_of(node):
        moves = formula_of(node) or node.op.startswith("tensor.")
        if not moves or not node.inputs:
            return bool(node.inputs)
        node = probe.graph.producers.get(node.inputs[0])
    return node is not None and not set(ops_of(node)) <= set(WHOLE_NUMBER_OPS)


def _is_approximate(probe: Probe, value: Value) -> bool:
    """Whether the value passed through a division or a library function, which the chip approximates."""
    approximate: set[Value] = set()
    for node in probe.nodes:
        parts = [node, *nodes_within(node.body)] if node.body else [node]
        ops = {op for part in parts if part.results[0].type.dtype.is_float for op in ops_of(part)}
        if ops - EXACT_OPS or approximate.intersection(node.operands):
            approximate.update(node.results)
    return value in approximate


def _unrounded(probe: Probe, value: Value) -> Array:
    """Return the value as float64 arithmetic gives it. Casts still round, as they do on every device."""

    def change(node: Node, operands: Sequence[Array]) -> Outputs | None:
        if role(node) is Role.EMPTY:
            return None
        results = probe.evaluate(node, operands, in_float64=True)
        if is_plain_cast(node) and node.result.type.dtype.is_float:
            return [numbers.narrowed(results[0], node.result.type.dtype)]
        return results

    return probe.results(change, of=[value])[0]


def _nudged(probe: Probe, node: Node, operands: Sequence[Array], number: int, steps: int) -> Outputs:
    given = list(operands)
    x = given[number]
    given[number] = numbers.map_chunks(lambda part: numbers.nudged(part, steps), x, dtype=x.dtype).reshape(
        x.shape
    )
    return probe.evaluate(node, given)


def _nudged_run(probe: Probe, chosen: Node, number: int, steps: int) -> Outputs:
    """Move the operand in those elements where a device can really differ: no device changes an exact one."""
    operand = chosen.operands[number]
    unrounded = None if _is_approximate(probe, operand) else _unrounded(probe, operand)

    def change(node: Node, operands: Sequence[Array]) -> Outputs | None:
        if node is not chosen:
            return None
        moved = _nudged(probe, node, operands, number, steps)
        if unrounded is None:
            return moved
        is_exact = operands[number] == unrounded
        return [np.where(is_exact, *pair) for pair in zip(probe.evaluate(node, operands), moved, strict=True)]

    return probe.results(change)
