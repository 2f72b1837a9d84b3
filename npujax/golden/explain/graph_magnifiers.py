"""Finds a graph's *magnifiers*: ops whose result jumps when a computed operand moves by its last bit.

A `floor`, a comparison or a subtraction that cancels can turn a legal rounding difference into a large one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from npujax.golden import numbers
from npujax.golden.explain import hypotheses
from npujax.golden.explain.hypotheses import Hypothesis, Outputs
from npujax.golden.graph_labels import approximated_values, may_differ
from npujax.golden.graph_nodes import described, is_plain_cast, ops_of
from npujax.golden.numbers import Array
from npujax.graph.ir import Node, Value
from npujax.graph.ops import read_operands, role
from npujax.graph.ops.row import Role
from npujax.runtime.graphs.probe import Probe

_JUMP = 16  # a float result *jumps* if it moves by more ULP than this for each ULP of an operand


def magnifiers(probe: Probe) -> Iterator[Hypothesis]:
    """Yield a hypothesis for each of the likeliest magnifiers."""
    scores: dict[tuple[Node, int], float] = {}
    for node in probe.nodes:
        if role(node) is not Role.ELEMENTWISE:
            continue
        # A step function, such as `floor`, is tried before an addition that merely cancels.
        priority = 0 if {"add", "sub"}.intersection(ops_of(node)) else 2
        for number in read_operands(node):
            value = node.operands[number]
            if value.type.dtype.is_float and may_differ(probe.graph, value):
                share = _jumping_share(probe, node, number)
                if share:
                    scores[node, number] = share + priority
    for node, number in sorted(scores, key=lambda site: -scores[site])[: 2 * hypotheses.MOST_SITES]:
        text = f"{described(node)} magnifies a last-bit difference in {node.operands[number].name}"
        runs = [functools.partial(_nudged_run, probe, node, number, steps) for steps in hypotheses.NUDGES]
        yield Hypothesis("magnified", text, runs)


def _jumping_share(probe: Probe, node: Node, number: int) -> float:
    """Return the share of the results that jump when an operand moves down, plus that when it moves up."""
    operands = [probe.values[each] for each in node.operands]
    base = probe.values[node.results[0]]
    least = 4 * _JUMP if node.results[0].type.dtype.is_float else 0

    def jumps(moved: Array, unmoved: Array) -> Array:
        return numbers.ulps_apart(moved, unmoved) > least

    results = (_nudged(probe, node, operands, number, steps)[0] for steps in (-4, 4))
    return sum(int(np.count_nonzero(numbers.map_chunks(jumps, x, base))) for x in results) / max(base.size, 1)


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
    """Return the node's results with one operand moved by `steps` ULP."""
    x = operands[number]
    moved = numbers.map_chunks(lambda part: numbers.nudged(part, steps), x, dtype=x.dtype)
    return probe.evaluate(node, [*operands[:number], moved.reshape(x.shape), *operands[number + 1 :]])


def _nudged_run(probe: Probe, chosen: Node, number: int, steps: int) -> Outputs:
    """Run the graph with one operand moved by `steps` ULP. Exact elements stay, as on every device."""
    operand = chosen.operands[number]
    unrounded = None if operand in approximated_values(probe.graph) else _unrounded(probe, operand)

    def change(node: Node, operands: Sequence[Array]) -> Outputs | None:
        if node is not chosen:
            return None
        moved = _nudged(probe, node, operands, number, steps)
        if unrounded is None:
            return moved
        is_exact = operands[number] == unrounded
        return [np.where(is_exact, *pair) for pair in zip(probe.evaluate(node, operands), moved, strict=True)]

    return probe.results(change)
